"""What a function read when JAX traced it, and a guard that notices when that changes."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ARGS, KWARGS, METADATA, RESULT, Source
from jaxstable.compat.classes import ArrayImpl
from jaxstable.guards import code, explanation, facts, plan
from jaxstable.guards.build import Requirements, build_plan
from jaxstable.guards.explanation import Difference, Facts
from jaxstable.guards.generate import generate
from jaxstable.guards.miss import Miss
from jaxstable.guards.plan import Plan
from jaxstable.tracing.history import is_number

# JAX's own key covers these kinds, in an argument that it traces.
_IN_JAXS_KEY = (Kind.TREE, Kind.INPUT, Kind.SCALAR, Kind.CONSTANT)


class State(NamedTuple):
    """A snapshot as data, which keeps none of the user's arrays alive."""

    plan: Plan
    facts: Facts
    keyed: frozenset[Source]  # whose checks only repeat JAX's own key
    numeric: frozenset[Source]  # the numbers and arrays that are not arguments

    @classmethod
    def of(cls, snapshot: Snapshot, static: Collection[int | str]) -> "State":
        arguments = _traced_arguments(snapshot, static)
        leaves = {node for node in arguments if node.kind in (Kind.INPUT, Kind.SCALAR)}
        scalars = {node for node in leaves if node.kind is Kind.SCALAR}
        found = build_plan(snapshot, Requirements(inputs=leaves, like_arrays=scalars))
        # Metadata may hold objects that change in place, and is read through the checks of the nodes above it.
        holders = [node for node in arguments if node.step == METADATA and node.kind is not Kind.CONSTANT]
        needed = {each for node in holders for each in node.lineage()}
        keyed = {node.source for node in arguments if node.kind in _IN_JAXS_KEY and node not in needed}
        numeric = (*snapshot.of_kind(Kind.ARRAY, Kind.NUMPY, Kind.INPUT), *filter(is_number, snapshot.nodes))
        return cls(
            found,
            facts.facts_of(found, {node.source: node.label for node in snapshot.nodes}),
            frozenset({ARGS, KWARGS, *keyed}),
            frozenset(node.source for node in numeric),
        )

    def with_inputs(self, arrays: Collection[Source]) -> "State":
        """Where the captured arrays at these sources may be any of their type."""

        def loosened(check: plan.Check) -> plan.Check:
            if isinstance(check, plan.SameArray) and check.source in arrays:
                return plan.ArrayOfType(check.source, check.aval, ArrayImpl, None, False, False)
            return check

        return self._replace(plan=self.plan._replace(checks=list(map(loosened, self.plan.checks))))

    def changes_since(self, earlier: "State") -> dict[Source, Difference]:
        """Each variable that has another value now, with words for that."""
        return {
            key: explanation.describe(*pair)
            for key, pair in explanation.changes_by_key(earlier.facts, self.facts).items()
            if isinstance(key, Source) and key not in self.keyed and not _is_a_setting(key)
        }


def _traced_arguments(snapshot: Snapshot, static: Collection[int | str]) -> list[Node]:
    """The nodes of the arguments that are not static, down to their leaves and the roots of their metadata."""
    roots = [node for root in (ARGS, KWARGS) for node in snapshot.roots[root].branches()]
    pending, found = [node for node in roots if node.step.key not in static], []
    while pending:
        found.append(node := pending.pop())
        if node.kind is Kind.TREE:
            pending += node.children.values()
    return found


class Watch(NamedTuple):
    """Checks a state for calls that JAX takes for the same. A library's settings stay as JAX has frozen them."""

    state: State
    ignored: frozenset[Source]  # with all that they hold
    arrays: Sequence[Source]  # inputs of the state. `guard` hands them on, for its caller to compare
    guard: Callable

    @classmethod
    def of(cls, state: State, ignored: Collection[Source] = (), arrays: Sequence[Source] = ()) -> "Watch":
        def is_watched(check: plan.Check) -> bool:
            if isinstance(check, plan.SurroundingsCheck) or check.source in state.keyed:
                return False
            return not any(_is_a_setting(each) or is_within(each, ignored) for each in code.sources_read_by(check))

        arrays = [source for source in arrays if not is_within(source, ignored)]
        watched = state.plan._replace(checks=list(filter(is_watched, state.plan.checks)))
        return cls(state, frozenset(ignored), arrays, generate(watched, arrays).check)

    def passes(self, call: Call) -> bool:
        """Whatever the arrays are that the guard hands on."""
        return type(self.guard(*call, lambda *_: None)) is not Miss


def is_within(source: Source, others: Collection[Source]) -> bool:
    return any(source[: len(other)] == other for other in others)


def _is_a_setting(source: Source) -> bool:
    return source[0].how == RESULT
