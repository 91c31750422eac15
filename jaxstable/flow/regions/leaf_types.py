"""The one type, if any, that can hold the numbers and arrays of several paths without changing their values."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxstable.capture import values
from jaxstable.compat.classes import Aval
from jaxstable.flow.lowering.columns import NO_ARRAY, LeafType

_FLOAT32_ROUNDING = 1e-6


def _takes_any_dtype(leaf: ArrayLike) -> bool:
    return values.is_python_scalar(leaf) or getattr(leaf, "weak_type", False)


def common_type(leaves: Sequence[ArrayLike]) -> LeafType | None:
    if any(values.is_array(leaf) and not isinstance(jax.typeof(leaf), Aval) for leaf in leaves):
        first, *others = map(jax.typeof, leaves)
        has_identity = isinstance(first, jax.ref.AbstractRef)
        return None if has_identity or any(other != first for other in others) else NO_ARRAY
    numbers = list(filter(_takes_any_dtype, leaves))
    shapes = {np.shape(leaf) for leaf in leaves}
    dtypes = {jax.typeof(leaf).dtype for leaf in leaves if not _takes_any_dtype(leaf)}
    if len(shapes) > 1 or len(dtypes) > 1:
        return None
    dtype = dtypes.pop() if dtypes else _promoted(numbers)
    if not all(_fits(number, dtype) for number in numbers):
        return None
    return LeafType(shapes.pop(), dtype, weak_type=len(numbers) == len(leaves) and dtype != np.bool_)


def makes_ints_inexact(leaves: Sequence[ArrayLike], common: LeafType) -> bool:
    """As for `jnp.full(2, 0)` and an array of floats. The values would stay, but later code could tell."""
    if common is NO_ARRAY:
        return False
    has_ints = any(values.is_array(leaf) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.integer) for leaf in leaves)
    return has_ints and jnp.issubdtype(common.dtype, jnp.inexact)


def _promoted(numbers: Sequence[Any]) -> np.dtype:
    # A zero stands for each Python number, whose own value might not fit.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(type(number)(0) if values.is_python_scalar(number) else number for number in numbers))


def _fits(number: Any, dtype: np.dtype) -> bool:
    """Whether a Python number, or a weakly typed tracer, keeps its value as `dtype`."""
    is_python = values.is_python_scalar(number)
    is_bool = jnp.result_type(type(number) if is_python else number) == np.bool_
    if is_bool or dtype == np.bool_:
        return is_bool and dtype == np.bool_
    if not is_python:
        return jnp.promote_types(number.dtype, dtype) == dtype and dtype.itemsize >= min(4, number.dtype.itemsize)
    if jnp.issubdtype(dtype, jnp.integer):
        return isinstance(number, int) and jnp.iinfo(dtype).min <= number <= jnp.iinfo(dtype).max
    if isinstance(number, complex):
        return jnp.issubdtype(dtype, jnp.complexfloating)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return False
    with np.errstate(all="ignore"):
        rounded = np.asarray(float(number), dtype).item()
    if isinstance(number, float) and dtype.itemsize >= 4 and abs(rounded - number) <= _FLOAT32_ROUNDING * abs(number):
        return True
    return rounded == number or math.isnan(number)
