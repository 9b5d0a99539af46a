"""What an out-of-memory error tells, and who holds memory at that moment."""

import re
import traceback

from leakguard.fuse import passed_over
from leakguard.inspect.heap.census import Census
from leakguard.inspect.heap.edges import traceback_frames
from leakguard.inspect.heap.frames import scope_name, variables
from leakguard.inspect.heap.roots import Root, Roots
from leakguard.inspect.quiet import hands_off
from leakguard.inspect.source.statements import site
from leakguard.inspect.usercode import is_user_file
from leakguard.model.evidence import Failure
from leakguard.model.holder import GRAPHS
from leakguard.model.path import Path
from leakguard.model.sample import GIB, KIB, MIB
from leakguard.wording import holdings

_REQUEST = re.compile(r"(?:tried|unable) to allocate ([\d.]+) (bytes|[KMG]i?B)", re.IGNORECASE)
_ON_DEVICE = re.compile(r"CUDA|HIP|MPS|XPU|CUBLAS|CUDNN")
_TEMPORARIES = Path("the failed step's temporaries")


def describe(error: BaseException, roots: Roots) -> Failure:
    match, notes = _REQUEST.search(str(error)), []
    requested = float(match[1]) * {"b": 1, "k": KIB, "m": MIB, "g": GIB}[match[2][0].lower()] if match else None
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    failed_at = next((site(file, line) for file, line in reversed(lines) if is_user_file(file)), None)
    with passed_over("counting the holders"), hands_off():  # There may be no memory left to count in.
        notes = _holders(error, roots)
    return Failure(bool(_ON_DEVICE.search(str(error))), requested, failed_at, tuple(notes))


def _holders(error: BaseException, roots: Roots) -> list[str]:
    """The frames of the failed step have ended, but its error still holds their variables."""
    frames = [frame for frame in traceback_frames(error, 256)[0] if is_user_file(frame.f_code.co_filename)]
    ended = [Root(Path(name, scope_name(f.f_code)), [v]) for f in frames for name, v in variables(f).items()]
    found: dict[Path, Root] = {}
    for root in (*roots.collect(), *ended):
        if root.objects and root.objects[0] is not error:
            found.setdefault(root.path, root)
    census = Census().count(found.values())
    # A census does not see what graphs save, which may be most of it.
    with_graphs = [
        (round(each.own[GRAPHS]), str(each.path)) for each in census.branches.values() if each.own.get(GRAPHS)
    ]
    census.count([Root(_TEMPORARIES, [error])])
    largest = [(path.root if path.upto(0) == _TEMPORARIES else str(path), sizes) for path, sizes in census.largest()]
    large = holdings((name, sizes) for name, sizes in largest if sum(sizes.values()) >= MIB)
    graphs = ", ".join(f"{name} ({number:,})" for number, name in sorted(with_graphs, reverse=True)[:4])
    return [f"largest holders: {large}"] * bool(large) + [f"tensors that keep a graph: {graphs}"] * bool(graphs)
