"""What happens when a variable changes after JAX would have frozen it.

The call gets the new value, and the user is told. Where that turns out to make no difference, the variable is soon left
frozen after all, so that it costs no more traces.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxstable.cache.runner import Runner
from jaxstable.capture import values
from jaxstable.capture.calls import Call, Keywords
from jaxstable.capture.snapshot import released
from jaxstable.capture.sources import Source
from jaxstable.diagnostics.watch import recorder
from jaxstable.guards.explanation import Difference
from jaxstable.programs import fingerprint
from jaxstable.programs.program import Program
from jaxstable.switch.known import Known, OwnProgram
from jaxstable.switch.reading import Reading, Unreadable
from jaxstable.switch.sharing import Prepared, SharingRunner
from jaxstable.switch.state import State, Watch, is_within

_MAX_NEEDLESS_TRACES = 3  # for numbers that keep changing, whose value Python needs though the program does not
_MAX_REPORTED = 5  # of the variables that change at once, as all the weights of a model do
_Changes = Mapping[Source, Difference]


@released()
def after_change(runner: SharingRunner, old: Known, call: Call, plain: Callable, leaves: Sequence[object]) -> Known:
    """For a call that has failed the watch of `old`. Returns what takes its place, which may be itself."""
    assert old.watch is not None and old.prepared is not None
    runner.has_gone_stale = True
    if not isinstance(old, Following) and (found := runner.find(call)) is not None:
        return _after_trace(runner, old, OwnProgram(found, leaves), _changes_between(old, found))
    read = runner.read(call)
    if isinstance(read, Unreadable):
        return _unwatched(runner, old, read.reason)
    changes = _changes_since(old.watch, read.state)
    if isinstance(old, Following):
        _report(runner, changes)
        return old.ignoring(read.state, changes) if changes else _unwatched(runner, old, "")
    if (following := _following(runner, old, call, read, changes)) is not None:
        return following
    try:
        prepared = runner.trace(call, plain, leaves, read)
    except Exception as error:  # as when the variable has been deleted
        return _unwatched(runner, old, f"a new trace raised {error!r:.80} after {_listed(changes)}")
    if prepared is None:
        return _unwatched(runner, old, f"only JAX can run it after {_listed(changes)}")
    return _after_trace(runner, old, OwnProgram(prepared, leaves), changes)


def _changes_since(watch: Watch, state: State) -> _Changes:
    changes = state.changes_since(watch.state).items()
    return {source: text for source, text in changes if not is_within(source, watch.ignored)}


def _changes_between(old: Known, new: Prepared) -> _Changes:
    """The facts of a shared state are those of the arrays that it was traced with, which may be others."""
    assert old.watch is not None and new.watch is not None
    changes = {} if new.watch.state is old.watch.state else dict(_changes_since(old.watch, new.watch.state))
    before = dict(zip(old.watch.arrays, old.arrays))
    for source, array in zip(new.watch.arrays, new.arrays):
        if source in before and array is before[source]:
            changes.pop(source, None)
        elif source in before:
            changes[source] = Difference(new.watch.state.facts[source].label, "another array")
    return changes


def _after_trace(runner: SharingRunner, old: Known, new: OwnProgram, changes: _Changes) -> Known:
    assert old.prepared is not None and old.watch is not None
    is_news = not changes or not all(map(runner.function.has_warned_of, changes))
    if not is_news or not _is_same(old.prepared, new.prepared.program, new.prepared.captured):
        _report(runner, changes or {Source(): Difference("something that it reads", "it is not known what")})
        return new
    if not changes:
        return _unwatched(runner, old, "something that it reads changes, to no effect")
    new.harmless = old.harmless.union(changes)
    is_free = new.watch is not None and new.watch.state is old.watch.state  # it has taken no trace
    if new.watch is not None and not is_free and (again := old.harmless.intersection(changes)):
        _note_unwatched(runner, f"{_listed({source: changes[source] for source in again})} made no difference")
        arrays = dict(zip(new.watch.arrays, new.arrays))
        new.watch = Watch.of(new.watch.state, {*new.watch.ignored, *old.watch.ignored, *again}, new.watch.arrays)
        new.arrays = [arrays[source] for source in new.watch.arrays]
    return new


def _is_same(old: Prepared, program: Program, captured: Sequence[Any]) -> bool:
    """Whether this program, with these operands after its arguments, computes what the old one did."""
    if not program.is_like(old.program) or len(captured) != len(old.captured):
        return False
    return all(
        new is was
        or (values.is_array(new) and not was.is_deleted() and fingerprint.digest(new) == fingerprint.digest(was))
        for new, was in zip(captured, old.captured)
    )


def _following(runner: SharingRunner, old: Known, call: Call, read: Reading, changes: _Changes) -> "Following | None":
    """Where only numbers and arrays have changed. They will do so again, and need not cost a trace each time."""
    assert old.prepared is not None
    if not (changes and old.prepared.is_pure and read.is_pure and read.state.numeric.issuperset(changes)):
        return None
    if (stable := runner.transform.stable_runner(call.fun)) is None:
        return None
    stable.expect_to_vary(changes)
    return Following(runner, stable, old, changes).ignoring(read.state, changes)


class Following(Known):
    """Leaves some variables to `stable_jit`, which makes them inputs. It watches the others only to report them."""

    prepared: Prepared

    def __init__(self, runner: SharingRunner, stable: Runner, frozen: Known, changes: _Changes) -> None:
        super().__init__(frozen.prepared)
        self._runner, self._stable = runner, stable
        self._frozen: Known | None = frozen  # which runs the call for as long as the changes make no difference
        self._changes = changes
        self._traces_left = _MAX_NEEDLESS_TRACES

    def ignoring(self, state: State, changed: Collection[Source]) -> "Following":
        assert self.watch is not None
        self.watch, self.arrays = Watch.of(state, {*self.watch.ignored, *changed}), ()
        return self

    def run(self, fun: object, plain: Callable, args: tuple, kwargs: Keywords, leaves: Sequence[object]) -> Any:
        frozen = self._frozen
        if frozen is not None and not self._makes_a_difference(Call(fun, args, kwargs)):
            return frozen.run(fun, plain, args, kwargs, leaves)
        return self._stable.call(fun, *args, **kwargs)

    def _makes_a_difference(self, call: Call) -> bool:
        if not self._traces_left:
            return False
        counts = self._stable.function.counts
        traces_before = counts.found_programs + counts.new_programs
        try:
            invocation = self._stable.prepare(call)
        except Exception as error:
            return self._give_up(f"a new trace raised {error!r:.80} after {_listed(self._changes)}")
        if invocation is None:
            return False
        program = invocation.entry.program
        if not _is_same(self.prepared, program, invocation.operands[program.signature.argument_count :]):
            _report(self._runner, self._changes)
            self._frozen = None
            return True
        self._traces_left -= counts.found_programs + counts.new_programs != traces_before
        return False if self._traces_left else self._give_up(f"{_listed(self._changes)} made no difference")

    def _give_up(self, reason: str) -> bool:
        self._traces_left, self.watch = 0, None
        _note_unwatched(self._runner, reason)
        return False


def _listed(changes: _Changes) -> str:
    return "the change of " + (
        ", ".join([f"`{each.label}`" for each in changes.values()][:_MAX_REPORTED]) or "something that it reads"
    )


def _report(runner: SharingRunner, changes: _Changes) -> None:
    function = runner.function
    for source, change in list(changes.items())[:_MAX_REPORTED]:
        recorder.note_changed_state(function.title, *change)
        function.warn_once(
            source,
            f"A variable that {function.title} reads has changed since it was traced: {change}. Plain JAX would go on "
            "using the old value, which is probably a bug, and jaxstable uses the new one. Pass it as an argument.",
        )


def _unwatched(runner: SharingRunner, known: Known, reason: str) -> Known:
    known.watch = None
    if reason:
        _note_unwatched(runner, reason)
    return known


def _note_unwatched(runner: SharingRunner, reason: str) -> None:
    recorder.note_unwatched(runner.function.title, reason)
