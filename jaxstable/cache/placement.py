"""Runs a call whose captured arrays are committed to other devices than its arguments."""

from typing import Any

import jax
import numpy as np

from jaxstable import compat
from jaxstable.cache.entry import HEADER, Entry


def is_placement_error(error: ValueError) -> bool:
    return "incompatible devices" in str(error) or "does not match the sharding" in str(error)


def run_with_host_copies(error: ValueError, entry: Entry, operands: Any) -> Any:
    """`jax.jit` embeds a captured array wherever it lies. As an operand it must share the arguments' devices."""
    if not is_placement_error(error) or not isinstance(operands, tuple | list):
        raise error
    start = entry.program.signature.arguments + (0 if entry.is_plain else HEADER)
    if not any(map(_is_movable, operands[start:])):
        raise error
    return entry.execute(*operands[:start], *(_host_copy(x) if _is_movable(x) else x for x in operands[start:]))


def _is_movable(array: Any) -> bool:
    return type(array) in (compat.ArrayImpl, compat.KeyArray) and array.committed and array.is_fully_addressable


def _host_copy(array: Any) -> Any:
    if type(array) is compat.KeyArray:
        data: Any = np.asarray(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return np.asarray(array)
