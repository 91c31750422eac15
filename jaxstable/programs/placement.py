"""Moves the captured arrays and constants of a program to the devices on which it runs, once.

JAX would copy such an operand on every call, or refuse it, or run the whole call where it happens to lie.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax

from jaxstable.capture import values
from jaxstable.compat import devices, traces
from jaxstable.compat.classes import ArrayImpl, KeyArray
from jaxstable.compat.devices import Devices

_SPARE_COPIES = 16  # beyond those that one call needs


class Placed(NamedTuple):
    """The operands of a call. They are the same sequence if all were where they should be."""

    operands: Sequence[object]
    has_moved: bool  # whether any is on other devices now, and not just uncommitted


class _Copy(NamedTuple):
    """What is passed in place of an array. It is dropped when the original dies."""

    original: weakref.ref
    array: jax.Array
    has_moved: bool


class _Latest(NamedTuple):
    """What a direct call has moved, and the argument by which it chose the devices, if they are not fixed."""

    copies: Sequence[tuple[int, _Copy]]  # with their positions
    chooser: int | None = None
    sharding: object = None


class Placement:
    """Chooses the devices of a call, and keeps copies there of the operands that follow the program's arguments.

    Those at the positions `embedded` are constants to `jax.jit`, and so have no say in where the call runs.
    """

    def __init__(
        self,
        argument_count: int,
        embedded: Collection[int],
        fixed: Devices | None,
        find_used: Callable[[], Collection[int]],
    ) -> None:
        self._find_used = find_used
        self._argument_count = argument_count
        self._embedded = embedded
        self.fixed = fixed  # by the options, or by a mesh in the program
        self._copies: dict[tuple[int, Devices, bool], _Copy] = {}
        self._latest: list[_Latest] = []  # none or one. It is emptied when an original dies

    def place_again(self, operands: Sequence[Any]) -> Sequence[object]:
        """As `place`, and quicker if the call is like the last. What else has to move is left to the program."""
        for copies, chooser, sharding in self._latest:
            if traces.is_top_level() and (chooser is None or devices.is_committed_with(operands[chooser], sharding)):
                placed = list(operands)
                for position, copy in copies:
                    if copy.original() is not placed[position]:
                        break
                    placed[position] = copy.array
                else:
                    return placed
        return self.place(operands).operands

    def place(self, operands: Sequence[object]) -> Placed:
        count = self._argument_count
        if len(operands) == count or not traces.executes():
            return Placed(operands, False)
        chooser = None if self.fixed else self._choosing_argument(operands)
        chosen = self.fixed if chooser is None else devices.committed_to(operands[chooser])
        chosen = chosen or self._chosen_by_captured(operands)
        target, is_committed = chosen or (devices.default_device(),), chosen is not None
        copies = []
        for position in range(count, len(operands)):
            array = operands[position]
            copy = self._copies.get((id(array), target, is_committed))
            if copy is None and _is_misplaced(array, target, is_committed):
                copy = self._copy(array, target, is_committed, len(operands) - count)
            if copy is not None:
                copies.append((position, copy))
        if not copies:
            return Placed(operands, False)
        if self.fixed:
            self._latest[:] = [_Latest(copies)]
        elif chooser is not None and values.is_concrete_array(argument := operands[chooser]):
            self._latest[:] = [_Latest(copies, chooser, argument.sharding)]
        placed = list(operands)
        for position, copy in copies:
            placed[position] = copy.array
        return Placed(placed, any(copy.has_moved for _, copy in copies))

    def _choosing_argument(self, operands: Sequence[object]) -> int | None:
        for position in range(self._argument_count):
            if devices.committed_to(operands[position]) is not None and position in self.used:
                return position
        return None

    @functools.cached_property
    def used(self) -> Collection[int]:
        """The operands that JAX passes on. Finding them takes a pass over the jaxpr, which most programs never need."""
        return self._find_used()

    def _chosen_by_captured(self, operands: Sequence[object]) -> Devices | None:
        if (found := devices.of_context()) is not None:
            return found
        # A derivative takes the constants out of JAX's own program, too.
        embedded = () if traces.is_under_derivative() else self._embedded
        for position in range(self._argument_count, len(operands)):
            found = devices.committed_to(operands[position])
            if found is not None and not (position in embedded and _can_follow(operands[position])):
                return found
        return None

    def _copy(self, array: Any, target: Devices, is_committed: bool, needed: int) -> _Copy:
        def forget(_: object) -> None:
            copies.pop(key, None)
            latest.clear()

        copies, latest, key = self._copies, self._latest, (id(array), target, is_committed)
        if len(copies) >= needed + _SPARE_COPIES:
            copies.clear()
        original = weakref.ref(array, forget)
        moved = devices.replicate(array, jax.typeof(array), target, is_committed)
        copy = copies[key] = _Copy(original, moved, devices.of_sharding(array.sharding) != target)
        return copy


def _can_move(value: Any) -> bool:
    """Not if another process holds a part of it, or if its type says where it lies."""
    if type(value) not in (ArrayImpl, KeyArray) or not value.is_fully_addressable:
        return False
    aval = jax.typeof(value)
    return aval.memory_space is jax.memory.Space.Device and not aval.sharding.mesh.explicit_axes


def _can_follow(value: Any) -> bool:
    return _can_move(value) and devices.is_embedded(value)


def _is_misplaced(value: Any, target: Devices, is_committed: bool) -> bool:
    if type(value) not in (ArrayImpl, KeyArray):
        return False
    is_there = devices.of_sharding(value.sharding) == target and (is_committed or not value.committed)
    return not is_there and _can_move(value)
