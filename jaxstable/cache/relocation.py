"""Runs a call whose captured arrays are on other devices than its arguments, or share a buffer with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import jax
import numpy as np

from jaxstable.cache.entry import Invocation
from jaxstable.capture import values
from jaxstable.compat import error_kinds
from jaxstable.compat.classes import ArrayImpl, KeyArray

if TYPE_CHECKING:
    from jaxstable.programs.program import Signature


def with_host_copies(error: ValueError, invocation: Invocation) -> Invocation:
    """`jax.jit` embeds a captured array wherever it lies. As an operand it must share the arguments' devices.

    Raises the error again if moving the captured arrays cannot help.
    """
    count = invocation.entry.program.signature.argument_count
    arguments, captured = invocation.operands[:count], invocation.operands[count:]
    if not error_kinds.is_device_mismatch(error) or not any(map(_is_movable, captured)):
        raise error
    return invocation.with_operands([*arguments, *(_host_copy(x) if _is_movable(x) else x for x in captured)])


def apart_from_donated(operands: Sequence[object], signature: Signature) -> list[object]:
    """Copy the captured arrays that are also donated: XLA refuses to read a buffer that it may overwrite."""
    donated = {id(operands[position]) for position in signature.donated}
    arguments, captured = operands[: signature.argument_count], operands[signature.argument_count :]
    return [*arguments, *(x.copy() if id(x) in donated and values.is_concrete_array(x) else x for x in captured)]


def _is_movable(array: object) -> TypeGuard[jax.Array]:
    if not values.is_array(array) or type(array) not in (ArrayImpl, KeyArray):
        return False
    return array.committed and array.is_fully_addressable


def _host_copy(array: jax.Array) -> jax.Array | np.ndarray:
    if type(array) is KeyArray:
        data = np.asarray(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))  # type: ignore[arg-type]
    return np.asarray(array)
