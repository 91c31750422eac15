"""What is known at trace time about the value of a number, so that a check which cannot fire is left out."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np


class Drift(NamedTuple):
    """A value is a loop's variable from the start of the iteration, plus `step`. Or else it is within `reset`."""

    variable: object
    step: "Bounds"
    reset: "Bounds | None" = None


class Bounds(NamedTuple):
    """Both ends are included. Unless both are finite, a float may also be NaN."""

    low: float = -math.inf
    high: float = math.inf
    drift: Drift | None = None

    @classmethod
    def of(cls, value: float) -> "Bounds":
        return cls() if value != value else cls(value, value)

    @classmethod
    def of_dtype(cls, dtype: np.dtype) -> "Bounds":
        if dtype.kind in "iu":
            return cls(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        return cls(0, 1) if dtype.kind == "b" else cls()

    @property
    def plain(self) -> "Bounds":
        return Bounds(self.low, self.high)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return self.magnitude < math.inf

    def includes(self, value: float) -> bool:
        return self.low <= value <= self.high

    def is_within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high

    def clipped(self, other: "Bounds") -> "Bounds":
        """For a value that is known to be within both."""
        low, high = (min(max(end, other.low), other.high) for end in self[:2])
        return Bounds(low, high, self.drift)


UNKNOWN = Bounds()
ZERO = Bounds(0, 0)
INT64 = Bounds.of_dtype(np.dtype("int64"))


def union(all_bounds: Iterable[Bounds]) -> Bounds:
    items = list(all_bounds)
    hull = Bounds(min(each.low for each in items), max(each.high for each in items))
    variable = next((each.drift.variable for each in items if each.drift), None)
    if variable is None:
        return hull
    drifts = [each.drift for each in items if each.drift and each.drift.variable is variable]
    resets = [each.plain for each in items if not each.drift or each.drift.variable is not variable]
    resets += [drift.reset for drift in drifts if drift.reset]
    return hull._replace(drift=Drift(variable, union(each.step for each in drifts), union(resets) if resets else None))


def corners(function: Callable[..., float], *operands: Bounds) -> Bounds:
    """Of a function that only rises or only falls in each operand. Unknown if it raises at an end."""
    try:
        results = [function(*ends) for ends in itertools.product(*(each[:2] for each in operands))]
    except (ArithmeticError, ValueError):
        return UNKNOWN
    if any(each != each for each in results):
        return UNKNOWN
    found = Bounds(min(results), max(results))
    return found if all(each.is_finite for each in operands) or not found.is_finite else Bounds(found.low)


def add(left: Bounds, right: Bounds) -> Bounds:
    total = corners(lambda a, b: a + b, left, right)
    if left.drift is None and right.drift is not None:
        left, right = right, left
    if left.drift is None:
        return total
    variable, step, reset = left.drift
    return total._replace(drift=Drift(variable, add(step, right.plain), reset and add(reset, right.plain)))


def negative(operand: Bounds) -> Bounds:
    return Bounds(-operand.high, -operand.low)


def subtract(left: Bounds, right: Bounds) -> Bounds:
    return add(left, negative(right))


def multiply(left: Bounds, right: Bounds) -> Bounds:
    return corners(lambda a, b: a * b, left, right)


def absolute(operand: Bounds) -> Bounds:
    return Bounds(max(operand.low, -operand.high, 0), operand.magnitude)


def true_divide(left: Bounds, right: Bounds) -> Bounds:
    return UNKNOWN if right.includes(0) else corners(lambda a, b: a / b, left, right)


def floor_divide(left: Bounds, right: Bounds) -> Bounds:
    """Of ints."""
    return Bounds(-left.magnitude, left.magnitude) if right.includes(0) else corners(lambda a, b: a // b, left, right)


def remainder(_: Bounds, right: Bounds) -> Bounds:
    """Of ints."""
    return Bounds(min(right.low + 1, 0), max(right.high - 1, 0))


def integer_power(base: Bounds, exponent: Bounds) -> Bounds:
    """For the exponents that are not negative."""
    is_huge = base.magnitude > 1 and exponent.high > 64
    largest = math.inf if is_huge else max(base.magnitude, 1) ** min(max(exponent.high, 0), 64)
    return Bounds(min(base.low, 1) if base.low >= 0 else -largest, largest)


def left_shift(left: Bounds, right: Bounds) -> Bounds:
    return multiply(left, integer_power(Bounds(2, 2), right))


def right_shift(left: Bounds, _: Bounds) -> Bounds:
    return Bounds(min(left.low, 0), max(left.high, 0))


def bitwise_and(left: Bounds, right: Bounds) -> Bounds:
    highs = [each.high for each in (left, right) if each.low >= 0]
    return Bounds(0, min(highs)) if highs else bitwise_or(left, right)


def bitwise_or(left: Bounds, right: Bounds) -> Bounds:
    """And of `^`."""
    limit = 2 ** int(max(left.magnitude, right.magnitude)).bit_length()
    return Bounds(0 if min(left.low, right.low) >= 0 else -limit, limit - 1).clipped(INT64)
