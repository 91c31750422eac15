"""Moves the captured arrays and constants of a program to the devices on which it runs, once.

JAX would copy such an operand on every call, or refuse it, or run the whole call where it happens to lie.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax

from jaxstable.compat import devices, traces
from jaxstable.compat.classes import ArrayImpl, KeyArray
from jaxstable.compat.devices import Devices

_SPARE_COPIES = 16  # beyond those that one call needs


class _Target(NamedTuple):
    """Where a call runs, and whether its result must stay there."""

    devices: Devices
    is_committed: bool


class _Copy(NamedTuple):
    """What is passed in place of an array. It is dropped when the original dies."""

    original: weakref.ref
    array: jax.Array


class Placement:
    """Of the operands that follow a program's arguments.

    Those at the positions `embedded` are constants to `jax.jit`, and so have no say in where the call runs.
    """

    def __init__(self, argument_count: int, embedded: Collection[int], fixed: Devices | None) -> None:
        self._argument_count = argument_count
        self._embedded = embedded
        self._fixed = fixed  # by the options, or by a mesh in the program
        self._copies: dict[tuple[int, _Target], _Copy] = {}

    def place(self, operands: Sequence[object]) -> Sequence[object] | None:
        """None if all are where they should be."""
        count = self._argument_count
        if len(operands) == count or not traces.executes():
            return None
        target = self._target(operands)
        placed, has_moved = list(operands), False
        for position in range(count, len(operands)):
            array = operands[position]
            if (copy := self._copies.get((id(array), target))) is not None:
                placed[position], has_moved = copy.array, True
            elif _is_misplaced(array, target):
                placed[position], has_moved = self._move(array, target, len(operands) - count), True
        return placed if has_moved else None

    def _target(self, operands: Sequence[object]) -> _Target:
        count = self._argument_count
        found = self._fixed or _first_committed(operands[:count]) or devices.of_context()
        if found is None:
            # A derivative takes the constants out of JAX's own program, too.
            embedded = () if traces.is_under_derivative() else self._embedded
            captured = enumerate(operands[count:], count)
            found = _first_committed([each for n, each in captured if n not in embedded or not _can_follow(each)])
        return _Target((devices.default_device(),), False) if found is None else _Target(found, True)

    def _move(self, array: Any, target: _Target, needed: int) -> jax.Array:
        copies, key = self._copies, (id(array), target)
        if len(copies) >= needed + _SPARE_COPIES:
            copies.clear()
        moved = devices.replicate(array, jax.typeof(array), *target)
        copies[key] = _Copy(weakref.ref(array, lambda _: copies.pop(key, None)), moved)
        return moved


def _first_committed(operands: Sequence[object]) -> Devices | None:
    return next(filter(None, map(devices.committed_to, operands)), None)


def _can_move(value: Any) -> bool:
    """Not if another process holds a part of it, or if its type says where it lies."""
    if type(value) not in (ArrayImpl, KeyArray) or not value.is_fully_addressable:
        return False
    aval = jax.typeof(value)
    return aval.memory_space is jax.memory.Space.Device and not aval.sharding.mesh.explicit_axes


def _can_follow(value: Any) -> bool:
    return _can_move(value) and devices.is_embedded(value)


def _is_misplaced(value: Any, target: _Target) -> bool:
    if type(value) not in (ArrayImpl, KeyArray):
        return False
    is_there = devices.of_sharding(value.sharding) == target.devices and (target.is_committed or not value.committed)
    return not is_there and _can_move(value)
