"""Runs a call whose captured arrays are on other devices than its arguments, or share a buffer with them."""

from typing import Any

import jax
import numpy as np

from jaxstable import compat
from jaxstable.cache.entry import HEADER, Entry
from jaxstable.cache.programs import Signature


def is_placement_error(error: ValueError) -> bool:
    return "incompatible devices" in str(error) or "does not match the sharding" in str(error)


def run_with_host_copies(error: ValueError, entry: Entry, operands: Any) -> Any:
    return entry.execute(
        *with_host_copies(error, operands, entry.program.signature.arguments + HEADER * (not entry.is_plain))
    )


def with_host_copies(error: ValueError, operands: Any, start: int) -> list[Any]:
    """`jax.jit` embeds a captured array wherever it lies. As an operand it must share the arguments' devices."""
    if not is_placement_error(error) or not isinstance(operands, tuple | list):
        raise error
    if not any(map(_is_movable, operands[start:])):
        raise error
    return [*operands[:start], *(_host_copy(x) if _is_movable(x) else x for x in operands[start:])]


def apart_from_donated(operands: list[Any], signature: Signature) -> list[Any]:
    """Copy the captured arrays that are also donated: XLA refuses to read a buffer that it may overwrite."""
    donated, start = {id(operands[n]) for n in signature.donated}, signature.arguments
    captured = [x.copy() if id(x) in donated and type(x) is compat.ArrayImpl else x for x in operands[start:]]
    return operands[:start] + captured


def _is_movable(array: Any) -> bool:
    return type(array) in (compat.ArrayImpl, compat.KeyArray) and array.committed and array.is_fully_addressable


def _host_copy(array: Any) -> Any:
    if type(array) is compat.KeyArray:
        data: Any = np.asarray(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return np.asarray(array)
