"""Follows the demands of a walk until there are no more."""

from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ALL_ITEMS, ATTR, CONTENTS, ITEM, Step
from jaxstable.capture.usage import EACH, WHOLE, Usage, Use
from jaxstable.capture.walk import functions, hidden, instances, libraries, modules, passing
from jaxstable.capture.walk.state import Demand, Walk

_HIDDEN_LAYERS = 3  # such as an iterator over an iterator
_ARRAY_METADATA = frozenset({"shape", "ndim", "size"})
_STAGED_ATTRIBUTES = _ARRAY_METADATA | {"T", "astype", "at", "dot", "dtype", "max", "mean", "reshape", "sum"}
_REDUCTIONS = frozenset({"dot", "max", "mean", "sum"})


def finish(walk: Walk) -> None:
    _follow_all(walk)
    exposed = hidden.settle_opaque(walk)
    # There is no guard now. But such an object may hand out others that the code writes to, and those must be watched.
    for _ in range(_HIDDEN_LAYERS if exposed and not walk.is_for_branch else 0):
        for node in exposed:
            hidden.watch_contents(walk, node)
        _follow_all(walk)
        exposed = hidden.settle_opaque(walk)
    if walk.is_over_budget:
        walk.snapshot.over_budget = True
        walk.refuse(None, f"it can reach more than {walk.max_objects:,} objects")


def _follow_all(walk: Walk) -> None:
    while walk.queue:
        demand = walk.queue.popleft()
        if walk.can_afford(demand.node):
            _follow(walk, demand)


def _follow(walk: Walk, demand: Demand) -> None:
    node, usage, user = demand
    walk.snapshot.may_write |= usage.in_place and node.kind not in (Kind.CONSTANT, Kind.ARRAY)
    node.escapes |= Use.WHOLE in usage.uses
    node.is_operand |= Use.COUNTED in usage.uses
    for alias in usage.aliases:
        walk.demand(node, alias, user)
    for name, key in usage.passed_to:
        passing.pass_argument(walk, passing.resolve(walk, user, name), key, node)
    kind = node.kind
    if kind is Kind.KEYED:
        hidden.use_keyed(walk, node)
    if not usage.parts and not usage.reading_uses:
        return
    if kind in (Kind.CONSTANT, Kind.ARRAY, Kind.NUMPY):
        _use_leaf(node, usage)
        if type(node.value) is str:  # it may be given to `getattr`
            walk.note_names(frozenset([node.value]))
    elif kind is Kind.OPAQUE:
        hidden.use_opaque(walk, node)
    elif kind in (Kind.IDENTITY, Kind.KNOWN):
        libraries.use_known(walk, demand)
    elif kind is Kind.MODULE:
        modules.use_module(walk, demand)
    elif kind is Kind.FUNCTION:
        functions.use_function(walk, demand)
    elif kind is Kind.METHOD:
        passing.use_method(walk, demand)
    elif kind is Kind.OBJECT:
        instances.use_object(walk, demand)
    elif kind is Kind.CELL:
        walk.demand(walk.read_child(node, CONTENTS), WHOLE)


def _use_leaf(node: Node, usage: Usage) -> None:
    """Note whether a tracer could stand for this number or array."""
    uses = usage.reading_uses
    node.is_operand |= Use.OPERAND in uses
    node.is_only_staged &= _gives_only_tracers(usage)
    node.is_direct &= uses <= {Use.OPERAND} and all(_is_staged(node, step) for step in usage.parts)
    if node.kind is Kind.NUMPY and any(part.is_written for part in usage.parts.values()):
        node.note_write(ALL_ITEMS)


def _is_staged(node: Node, step: Step) -> bool:
    """Whether reading this part gives Python none of the array's data."""
    if node.kind is Kind.ARRAY:
        return step.key in _STAGED_ATTRIBUTES if step.how == ATTR else step not in (ALL_ITEMS, EACH)
    return step.how == ATTR and step.key in _ARRAY_METADATA


def _gives_only_tracers(usage: Usage) -> bool:
    """For a concrete array. `a.T`, `a.reshape(...)` and `a[:]` may all be `a` itself, with its data in plain sight."""
    for step, part in usage.parts.items():
        if step.how == ITEM:
            is_safe = type(step.key) is int
        elif step.key == "T":
            is_safe = not part.aliases and not part.passed_to and _gives_only_tracers(part)
        else:
            is_safe = step.key in _ARRAY_METADATA or step.key == "dtype" or step.key in _REDUCTIONS
        if not is_safe:
            return False
    return usage.reading_uses <= {Use.OPERAND}
