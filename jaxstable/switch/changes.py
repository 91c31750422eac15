"""What happens when a variable changes after JAX would have frozen it.

The call gets the new value, and the user is told. Where that turns out to make no difference, the variable is soon left
frozen after all, so that it costs no more traces.
"""

from collections.abc import Callable, Sequence

from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import released
from jaxstable.capture.sources import Source
from jaxstable.guards.explanation import Difference
from jaxstable.switch import notices
from jaxstable.switch.following import Following, following_of
from jaxstable.switch.known import Known, OwnProgram
from jaxstable.switch.notices import Changes
from jaxstable.switch.prepared import Prepared
from jaxstable.switch.reading import Unreadable
from jaxstable.switch.sharing import SharingRunner
from jaxstable.switch.state import State, Watch, is_within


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
        return old.follow(read.state, changes) if changes else _unwatched(runner, old, notices.no_longer_checked({}))
    if (following := following_of(runner, old, call, read, changes)) is not None:
        return following
    try:
        prepared = runner.trace(call, plain, leaves, read)
    except Exception as error:  # as when the variable has been deleted
        return _unwatched(runner, old, f"a new trace raised {error!r:.80} after {notices.listed(changes)}")
    if prepared is None:
        return _unwatched(runner, old, f"only JAX can run it after {notices.listed(changes)}")
    return _after_trace(runner, old, OwnProgram(prepared, leaves), changes)


def _changes_since(watch: Watch, state: State) -> Changes:
    changes = state.changes_since(watch.state).items()
    return {source: text for source, text in changes if not is_within(source, watch.ignored)}


def _changes_between(old: Known, new: Prepared) -> Changes:
    """The facts of a shared state are those of the arrays that it was traced with, which may be others."""
    watch = new.shareable.watch
    assert old.watch is not None and watch is not None
    changes = {} if watch.state is old.watch.state else dict(_changes_since(old.watch, watch.state))
    before = dict(zip(old.watch.arrays, old.arrays))
    for source, array in zip(watch.arrays, new.arrays):
        if source in before and array is before[source]:
            changes.pop(source, None)
        elif source in before:
            changes[source] = Difference(watch.state.facts[source].label, "another array")
    return changes


def _after_trace(runner: SharingRunner, old: Known, new: OwnProgram, changes: Changes) -> Known:
    assert old.prepared is not None and old.watch is not None
    if notices.are_known(runner, changes) or not old.prepared.computes_as(new.program, new.prepared.captured):
        notices.changed(runner, changes or {Source(): Difference("something that it reads", "it is not known what")})
        return new
    if not changes:
        return _unwatched(runner, old, notices.no_longer_checked(changes))
    new.harmless = old.harmless.union(changes)
    is_free = new.watch is not None and new.watch.state is old.watch.state  # it has taken no trace
    if new.watch is not None and not is_free and (again := old.harmless.intersection(changes)):
        notices.unwatched(runner, notices.no_longer_checked({source: changes[source] for source in again}))
        arrays = dict(zip(new.watch.arrays, new.arrays))
        new.watch = Watch.of(new.watch.state, {*new.watch.ignored, *old.watch.ignored, *again}, new.watch.arrays)
        new.arrays = [arrays[source] for source in new.watch.arrays]
    return new


def _unwatched(runner: SharingRunner, known: Known, reason: str) -> Known:
    known.watch = None
    notices.unwatched(runner, reason)
    return known
