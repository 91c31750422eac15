"""Watches merged objects.

After `y = a if c else b`, `y` is a new object with the merged parts of both. Code can tell by changing one of the
three, or by asking `is`. Then the trace must start again, and choose between `a` and `b` by replay.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from jaxstable.capture import journal, objects, values
from jaxstable.flow import session
from jaxstable.flow.paths import StandIn
from jaxstable.flow.precautions import KeepObjects
from jaxstable.flow.session import Abandon, Construct, Refusal


def is_buffer(value: object) -> bool:
    """Whether it is a NumPy array that could be changed in place."""
    return type(value) is np.ndarray and value.ndim > 0 and value.flags.writeable


def find(value: object) -> StandIn | None:
    current = session.local.session
    return None if current is None else current.stand_ins.get(id(value))


def watch(construct: Construct, merged: object, replaces: Sequence[object]) -> None:
    current = session.current()
    # An object that is replaced may itself stand in for others.
    indirect = [other for stand_in in filter(None, map(find, replaces)) for other in stand_in.replaces]
    distinct = list({id(each): each for each in (*replaces, *indirect)}.values())
    stand_in = StandIn(construct, distinct, [(each, _state(each)) for each in (merged, *distinct)])
    current.stand_ins[id(merged)] = stand_in
    if current.path is not None:
        current.path.stand_ins.append(stand_in)


def _state(value: object) -> objects.Contents:
    return {} if values.is_array(value) else objects.read_parts(value, None)


def require_unchanged(stand_in: StandIn) -> None:
    if any(journal.changed_steps(before, _state(value)) for value, before in stand_in.watched):
        give_up(stand_in)


def give_up(stand_in: StandIn) -> NoReturn:
    construct = stand_in.construct
    problem = (
        f"{construct.where}: which object a variable holds depends on a traced condition, and that object is changed "
        "in place later"
    )
    if construct in session.current().precautions.keeps_objects:
        raise Refusal(f"{problem}. Build a new object instead of changing it.")
    raise Abandon(KeepObjects(problem, construct))
