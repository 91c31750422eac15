"""One primitive for all arithmetic in 64 bits.

JAX narrows whatever it traces while x64 is off, and it traces again to batch, differentiate and lower. Inside this
primitive x64 is on for all of those. Its results are Python's or NumPy's, and so have no derivative.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir

from jaxstable.compat import config, jits, originals, primitives
from jaxstable.compat.classes import Aval, Primitive
from jaxstable.errors import ControlFlowError
from jaxstable.programs import fresh

_LOW_HALF = 2**27 - 1  # of the mantissa of a float64

exact_p = Primitive(primitives.EXACT)


def apply(kernel: str, options: tuple[Hashable, ...], *operands: jax.Array) -> jax.Array:
    return exact_p.bind(*operands, kernel=kernel, options=options, mapped=())


# What each kernel computes


def _settled(value: jax.Array) -> jax.Array:
    """XLA would fuse a product into a sum, or regroup a sum, and so round otherwise than Python. This hides it."""
    if value.dtype.kind != "f":
        return value
    return lax.select(lax.eq(value, value), value, lax.full_like(value, np.nan))


def _divide(left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA would multiply by the reciprocal of a divisor that is a constant, or that is the same for all items."""
    left = lax.optimization_barrier(left)
    return left / jnp.where(left == left, right, left)


def _remainder(left: jax.Array, right: jax.Array) -> jax.Array:
    result = jnp.remainder(left, right)
    return jnp.copysign(result, right) if result.dtype.kind == "f" else result


def _floor_divide(left: jax.Array, right: jax.Array) -> jax.Array:
    result = jnp.floor_divide(left, right)
    return jnp.copysign(result, left / right) if result.dtype.kind == "f" else result


def _power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    if base.dtype.kind == "f":
        return jnp.power(base, exponent)
    # JAX reads six bits of the exponent. With more, only a base of 0, 1 or -1 gives a result that fits.
    return jnp.power(base, jnp.where(exponent > 63, 62 + exponent % 2, exponent))


def _logarithm(base: int, value: jax.Array) -> jax.Array:
    """A whole number for each power of the base, as it is often rounded next."""
    result = jnp.log2(value) if base == 2 else jnp.log10(value)
    whole = jnp.round(result)
    return jnp.where(jnp.power(jnp.full_like(value, base), whole) == value, whole, result)


_OF_LAX: dict[str, Callable] = {
    "add": lax.add, "subtract": lax.sub, "multiply": lax.mul, "sqrt": lax.sqrt, "less": lax.lt, "less_equal": lax.le,
    "greater": lax.gt, "greater_equal": lax.ge, "equal": lax.eq, "not_equal": lax.ne,
}  # fmt: skip
_OWN_UFUNCS: dict[str, Callable] = {
    "divide": _divide,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "power": _power,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
}


def _ufunc(name: str, dtype: np.dtype, *operands: jax.Array) -> jax.Array:
    """The NumPy function of that name, on operands that are cast to `dtype`."""
    function = _OWN_UFUNCS.get(name) or getattr(jnp, name)
    return _settled(function(*(each.astype(dtype) for each in operands)))


def _python(name: str, dtype: np.dtype, *operands: jax.Array) -> jax.Array:
    """The same for scalars. Those of `lax` are quicker to trace."""
    if name not in _OF_LAX:
        return _ufunc(name, dtype, *operands)
    return _settled(_OF_LAX[name](*(lax.convert_element_type(each, dtype) for each in operands)))


def _method(name: str, dtype: np.dtype, args: tuple, keywords: tuple, array: jax.Array) -> jax.Array:
    """The method of a NumPy array, with a result of `dtype`."""
    is_total = name in ("sum", "prod", "mean", "std", "var", "cumsum", "cumprod")
    return _settled(getattr(array.astype(dtype) if is_total else array, name)(*args, **dict(keywords)).astype(dtype))


def _overflows(name: str, *operands: jax.Array) -> jax.Array:
    """Whether the result is too near the end of int64, judged in floats."""
    floats = [each.astype(np.float64) for each in operands]
    estimate = floats[0] * 2.0 ** jnp.minimum(floats[1], 64) if name == "left_shift" else getattr(jnp, name)(*floats)
    return abs(estimate) >= 2.0**63 - 2.0**13


def _outside(low: float, high: float, value: jax.Array) -> jax.Array:
    return ~jnp.all((value >= low) & (value <= high))


def _has_no_result(result: jax.Array, *operands: jax.Array) -> jax.Array:
    """Whether `math` would have raised, where XLA gives a NaN or an infinity."""
    had_nan = functools.reduce(operator.or_, map(jnp.isnan, operands))
    had_infinity = functools.reduce(operator.or_, map(jnp.isinf, operands))
    return (jnp.isnan(result) & ~had_nan) | (jnp.isinf(result) & ~had_infinity)


def _round_to_digits(digits: int, value: jax.Array) -> jax.Array:
    """Python rounds the exact value. So where scaling has made a tie, what the scaling lost decides."""
    scale = 10.0**digits
    scaled = _settled(value * scale)
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(value, np.int64) & ~_LOW_HALF, np.float64)
    lost = _settled(_settled(high * scale) - scaled) + _settled((value - high) * scale)
    is_false_tie = (scaled - jnp.floor(scaled) == 0.5) & (lost != 0)
    whole = jnp.round(jnp.where(is_false_tie, scaled + jnp.sign(lost) / 2, scaled))
    return jnp.where(abs(scaled) < 2.0**52, jnp.copysign(_divide(whole, jnp.full_like(whole, scale)), value), value)


_KERNELS: dict[str, Callable] = {
    "python": _python,
    "numpy": _ufunc,
    "method": _method,
    "cast": lambda dtype, value: lax.convert_element_type(value, dtype),
    # Unlike "cast", this refuses a value that is being differentiated, as JAX's `float()` does.
    "float": lambda value: lax.convert_element_type(value, np.float64),
    # `narrow` is there so that the trace shows which input the value comes from.
    "input": lambda narrow, exact: lax.convert_element_type(exact, exact.dtype),
    "bits": lambda value: lax.bitcast_convert_type(value, np.uint32),
    "overflows": _overflows,
    "outside": _outside,
    "has_no_result": _has_no_result,
    "is_nearly_whole": lambda value: abs(value - jnp.round(value)) < 1e-12 * abs(value),
    "round_to_digits": _round_to_digits,
}


# The rules of the primitive


def _function(kernel: str, options: tuple, mapped: tuple) -> Callable:
    """`mapped` has the `in_axes` of each `vmap` around it, innermost first."""
    function: Callable = functools.partial(_KERNELS[kernel], *options)
    for axes in mapped:
        function = jax.vmap(function, axes)
    return function


@contextlib.contextmanager
def in_64_bits() -> Iterator[None]:
    with (
        fresh.suspended(),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@functools.lru_cache(1024)
def _result_type(avals: tuple[Aval, ...], _context: Hashable, **params: Any) -> Aval:
    function = _function(**params)
    with in_64_bits():
        return jits.make_jaxpr(lambda *operands: function(*operands), *avals).out_avals[0].update(weak_type=False)


def _evaluate(*operands: jax.Array, **params: Any) -> jax.Array:
    with in_64_bits(), jax.debug_nans(False):
        return originals.jit(_function(**params))(*operands)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    with in_64_bits():
        return mlir.lower_fun(_function(**params), multiple_results=False)(context, *operands)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], mapped: tuple, **params: Any) -> tuple:
    return exact_p.bind(*operands, mapped=(*mapped, tuple(axes)), **params), 0


def _differentiate(primals: Sequence[jax.Array], _: object, **params: Any) -> tuple:
    if params["kernel"] == "float":
        raise ControlFlowError(
            "float() or a function of math is applied to a value that is being differentiated, which JAX does not "
            "allow. Use jax.numpy on it, or pass it through jax.lax.stop_gradient first."
        )
    result = exact_p.bind(*primals, **params)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


exact_p.def_impl(_evaluate)
exact_p.def_abstract_eval(
    lambda *avals, **params: _result_type(avals, (jax.sharding.get_abstract_mesh(), config.checks_vma()), **params)
)
mlir.register_lowering(exact_p, _lower)
batching.primitive_batchers[exact_p] = _batch
ad.primitive_jvps[exact_p] = _differentiate
