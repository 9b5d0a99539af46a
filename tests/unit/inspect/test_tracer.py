from isolation import isolated

from leakguard.inspect.lines.tracer import Tracer


@isolated
def test_a_warm_lambda_is_blamed_for_its_own_line():
    kept, grew_at = [], {}
    keep = lambda: kept.append(0)  # noqa: E731
    for _ in range(100):
        keep()
    tracer = Tracer(lambda line: grew_at.setdefault(len(kept), line))
    assert tracer.start()
    try:
        keep()
    finally:
        tracer.stop()
    assert grew_at[101] == (__file__, keep.__code__.co_firstlineno)
