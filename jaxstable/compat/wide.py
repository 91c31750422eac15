"""64-bit values in a program, whether or not x64 is on."""

from typing import Any

import jax
import numpy as np
from jax._src import dtypes, literals
from jax.typing import DTypeLike

_FLOAT64, _INT64 = np.dtype("float64"), np.dtype("int64")


def is_wide(dtype: DTypeLike) -> bool:
    """Whether JAX, as it is set now, would narrow a value of this dtype."""
    return isinstance(dtype, np.dtype) and dtypes.canonicalize_dtype(dtype) != dtype


def constant(value: object, dtype: DTypeLike | None = None) -> jax.Array:
    """A NumPy copy that keeps its dtype as a literal, as a const and as an argument of a jitted function."""
    array: Any = np.array(value, dtype)
    return literals.TypedNdArray(array) if array.dtype.itemsize > 4 else array  # type: ignore[return-value]


def argument(value: object) -> jax.Array:
    """The same for a value that is passed on every call. An int that needs more than 64 bits is an OverflowError."""
    if type(value) is float:
        return literals.TypedFloat(value, _FLOAT64)  # type: ignore[return-value]
    return constant(value, _INT64 if type(value) is int else None)
