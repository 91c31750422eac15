"""What a `for` can loop over by a traced position: ranges, arrays, and `enumerate`, `zip` or `reversed` of them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

from jaxstable.capture import values
from jaxstable.flow.numbers import bounds, cases, number
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.runtime.scalars import as_python_int, bounds_of, extremum, is_integer, truth, within

Integer: TypeAlias = Any  # an int, or a number that stands for one


class Indexed:
    """An iterable whose items can also be computed from a traced position."""

    def __init__(self, length: Integer | None, item: Callable[[Integer], object]) -> None:
        self.length = length  # None if it is endless
        self.item = item

    def __iter__(self) -> Iterator[object]:
        """For a `zip` with Python objects, which takes one item at a time."""
        return map(self.item, itertools.count() if self.length is None else range(self.length))


class OwnIterator:
    """An iterator that the `for` itself made, so nothing else can see how far it has got."""

    def __init__(self, items: Iterable[object], made_from: Sequence[object]) -> None:
        self._items = items
        self.made_from = [each for source in made_from for each in underlying(source)]

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)


def underlying(items: object) -> Sequence[object]:
    """The user's own iterables from which these items come."""
    return items.made_from if type(items) is OwnIterator else [items]


def indexed(items: Any) -> Indexed | None:
    if type(items) is Indexed:
        return items
    if type(items) is range:
        return _range(items.start, items.stop, items.step)
    is_numpy = type(items) is number.NumpyArray or (values.is_numeric_numpy(items) and cases.is_real(items))
    if not (is_numpy or (values.is_array(items) and type(items) is not jax.Ref)) or not items.ndim:
        return None

    def row(position: Integer) -> object:
        position = within(position, Bounds(0, len(items) - 1))
        return number.item(items, position) if is_numpy and values.is_tracer(position) else items[position]

    return Indexed(len(items), row)


def iterable(function: Callable, *args: Any) -> object:
    """`function(*args)`, where that is the iterable of a `for`."""
    if function is range and any(map(values.is_tracer, args)) and 1 <= len(args) <= 3:
        return _traced_range(*args) if len(args) > 1 else _traced_range(0, *args)
    if function is itertools.count and len(args) <= 2 and all(type(arg) is int for arg in args):
        return _count(*args)
    if function is enumerate or function is zip or function is reversed:
        sources, extra = (args[:1], args[1:]) if function is enumerate else (args, ())
        parts = [part for part in map(indexed, sources) if part is not None]
        combined = _combine(function, parts, *extra) if parts and len(parts) == len(sources) else None
        return combined or OwnIterator(function(*args), sources)
    return function(*args)


def _count(start: int = 0, step: int = 1) -> Indexed:
    return Indexed(None, lambda n: start + n * step)


def _range(start: Integer, stop: Integer, step: Integer) -> Indexed:
    is_plain = type(start) is type(step) is int and (start, step) == (0, 1)
    length = stop if is_plain else -((start - stop) // step)  # rounded up

    def item(position: Integer) -> Integer:
        found = position if is_plain else start + position * step
        if not values.is_tracer(found):
            return found
        if type(step) is not int:
            return within(found, bounds.union([bounds_of(start), bounds_of(stop)]))
        if type(start) is type(length) is int and length > 0:
            return within(found, bounds.union([Bounds.of(start), Bounds.of(start + (length - 1) * step)]))
        first, last = bounds_of(start), bounds_of(stop)
        return within(found, Bounds(first.low, last.high - 1) if step > 0 else Bounds(last.low + 1, first.high))

    return Indexed(max(length, 0) if type(length) is int else length, item)


def _traced_range(start: Integer, stop: Integer, step: Integer = 1) -> Indexed:
    if truth(step == 0):
        raise ValueError("range() arg 3 must not be zero")
    return _range(_as_bound(start), _as_bound(stop), _as_bound(step))


def _as_bound(bound: Integer) -> Integer:
    if values.is_host_number(bound):
        bound.need()
    if values.is_tracer(bound) and not number.is_number(bound) and not is_integer(bound):
        raise TypeError("Only integer scalar arrays can be converted to a scalar index.")
    return as_python_int(bound) if is_integer(bound) else operator.index(bound)


def _combine(function: Callable, parts: Sequence[Indexed], start: Integer = 0) -> Indexed | None:
    first = parts[0]
    if function is enumerate:
        return Indexed(first.length, lambda n: (start + n, first.item(n)))
    if function is reversed:
        length = first.length
        return None if length is None or len(parts) > 1 else Indexed(length, lambda n: first.item(length - 1 - n))
    lengths = [part.length for part in parts if part.length is not None]
    return Indexed(functools.reduce(_shorter, lengths) if lengths else None, lambda n: tuple(p.item(n) for p in parts))


def _shorter(left: Integer, right: Integer) -> Integer:
    return extremum(min, left, right) if values.is_tracer(left) or values.is_tracer(right) else min(left, right)
