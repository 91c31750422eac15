"""`int`, `float`, `round` and the functions of `math`, on one case of a scalar."""

import math
import sys

import jax
import jax.numpy as jnp

from jaxstable.flow.numbers import bounds, cases, kernels, python_operators
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import DTYPES, Case

_FLOAT = DTYPES[float]
_FITS_INT64 = Bounds(-(2.0**63), math.nextafter(2.0**63, 0))
_MAX_DIGITS = 11  # of `round`. Up to here a power of ten has 26 bits, which its kernel relies on
ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
_TESTS = ("isfinite", "isinf", "isnan")
# By their names in `math`. Each of these only rises or only falls.
_MONOTONIC = {
    "sqrt": "sqrt", "exp": "exp", "expm1": "expm1", "log": "log", "log2": "log2", "log10": "log10", "log1p": "log1p",
    "asin": "arcsin", "acos": "arccos", "sinh": "sinh", "acosh": "arccosh", "atanh": "arctanh",
}  # fmt: skip
# These raise for no operand, and have these bounds.
_TOTAL = {
    "tanh": ("tanh", Bounds(-1, 1)), "atan": ("arctan", Bounds(-2, 2)), "atan2": ("arctan2", Bounds(-4, 4)),
    "asinh": ("arcsinh", Bounds()), "fabs": ("fabs", Bounds(0)), "copysign": ("copysign", Bounds()),
    "hypot": ("hypot", Bounds(0)), "radians": ("radians", Bounds()), "degrees": ("degrees", Bounds()),
    "erf": ("erf", Bounds(-1, 1)), "erfc": ("erfc", Bounds(0, 2)),
}  # fmt: skip
_PERIODIC = {"sin": Bounds(-1, 1), "cos": Bounds(-1, 1), "tan": Bounds()}
_BINARY = ("atan2", "copysign", "hypot", "pow", "fmod")


def as_float(case: Case) -> Case:
    if case.cls is float:
        return case
    is_differentiable = case.sort.is_array and case.is_float
    value = (
        kernels.apply("float", (), case.value) if is_differentiable else kernels.apply("cast", (_FLOAT,), case.value)
    )
    return case.giving(float, value, bounds.corners(float, case.bounds))


def as_int(case: Case, rounding: str = "trunc") -> Case:
    if case.cls is int:
        return case
    known = case.bounds
    if case.is_float:
        case = case.giving(float, cases.ufunc(ROUNDINGS[rounding], _FLOAT, case))
        known = bounds.union([bounds.corners(math.floor, known), bounds.corners(math.ceil, known)])
    if not known.is_within(bounds.INT64):
        allowed = _FITS_INT64 if case.is_float else Bounds(0, bounds.INT64.high)
        problem = "this makes an int of a NaN, or of a number past 64 bits"
        cases.cannot_show_if(case, cases.outside(case, allowed), problem, "Test for it first.")
    return case.giving(int, kernels.apply("cast", (DTYPES[int],), case.value), known)


def item(case: Case) -> Case:
    """Of an array with one item."""
    cls = float if case.is_float else bool if case.sort.dtype == bool else int
    case = case._replace(value=jnp.reshape(case.value, ())) if case.sort.shape else case
    if cls is int:
        return as_int(case)
    return case.giving(cls, kernels.apply("cast", (DTYPES[cls],), case.value), case.bounds)


def can_round(digits: object) -> bool:
    return digits is None or (type(digits) is int and 0 <= digits <= _MAX_DIGITS)


def rounded(case: Case, digits: int | None) -> Case:
    """Of one of Python's numbers."""
    if digits is None or case.cls is not float:
        return as_int(case, "round")
    return case.giving(float, kernels.apply("round_to_digits", (digits,), case.value))


def name_in_math(ufunc: str) -> str:
    """Empty unless that function of `math` gives just what the ufunc does."""
    return "" if ufunc in ROUNDINGS.values() else ufunc.replace("arc", "a")


def can_apply(name: str, operand_count: int) -> bool:
    if operand_count == 2:
        return name in (*_BINARY, "log")
    known = (*ROUNDINGS, *_TESTS, *_MONOTONIC, *_TOTAL, *_PERIODIC, "cosh")
    return operand_count == 1 and name in known and name not in _BINARY


def apply(name: str, *operands: Case) -> Case:
    """The function of `math`, for which `can_apply`. The operands have one `when`."""
    if name in ROUNDINGS:
        (case,) = operands
        return as_int(case if case.sort.is_python else as_float(case), name)
    first, *_ = floats = [as_float(each) for each in operands]
    if name in _TESTS:
        return first.giving(bool, cases.ufunc(name, _FLOAT, first))
    if name in _TOTAL:
        ufunc, known = _TOTAL[name]
        return first.giving(float, cases.ufunc(ufunc, _FLOAT, *floats), _unless_nan(known, *floats))
    if name == "pow":
        return python_operators.float_power(*floats)
    if name == "log" and len(floats) == 2:
        return _logarithm(*floats)
    result = cases.ufunc(_MONOTONIC.get(name, name), _FLOAT, *floats)
    if not _is_defined(name, first.bounds):
        cases.raises_if(
            first, kernels.apply("has_no_result", (), result, *(each.value for each in floats)), _error(name)
        )
    known = _widened(bounds.corners(getattr(math, name), first.bounds)) if name in _MONOTONIC else bounds.UNKNOWN
    if name in ("sqrt", "exp"):
        known = known.clipped(Bounds(0))
    return first.giving(float, result, _unless_nan(_PERIODIC.get(name, known), first))


def _unless_nan(known: Bounds, *operands: Case) -> Bounds:
    return known if all(each.bounds.is_finite for each in operands) else Bounds(known.low)


def _is_defined(name: str, operand: Bounds) -> bool:
    """For all that is within these bounds."""
    if name not in _MONOTONIC:
        return name in _PERIODIC and operand.is_finite
    ends = operand.clipped(Bounds(-sys.float_info.max, sys.float_info.max))
    return bounds.corners(getattr(math, name), ends) != bounds.UNKNOWN


def _widened(known: Bounds) -> Bounds:
    """XLA may round a function otherwise than Python's library does."""
    return bounds.multiply(known, Bounds(1 - 1e-12, 1 + 1e-12))


def _error(name: str) -> Exception:
    is_too_large = name in ("exp", "expm1", "sinh", "cosh")
    return OverflowError("math range error") if is_too_large else ValueError("math domain error")


def _logarithm(value: Case, base: Case) -> Case:
    (result,) = python_operators.apply("divide", apply("log", value), apply("log", base))
    # The last bit decides what `int` or `ceil` makes of it, and there XLA may differ from Python.
    is_doubtful: jax.Array = kernels.apply("is_nearly_whole", (), result.value)
    problem = "this logarithm is a whole number but for rounding"
    cases.cannot_show_if(result, is_doubtful, problem, "Use math.log2 or math.log10.")
    return result
