"""A loose guard for the calls that take host steps: it looks only at their flags and at the types of what they get."""

from collections.abc import Iterator

from jaxstable.capture import values
from jaxstable.capture.calls import Keywords
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ARGS, ATTR, CLOSURE, DEFAULTS, ITEM, KEYWORD_DEFAULTS, KWARGS, ROOT, SLOT, Source
from jaxstable.guards import plan
from jaxstable.guards.generate import generate
from jaxstable.guards.plan import Identity, Plan

_Check = plan.SameValue | plan.HasType | plan.HasLength | plan.SameCode
_MAX_FLAGS = 12
_FLAG_TYPES = (bool, str, type(None))


class Route:
    """All the calls that have had to take host steps have these checks in common."""

    def __init__(self, checks: dict[Source, _Check]) -> None:
        self._checks = checks
        # Given `bool` as what to call if all checks pass, the guard then returns False.
        self.guard = generate(Plan(tuple(checks.values()), {}), []).check
        # The usual route asks only for so many arguments by position, which needs no guard.
        lengths = {source: check.length for source, check in checks.items() if isinstance(check, plan.HasLength)}
        self.arity = lengths[ARGS] if checks.keys() == {ARGS, KWARGS} and not lengths[KWARGS] else None

    @classmethod
    def like(cls, snapshot: Snapshot | None, earlier: "Route | None") -> "Route":
        checks = {check.source: check for check in _checks(snapshot)} if snapshot else {}
        if earlier is not None:
            differing = {source for source, check in checks.items() if not _is_same(check, earlier._checks.get(source))}
            # Without the check of an object's type, reading from it could run any code.
            unsafe = differing - {ARGS, KWARGS}
            checks = {
                source: check
                for source, check in checks.items()
                if source not in differing and not any(source[:length] in unsafe for length in range(len(source)))
            }
        return cls(checks)

    def matches(self, fun: object, args: tuple, kwargs: Keywords) -> bool:
        return self.guard(fun, args, kwargs, bool) is False


def _is_same(check: _Check, other: _Check | None) -> bool:
    if isinstance(check, plan.HasType) and isinstance(other, plan.HasType):
        return check.expected.get() is other.expected.get()
    return type(check) is type(other) and check == other


def _checks(snapshot: Snapshot) -> Iterator[_Check]:
    roots = snapshot.roots[ARGS], snapshot.roots[KWARGS]
    flags = sorted(filter(_is_flag, snapshot.nodes), key=lambda node: len(node.source))[:_MAX_FLAGS]
    arguments = [node for root in roots for node in root.children.values() if not values.is_jax_value(node.value)]
    chosen = {each for node in (*flags, *arguments) for each in node.lineage()}
    yield from (plan.HasLength(root.source, len(root.value)) for root in roots)
    for node in snapshot.nodes:  # parents first
        if node not in chosen or node in roots:
            continue
        if node in flags:
            yield plan.SameValue(node.source, node.value)
        elif node.kind is Kind.FUNCTION:
            yield plan.SameCode(node.source, node.value.__code__)
        elif node.kind in (Kind.OBJECT, Kind.TREE, Kind.IDENTITY):
            yield plan.HasType(node.source, Identity.of(type(node.value)))


def _is_flag(node: Node) -> bool:
    if type(node.value) not in _FLAG_TYPES or node.parent is None or node.step in node.parent.written:
        return False
    if node.step in (DEFAULTS, KEYWORD_DEFAULTS):  # which only says that there are none
        return False
    first, *steps = node.source
    return first.how == ROOT and all(step.how in (ATTR, SLOT, ITEM, CLOSURE) for step in steps)
