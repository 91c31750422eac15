"""Python's operators on `bool`, `int` and `float`. Each goes by the name of NumPy's ufunc."""

import operator
from collections.abc import Callable

import numpy as np

from jaxstable.compat import tracer_hooks
from jaxstable.flow.numbers import bounds, cases, kernels
from jaxstable.flow.numbers.bounds import INT64, Bounds
from jaxstable.flow.numbers.cases import DTYPES, Case

COMPARISONS: dict[str, Callable] = {
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "equal": operator.eq, "not_equal": operator.ne,
}  # fmt: skip
OPERATORS: dict[str, Callable] = {
    **COMPARISONS,
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow, "matmul": operator.matmul,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "left_shift": operator.lshift, "right_shift": operator.rshift,
    "negative": operator.neg, "positive": operator.pos, "absolute": operator.abs, "invert": operator.invert,
}  # fmt: skip
_BOUNDS_OF_FLOATS: dict[str, Callable[..., Bounds]] = {
    "add": bounds.add, "subtract": bounds.subtract, "multiply": bounds.multiply, "divide": bounds.true_divide,
    "negative": bounds.negative, "positive": lambda operand: operand, "absolute": bounds.absolute,
}  # fmt: skip
_BOUNDS_OF_INTS: dict[str, Callable[..., Bounds]] = {
    **_BOUNDS_OF_FLOATS,
    "floor_divide": bounds.floor_divide, "remainder": bounds.remainder, "power": bounds.integer_power,
    "bitwise_and": bounds.bitwise_and, "bitwise_or": bounds.bitwise_or, "bitwise_xor": bounds.bitwise_or,
    "left_shift": bounds.left_shift, "right_shift": bounds.right_shift,
    "invert": lambda operand: bounds.subtract(Bounds(-1, -1), operand),
}  # fmt: skip
_INT, _FLOAT = DTYPES[int], DTYPES[float]
_USE_FLOATS = "Keep it smaller, as with `%`, or use floats."


def apply(name: str, *operands: Case) -> list[Case]:
    """The operands have one `when`. Only a power can have two types."""
    first, last = operands[0], operands[-1]
    cls = type(OPERATORS[name](*(each.cls(1) for each in operands)))  # or Python's own TypeError
    if name in ("divide", "floor_divide", "remainder") and last.bounds.includes(0):
        is_zero = cases.ufunc("equal", DTYPES[last.cls], last, cases.literal(0, last))
        cases.raises_if(last, is_zero, lambda: OPERATORS[name](first.cls(1), last.cls(0)))
    if name in COMPARISONS:
        return [_comparison(name, first, last)]
    if name == "power":
        return _integer_power(first, last) if cls is int else [float_power(first, last)]
    if cls is bool:
        return [first.giving(bool, cases.ufunc(name, DTYPES[bool], *operands))]
    return [_on_floats(name, *operands) if cls is float else _on_ints(name, *operands)]


def _comparison(name: str, left: Case, right: Case) -> Case:
    has_float = float in (left.cls, right.cls)
    # Rounding the int changes nothing unless the float is as large, and none is rounded to infinity.
    is_safe = any(each.bounds.magnitude < 2**53 or each.bounds.low in (np.inf, -np.inf) for each in (left, right))
    for each in (left, right) if has_float and not is_safe else ():
        cases.require_exact_as(each, _FLOAT)
    return left.giving(bool, cases.ufunc(name, _FLOAT if has_float else _INT, left, right))


def _on_floats(name: str, *operands: Case) -> Case:
    # Python divides ints of any size without rounding them first.
    for each in operands if all(each.cls is not float for each in operands) else ():
        cases.require_exact_as(each, _FLOAT)
    as_floats = [bounds.corners(float, each.bounds) for each in operands]
    known = _BOUNDS_OF_FLOATS[name](*as_floats) if name in _BOUNDS_OF_FLOATS else bounds.UNKNOWN
    return operands[0].giving(float, cases.ufunc(name, _FLOAT, *operands), known)


def _on_ints(name: str, *operands: Case) -> Case:
    first, last = operands[0], operands[-1]
    if name.endswith("shift") and last.bounds.low < 0:
        cases.raises_if(last, cases.outside(last, Bounds(0, INT64.high)), lambda: OPERATORS[name](1, -1))
    known = _BOUNDS_OF_INTS[name](*(each.bounds for each in operands))
    if not known.is_within(INT64):
        overflows = kernels.apply("overflows", (name,), *(each.value for each in operands))
        cases.cannot_show_if(first, overflows, "an int grows past 64 bits", _USE_FLOATS)
    return first.giving(int, cases.ufunc(name, _INT, *operands), known)


def _integer_power(base: Case, exponent: Case) -> list[Case]:
    """A negative exponent gives a float."""
    if exponent.bounds.low >= 0:
        return [_on_ints("power", base, exponent)]
    if exponent.bounds.high < 0:
        return [float_power(base, exponent)]
    is_negative = cases.outside(exponent, Bounds(0, INT64.high))
    _, eqn = tracer_hooks.definition_of(exponent.value)
    # Two types would make a float of the result wherever JAX gets it, so they are only for such as `2**-k`.
    if exponent.bounds.high > 0 and not (eqn and eqn.params.get("options", ())[:1] == ("negative",)):
        cases.cannot_show_if(base, is_negative, "an int is raised to a negative power", "Make the base a float.")
        return [_on_ints("power", base, exponent)]
    whole, fraction = (cases.both(base.when, each) for each in (~is_negative, is_negative))
    below_zero = exponent._replace(bounds=Bounds(exponent.bounds.low, -1), when=fraction)
    return [
        _on_ints("power", base._replace(when=whole), exponent._replace(when=whole)),
        float_power(base._replace(when=fraction), below_zero),
    ]


def float_power(base: Case, exponent: Case) -> Case:
    result = cases.ufunc("power", _FLOAT, base, exponent)
    is_whole = exponent.cls is not float or (
        exponent.bounds.low == exponent.bounds.high and exponent.bounds.low % 1 == 0
    )
    sizes = bounds.absolute(base.bounds) if is_whole else base.bounds
    # At a finite exponent of at most 1, nothing overflows, and an infinite base is no error.
    is_root = sizes.low >= 0 and exponent.bounds.is_within(Bounds(0, 1))
    known = bounds.corners(lambda a, b: float(a) ** b, sizes, exponent.bounds) if sizes.low >= 0 else bounds.UNKNOWN
    if not is_root and not known.is_finite:
        has_none = kernels.apply("has_no_result", (), result, base.value, exponent.value)
        cases.cannot_show_if(base, has_none, "this power has no result as a float", "Use jax.numpy, which gives a NaN.")
    return base.giving(float, result, known if base.bounds.low >= 0 else Bounds(-known.high, known.high))
