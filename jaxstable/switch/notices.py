"""Tells the user, and any open report, about state that JAX would have frozen."""

from collections.abc import Mapping
from typing import TypeAlias

from jaxstable.cache.runner import Runner
from jaxstable.capture.sources import Source
from jaxstable.diagnostics.recorder import recorder
from jaxstable.guards.explanation import Difference

Changes: TypeAlias = Mapping[Source, Difference]
_MAX_NAMED = 5  # of the variables that change at once, as all the weights of a model do


def _named(changes: Changes) -> list[Difference]:
    return list(changes.values())[:_MAX_NAMED]


def are_known(runner: Runner, changes: Changes) -> bool:
    """Whether there are some, and the user has been told of them."""
    return bool(changes) and all(runner.function.has_warned_of(("changed", each.label)) for each in _named(changes))


def changed(runner: Runner, changes: Changes) -> None:
    function = runner.function
    for change in _named(changes):
        recorder.note_changed_state(function.title, *change)
        function.warn_once(
            ("changed", change.label),
            f"A variable that {function.title} reads has changed since it was traced: {change}. Plain JAX would go on "
            "using the old value, which is probably a bug, and jaxstable uses the new one. Pass it as an argument.",
        )


def unwatched(runner: Runner, reason: str) -> None:
    recorder.note_unwatched(runner.function.title, reason)


def listed(changes: Changes) -> str:
    return "the change of " + (", ".join(f"`{each.label}`" for each in _named(changes)) or "something that it reads")


def no_longer_checked(changes: Changes) -> str:
    return f"{listed(changes)} made no difference at first, and is no longer checked"
