"""Rolls the rest of a Python loop into one `while_loop`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstable.capture.snapshot import Kind
from jaxstable.capture.templates import Const
from jaxstable.compat.classes import ClosedJaxpr
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, markers, session
from jaxstable.flow.lowering import devices, emit, while_program
from jaxstable.flow.lowering.columns import Column
from jaxstable.flow.paths import Exit, Outcome
from jaxstable.flow.regions import branching, choices, grouping, sketches
from jaxstable.flow.regions.choices import Ending
from jaxstable.flow.regions.grouping import Groups
from jaxstable.flow.regions.loop import DONE, Condition, Loop
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.mismatches import Mismatch
from jaxstable.flow.regions.region import Region
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import DeadEnd
from jaxstable.programs import jaxprs

_MAX_ROUNDS = 12
_MAX_IMPLIED_BOUND = 100_000  # a longer scan would cost too much memory to be a silent default


class CannotRoll(Exception):
    """No one iteration can serve for all. The text says why."""


class _StepEnd(NamedTuple):
    """How an iteration ended, if not by `return` or `raise`. As a plain tuple, it is the value of a "step" exit."""

    go: Condition
    broke: Condition

    @classmethod
    def of(cls, outcome: Outcome) -> "_StepEnd":
        return cls(*map(sketches.original_of, sketches.parts_of(outcome.value).values()))


class _Stable(NamedTuple):
    """An iteration after which the carry has the structure and types that it had before."""

    groups: Groups  # the first merge is the carry, and the others are ways of leaving the loop
    columns: list[Column]
    may_fail: bool


class Rolling:
    """Finds the variables that a loop carries, by tracing its body in rounds until their types stop changing.

    The carry is the merge of the state before the loop with the state after each iteration that goes on. Each round
    starts from the last round's carry, with tracers for its leaves.
    """

    def __init__(self, loop: Loop, scope: Scope, go: Condition, count: int, outside: Scope | None) -> None:
        self._loop = loop
        self._scope = scope
        self._outside = outside
        self._count = count
        self._always_starts = go is True
        self._aliased = {id(node.value) for node in scope.snapshot.nodes if node.kind is Kind.ALIAS}
        self._before = Outcome("step", Const((jnp.asarray(go), False)), {})
        # Both stand for the state before the loop. They differ in both flags, which so become the first two leaves.
        self._seeds = [self._before, Outcome("step", Const((False, True)), {})]
        self._carry: Merge | None = None
        self._carry_columns: list[Column] = []
        self._stable: _Stable | None = None

    def run(self) -> Ending:
        session.current().tracing_numbers[self._loop.construct] = True
        for _ in range(_MAX_ROUNDS):
            initial = [column.convert(column.values[self._before]) for column in self._carry_columns]
            step = jaxprs.trace(self._round, *initial)
            if self._stable is not None:
                return self._emit(step, initial, self._stable)
        raise CannotRoll("the types of its variables keep changing")

    def _is_owned(self, value: object) -> bool:
        """An object that a peeled iteration made, and that has one name, may be replaced by a copy."""
        return self._outside is not None and id(value) not in self._outside.known and id(value) not in self._aliased

    def _iteration(self, carry: Merge | None, carried: Sequence[jax.Array]) -> Ending:
        loop = self._loop
        if carry is not None:
            carry.realize(carried)

        def test_again(_: object) -> Exit:
            return Exit("step", (loop.test(), False))

        handlers: branching.Handlers = {
            "break": lambda _: Exit("step", (False, True)),
            "next": test_again,
            "continue": test_again,
        }
        return branching.then(loop.construct, loop.body(), handlers, [*loop.reaches, loop.test])

    def _round(self, *carried: jax.Array) -> list[jax.Array]:
        """Once the carry is stable, the outputs are a flat `LoopState`. Until then there are none."""
        previous, previous_columns = self._carry, self._carry_columns
        region = Region(self._loop.construct, self._scope, lambda: self._iteration(previous, carried))
        groups = self._group(region, region.explore(), carried)
        self._carry = groups.merges[0]
        self._carry_columns = self._carry.columns()
        if previous is None or previous.outline() != self._carry.outline():
            return []
        previous_axes = [column.axes for column in previous_columns]
        self._set_axes([axes | column.axes for axes, column in zip(previous_axes, self._carry_columns)])
        if self._axes() != previous_axes:
            return []

        columns = groups.columns()
        columns[groups.first_leaves] = self._carry_columns
        outputs, code = emit.join(region.paths, columns)
        # A branch that varies across devices marks all its results so, and the carry must follow.
        self._set_axes([jaxprs.varying_axes(output) for output in outputs[groups.first_leaves]])
        if self._axes() != previous_axes:
            return []
        self._stable = _Stable(groups, columns, may_fail=code is not None)
        return _loop_state(region, groups, outputs, jnp.int32(0) if code is None else code)

    def _axes(self) -> list[frozenset]:
        return [column.axes for column in self._carry_columns]

    def _set_axes(self, axes: list[frozenset]) -> None:
        self._carry_columns = [column._replace(axes=each) for column, each in zip(self._carry_columns, axes)]

    def _group(self, region: Region, outcomes: list[Outcome], carried: Sequence[jax.Array]) -> Groups:
        going_on = [outcome for outcome in outcomes if outcome.kind == "step" and _StepEnd.of(outcome).go is not False]
        merge = region.merger(carried, self._is_owned)
        try:
            carry = merge([*self._seeds, *going_on])
        except Mismatch as mismatch:
            raise CannotRoll(str(mismatch)) from None
        return grouping.group([outcome for outcome in outcomes if outcome not in going_on], merge, first=carry)

    def _bound(self) -> int | None:
        """On the iterations that are left. With one, the loop can be differentiated in reverse mode."""
        limit, length = session.current().max_iterations, self._loop.length
        if limit is None and (length is None or length > _MAX_IMPLIED_BOUND):
            return None
        return max(min(bound for bound in (limit, length) if bound is not None) - self._count, 0)

    def _emit(self, step: ClosedJaxpr, initial: list[jax.Array], stable: _Stable) -> Ending:
        current, loop, groups = session.current(), self._loop, stable.groups
        outputs = [column.convert(None) for column in stable.columns]
        outputs[groups.first_leaves] = initial
        bound = self._bound()
        current.has_unbounded_loop |= bound is None
        first = while_program.LoopState(go=initial[0], code=failures.as_array(0), outputs=outputs)
        last = while_program.run_loop(step, first, groups.first_leaves, bound, loop.construct.where)
        if stable.may_fail or devices.collectives(step.eqns, devices.untyped_axes()):
            markers.abort_p.bind(last.code)
        limit = current.max_iterations
        if limit is not None and (loop.length is None or limit < loop.length):
            message = f"{loop.construct.where}: this loop ran past max_iterations={limit}. Raise max_iterations."
            failures.abort_if(last.go, ControlFlowError(message))
        ending = choices.conclude(loop.construct, self._scope, groups, last.outputs)
        return branching.then(loop.construct, ending, {"step": lambda end: self._after(_StepEnd(*end), groups)})

    def _traced_ends(self, merge: Merge) -> list[_StepEnd]:
        return [_StepEnd.of(outcome) for outcome in merge.outcomes if outcome not in self._seeds]

    def _after(self, flags: _StepEnd, groups: Groups) -> Ending:
        """How the loop has ended, from the flags of its last iteration."""
        carry_can_end = not self._always_starts or any(
            each.go is not True for each in self._traced_ends(groups.merges[0])
        )
        if not carry_can_end and flags.go is not False:  # it is left only by `return`, `raise` or another type
            raise DeadEnd
        steps = [each for merge in groups.merges if merge.kind == "step" for each in self._traced_ends(merge)]
        broke = flags.broke if any(each.broke is not False for each in steps) else False
        if type(broke) is bool:
            return Exit("break") if broke else DONE
        if not self._loop.has_else:  # and then it makes no difference
            return DONE
        return branching.branch(self._loop.construct, broke, [lambda: DONE, lambda: Exit("break")])


def _loop_state(region: Region, groups: Groups, outputs: list[jax.Array], code: jax.Array) -> list[jax.Array]:
    go = outputs[groups.first_leaves][0]
    # Where a collective keeps the devices in step, one device's failure must stop them all.
    eqns = [eqn for path in region.paths for eqn in path.jaxpr.eqns]
    if found := devices.collectives(eqns, jaxprs.varying_axes(code) - jaxprs.varying_axes(go)):
        code = devices.earliest_failure(code, found.axes)
    go &= code == 0
    if groups.has_index:  # where the iteration ended in another way, the carry's columns mean nothing
        go &= outputs[0] == 0
    return [go, code, *outputs]
