"""What happens when a variable changes after JAX would have frozen it.

The call gets the new value, and the user is told. Where that turns out to make no difference, the variable is soon left
frozen after all, so that it costs no more traces.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxstable import origins
from jaxstable.cache import functions
from jaxstable.cache.entry import Invocation
from jaxstable.cache.runner import Runner
from jaxstable.capture.calls import Call, Keywords
from jaxstable.capture.snapshot import released
from jaxstable.capture.sources import Source
from jaxstable.diagnostics.watch import recorder
from jaxstable.guards.explanation import Difference
from jaxstable.switch import inner
from jaxstable.switch.inner import Suspect
from jaxstable.switch.known import Known, OwnProgram
from jaxstable.switch.prepared import Prepared
from jaxstable.switch.reading import Reading, Unreadable
from jaxstable.switch.sharing import SharingRunner
from jaxstable.switch.state import State, Watch, is_within

_MAX_NEEDLESS_TRACES = 3  # for numbers that keep changing, whose value Python needs though the program does not
_MAX_REPORTED = 5  # of the variables that change at once, as all the weights of a model do
_Changes = Mapping[Source, Difference]


@released()
def first_trace(runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence[object]) -> Prepared | None:
    """For a call that JAX would trace too. None if only JAX can run it."""
    read = runner.read(call)
    if isinstance(read, Unreadable):
        code, _ = functions.identify(call.fun)
        if code is not None and not origins.is_library_file(code.co_filename):
            _note_unwatched(runner, read.reason)
        return runner.trace(call, plain, leaves, None)
    suspects = [] if runner.has_gone_stale else inner.suspects(read.snapshot)
    prepared = (
        _despite(suspects, runner, call, plain, leaves, read) if suspects else runner.trace(call, plain, leaves, read)
    )
    inner.remember(read.snapshot)
    return prepared


def _despite(
    suspects: Sequence[Suspect], runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence, read: Reading
) -> Prepared | None:
    """JAX may trace such a function again by itself, as for new shapes. Only otherwise is a second trace needed."""
    with inner.noting_what_runs() as codes:
        as_in_jax = runner.trace(call, plain, leaves, None)
    frozen = [suspect for suspect in suspects if suspect.function.__code__ not in codes]
    for suspect in suspects:
        if suspect not in frozen:
            inner.watch_again(suspect.function)
    if as_in_jax is None or not frozen:
        return runner.trace(call, plain, leaves, read)  # which JAX has in its cache now
    runner.has_gone_stale, prepared = True, None
    with contextlib.suppress(Exception):  # as when a variable has been deleted
        prepared = runner.trace(call, plain, leaves, read)
    if prepared is not None and not as_in_jax.computes_as(prepared.recipe.program, prepared.captured):
        for suspect in frozen:
            _report(runner, suspect.changes)
        return prepared
    runner.has_gone_stale = False
    for suspect in frozen:
        inner.stop_watching(suspect.function)
        _note_unwatched(runner, _no_longer_checked(suspect.changes))
    return prepared or as_in_jax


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
        return old.follow(read.state, changes) if changes else _unwatched(runner, old, "")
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
    watch = new.recipe.watch
    assert old.watch is not None and watch is not None
    changes = {} if watch.state is old.watch.state else dict(_changes_since(old.watch, watch.state))
    before = dict(zip(old.watch.arrays, old.arrays))
    for source, array in zip(watch.arrays, new.arrays):
        if source in before and array is before[source]:
            changes.pop(source, None)
        elif source in before:
            changes[source] = Difference(watch.state.facts[source].label, "another array")
    return changes


def _after_trace(runner: SharingRunner, old: Known, new: OwnProgram, changes: _Changes) -> Known:
    assert old.prepared is not None and old.watch is not None
    is_news = not changes or not all(map(runner.function.has_warned_of, changes))
    if not is_news or not old.prepared.computes_as(new.program, new.prepared.captured):
        _report(runner, changes or {Source(): Difference("something that it reads", "it is not known what")})
        return new
    if not changes:
        return _unwatched(runner, old, "something that it reads changes, to no effect")
    new.harmless = old.harmless.union(changes)
    is_free = new.watch is not None and new.watch.state is old.watch.state  # it has taken no trace
    if new.watch is not None and not is_free and (again := old.harmless.intersection(changes)):
        _note_unwatched(runner, _no_longer_checked({source: changes[source] for source in again}))
        arrays = dict(zip(new.watch.arrays, new.arrays))
        new.watch = Watch.of(new.watch.state, {*new.watch.ignored, *old.watch.ignored, *again}, new.watch.arrays)
        new.arrays = [arrays[source] for source in new.watch.arrays]
    return new


def _following(runner: SharingRunner, old: Known, call: Call, read: Reading, changes: _Changes) -> "Following | None":
    """Where only numbers and arrays have changed. They will do so again, and need not cost a trace each time."""
    assert old.prepared is not None
    if not (changes and old.prepared.recipe.is_pure and read.is_pure and read.state.numeric.issuperset(changes)):
        return None
    if (stable := runner.transform.stable_runner(call.fun)) is None:
        return None
    return Following(runner, stable, old).follow(read.state, changes)


class Following(Known):
    """Leaves some variables to `stable_jit`, which makes them inputs. It watches the others only to report them."""

    prepared: Prepared

    def __init__(self, runner: SharingRunner, stable: Runner, frozen: Known) -> None:
        super().__init__(frozen.prepared)
        self._runner, self._stable = runner, stable
        self._frozen = frozen  # runs the call for as long as the changes make no difference
        self._unreported: _Changes | None = {}  # the latest changes. None once any have made a difference
        self._traces_left = _MAX_NEEDLESS_TRACES

    def follow(self, state: State, changes: _Changes) -> "Following":
        assert self.watch is not None
        self._stable.expect_to_vary(changes)
        self.watch, self.arrays = Watch.of(state, {*self.watch.ignored, *changes}), ()
        if self._unreported is None:
            _report(self._runner, changes)
        else:
            self._unreported = changes
        return self

    def run(self, fun: object, plain: Callable, args: tuple, kwargs: Keywords, leaves: Sequence[object]) -> Any:
        if self._traces_left and (self._unreported is None or self._makes_a_difference(Call(fun, args, kwargs))):
            try:
                return self._stable.call(fun, *args, **kwargs)
            except Exception:
                if self._prepare(Call(fun, args, kwargs)) is not None:
                    raise  # it is the program's error, and not the trace's
        return self._frozen.run(fun, plain, args, kwargs, leaves)

    def _prepare(self, call: Call) -> Invocation | None:
        try:
            return self._stable.prepare(call)
        except Exception as error:
            self._give_up(f"a new trace raised {error!r:.80}")
            return None

    def _makes_a_difference(self, call: Call) -> bool:
        assert self._unreported is not None
        counts = self._stable.function.counts
        traces_before = counts.found_programs + counts.new_programs
        if (invocation := self._prepare(call)) is None:
            return False
        program = invocation.entry.program
        if not self.prepared.computes_as(program, invocation.operands[program.signature.argument_count :]):
            changes, self._unreported = self._unreported, None
            _report(self._runner, changes)
            return True
        self._traces_left -= counts.found_programs + counts.new_programs != traces_before
        if not self._traces_left:
            self._give_up(_no_longer_checked(self._unreported))
        return False

    def _give_up(self, reason: str) -> None:
        self._traces_left, self.watch = 0, None
        _note_unwatched(self._runner, reason)


def _no_longer_checked(changes: _Changes) -> str:
    return f"{_listed(changes)} made no difference at first, and is no longer checked"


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
