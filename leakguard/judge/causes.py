"""From a suspect to its cause and its fix: one small rule each, the most specific first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from leakguard.inspect.heap.census import FRAMES, HANDLES, SHARED, SHOWN, STORED, TENSORS
from leakguard.inspect.heap.edges import GRAD
from leakguard.inspect.source import cycles
from leakguard.inspect.source.hints import Profile
from leakguard.model.holder import Shape, Suspect


@dataclass(frozen=True)
class Cause:
    name: str
    title: str
    fix: str
    by_nature: bool = False
    """Wrong however soon it stops, and so reported at once."""
    kind: str = "data"
    """Causes of one kind at one holder are one bug."""
    ends_with_epoch: bool = False
    """It is by design, and a problem only if memory does not last until the epoch's end."""


_CYCLES = {
    cycles.CTX: (
        "ctx-state",
        "{name} keeps its own output on ctx, so neither is ever freed",
        "in {name}, pass tensors to ctx.save_for_backward() and read them from ctx.saved_tensors",
    ),
    cycles.SAVED_DATA: (
        "ctx-state",
        "the C++ Function {name} keeps its own output in ctx->saved_data, so neither is ever freed",
        "in {name}, use ctx->save_for_backward({{...}}) and ctx->get_saved_variables() for tensors",
    ),
    cycles.GRAD_CYCLE: (
        "reference-cycle",
        "tensors own a .grad whose graph owns them, and gc.collect() cannot free either",
        "take such gradients from torch.autograd.grad() and assign .grad only detached ones, "
        "or set .grad = None before dropping the tensor",
    ),
    cycles.HOOK: (
        "reference-cycle",
        "a gradient hook refers to the tensor that it is registered on, so neither is ever freed",
        "let the hook use tensor.detach(), taken outside it, or remove the hook after backward",
    ),
    cycles.PYTHON: (
        "reference-cycle",
        "{name} objects refer to themselves, and the garbage collector is not freeing them",
        "break the cycle (weakref, or clear the attribute after use), or call gc.collect() every few steps",
    ),
    cycles.AUTOCAST: (
        "tensor-hoard",
        "autocast is on around the whole loop and caches a cast of every new leaf tensor",
        "enter torch.autocast() anew for each forward pass, or pass cache_enabled=False",
    ),
}


def _unreached(suspect: Suspect, profile: Profile) -> Cause | None:
    if not suspect.unreached:
        return None
    if profile.cycle is not None:
        name, title, fix = _CYCLES[profile.cycle]
        return Cause(name, title.format(name=profile.name), fix.format(name=profile.name), True, "cycle")
    name = "graph-retained" if suspect.keeps_graphs else "tensor-hoard" if suspect.rise(TENSORS) else "python-objects"
    fix = "look for an extension, hook or queue that is handed them; leakguard.why_alive(obj) rules out Python"
    return Cause(name, f"objects that no variable reaches are piling up ({profile.name})", fix, kind="cycle")


def _threads(suspect: Suspect, profile: Profile) -> Cause | None:
    if not profile.in_threads:
        return None
    title = f"threads that run {profile.name} never end, and each keeps its variables"
    fix = "tell each thread to end and join() it when its work is dropped, or reuse one thread"
    return Cause("handles", title, fix, _gained(suspect) >= 64 and suspect.evenness > 0.7, "threads")


def _chain(suspect: Suspect, profile: Profile) -> Cause | None:
    if suspect.shape is not Shape.CHAIN or suspect.graph is None:
        return None
    name = _name(suspect, profile)
    if suspect.path.labels[-1:] == (GRAD,):
        fix = "reset gradients with .grad = None, or use torch.autograd.grad() in place of backward(create_graph=True)"
    elif suspect.graph.written_in_place:
        fix = f"write a detached value into {name}, or do it under torch.no_grad()"
    elif suspect.spent:
        fix = f"call .detach() on what goes into {name}, or .item() for a number"
    else:
        fix = f"detach {name} between steps, or compute it under torch.no_grad() if it needs no gradient"
    return Cause("graph-chain", "one autograd graph keeps growing", fix, suspect.outlives_backward, "graph")


def _hooks(suspect: Suspect, profile: Profile) -> Cause | None:
    table = str(suspect.path).removesuffix("[]")
    if suspect.shape is not Shape.MORE or not (table.endswith("_hooks") and table.rpartition(".")[2][0] == "_"):
        return None
    fix = "register the hook once, or keep the handle that registering returns and call handle.remove()"
    return Cause("hook-pileup", "hooks are registered and never removed", fix, _gained(suspect) >= 16, "hooks")


def _frames(suspect: Suspect, profile: Profile) -> Cause | None:
    if suspect.rise(FRAMES) <= 0:
        return None
    if suspect.path.labels[-1:] == (".__traceback__",):
        title = "one exception is raised again and again, and its traceback keeps every frame's variables"
        fix = "raise a new exception each time, or raise error.with_traceback(None)"
    else:
        title = "stored exceptions keep their frames, and every variable in them"
        fix = "store str(error) or traceback.format_exc() in place of the exception"
    return Cause("exception-frames", title, fix, _gained(suspect) >= 6, "frames")


def _handles(suspect: Suspect, profile: Profile) -> Cause | None:
    if suspect.rise(HANDLES) < 8:
        return None
    if suspect.rise(SHARED) >= 0.5 * suspect.rise(HANDLES):
        title = "tensors from DataLoader workers are kept, each with its shared memory and its file descriptor"
        fix = "store tensor.clone() or tensor.tolist() in place of the batch's own tensor"
    else:
        title = "files, sockets or threads are opened and never closed"
        fix = "open it once, or close and drop it after use"
    piles_up = suspect.rise(HANDLES) >= 32 and suspect.latest.value > (suspect.usual_peak or 0)
    return Cause("handles", title, fix, piles_up and suspect.evenness > 0.7, "handles")


def _graphs(suspect: Suspect, profile: Profile) -> Cause | None:
    if not suspect.keeps_graphs or suspect.graph is None:
        return None
    fix = f"call .detach() on what goes into {_name(suspect, profile)}, or .item() for a number"
    if not suspect.spent:
        fix += "; if it needs no gradient, compute it under torch.no_grad()"
    layer = suspect.graph.own
    if layer.ctx is not None and layer.ctx.size >= 0.5 * sum(layer.size.values()):
        function, attribute = layer.ctx.function.__name__, layer.ctx.attribute
        title = f"kept graphs pin {function} ctx.{attribute}, which backward does not release"
        fix = f"in {function}, use ctx.save_for_backward() in place of ctx.{attribute}; and {fix}"
        return Cause("ctx-state", title, fix, suspect.outlives_backward, "graph")
    return Cause("graph-retained", "each step's autograd graph is kept", fix, suspect.outlives_backward, "graph")


def _stale_state(suspect: Suspect, profile: Profile) -> Cause | None:
    if not profile.stale_parameters:
        return None
    fix = "when you replace a parameter, move or delete optimizer.state[old]; or change it in place"
    return Cause("tensor-hoard", "the optimizer keeps state for parameters that are gone", fix, _gained(suspect) >= 3)


def _views(suspect: Suspect, profile: Profile) -> Cause | None:
    if suspect.rise(SHOWN) >= 0.25 * suspect.rise(STORED) or not _is_mostly_storage(suspect):
        return None
    fix = f"store a copy in {_name(suspect, profile)}: view.clone(), or view.copy() for an array"
    return Cause("view-pins-base", "small views keep their whole base alive", fix)


def _tensors(suspect: Suspect, profile: Profile) -> Cause | None:
    if not suspect.latest.tally.get(TENSORS) or not _is_mostly_storage(suspect):
        return None
    if "._predictions" in suspect.path.labels:
        fix = "pass return_predictions=False and write them out with a BasePredictionWriter"
        return Cause("tensor-hoard", "Lightning keeps every prediction", fix, ends_with_epoch=True)
    if suspect.shape is Shape.BIGGER:
        return Cause(
            "tensor-hoard",
            "a tensor keeps getting bigger",
            f"keep only the end of {_name(suspect, profile)}, or a summary",
        )
    return Cause("tensor-hoard", "tensors are kept and never released", _bound_it(suspect, profile))


def _objects(suspect: Suspect, profile: Profile) -> Cause:
    return Cause("python-objects", "Python objects are kept and never released", _bound_it(suspect, profile))


def _bound_it(suspect: Suspect, profile: Profile) -> str:
    if ".<cache>" in suspect.path.labels:
        return "give the cache a maxsize, and keep tensors and self out of its arguments"
    if "Gcf" in str(suspect.path):
        return "call plt.close(figure) when the figure is saved"
    if suspect.path.is_linked:
        return f"each object keeps all before it through {profile.name}: cut that link, or make the object only once"
    name = _name(suspect, profile)
    return f"empty {name} once it is used (clear(), or reset() for a metric), bound it, or keep only a summary"


def _name(suspect: Suspect, profile: Profile) -> str:
    """What the fix calls the holder: its own name if the user's code declares it, or else its path."""
    path = str(suspect.path).removesuffix("[]").removesuffix("[]")
    return profile.name if path.rstrip(">").endswith(profile.name) else path


def _gained(suspect: Suspect) -> float:
    return suspect.value_rate * (suspect.latest.step - suspect.since)


def _is_mostly_storage(suspect: Suspect) -> bool:
    return suspect.rate(STORED) > 0.3 * suspect.bytes_per_step


_RULES: tuple[Callable[[Suspect, Profile], Cause | None], ...] = (
    *(_unreached, _threads, _chain, _hooks, _frames, _handles, _stale_state, _graphs, _views, _tensors),
)


def cause_of(suspect: Suspect, profile: Profile) -> Cause:
    return next(filter(None, (rule(suspect, profile) for rule in _RULES)), None) or _objects(suspect, profile)
