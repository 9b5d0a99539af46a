"""What the datasets of DataLoaders could be keeping in their workers.

The guard cannot look into a worker, and running a dataset here could move its random state and its file
offsets. So the dataset's source names the attribute.
"""

import ast
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from leakguard.inspect.heap import edges
from leakguard.inspect.heap.census import Census
from leakguard.inspect.heap.layout import LRU_CACHE, Kind, Layouts
from leakguard.inspect.heap.roots import Root, follow
from leakguard.inspect.source import bounds, statements
from leakguard.inspect.source.hints import regions_of
from leakguard.inspect.source.statements import Region, Statement
from leakguard.model.evidence import Loaders, WorkerStore
from leakguard.model.path import ITEMS, Path

_LEAST_OBJECTS = 20_000
_MOST_PARTS = 64
_GROWABLE = (Kind.SEQUENCE, Kind.MAPPING, Kind.NATIVE, Kind.ARRAY, Kind.TENSOR)


def inspect(loaders: Sequence[Any]) -> Loaders:
    settings = [bounds.attributes(loader) for loader in loaders if loader is not None]
    found = [_inspect(each) for each in settings if each.get("num_workers")]
    return Loaders(
        next((each.cache for each in found if each.cache), None),
        next((each.table for each in found if each.table), None),
        any(each.persistent for each in found),
    )


def _inspect(loader: dict[str, Any]) -> Loaders:
    roots = [Root(Path(name), [loader.get(name)]) for name in ("dataset", "collate_fn")]
    census = Census().count(roots)
    parts = list(_user_parts(census))
    lengths = [size for _, part, _ in parts if bounds.is_dataset(part) and (size := bounds.dataset_length(part, {}))]
    stores = [store for path, part, code in parts for store in _stores(path, part, code, max(lengths, default=None))]
    store = next(iter(stores), None)
    persistent = bool(loader.get("persistent_workers"))
    if store and store.steps_to_fill:
        # Each persistent worker comes to cache everything; otherwise each holds its share of one epoch.
        copies = loader["num_workers"] if persistent else 1
        store = store._replace(steps_to_fill=store.steps_to_fill * copies / (loader.get("batch_size") or 1))
    return Loaders(store, _table(census, parts), persistent)


def _user_parts(census: Census) -> Iterator[tuple[Path, Any, list[Statement]]]:
    """The objects around a dataset that run the user's code, with that code."""
    known: set[str] = set()
    for path in list(census.branches)[: 8 * _MOST_PARTS]:
        if ".__class__" not in path.labels:
            for part in follow(census.roots[path.upto(0)].objects, path.labels, most=8)[-1][:8]:
                if (found := regions_of(part)) and found[0] not in known and len(known) < _MOST_PARTS:
                    known.add(found[0])
                    yield path, part, list(statements.within(found[1]))


def _stores(path: Path, part: Any, code: list[Statement], samples: float | None) -> Iterator[WorkerStore]:
    """The containers that the part's code adds to after construction. `steps_to_fill` is in samples here."""
    layouts = Layouts()
    layout = layouts.of(part)
    methods = [method for cls in layout.user_classes for method in statements.methods(cls).values()]
    functions = [part] if layout.kind is Kind.FUNCTION else methods
    module = functions[0].__globals__ if functions else {}
    members = bounds.attributes(part)
    used = [module[name] for function in functions for name in function.__code__.co_names if name in module]
    helpers = [Region.of_code(f.__code__) for f in used if layouts.of(f).kind is Kind.FUNCTION and regions_of(f)]
    repeated = [each for each in code if not each.in_setup or layout.kind is Kind.FUNCTION]
    for statement in [*repeated, *statements.within(helpers)]:
        target = statements.grown_by(statement.node)
        while isinstance(target, ast.Subscript):
            target = target.value
        name = statements.name_of(target) if target is not None else None
        is_global = isinstance(target, ast.Name)
        container = (module if is_global else members).get(name or "")
        kind = layouts.of(container).kind
        if name is None or kind not in _GROWABLE:
            continue
        cap = bounds.cap_in_source(name, code, part, module)
        by_index = kind is Kind.MAPPING or (isinstance(statement.node, ast.Assign) and kind is not Kind.NATIVE)
        slots = max((edge.capacity for edge in edges.edges(container, layouts.of(container), 1)), default=0)
        bound = cap or (container.maxlen if type(container) is deque else slots)
        holder = name if is_global else f"{path}.{name}"
        yield WorkerStore(holder, statement.site, None, bound or (samples if by_index else None))
    caches = {f"{path}.{name}": value for name, value in members.items() if type(value) is LRU_CACHE}
    caches |= {value.__name__: value for value in used if type(value) is LRU_CACHE}
    for name, cache in caches.items():
        function = getattr(cache.__wrapped__, "__code__", None)
        site = function and statements.site(function.co_filename, function.co_firstlineno)
        yield WorkerStore(f"{name}.<cache>", site, None, cache.cache_info().maxsize or samples)


def _table(census: Census, parts: list[tuple[Path, Any, list[Statement]]]) -> WorkerStore | None:
    largest = max(census.branches.values(), key=lambda branch: branch.items * (branch.path.labels[-1:] == (ITEMS,)))
    if largest.items < _LEAST_OBJECTS:
        return None
    path = largest.path
    while path.labels[-1:] == (ITEMS,):
        path = path.upto(len(path.labels) - 1)
    name = path.labels[-1][1:] if path.labels else ""
    code = [statement for _, _, found in parts for statement in found]
    subscripts = [each for each in code if isinstance(each.node, ast.Subscript) and not each.in_setup]
    reads = [each.site for each in subscripts if statements.name_of(each.node) == name]
    made = [statement.site for statement in statements.stores(name, code)]
    return WorkerStore(str(path), next(iter(made), None), next(iter(reads), None))
