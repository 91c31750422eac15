"""What a `for` can loop over by a traced position: ranges, arrays, and `enumerate`, `zip` or `reversed` of them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable import compat
from jaxstable.capture import values


class Indexed:
    """An iterable whose items can also be computed from a traced position."""

    def __init__(self, length: Any, item: Callable[[Any], Any]) -> None:
        self.length, self.item = length, item  # a length of None is endless

    def __iter__(self) -> Iterator[Any]:
        """For a `zip` with Python objects, which takes one item at a time."""
        return map(self.item, itertools.count() if self.length is None else range(self.length))


def indexed(iterable: Any) -> Indexed | None:
    if type(iterable) is Indexed:
        return iterable
    if type(iterable) is range:
        start, step = iterable.start, iterable.step
        return Indexed(max(0, -((start - iterable.stop) // step)), lambda n: start + n * step)
    if (
        (values.is_array(iterable) or values.is_numeric_numpy(iterable))
        and type(iterable) is not jax.Ref
        and iterable.ndim
    ):
        return Indexed(len(iterable), lambda n: jnp.asarray(iterable)[n] if values.is_tracer(n) else iterable[n])
    return None


def traced_range(start: Any, stop: Any, step: Any) -> Indexed:
    bounds = [start, stop, step]
    for n, bound in enumerate(bounds):
        if values.is_tracer(bound):
            if bound.shape or not jnp.issubdtype(bound.dtype, jnp.integer):
                raise TypeError("Only integer scalar arrays can be converted to a scalar index.")
            bounds[n] = as_python_int(bound)
    start, stop, step = bounds
    return Indexed(-((start - stop) // step), lambda n: start + n * step)


def as_python_int(value: Any) -> Any:
    return compat.set_weak_type(jnp.reshape(value, ()), jnp.result_type(int), True)


def combine(function: Any, sources: Sequence[Indexed | None], start: Any = 0) -> Indexed | None:
    """`enumerate`, `zip` or `reversed` of these, if all are `Indexed`."""
    parts = [source for source in sources if source is not None]
    if not parts or len(parts) < len(sources):
        return None
    first, lengths = parts[0], [part.length for part in parts if part.length is not None]
    if function is enumerate:
        return Indexed(first.length, lambda n: (start + n, first.item(n)))
    if function is reversed:
        return (
            Indexed(first.length, lambda n: first.item(first.length - 1 - n))
            if len(lengths) == 1 == len(parts)
            else None
        )
    shortest = (
        functools.reduce(jnp.minimum if any(map(values.is_tracer, lengths)) else min, lengths) if lengths else None
    )
    return Indexed(shortest, lambda n: tuple(part.item(n) for part in parts))
