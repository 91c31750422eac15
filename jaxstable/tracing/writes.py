"""Tells the writes that every call must repeat from those that belong to the trace."""

import collections
import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxstable import errors
from jaxstable.capture import kinds, objects, rules, values
from jaxstable.capture.journal import Change
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ALL_ITEMS, Step
from jaxstable.capture.values import MISSING
from jaxstable.compat import traces
from jaxstable.errors import ControlFlowError
from jaxstable.tracing import leaks
from jaxstable.tracing.request import Request

_SAME_FOR_ALL_CALLERS = (Kind.CONSTANT, Kind.SCALAR, Kind.IDENTITY, Kind.KNOWN, Kind.ALIAS)
# Exact types, which hold nothing but their items. Emptying any other that is also read costs a retrace.
_CONTAINERS = (list, dict, set, collections.deque, collections.defaultdict, collections.Counter)


class Division(NamedTuple):
    """The two parts of one change. Either may be None."""

    repeated: Change | None
    standing: Change | None  # made once, by the trace


def callers_objects(request: Request) -> dict[int, Node]:
    """The nodes of the objects that another call may have others in place of, by id."""
    return {id(node.value): node for node in request.snapshot.nodes if node.kind not in _SAME_FOR_ALL_CALLERS}


def _is_empty_container(value: object) -> bool:
    return type(value) in _CONTAINERS and not value


class Divider:
    """Divides the changes of one trace. It must be used inside that trace.

    A write is repeated if it stores an array or one of the caller's objects, if it depends on a condition that each
    call decides anew, or if it assigns a constant that the function also reads. Beside any such write, a plain
    assignment is repeated too, as `self.t = 0` must be in a method that resets an episode. A trace counter never is.
    """

    def __init__(
        self,
        request: Request,
        copies: Mapping[Node, object],
        endings: Sequence[Sequence[Change]],
        unconditional: Sequence[Change] | None,
    ) -> None:
        """`endings` has the changes for each way in which the function can end. See `Effects` for `unconditional`."""
        self._request = request
        # The ids of the caller's objects and of their copies.
        self.known = {*callers_objects(request), *map(id, copies.values())}
        # A write is the same on every call only if it is in each of these.
        compared = [*endings, *([] if unconditional is None else [unconditional])]
        self._alternatives = [{id(change.record.target): change for change in changes} for changes in compared]
        self._has_endings = len(endings) > 1
        self.refusal: ControlFlowError | None = None
        self.obstacle: str | None = None  # why the repeated writes are right for this call alone
        self._repeats_assignments = False

    def survey(self, changes: Sequence[Change]) -> None:
        """Must see all the changes that are to be divided, before the first is."""
        self._repeats_assignments = any(self.divide(change).repeated is not None for change in changes)

    def divide(self, change: Change) -> Division:
        if type(change.record.target) is np.ndarray:
            if not (self._has_endings and self._is_conditional(change, ALL_ITEMS)):
                return Division(None, change)
            self._refuse(change, ALL_ITEMS, "a NumPy array cannot be changed on only some paths")
            return Division(change, None)
        repeated = [step for step in change.steps if self._is_repeated(change, step)]
        if any(step not in change.before for step in repeated):  # new keys must come in their order
            repeated = [step for step in change.steps if step in repeated or step not in change.before]
        if not repeated:
            return Division(None, change)
        for step in repeated:
            self._check_can_be_remade(change, step)
        if len(repeated) == len(change.steps) or not change.is_piecewise:
            return Division(change, None)
        return Division(*change.divided(repeated))

    def _is_repeated(self, change: Change, step: Step) -> bool:
        node, value = change.record.node, change.after.get(step, MISSING)
        held = list(leaks.held_by(value, self.known))
        stand_ins = [each for each in held if self._is_stand_in(each.value)]
        for stand_in in stand_ins:
            self._check_can_be_output(change, step, stand_in)
        if stand_ins or node.is_callers_own or (self._has_endings and self._is_conditional(change, step)):
            return True
        # Any other change to the user's own object may be another thread's.
        is_named = step in node.written or (ALL_ITEMS in node.written and not node.whole)
        if not is_named and change.record.target is node.value:
            return False
        if any(id(each.value) in self.known for each in held) or self._is_conditional(change, step):
            return True
        if change.is_read_back_at(step):
            return change.is_piecewise and (values.is_plain_value(value) or _is_empty_container(value))
        if any(values.is_array(each.value) or type(each.value) is np.ndarray for each in held):
            return True
        snapshot = self._request.snapshot
        return self._repeats_assignments and (node, step) in snapshot.assigned and (node, step) not in snapshot.counted

    def _check_can_be_remade(self, change: Change, step: Step) -> None:
        pending, seen = [change.after.get(step, MISSING)], set()
        while pending:
            value = pending.pop()
            if id(value) in self.known or id(value) in seen or values.is_constant(value):
                continue
            seen.add(id(value))
            if objects.is_ordinary(value) and (objects.is_data(value) or type(value) is tuple):
                pending += objects.contents(value).values()
            elif kinds.kind_of(value) is Kind.OPAQUE or self._is_shared_library_object(value):
                name = type(value).__name__
                self.obstacle = f"it stores a new {name} in `{change.label_at(step)}`, which only Python can make again"

    def _is_shared_library_object(self, value: object) -> bool:
        """Whether all calls would share one instance of a library's class, which the caller may go on to change."""
        if not objects.is_ordinary(value) or not objects.is_mutable(value) or type(value) is types.CellType:
            return False
        if callable(value) or kinds.is_tree_node(value) or rules.is_stateful(value):
            return False
        return not any(values.is_tracer(each.value) for each in leaks.held_by(value, self.known))

    def _is_stand_in(self, value: object) -> bool:
        return values.is_host_number(value) or (values.is_tracer(value) and id(value) not in self.known)

    def _is_conditional(self, change: Change, step: Step) -> bool:
        others = [changes.get(id(change.record.target)) for changes in self._alternatives]
        return any(other is None or (other is not change and other.differs_from(change, step)) for other in others)

    def _check_can_be_output(self, change: Change, step: Step, held: leaks.Held) -> None:
        if held.sealed_in is not None:
            self._refuse(change, step, f"it lies inside a {held.sealed_in.__name__}, which cannot be made again")
        elif values.is_tracer(held.value):
            self._check_tracer(change, step, traces.without_finished_derivatives(held.value))

    def _check_tracer(self, change: Change, step: Step, tracer: jax.Array) -> None:
        if values.is_finished_tracer(tracer):
            problem = "that array exists only inside a scan, vmap, jit, cond or checkpoint"
            self._refuse(change, step, problem, "Return it from there, and store the result.")
        elif (problem := self._request.transform.why_not_stored(tracer)) != "":
            self._refuse(change, step, problem)
        else:
            return
        errors.make_final(self.refusal)  # host steps would leave the tracer there

    def _refuse(self, change: Change, step: Step, problem: str, *remedy: str) -> None:
        self.refusal = self.refusal or leaks.refusal(change.label_at(step), problem, *remedy)
