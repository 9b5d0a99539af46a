"""The guard leaves the process as it found it, and can be reused, shared, pickled and resumed."""

import contextlib
import copy
import gc
import pickle
import signal
import subprocess
import sys
import threading

import lightning
import psutil
import pytest
import torch
from drawn import told
from isolation import isolated

import leakguard
from leakguard import torch_private
from runs import Model, block, guarded, leak_warnings, loader, trainer

GROWTH = {"host_heap": {"growth": "10 MiB"}}


def installed():
    monitoring = getattr(sys, "monitoring", None)
    return {
        "engine": torch_private.engine_entry(),
        "trace": (sys.gettrace(), sys.getprofile(), sys._getframe(1).f_trace),
        "tools": monitoring and [monitoring.get_tool(number) for number in range(6)],
        "threads": threading.enumerate(),
        "gc": (gc.isenabled(), list(gc.callbacks)),
        "files": sorted(each.path for each in psutil.Process().open_files()),
    }


def is_traced():
    now = installed()
    return now["trace"][0] is not None or any("leakguard" in str(tool).lower() for tool in now["tools"] or ())


@pytest.mark.parametrize("ending", ["KeyboardInterrupt", "ValueError", "SystemExit", "break"])
@isolated
def test_an_exit_in_the_middle_of_a_trace_leaves_nothing_behind(ending, tmp_path):
    before, kept, traced = installed(), [], False
    error = {"ValueError": ValueError, "SystemExit": SystemExit, "KeyboardInterrupt": KeyboardInterrupt}.get(ending)
    try:
        with leakguard.watch(log_dir=tmp_path) as guard:
            for _ in range(200):
                kept.append(block(0.1))
                if traced := is_traced():
                    if error is KeyboardInterrupt:
                        signal.signal(signal.SIGINT, signal.default_int_handler)
                        signal.raise_signal(signal.SIGINT)
                    if error:
                        raise error(1)
                    break
                guard.step()
    except BaseException as caught:
        assert type(caught) is error
    assert traced
    assert installed() == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, leakguard.LeakError])
@isolated
def test_a_fit_that_dies_leaves_nothing_behind(error):
    before = installed()
    model = Model(leak=0.25, fail_at=None if error is leakguard.LeakError else 40, error=error)
    with contextlib.suppress(error, SystemExit):  # Lightning turns Ctrl-C into an exit, or once into a return
        trainer(leakguard.LeakGuard(action="raise", thresholds=GROWTH), max_steps=200).fit(model, loader())
    assert 40 <= model.batches < 200
    assert installed() == before


@isolated
def test_one_guard_serves_several_fits_and_tests():
    before, guard = installed(), leakguard.LeakGuard(thresholds=GROWTH)
    fitter = trainer(guard, max_steps=100)
    fitter.fit(Model(), loader(), loader(5))
    fitter.test(Model(), loader(100), verbose=False)
    assert guard.findings == []
    for run in (
        lambda: fitter.test(Model(leak=0.25, phase="test"), loader(100), verbose=False),
        lambda: fitter.validate(Model(leak=0.25, phase="validation"), loader(100), verbose=False),
        lambda: trainer(guard, max_steps=100).fit(Model(leak=0.25), loader()),
    ):
        with leak_warnings() as shown:
            run()
        assert len(shown) == 1 and "model.kept[]" in shown[0]
    assert len(guard.findings) == 1
    assert installed() == before


@isolated
def test_a_healthy_run_is_not_failed_for_an_earlier_one():
    guard = leakguard.LeakGuard(action="raise", thresholds=GROWTH)
    with pytest.raises(leakguard.LeakError):
        trainer(guard, max_steps=100).fit(Model(leak=0.25), loader())
    trainer(guard, max_steps=100).fit(model := Model(), loader())
    assert model.batches == 100


@isolated
def test_two_guards_share_a_trainer():
    before, guards = installed(), [leakguard.LeakGuard(), leakguard.LeakGuard()]
    trainer(*guards, max_steps=150).fit(Model(leak=0.25), loader())
    assert [[(f.holder, f.stored_at.text) for f in guard.findings] for guard in guards] == 2 * [
        [("model.kept[]", "self.kept.append(block(self.leak))")]
    ]
    assert installed() == before


@isolated
def test_two_guards_may_end_in_any_order():
    before, weight, losses = installed(), torch.ones(8, requires_grad=True), []
    first, second = leakguard.watch().__enter__(), leakguard.watch().__enter__()
    for step in range(200):
        losses.append(weight.sin().sum())
        losses[-1].backward()
        first.step() if step < 10 else first.close()
        second.step()
    second.close()
    assert ([each.holder for each in second.findings], first.findings) == (["losses[]"], [])
    assert installed() == before


@isolated
def test_a_guard_pickles_before_during_and_after_a_run():
    class Copies(lightning.Callback):
        def on_train_batch_end(self, *_):
            self.latest = pickle.loads(pickle.dumps(guard))

    guard, copies = pickle.loads(pickle.dumps(leakguard.LeakGuard(thresholds=GROWTH))), Copies()
    trainer(guard, copies, max_steps=100).fit(Model(leak=0.25), loader())
    assert [each.holder for each in copies.latest.findings] == ["model.kept[]"]
    assert (copy.deepcopy(guard).findings, copies.latest.config) == (guard.findings, guard.config)
    kept = []
    watch, _ = guarded(lambda: kept.append(block(0.25)), 100, thresholds=GROWTH)
    assert pickle.loads(pickle.dumps(watch)).findings == watch.findings != []


@isolated
def test_findings_and_the_step_count_survive_a_resume_and_warm_up_starts_again(tmp_path):
    first = leakguard.LeakGuard(thresholds=GROWTH)
    fitter = trainer(first, max_epochs=2)
    fitter.fit(Model(leak=0.25), loader())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    torch.load(tmp_path / "last.ckpt", weights_only=True)
    second = leakguard.LeakGuard(thresholds={"open_files": {"limit": 1}})
    trainer(second, max_epochs=3).fit(Model(), loader(), ckpt_path=tmp_path / "last.ckpt")
    old, new = second.findings
    assert [old] == [finding.publishable() for finding in first.findings]
    assert 120 <= new.step <= 130


@pytest.mark.parametrize("state", [{}, {"version": 99}, {"version": 1, "steps": 1, "findings": [{"cause": 1}]}])
def test_unreadable_state_costs_one_warning(state):
    with pytest.warns(leakguard.LeakWarning, match="was not restored"):
        leakguard.LeakGuard().load_state_dict(state)


@pytest.mark.parametrize(("batches", "calls_step", "warned"), [(5, False, True), (5, True, False), (0, False, False)])
def test_a_loop_that_forgets_to_call_step_is_told(batches, calls_step, warned):
    with told() as messages, leakguard.watch() as guard:
        for _ in range(batches):
            torch.ones(2, requires_grad=True).sum().backward()
            if calls_step:
                guard.step()
    assert ["guard.step() was never called" in message for message in messages] == [True] * warned


def test_a_guard_that_is_never_closed_exits_silently():
    program = "import leakguard\nguard = leakguard.watch()\nfor _ in range(30):\n guard.step()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr == ""


def test_a_callback_given_a_log_dir_says_where_it_writes():
    with pytest.raises(leakguard.ConfigError, match="where its Trainer's logger does"):
        leakguard.LeakGuard(log_dir="runs")
