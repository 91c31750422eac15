"""Branches: run the arms as a region, and go on from however that ended."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxstable.flow import session
from jaxstable.flow.paths import Exit, ExitKind
from jaxstable.flow.regions import choices, decisions, mismatches
from jaxstable.flow.regions.choices import Choice, Ending
from jaxstable.flow.regions.grouping import Option
from jaxstable.flow.regions.region import Region, too_deep
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import Construct, NeedsHost

Block = Callable[[], Ending]
# What to do after each way of leaving a block, given the value that it left with.
Handlers = Mapping[ExitKind, Callable[[Any], Ending]]
_REPEATS_OF_A_RECURSION = 2


def _why_not_merged(construct: Construct, scope: Scope) -> str | None:
    """What the walk cannot read counts as changed, so an enclosing region must replay such code."""
    return scope.snapshot.obstacle or session.current().precautions.replayed.get(construct)


def branch(construct: Construct, index: jax.Array, arms: Sequence[Block], scope: Scope | None = None) -> Ending:
    """Run `arms[index]`, for a traced index that is in range."""
    decisions.require_own_trace()
    if (answer := decisions.known_answer(index)) is not None:
        return arms[answer]()
    scope = scope or Scope(arms)
    obstacle = _why_not_merged(construct, scope)

    def run() -> Ending:
        return arms[decisions.decide(index, len(arms), construct.where, obstacle or "")]()

    return run() if obstacle else Region(construct, scope, run, len(arms)).join()


def users_branch(construct: Construct, index: jax.Array, arms: Sequence[Block], scope: Scope | None = None) -> Ending:
    """The same for an `if` in the source."""
    decisions.require_own_trace()
    if (answer := decisions.known_answer(index)) is not None:
        return arms[answer]()
    scope = scope or Scope(arms)
    with _entering(construct, scope):
        return branch(construct, index, arms, scope)


def after_an_exit(construct: Construct, block: Block) -> Ending:
    """Run the statements that follow a traced `return` or the like, on a path that has not taken it."""
    is_recursing = any(at == (construct, "after") for at, _ in session.current().open_branches)
    with _entering(construct, Scope([block]) if is_recursing else None, "after"):
        return block()


@contextlib.contextmanager
def _entering(construct: Construct, scope: Scope | None, part: str = "arms") -> Iterator[None]:
    """Refuses a recursion that keeps coming back to this place in the same state, as it would never end."""
    around, place = session.current().open_branches, (construct, part)
    earlier = [each for at, each in around if at == place and isinstance(each, Scope)][-_REPEATS_OF_A_RECURSION:]
    if scope and len(earlier) == _REPEATS_OF_A_RECURSION and all(each.outline() == scope.outline() for each in earlier):
        raise NeedsHost(too_deep(construct.where))
    around.append((place, scope))
    try:
        yield
    finally:
        around.pop()


def isolate(construct: Construct, run: Block, scope: Scope) -> Ending:
    """Run code in a region of its own, so that its decisions do not multiply those around it."""
    return run() if _why_not_merged(construct, scope) else Region(construct, scope, run).join()


def then(construct: Construct, ending: Ending, handlers: Handlers, reaches: Sequence[object] = ()) -> Ending:
    """Go on from each way that a block ended, where there is a handler for it. Handlers call only `reaches`."""

    def go_on(exit: Exit) -> Ending:
        return handlers[exit.kind](exit.value) if exit.kind in handlers else exit

    def take_and_go_on(option: Option) -> Ending:
        return go_on(choices.take(option))

    if not isinstance(ending, Choice):
        return go_on(ending)
    if choices.kinds_of(ending).isdisjoint(handlers):
        return ending
    arms = [functools.partial(take_and_go_on, option) for option in ending.options]
    return branch(construct, ending.which, arms, Scope(reaches, inherits=ending.scope))


def resolve(ending: Ending) -> Exit:
    """Settle how a block ended. If its arms could not be merged, the enclosing region replays."""
    if isinstance(ending, Choice):
        difference = ending.difference or mismatches.DIFFERENT_EXITS
        answer = decisions.decide(ending.which, len(ending.options), ending.construct.where, difference)
        ending = choices.take(ending.options[answer])
    if ending.kind == "raise":
        raise ending.value
    return ending
