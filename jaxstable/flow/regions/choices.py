"""How a joined region has ended: in one known way, or in one of several that a traced index chooses from."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax

from jaxstable.flow.paths import Exit, ExitKind
from jaxstable.flow.regions.grouping import Groups, Option
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import Construct, DeadEnd


class Choice(NamedTuple):
    """A block that ended in one of several ways, none of whose writes has been made yet."""

    which: jax.Array  # the position of the option that applies
    options: Sequence[Option]
    scope: Scope
    construct: Construct
    difference: str


Ending: TypeAlias = Exit | Choice


def kinds_of(ending: Ending) -> set[ExitKind]:
    return {option.merge.kind for option in ending.options} if isinstance(ending, Choice) else {ending.kind}


def take(option: Option) -> Exit:
    """Make its writes."""
    return Exit(option.merge.kind, option.merge.realize(option.leaves))


def conclude(construct: Construct, scope: Scope, groups: Groups, outputs: Sequence[jax.Array]) -> Ending:
    """The ending of a region, from the outputs for `groups.columns()`."""
    if not groups.merges:
        raise DeadEnd
    index, options = groups.split(outputs)
    return take(options[0]) if index is None else Choice(index, options, scope, construct, groups.difference)
