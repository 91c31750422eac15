"""Bounds for a scalar array that Python reads, from the last few equations that made it.

A norm is never negative, so `math.sqrt(float(norm))` needs no check, and the call does not wait for the program.
"""

from typing import Any

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import primitives, tracer_hooks
from jaxstable.flow.numbers.bounds import Bounds

_MAX_DEPTH = 8


def of(array: jax.Array) -> Bounds:
    whole = Bounds.of_dtype(array.dtype)
    is_float = jax.numpy.issubdtype(array.dtype, np.floating)  # an int may have wrapped around
    return Bounds(0) if is_float and array.size == 1 and _is_never_negative(array, _MAX_DEPTH) else whole


def _is_never_negative(array: Any, depth: int) -> bool:
    array, eqn = tracer_hooks.definition_of(array)
    if not values.is_array(array) and not values.is_host_number(array):
        return not np.ndim(array) and not np.iscomplexobj(array) and bool(array >= 0)
    if eqn is None or not depth or not all(_is_real_float(each) for each in eqn.operands):
        return False
    is_square = eqn.name == primitives.MULTIPLY and eqn.operands[0] is eqn.operands[1]
    is_even_power = eqn.name == primitives.INTEGER_POWER and eqn.params["y"] % 2 == 0
    if is_square or is_even_power or eqn.name in primitives.NEVER_NEGATIVE:
        return True
    return eqn.name in primitives.KEEP_SIGN and all(_is_never_negative(each, depth - 1) for each in eqn.operands)


def _is_real_float(operand: Any) -> bool:
    return jax.numpy.issubdtype(jax.typeof(operand).dtype, np.floating)
