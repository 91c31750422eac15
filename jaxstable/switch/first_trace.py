"""The trace of a call that JAX would trace too."""

import contextlib
from collections.abc import Callable, Sequence

from jaxstable import collector, origins, settings
from jaxstable.cache import functions
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import released
from jaxstable.switch import inner, notices
from jaxstable.switch.inner import Suspect
from jaxstable.switch.prepared import Prepared
from jaxstable.switch.reading import Reading, Unreadable
from jaxstable.switch.sharing import SharingRunner


@released()
def first_trace(runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence[object]) -> Prepared | None:
    """None if only JAX can run the call."""
    runner.prefetch()
    read = runner.read(call)
    if isinstance(read, Unreadable):
        code, _ = functions.identify(call.fun)
        if code is not None and not origins.is_library_file(code.co_filename):
            notices.unwatched(runner, read.reason)
        return runner.trace(call, plain, leaves, None)
    suspects = [each for each in inner.suspects(call.fun, read.snapshot) if not notices.are_known(runner, each.changes)]
    if suspects:
        prepared = _despite(suspects, runner, call, plain, leaves, read)
    elif settings.cache_dir() is None:
        prepared = runner.trace(call, plain, leaves, read)
    else:
        with collector.paused():
            from jaxstable.switch import warm

        prepared = warm.load_or_trace(runner, call, plain, leaves, read)
    inner.remember(read.snapshot)
    return prepared


def _despite(
    suspects: Sequence[Suspect], runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence, read: Reading
) -> Prepared | None:
    """JAX may trace such a function again by itself, as for new shapes. Only otherwise is a second trace needed."""
    had_gone_stale = runner.has_gone_stale
    with inner.noting_what_runs() as codes:
        as_in_jax = runner.trace(call, plain, leaves, None, trusts_jax=True)
    frozen = [suspect for suspect in suspects if suspect.function.__code__ not in codes]
    for suspect in suspects:
        if suspect not in frozen:
            inner.watch_again(suspect.function)
    if as_in_jax is None or not frozen:
        return runner.trace(call, plain, leaves, read)  # which JAX has in its cache now
    runner.has_gone_stale, prepared = True, None
    with contextlib.suppress(Exception):  # as when a variable has been deleted
        prepared = runner.trace(call, plain, leaves, read)
    if prepared is not None and not as_in_jax.computes_as(prepared.shareable.program, prepared.captured):
        for suspect in frozen:
            notices.changed(runner, suspect.changes)
        return prepared
    runner.has_gone_stale = had_gone_stale
    for suspect in frozen:
        inner.stop_watching(suspect.function)
        notices.unwatched(runner, notices.no_longer_checked(suspect.changes))
    return prepared or as_in_jax
