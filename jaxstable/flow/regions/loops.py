"""Python loops: run as Python until a traced value decides whether they go on, and then rolled if that is possible."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator

from jaxstable.capture.sources import ALL_ITEMS
from jaxstable.compat import traces
from jaxstable.flow import budget, session
from jaxstable.flow.paths import NEXT
from jaxstable.flow.precautions import RollEarly, RollLoop, UnrollLoops
from jaxstable.flow.regions import branching, decisions, mismatches
from jaxstable.flow.regions.branching import Block
from jaxstable.flow.regions.choices import Choice, Ending, kinds_of
from jaxstable.flow.regions.loop import DONE, Condition, Loop
from jaxstable.flow.regions.rolling import CannotRoll, Rolling
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import Abandon, BetterOnHost, Construct, Refusal

_MAX_PEELED = 2
_MAX_RAISING = 8  # iterations that may raise, after which that counts as a traced exit
_MAX_REPLAYED = 10
_MAX_UNROLLED = 1024
_MAX_UNROLLED_OF_UNKNOWN_LENGTH = 64  # such a loop is likely never to end
_MAX_SHORT = 32  # iterations. Such a loop stays unrolled, as XLA fuses across them
_MAX_SHORT_NEST = 256  # the same for those of the loops inside it too
_GOING_ON = frozenset({"next", "continue"})


def _may_go_on(ending: Ending) -> bool:
    return not kinds_of(ending).isdisjoint(_GOING_ON)


def _settled(loop: Loop, ending: Ending) -> Ending:
    """Decide here and now how an iteration has ended."""
    return branching.resolve(loop.go_on(ending, lambda: NEXT))


def finish(construct: Construct, ending: Ending, orelse: Block | None) -> Ending:
    """The ending of the whole statement, from that of its loop."""
    handlers: branching.Handlers = {"done": lambda _: orelse() if orelse else NEXT, "break": lambda _: NEXT}
    return branching.then(construct, ending, handlers, [orelse] if orelse else [])


class _Meter:
    """Charges the budget for each iteration that Python runs."""

    def __init__(self, loop: Loop) -> None:
        self._construct = loop.construct
        self._session = session.current() if session.is_active() else None
        self._iterations = 0
        self._equations = traces.equation_count(self._session.current_path.trace) if self._session else 0
        self._at_start = self._equations, self._session.iterations if self._session else 0

    def is_most_of_trace(self) -> bool:
        return self._equations > 2 * self._at_start[0]

    def is_long(self, length: int | None, count: int) -> bool:
        """Whether unrolling the loop would make a large program, as far as `count` iterations show."""
        if self._session is None or not count or self._equations == self._at_start[0]:
            return False
        if length is None:
            return count >= _MAX_SHORT
        nested = (self._session.iterations - self._at_start[1]) // count * length
        return length > count + 2 and (length > _MAX_SHORT or nested > _MAX_SHORT_NEST)

    def note_iteration(self) -> None:
        if (current := self._session) is None:
            return
        trace, before = current.current_path.trace, self._equations
        self._equations = traces.equation_count(trace)
        self._iterations += 1
        current.iterations += self._equations > before
        current.budget.charge_iteration(self._construct, self._equations - before)
        # Inside a `grad`, the loop could only be run eagerly.
        if current.monitor.is_piece and traces.current_trace() is trace:
            budget.limit_piece(self._construct, self._iterations - 1)


class _Progress:
    """Notices a loop whose test is Python's, but which only a traced value can end."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._session = session.local.session
        self._path = self._session.path if self._session and session.is_active() else None
        self._decision_count = len(self._path.decisions) if self._path else 0
        self._raising_branches = self._session.raising_branches if self._session else 0
        self._replayed = 0
        self._tries = 0  # to roll it by choice
        self._meter = _Meter(loop)

    def note_iteration(self) -> None:
        """Each iteration may take a decision, as when a helper returns None until it succeeds.

        Replay would never find the end of that. In a `while_loop`, those decisions stay within one iteration.
        """
        self._meter.note_iteration()
        if self._path is None or len(self._path.decisions) == self._decision_count:
            return
        self._decision_count = len(self._path.decisions)
        self._replayed += 1
        construct = self._loop.construct
        if self._replayed > 1 and session.current().prefers_host:
            raise _cannot_compile(construct, self._path.decisions[-1].difference or "each iteration adds a path")
        if self._replayed == _MAX_REPLAYED and construct not in session.current().precautions.rolled:
            reason = f"each iteration of the loop at {construct.where} adds a path"
            raise Abandon(RollLoop(reason, construct, is_on=True))

    def spare_first_iteration(self) -> None:
        """After `error = inf`, only the first test is Python's. To trace again costs less than to compile it twice."""
        current, construct = self._session, self._loop.construct
        if current is None or self._path is None or self._path.parent is not None or self._loop.length is not None:
            return
        if construct not in current.precautions.rolled and current.may_trace_again and self._meter.is_most_of_trace():
            raise Abandon(
                RollLoop(f"only the first test of the loop at {construct.where} is Python's", construct, True)
            )

    def must_roll(self, count: int) -> bool:
        if self._session is None:
            return False
        if self._path is not None and self._session.precautions.rolled.get(self._loop.construct):
            return True
        guess = self._session.guesses.get(self._loop.construct)
        if self._path is not None and self._session.rolling_depth and guess is not None and not guess.is_by_choice:
            return self._loop.construct not in self._session.precautions.keeps_numbers
        # An exception on a traced condition may be the only way out.
        has_raised = self._session.raising_branches > self._raising_branches
        return self._loop.is_endless and count == _MAX_RAISING and has_raised

    def may_roll(self, count: int) -> bool:
        """Whether the loop is long, and has not yet shown that it must be unrolled."""
        current, loop = self._session, self._loop
        if current is None or self._path is None or loop.is_endless or self._tries >= _MAX_PEELED:
            return False
        if not current.may_trace_again:  # as it would have to, if the loop did not roll
            return False
        precautions = current.precautions
        if loop.construct in precautions.unrolled | precautions.keeps_numbers or loop.construct in precautions.replayed:
            return False
        is_known_long = current.rolling_depth and loop.construct in current.guesses and (loop.length or 0) > _MAX_SHORT
        is_long = (
            is_known_long or (count and loop.construct in precautions.long) or self._meter.is_long(loop.length, count)
        )
        self._tries += bool(is_long and count)
        return bool(is_long)


def _roll_by_choice(loop: Loop, count: int, outside: Scope | None) -> Ending | None:
    """None if the next iteration must be run by itself."""
    current, construct = session.current(), loop.construct
    if loop.length is None and construct not in current.precautions.long:
        raise Abandon(RollEarly(f"the loop at {construct.where} is long", construct))
    scope = Scope([*loop.reaches, loop.test, loop.body])
    if scope.snapshot.obstacle or scope.snapshot.consumable:
        return None
    current.long_loops[construct] = True
    try:
        ending = Rolling(loop, scope, True, count, outside, is_by_choice=True).run()
    except CannotRoll as error:
        if count < _MAX_PEELED:  # a variable often gets its lasting type in the first iterations
            del current.long_loops[construct]
            return None
        raise Abandon(UnrollLoops(f"at {construct.where}, {error}", frozenset([construct]))) from None
    current.long_loops[construct] = False
    return ending


def run(loop: Loop) -> Ending:
    progress, count = _Progress(loop), 0
    outside: Scope | None = None
    while True:
        progress.note_iteration()
        go = loop.test()
        if type(go) is not bool and count == 1:
            progress.spare_first_iteration()
        if type(go) is not bool or progress.must_roll(count):
            return _run_traced(loop, go, count)
        if not go:
            return DONE
        if progress.may_roll(count):
            if (rolled := _roll_by_choice(loop, count, outside)) is not None:
                return rolled
            outside = outside or Scope([*loop.reaches, loop.test, loop.body])
        ending = loop.iterate()
        stays_in_python = _GOING_ON | {"raise"} if count < _MAX_RAISING else _GOING_ON
        count += 1
        if isinstance(ending, Choice) and kinds_of(ending) <= stays_in_python:
            ending = _settled(loop, ending)
        if isinstance(ending, Choice):
            return loop.go_on(ending, lambda: _run_traced(loop, loop.test(), count))
        if not _may_go_on(ending):
            return ending


def run_unrolled(
    loop: Loop, items: Iterator[object], body: Callable[[object], Ending], may_look_ahead: Callable[[Choice], bool]
) -> Ending:
    """Iterate over Python objects. After a traced exit, each further iteration is one more branch."""
    ending: Ending = NEXT
    meter = _Meter(loop)
    for count, item in enumerate(items):
        meter.note_iteration()
        block = functools.partial(body, item)
        step = loop._replace(body=block, reaches=[*loop.reaches, block])
        if isinstance(ending, Choice):
            # After this many, Python itself is unlikely to leave the loop early.
            items_left = operator.length_hint(items) if count > _MAX_UNROLLED_OF_UNKNOWN_LENGTH else 0
            _limit_unrolling(loop.construct, count + items_left, _MAX_UNROLLED)
            ending = step.go_on(ending, block)
        else:
            ending = step.iterate()
        if isinstance(ending, Choice) and (kinds_of(ending) <= _GOING_ON | {"raise"} or not may_look_ahead(ending)):
            ending = _settled(loop, ending)
        if not _may_go_on(ending):
            return ending
    return loop.go_on(ending, lambda: DONE)


def _limit_unrolling(construct: Construct, count: int, limit: int) -> None:
    if count > limit:
        raise Refusal(
            f"{construct.where}: this loop has a traced exit, and Python needs each of more than {limit} "
            "iterations by itself. Loop over a range or an array, and use the index only with JAX arrays."
        )


def _run_traced(loop: Loop, go: Condition, count: int, peeled: int = 0, outside: Scope | None = None) -> Ending:
    """The rest of a loop, after `count` iterations and a test that gave `go`.

    The last `peeled` of those iterations were run only in the hope of rolling the rest. `outside` is from before them.
    """
    if go is False:
        return DONE
    decisions.require_own_trace()
    precautions, construct = session.current().precautions, loop.construct
    if not isinstance(go, bool):
        decisions.note_branch(go, construct.where)
    scope = Scope([*loop.reaches, loop.test, loop.body])
    if session.current().prefers_host and (label := _appended_list(scope)) is not None:
        raise _cannot_compile(construct, f"`{label}` grows")
    difference = scope.snapshot.obstacle or "Python needs the value of a number that changes in it"
    difference = precautions.replayed.get(construct, difference)
    if not scope.snapshot.obstacle and construct not in {*precautions.keeps_numbers, *precautions.replayed}:
        try:
            if construct not in precautions.keeps_objects or peeled:
                return Rolling(loop, scope, go, count, outside).run()
        except CannotRoll as error:
            difference = str(error)
            if session.current().prefers_host and isinstance(error.__cause__, mismatches.OtherSize):
                raise _cannot_compile(construct, difference) from None
        if peeled < _MAX_PEELED:
            # A variable often gets its lasting type, or its first value, in the first iteration.
            def rest() -> Ending:
                return _run_traced(loop, loop.test(), count + 1, peeled + 1, outside or scope)

            def peel() -> Ending:
                return loop.go_on(loop.body(), rest)

            return peel() if go is True else branching.branch(construct, go, [lambda: DONE, peel], scope)
    return _run_without_rolling(loop, go, scope, difference)


def _appended_list(scope: Scope) -> str | None:
    """The label of one that the code appends to, and never shortens."""
    found = (node for node in scope.snapshot.nodes if type(node.value) is list and ALL_ITEMS in node.written)
    return next((node.label for node in found if node.positions is not None), None)


def _run_without_rolling(loop: Loop, go: Condition, scope: Scope, difference: str) -> Ending:
    precautions, construct = session.current().precautions, loop.construct
    if session.current().prefers_host and construct not in precautions.keeps_numbers:
        raise _cannot_compile(construct, difference)
    if precautions.rolled.get(construct):
        raise Abandon(RollLoop(f"the loop at {construct.where} cannot be rolled", construct, is_on=False))
    if go is True:
        may_end_in_python = loop.length is not None or construct in precautions.keeps_numbers
        if may_end_in_python and not scope.snapshot.consumable:
            return _as_branches(loop, difference)
        if loop.length is not None:
            return _by_replay(loop)
    raise _cannot_compile(construct, difference)


def _as_branches(loop: Loop, difference: str) -> Ending:
    """Each iteration runs only where none before it has left the loop."""

    def again() -> Ending:
        go = loop.test()
        if type(go) is not bool:
            raise _cannot_compile(loop.construct, difference)
        return loop.body() if go else DONE

    limit = _MAX_UNROLLED_OF_UNKNOWN_LENGTH if loop.length is None else _MAX_UNROLLED
    ending = loop.body()
    for count in itertools.count():
        if not _may_go_on(ending):
            break
        _limit_unrolling(loop.construct, count, limit)
        ending = loop.go_on(ending, again)
    return ending


def _by_replay(loop: Loop) -> Ending:
    while _may_go_on(ending := branching.resolve(loop.body())):
        if not loop.test():
            return DONE
    return ending


def _cannot_compile(construct: Construct, difference: str) -> Refusal:
    between_iterations = difference.replace("on one path", "before an iteration").replace("on another", "after it")
    return (BetterOnHost if session.current().prefers_host else Refusal)(
        f"{construct.where}: a traced value decides how long this loop runs, so one iteration must serve for all, but "
        f"{between_iterations}. Keep the shapes and types of its variables fixed, for example by filling a "
        "preallocated array."
    )
