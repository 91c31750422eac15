"""Python loops: run as Python until a traced value decides whether they go on, then as one `while_loop`."""

import dataclasses
import gc
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstable import jaxprs, origins
from jaxstable.capture import objects, values
from jaxstable.capture.graph import Kind
from jaxstable.errors import ControlFlowError
from jaxstable.flow import devices, emit, failures, merge, paths, regions, session, while_program
from jaxstable.flow.merge import Merge, Mismatch, Outcome
from jaxstable.flow.paths import NEXT, Choice, Exit, Exploration, Scope
from jaxstable.flow.regions import Result
from jaxstable.flow.session import DeadEnd, Refusal, Restart, Site

_MAX_ROUNDS = 12
_MAX_PEELED = 2
_MAX_RAISING = 8  # iterations that may raise, after which that counts as a traced exit
_MAX_REPLAYED = 10
_MAX_UNROLLED = 1024
_MAX_IMPLIED_BOUND = 100_000  # a longer scan would cost too much memory to be a silent default
_DICT_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
_DONE = Exit("done")  # the test failed, so `else` runs


class CannotRoll(Exception):
    pass


@dataclasses.dataclass
class Loop:
    site: Site
    test: Callable[[], Any]  # gives a bool, or a traced one
    body: Callable[[], Result]
    reaches: Sequence[Any]  # the user's code that `test` and `body` call
    length: int | None = None  # the most iterations that there can be, if Python knows
    isolates_body: bool = False  # it can be left from inside a `try` or `with`
    has_else: bool = False
    is_endless: bool = False  # its test always holds

    def iterate(self) -> Result:
        if self.isolates_body and session.is_active():
            return regions.isolate(self.site, self.body, Scope(self.reaches))
        return self.body()

    def go_on(self, result: Result, rest: Callable[[], Result]) -> Result:
        handlers = dict.fromkeys(("next", "continue"), lambda _: rest())
        return regions.then(self.site, result, handlers, self.reaches)


def _goes_on(result: Result) -> bool:
    kinds = [option.merge.kind for option in result.options] if type(result) is Choice else [result.kind]  # type: ignore[union-attr]
    return "next" in kinds or "continue" in kinds


def _only_goes_on(result: Choice, or_raises: bool = True) -> bool:
    kinds = ("next", "continue", "raise") if or_raises else ("next", "continue")
    return all(option.merge.kind in kinds for option in result.options)


def finish(site: Site, result: Result, orelse: Callable[[], Result] | None) -> Result:
    handlers = {"done": lambda _: orelse() if orelse else NEXT, "break": lambda _: NEXT}
    return regions.then(site, result, handlers, [orelse] if orelse else [])


class _Replays:
    """Notices a loop whose iterations each take a decision, as when a helper returns None until it succeeds.

    Replay would never find the end of it. In a `while_loop`, those decisions stay within one iteration.
    """

    def __init__(self, site: Site) -> None:
        self._site, self._session = site, session.current() if session.is_active() else None
        self._decisions = len(self._session.path.decisions) if self._session else 0
        self._iterations = 0
        self.must_roll = self._session is not None and self._session.plan.rolled.get(site, False)

    def note_iteration(self) -> None:
        if self._session is None or len(self._session.path.decisions) == self._decisions:
            return
        self._decisions, self._iterations = len(self._session.path.decisions), self._iterations + 1
        if self._iterations == _MAX_REPLAYED and self._site not in self._session.plan.rolled:
            self._session.plan.rolled[self._site] = True
            raise Restart


def run(loop: Loop) -> Result:
    current = session.local.session
    aborts, replays = current.aborts if current else 0, _Replays(loop.site)
    for count in itertools.count():
        replays.note_iteration()
        go = loop.test()
        # An exception on a traced condition may be the only way out.
        may_be_left = loop.is_endless and count == _MAX_RAISING and current is not None and current.aborts > aborts
        if type(go) is not bool or may_be_left or replays.must_roll:
            return _traced(loop, go, count)
        if not go:
            return _DONE
        result = loop.iterate()
        if type(result) is Choice and _only_goes_on(result, count < _MAX_RAISING):
            result = regions.resolve(loop.go_on(result, lambda: NEXT))
        if type(result) is Choice:
            return loop.go_on(result, lambda: _traced(loop, loop.test(), count + 1))
        if not _goes_on(result):
            return result
    raise AssertionError("unreachable")


def run_unrolled(
    loop: Loop, items: Iterator[Any], body: Callable[[Any], Result], may_look_ahead: Callable[[Choice], bool]
) -> Result:
    """Iterate over Python objects. After a traced exit, each further iteration is one more branch."""
    result: Result = NEXT
    for count, item in enumerate(items):
        step = dataclasses.replace(loop, body=lambda item=item: body(item))  # type: ignore[misc]
        step.reaches = [*loop.reaches, step.body]
        if type(result) is Choice:
            _check_unrolled(loop.site, count)
            result = step.go_on(result, step.body)
        else:
            result = step.iterate()
        if type(result) is Choice and (_only_goes_on(result) or not may_look_ahead(result)):
            result = regions.resolve(loop.go_on(result, lambda: NEXT))
        if not _goes_on(result):
            return result
    return loop.go_on(result, lambda: _DONE)


def can_look_ahead(sources: Sequence[Any], pending: Choice) -> bool:
    """Whether the next item of these can be taken before it is settled how the last iteration ended."""
    written = {id(record.target) for option in pending.options for record, _ in option.merge.writes}
    for source in sources:
        source = gc.get_referents(source)[0] if isinstance(source, _DICT_VIEWS) else source
        method = objects.class_attribute(type(source), "__iter__")
        runs_users_code = method is values.MISSING or (
            type(method) is types.FunctionType and not origins.is_library_function(method)
        )
        if isinstance(source, Iterator) or id(source) in written or runs_users_code:
            return False
    return True


def _check_unrolled(site: Site, count: int) -> None:
    if count > _MAX_UNROLLED:
        raise Refusal(
            f"{site.where}: this loop has a traced exit, and Python needs each of more than {_MAX_UNROLLED} "
            "iterations by itself. Loop over a range or an array, and use the index only with JAX arrays."
        )


def _traced(loop: Loop, go: Any, count: int, peeled: int = 0, outside: Scope | None = None) -> Result:
    """The rest of a loop, after `count` iterations and a test that gave `go`."""
    if go is False:
        return _DONE
    paths.require_own_trace()
    plan, site = session.current().plan, loop.site
    scope = Scope([*loop.reaches, loop.test, loop.body])
    difference = scope.snapshot.obstacle or "Python needs the value of a number that changes in it"
    if not scope.snapshot.obstacle and site not in plan.keeps_numbers:
        try:
            if site not in plan.keeps_objects or peeled:
                return _Rolling(loop, scope, go, count, outside).run()
        except CannotRoll as error:
            difference = str(error)
        if peeled < _MAX_PEELED:
            # A variable often gets its lasting type, or its first value, in the first iteration.
            def once() -> Result:
                return loop.go_on(
                    loop.body(), lambda: _traced(loop, loop.test(), count + 1, peeled + 1, outside or scope)
                )

            return once() if go is True else regions.branch(site, go, [lambda: _DONE, once], scope)
    if plan.rolled.get(site):
        plan.rolled[site] = False
        raise Restart
    if go is True and (loop.length is not None or site in plan.keeps_numbers) and not scope.snapshot.consumable:
        return _guarded_iterations(loop, difference)
    if go is True and loop.length is not None:
        return _replayed_iterations(loop)
    raise _cannot_compile(site, difference)


def _cannot_compile(site: Site, difference: str) -> Refusal:
    return Refusal(
        f"{site.where}: a traced value decides how long this loop runs, so one iteration must serve for all, but "
        f"{difference.replace('on one path', 'before an iteration').replace('on another', 'after it')}. "
        "Keep the shapes and types of its variables fixed, for example by filling a preallocated array."
    )


def _guarded_iterations(loop: Loop, difference: str) -> Result:
    def again() -> Result:
        go = loop.test()
        if type(go) is not bool:
            raise _cannot_compile(loop.site, difference)
        return loop.body() if go else _DONE

    result = loop.body()
    for count in itertools.count():
        if not _goes_on(result):
            break
        _check_unrolled(loop.site, count if loop.length is not None else count * 16)
        result = loop.go_on(result, again)
    return result


def _replayed_iterations(loop: Loop) -> Result:
    while _goes_on(result := regions.resolve(loop.body())):
        if not loop.test():
            return _DONE
    return result


class _Rolling:
    """Finds the variables that a loop carries by tracing its body until their types stop changing."""

    def __init__(self, loop: Loop, scope: Scope, go: Any, count: int, outside: Scope | None) -> None:
        self._loop, self._scope, self._count, self._starts = loop, scope, count, go is True
        # An object that a peeled iteration made, and that has one name, may be replaced by a copy.
        shared = {id(node.value) for node in scope.snapshot.nodes if node.kind is Kind.ALIAS}
        self._owned = lambda value: outside is not None and id(value) not in outside.known and id(value) not in shared
        # The value of a step is whether to go on, and whether `break` ended the loop.
        self._start = Outcome("step", (jnp.asarray(go), False), {})
        self._carry: Merge | None = None
        self._columns: list[emit.Column] = []

    def run(self) -> Result:
        session.current().number_sites[self._loop.site] = True
        for _ in range(_MAX_ROUNDS):
            inputs = [emit.as_column(column.sources[id(self._start)], column) for column in self._columns]
            step = jaxprs.trace(self._round, *inputs)
            if self._is_stable:
                return self._emit(step, inputs)
        raise CannotRoll("the types of its variables keep changing")

    def _round(self, *carried: Any) -> list[Any]:
        loop, previous = self._loop, self._carry

        def step() -> Result:
            if previous is not None:
                previous.realize(carried)
            ends = {"break": lambda _: Exit("step", (False, True))}
            again = dict.fromkeys(("next", "continue"), lambda _: Exit("step", (loop.test(), False)))
            return regions.then(loop.site, loop.body(), {**ends, **again}, [*loop.reaches, loop.test])

        exploration = Exploration(loop.site, self._scope, step)
        outcomes = [outcome for path in exploration.paths for outcome in path.outcomes]
        continuing = [outcome for outcome in outcomes if outcome.kind == "step" and _may_continue(outcome)]
        merger = regions.merger(exploration, carried, owned=self._owned)
        try:
            # The second start forces slots for the two flags.
            carry = merger([self._start, self._start._replace(value=(False, True)), *continuing])
        except Mismatch as mismatch:
            raise CannotRoll(str(mismatch)) from None
        others = [outcome for outcome in outcomes if not any(outcome is each for each in continuing)]
        self._merges, self._difference = merge.group(others, merger, carry)
        self._carry = carry = self._merges[0]
        before, self._columns = self._columns, [emit.column_of(slot, carry.outcomes) for slot in carry.slots]
        self._is_stable = previous is not None and previous.signature() == carry.signature()
        if self._is_stable:
            self._columns = [new._replace(axes=new.axes | old.axes) for old, new in zip(before, self._columns)]
            self._is_stable = all(old.axes == new.axes for old, new in zip(before, self._columns))
        if not self._is_stable:
            return []
        self._all_columns = emit.columns_of(self._merges)
        offset = len(self._merges) > 1
        self._all_columns[offset : offset + len(self._columns)] = self._columns
        outputs, code = emit.Emitter(exploration.paths, self._all_columns).emit()
        self._may_fail = code is not None
        code = jnp.int32(0) if code is None else code
        outputs = self._settle_types(outputs, carried, offset)
        # Where a collective keeps the devices in step, one device's failure must stop them all.
        eqns = [eqn for path in exploration.paths for eqn in path.jaxpr.eqns]
        if found := devices.collectives(eqns, jaxprs.varying_axes(code) - jaxprs.varying_axes(outputs[offset])):
            code = devices.earliest_failure(code, found.axes)
        go = outputs[offset] & (code == 0)
        # Where the step ended in another way, the carry's columns mean nothing.
        return [go & (outputs[0] == 0) if offset else go, code, *outputs]

    def _settle_types(self, outputs: list[Any], carried: Sequence[Any], offset: int) -> list[Any]:
        """A branch that varies across devices marks all its results so, and the carry must follow."""
        axes = [jaxprs.varying_axes(output) for output in outputs[offset : offset + len(carried)]]
        self._is_stable = axes == [column.axes for column in self._columns]
        self._columns = [column._replace(axes=each) for column, each in zip(self._columns, axes)]
        return outputs

    def _emit(self, step: Any, inputs: list[Any]) -> Result:
        current, loop, offset = session.current(), self._loop, len(self._merges) > 1
        carried = slice(offset, offset + len(inputs))
        outputs = [emit.as_column(None, column) for column in self._all_columns]
        outputs[carried] = inputs
        limit, length = current.max_iterations, loop.length
        bounds = [n for n in (limit, length if limit or (length or 0) <= _MAX_IMPLIED_BOUND else None) if n is not None]
        bound = max(min(bounds) - self._count, 0) if bounds else None
        current.has_unbounded_loop |= bound is None
        first = while_program.State(inputs[0], np.int32(0), outputs)
        last = while_program.run_loop(step, first, carried, bound, loop.site.where)
        if self._may_fail or devices.collectives(step.eqns, devices.untyped_axes()):
            failures.abort_p.bind(last.code)
        if limit is not None and (length is None or limit < length):
            message = f"{loop.site.where}: this loop ran past max_iterations={limit}. Raise max_iterations."
            failures.abort_if(last.go, ControlFlowError(message))
        result = regions.conclude(loop.site, self._scope, self._merges, last.outputs, self._difference)
        steps = [o for each in self._merges if each.kind == "step" for o in each.outcomes[2 * (each is self._carry) :]]
        can_break = any(_broke(outcome) is not False for outcome in steps)
        carry_can_end = not self._starts or any(_flags(o)[0] is not True for o in self._merges[0].outcomes[2:])

        def ended(flags: Any) -> Result:
            if not carry_can_end and flags[0] is not False:  # it is left only by `return`, `raise` or another type
                raise DeadEnd
            return self._how_it_ended(flags[1] if can_break else False)

        return regions.then(loop.site, result, {"step": ended})

    def _how_it_ended(self, broke: Any) -> Result:
        if not self._loop.has_else or type(broke) is bool:
            return Exit("break") if broke is True else _DONE
        return regions.branch(self._loop.site, broke, [lambda: _DONE, lambda: Exit("break")])


def _flags(outcome: Outcome) -> list[Any]:
    value = outcome.value
    return list(value.parts.values()) if type(value) is merge.Made else list(value)


def _may_continue(outcome: Outcome) -> bool:
    return _flags(outcome)[0] is not False


def _broke(outcome: Outcome) -> Any:
    return _flags(outcome)[1]
