"""Calls that give a number a dtype, such as `jnp.uint32(seed)`. They start from its exact value, as eager code does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable.capture import values
from jaxstable.flow.numbers import cases, maths, number, numpy_data
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import Case

_NAMES = ("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")


def _is_pythons(value: object) -> bool:
    """Whether it stands for a Python number."""
    return values.is_host_number(value) or (number.is_number(value) and all(x.sort.is_python for x in value.cases))


def _cast(case: Case, dtype: np.dtype) -> Case:
    """A NumPy scalar from a Python number, which must fit."""
    if dtype.kind in "iu":
        case, allowed = maths.as_int(case), Bounds.of_dtype(dtype)
        if not case.bounds.is_within(allowed):
            cases.raises_if(
                case, cases.outside(case, allowed), OverflowError(f"Python integer out of bounds for {dtype}")
            )
    return numpy_data.method(case._replace(cls=case.sort.dtype.type), "astype", (dtype,), {})


def as_array(value: Any, dtype: Any) -> jax.Array | None:
    """`jnp.asarray(value, dtype)`. None where JAX's own way serves."""
    if dtype is None or not (number.is_number(value) or values.is_host_number(value)):
        return None
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    is_input = not number.is_number(value) or value.input is not None  # and so known to fit its own dtype
    if narrow.name not in _NAMES or (is_input and narrow == jax.typeof(value).dtype) or not _is_pythons(value):
        return None
    return jnp.asarray(number.compute(lambda case: [_cast(case, narrow)], None, value).narrowed(), dtype)


def _jax_scalar(cls: Any, value: object) -> jax.Array:
    found = as_array(value, cls)
    return cls(value) if found is None else found


def _numpy_scalar(cls: type, *args: Any) -> object:
    if len(args) != 1 or not number.is_number(args[0]) or not _is_pythons(args[0]):
        return cls(*args)
    return number.compute(lambda case: [_cast(case, np.dtype(cls))], None, *args)


def _clip(*args: Any, **options: Any) -> object:
    """`np.clip` of Python's numbers."""
    are_pythons = all(_is_pythons(x) if number.is_number(x) else type(x) in (int, float) for x in args)
    if options or len(args) != 3 or not are_pythons or not any(map(number.is_number, args)):
        return np.clip(*args, **options)
    value, low, high = args
    return np.minimum(np.maximum(value, low), high)


def _stop_gradient(value: object) -> object:
    """It hands a Python number back."""
    return value if number.is_number(value) and _is_pythons(value) else jax.lax.stop_gradient(value)


FORMS: dict[int, Callable] = {
    **{id(getattr(jnp, name)): functools.partial(_jax_scalar, getattr(jnp, name)) for name in _NAMES},
    **{id(getattr(np, name)): functools.partial(_numpy_scalar, getattr(np, name)) for name in _NAMES},
    id(np.clip): _clip,
    id(jax.lax.stop_gradient): _stop_gradient,
}
