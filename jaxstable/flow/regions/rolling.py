"""Rolls the rest of a Python loop into one `while_loop`, or if its length is known into one `scan`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstable.capture.sources import Source
from jaxstable.capture.templates import Const
from jaxstable.compat.classes import ClosedJaxpr
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, markers, session
from jaxstable.flow.lowering import devices, emit, while_program
from jaxstable.flow.lowering.columns import Column
from jaxstable.flow.paths import Exit, Outcome
from jaxstable.flow.regions import branching, choices, forecast, grouping, sketches, windows
from jaxstable.flow.regions.appends import Appends
from jaxstable.flow.regions.choices import Ending
from jaxstable.flow.regions.counters import Assumption, Counters
from jaxstable.flow.regions.forecast import Forecast
from jaxstable.flow.regions.grouping import Groups
from jaxstable.flow.regions.loop import DONE, Condition, Loop
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.mismatches import Mismatch
from jaxstable.flow.regions.region import Region
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import DeadEnd
from jaxstable.programs import jaxprs

_MAX_ROUNDS = 16
_ROUNDS_OF_A_WINDOW = 4  # in each of which the carry has changed, after which its windows are filled at once
_GO_AND_CODE = 2  # the outputs of an iteration that come before its carry
_MAX_IMPLIED_BOUND = 100_000  # a longer scan would cost too much memory to be a silent default


class CannotRoll(Exception):
    """No one iteration can serve for all. The text says why."""


class Guess(NamedTuple):
    """What a loop has carried once. An inner loop starts from that, so each level does not multiply the rounds."""

    written: frozenset[Source]
    varying: frozenset[str]
    counters: Mapping[str, Assumption]
    is_by_choice: bool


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
    appends: Appends | None


class Rolling:
    """Finds the variables that a loop carries, by tracing its body in rounds until their types stop changing.

    The carry is the merge of the state before the loop with the state after each iteration that goes on. Each round
    starts from the last round's carry, with tracers for its leaves.

    A loop that `is_by_choice` is rolled only because it is long. It must then do all that it would have done unrolled.
    """

    def __init__(
        self, loop: Loop, scope: Scope, go: Condition, count: int, outside: Scope | None, is_by_choice: bool = False
    ) -> None:
        self._loop = loop
        self._scope = scope
        self._outside = outside
        self._count = count
        self._always_starts = go is True
        self._is_by_choice = is_by_choice
        self._before = Outcome("step", Const((jnp.asarray(go), False)), {})
        # Both stand for the state before the loop. They differ in both flags, which so become the first two leaves.
        self._seeds = [self._before, Outcome("step", Const((False, True)), {})]
        self._guess = session.current().guesses.get(loop.construct)
        self._counters = Counters(self._bound(), self._before, self._guess.counters if self._guess else {})
        self._appends_what_it_carries = False  # so that a later iteration could change an item that is already stacked
        self._changes = 0  # rounds that have changed the structure of the carry
        self._carry: Merge | None = None
        self._carry_columns: list[Column] = []
        self._stable: _Stable | None = None

    def run(self) -> Ending:
        current = session.current()
        current.tracing_numbers[self._loop.construct] = True
        if self._guess is not None and current.rolling_depth:
            self._start_from(self._guess)
        for _ in range(_MAX_ROUNDS):
            initial = [column.convert(column.values.get(self._before)) for column in self._carry_columns]
            current.rolling_depth += 1
            try:
                step = jaxprs.trace(lambda *carried: self._round(*carried), *initial)  # which JAX has not cached
            finally:
                current.rolling_depth -= 1
            if self._stable is not None:
                return self._emit(step, initial, self._stable)
        raise CannotRoll("the types of its variables keep changing")

    def _start_from(self, guess: Guess) -> None:
        records = [record for record in self._scope.journal.records if record.node.source in guess.written]
        writes = {id(record.target): (record, sketches.as_constants(record.read())) for record in records}
        seeds = [*self._seeds, Outcome("step", self._before.value, writes)]
        with contextlib.suppress(Mismatch):
            self._carry = Merge(self._loop.construct, seeds, lambda _: False, self._is_owned, will_vary=guess.varying)
            self._carry_columns = self._carry.columns()

    def _is_owned(self, value: object) -> bool:
        """An object that a peeled iteration made, and that has one name, may be replaced by a copy."""
        if self._outside is None or self._appends_what_it_carries:
            return False
        return id(value) not in self._outside.names and self._scope.names[id(value)] <= 1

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
        """Once the carry is stable, the outputs are a flat `LoopState`, and then the appended items."""
        current, previous, previous_columns = session.current(), self._carry, self._carry_columns
        if previous is not None:
            self._counters.assume(previous, self._seeds)
        checks_before = current.inexact_checks
        region = Region(self._loop.construct, self._scope, lambda: self._iteration(previous, carried))
        outcomes, merge = region.explore(), region.merger(carried, self._is_owned)
        try:
            appends = Appends.take_from(outcomes, merge) if self._is_by_choice else None
            if appends is not None and appends.is_shared and not self._appends_what_it_carries:
                self._appends_what_it_carries, previous = True, None  # whose objects were not watched
            groups = self._group(outcomes, merge)
        except Mismatch as mismatch:
            raise CannotRoll(str(mismatch)) from mismatch
        self._carry = groups.merges[0]
        self._carry_columns = self._carry.columns()
        if previous is None or previous.outline() != self._carry.outline():
            self._note_change(merge)
            return []
        previous_axes = [column.axes for column in previous_columns]
        self._set_axes([axes | column.axes for axes, column in zip(previous_axes, self._carry_columns)])
        if not self._counters.hold_in(self._carry, self._seeds) or self._axes() != previous_axes:
            return []

        if self._is_by_choice and current.inexact_checks > checks_before:
            raise CannotRoll("its numbers may need more than 64 bits")
        columns = groups.columns()
        columns[groups.first_leaves] = self._carry_columns
        outputs, code = emit.join(region.paths, columns + (appends.columns() if appends else []))
        # A branch that varies across devices marks all its results so, and the carry must follow.
        self._set_axes([jaxprs.varying_axes(output) for output in outputs[groups.first_leaves]])
        if self._axes() != previous_axes:
            return []
        self._stable = _Stable(groups, columns, code is not None, appends)
        return _loop_state(region, groups, outputs, jnp.int32(0) if code is None else code)

    def _note_change(self, merge: Callable[[Sequence[Outcome]], Merge]) -> None:
        assert self._carry is not None
        self._changes += 1
        if self._changes == _ROUNDS_OF_A_WINDOW:
            with contextlib.suppress(Mismatch):
                self._carry = merge([*self._carry.outcomes, windows.filled(self._carry.outcomes[-1])])
                self._carry_columns = self._carry.columns()

    def _axes(self) -> list[frozenset]:
        return [column.axes for column in self._carry_columns]

    def _set_axes(self, axes: list[frozenset]) -> None:
        self._carry_columns = [column._replace(axes=each) for column, each in zip(self._carry_columns, axes)]

    def _group(self, outcomes: list[Outcome], merge: Callable[[Sequence[Outcome]], Merge]) -> Groups:
        going_on = [outcome for outcome in outcomes if outcome.kind == "step" and _StepEnd.of(outcome).go is not False]
        carry = merge([*self._seeds, *going_on])
        return grouping.group([outcome for outcome in outcomes if outcome not in going_on], merge, first=carry)

    def _forecast(self, step: ClosedJaxpr, stable: _Stable) -> Forecast | None:
        """None for a `for` that may be left early, which needs a `while_loop`."""
        carry, length, appends = stable.groups.merges[0], self._loop.length, stable.appends
        count, found = None if length is None else length - self._count, None
        if not stable.groups.has_index and all(each.broke is False for each in self._traced_ends(carry)):
            numbers = carry.leaves.python_numbers()
            first = [each.values[self._before] if n in numbers else None for n, each in enumerate(self._carry_columns)]
            found = forecast.of(step, first, _GO_AND_CODE, count)
        if found is None and (appends is not None or count is None or count > _MAX_IMPLIED_BOUND):
            raise CannotRoll("its length is not known")
        if found and appends and len(appends.ways) > 1 and len(stable.columns) not in found.each:
            raise CannotRoll("a traced value decides which iterations append")
        return found

    def _bound(self) -> int | None:
        """On the iterations that are left. With one, the loop can be differentiated in reverse mode."""
        limit, length = self._limit(), self._loop.length
        if limit is None and (length is None or length > _MAX_IMPLIED_BOUND):
            return None
        return max(min(bound for bound in (limit, length) if bound is not None) - self._count, 0)

    def _limit(self) -> int | None:
        return None if self._is_by_choice else session.current().max_iterations

    def _emit(self, step: ClosedJaxpr, initial: list[jax.Array], stable: _Stable) -> Ending:
        current, loop, groups = session.current(), self._loop, stable.groups
        carry, found = groups.merges[0], self._forecast(step, stable) if self._is_by_choice else None
        written = frozenset(record.node.source for record in carry.records)
        current.guesses[loop.construct] = Guess(
            written, frozenset(carry.varying), self._counters.by_label, self._is_by_choice
        )
        self._counters.conclude(groups.merges)
        for form, _ in carry.leaves.numbers if self._always_starts and self._bound() != 0 else ():
            left = [position for position, seen in enumerate(form.seen) if seen.keys() - self._seeds]
            form.only_case = left[0] if len(left) == 1 else None
        outputs = [column.convert(None) for column in stable.columns]
        outputs[groups.first_leaves] = initial
        first = while_program.LoopState(go=initial[0], code=failures.as_array(0), outputs=outputs)
        if found is not None:
            return self._emit_scan(step, first, stable, found)
        bound, limit = self._bound(), self._limit()
        current.has_unbounded_loop |= bound is None
        last = while_program.run_loop(step, first, groups.first_leaves, bound, loop.construct.where)
        if stable.may_fail or devices.collectives(step.eqns, devices.untyped_axes()):
            markers.abort_p.bind(last.code)
        if limit is not None and (loop.length is None or limit < loop.length):
            message = f"{loop.construct.where}: this loop ran past max_iterations={limit}. Raise max_iterations."
            failures.abort_if(last.go, ControlFlowError(message))
        ending = choices.conclude(loop.construct, self._scope, groups, last.outputs)
        return branching.then(loop.construct, ending, {"step": lambda end: self._after(_StepEnd(*end), groups)})

    def _emit_scan(self, step: ClosedJaxpr, first: while_program.LoopState, stable: _Stable, found: Forecast) -> Ending:
        last, stacks = while_program.run_scan(step, first, found.iterations, stable.may_fail)
        if stable.may_fail:
            markers.abort_p.bind(last.code)
        (carry,) = stable.groups.merges
        for position, form in carry.leaves.python_numbers().items():
            form.value = found.last.get(position, form.value)
        carry.realize(last.outputs)
        if stable.appends is not None:
            known = {position - len(stable.columns): each for position, each in found.each.items()}
            stable.appends.make(stacks, known, found.iterations)
        return DONE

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
