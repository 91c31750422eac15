"""NumPy's scalars and arrays. The type of each result is found by letting NumPy compute with samples."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstable.flow.numbers import bounds, cases, kernels
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import Case
from jaxstable.flow.numbers.python_operators import COMPARISONS, OPERATORS

# For these, jax.numpy computes what NumPy does.
UFUNCS = frozenset({
    *OPERATORS, "arccos", "arcsin", "arctan", "arctan2", "ceil", "cos", "cosh", "exp", "expm1", "fabs", "floor",
    "hypot", "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "logical_and", "logical_not", "logical_or",
    "maximum", "minimum", "rint", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh",
})  # fmt: skip
METHODS = frozenset({
    "all", "any", "argmax", "argmin", "astype", "clip", "copy", "cumprod", "cumsum", "flatten", "max", "mean", "min",
    "prod", "ravel", "reshape", "squeeze", "std", "sum", "swapaxes", "transpose", "var",
})  # fmt: skip
GIVE_VIEWS = ("ravel", "reshape", "squeeze", "swapaxes", "transpose")
_KEEP_BOUNDS = ("copy", "flatten", "max", "min", *GIVE_VIEWS)


def _small_sample(case: Case) -> Any:
    sort = case.sort
    return sort._replace(shape=(1,) * len(sort.shape)).sample()


def apply(name: str, *operands: Case) -> Case:
    """A ufunc. The operands have one `when`, and may be Python's."""
    first, last, samples = operands[0], operands[-1], [_small_sample(each) for each in operands]
    with np.errstate(all="ignore"):
        sample = getattr(np, name)(*samples)
    dtype = np.result_type(*samples) if sample.dtype == bool else sample.dtype
    if dtype.kind in "iu":
        dtype = np.dtype("int64") if name in COMPARISONS and dtype.itemsize < 8 else dtype
        _check_integers(name, operands, Bounds.of_dtype(dtype))
    known = bounds.UNKNOWN
    if name in ("add", "subtract", "multiply") and dtype.kind in "iu":
        known = getattr(bounds, name)(first.bounds, last.bounds)
        known = known if known.is_within(Bounds.of_dtype(dtype)) else bounds.UNKNOWN  # NumPy wraps around
    return first.giving(cases.class_of(sample), cases.ufunc(name, dtype, *operands), known)


def _check_integers(name: str, operands: Sequence[Case], of_dtype: Bounds) -> None:
    last, remedy = operands[-1], "Test for it first."
    for case in operands:
        if case.cls is int and not case.bounds.is_within(of_dtype):
            cases.cannot_show_if(case, cases.outside(case, of_dtype), "an int does not fit NumPy's dtype", remedy)
    if name in ("floor_divide", "remainder") and last.bounds.includes(0):
        is_zero = cases.ufunc("logical_not", last.sort.dtype, last)
        cases.cannot_show_if(last, jnp.any(is_zero), "NumPy divides an integer by zero", remedy)
    if name in ("power", "left_shift", "right_shift") and not last.bounds.is_within(Bounds(0, 63)):
        cases.cannot_show_if(last, cases.outside(last, Bounds(0, 63)), "this exponent is negative or large", remedy)


def method(case: Case, name: str, args: tuple[Hashable, ...], keywords: Mapping[str, Hashable]) -> Case:
    """One of `METHODS`, with constant arguments."""
    with np.errstate(all="ignore"):
        sample = getattr(case.sort.sample(), name)(*args, **keywords)
    if name == "astype":
        value = kernels.apply("cast", (sample.dtype,), case.value)
    else:
        value = kernels.apply("method", (name, sample.dtype, args, tuple(keywords.items())), case.value)
    return case.giving(cases.class_of(sample), value, case.bounds.plain if name in _KEEP_BOUNDS else bounds.UNKNOWN)


def item(case: Case, key: Sequence[object]) -> Case:
    """Each traced part of the key is a case."""
    samples = [np.zeros(part.sort.shape, part.sort.dtype) if isinstance(part, Case) else part for part in key]
    sample = case.sort.sample()[tuple(samples)]  # or NumPy's own IndexError
    for part, axis in zip(key, axes_of(samples, len(case.sort.shape))):
        allowed = Bounds(-case.sort.shape[axis], case.sort.shape[axis] - 1) if isinstance(part, Case) else None
        if isinstance(part, Case) and allowed and not part.bounds.is_within(allowed):
            cases.raises_if(case, cases.outside(part, allowed), IndexError(f"index is out of bounds for axis {axis}"))
    indices = [part.value if isinstance(part, Case) else np.array(part) if type(part) is list else part for part in key]
    with kernels.in_64_bits():
        value = jnp.asarray(case.value)[tuple(indices)]
    return case.giving(cases.class_of(sample), value, case.bounds.plain)


def axes_of(key: Sequence[Any], ndim: int) -> list[int]:
    """The axis at which each part of an index starts."""

    def width(part: Any) -> int:
        is_mask = getattr(part, "dtype", None) == np.bool_ or (type(part) is list and np.array(part).dtype == bool)
        return np.ndim(part) if is_mask else 0 if part is None or part is ... or type(part) is bool else 1

    skipped = ndim - sum(map(width, key))
    return list(itertools.accumulate((skipped if part is ... else width(part) for part in key), initial=0))[:-1]
