"""Watches merged objects.

After `y = a if c else b`, `y` is a new object with the merged parts of both. Code can tell by changing one of the
three, or by asking `is`. Then the trace must start again, and choose between `a` and `b` by replay.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from jaxstable import origins
from jaxstable.capture import journal, objects, values
from jaxstable.flow import session
from jaxstable.flow.paths import Chosen, StandIn
from jaxstable.flow.precautions import KeepObjects, ReplayArms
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


def equals_only_itself(value: object) -> bool:
    return objects.class_attribute(type(value), "__eq__") is object.__eq__


def note_chosen(construct: Construct, merged: object, originals: Sequence[object]) -> None:
    """For a merged value that is no stand-in for an object. It may yet stand for NumPy arrays, which can be changed."""
    current = session.current()
    earlier = [each for each in map(find, originals) if each is not None and values.is_array(merged)]
    if buffers := [*filter(is_buffer, originals), *(buffer for each in earlier for buffer in each.replaces)]:
        watch(earlier[0].construct if earlier else construct, merged, buffers)
    if values.is_array(merged) or issubclass(type(merged), tuple):
        current.chosen[id(merged)] = Chosen(construct, merged, list(originals))


def require_known_identity(value: object, other: object = values.MISSING) -> None:
    """Before `value is other`, or without `other` before `id(value)`."""
    current = session.current()
    if (stand_in := find(value)) is not None:
        give_up(stand_in)
    chosen = current.chosen.get(id(value))
    if chosen is None or value is other or (other is not values.MISSING and not _may_be(value, other)):
        return
    problem = f"which value a variable holds depends on the condition at {chosen.construct.where}, and `is` asks"
    if chosen.construct in current.precautions.replayed:
        raise Refusal(f"{origins.user_site()}: {problem}. Keep a flag beside it.")
    raise Abandon(ReplayArms(problem, chosen.construct))


def require_no_copies(*operands: object) -> None:
    """Before a comparison or a look-up, which could tell a merged object from one that equals only itself."""
    current = session.local.session
    if current is None or not current.precautions.merges_objects:
        return
    for operand in operands:
        inside: Any = operand.values() if type(operand) is dict else operand if type(operand) in (list, tuple) else ()
        for each in (operand, *inside):
            if (stand_in := find(each)) is not None and equals_only_itself(each):
                give_up(stand_in)


def _may_be(value: object, other: object) -> bool:
    """Whether they are one object on some path."""

    def candidates(root: object) -> set[int]:
        found, pending = set(), [root]
        while pending:
            if id(each := pending.pop()) not in found:
                found.add(id(each))
                pending += getattr(session.current().chosen.get(id(each)), "originals", ())
        return found

    return not candidates(value).isdisjoint(candidates(other))


def _state(value: object) -> objects.Contents:
    return {} if values.is_array(value) else objects.read_parts(value, None)


def require_unchanged(stand_in: StandIn) -> None:
    if any(journal.changed_steps(before, _state(value)) for value, before in stand_in.watched):
        give_up(stand_in)


def give_up(stand_in: StandIn) -> NoReturn:
    construct = stand_in.construct
    problem = (
        f"{construct.where}: which object a variable holds depends on a traced condition, and that object is changed "
        "in place or compared later"
    )
    if construct in session.current().precautions.keeps_objects:
        raise Refusal(f"{problem}. Build a new object instead of changing it.")
    raise Abandon(KeepObjects(problem, construct))
