"""Joins a list that a rolled loop has filled, with no equation for each of its items."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable.capture import values
from jaxstable.flow import rows
from jaxstable.flow.numbers import bounds, cases, kernels, number
from jaxstable.flow.numbers.cases import Case
from jaxstable.flow.rows import RowTracer

# Each of these gives the same for an array as for the list of its rows, as `jnp.array` does.
JOINING = frozenset(map(id, (jnp.stack, jnp.concatenate, jnp.vstack, jnp.hstack)))


def join(function: Callable, /, *args: Any, **kwargs: object) -> object:
    whole = _stacked(args[0]) if args and _has_rows(args[0]) else None
    return function(*args, **kwargs) if whole is None else function(whole, *args[1:], **kwargs)


def total(items: Any, *args: Any, **kwargs: Any) -> object:
    """`sum`."""
    if args or kwargs or not _has_rows(items) or type(items[-1]) in (list, tuple):
        return sum(items, *args, **kwargs)
    exact = _exactly(items)
    if exact is not None and exact.cls in (int, float):
        known = bounds.multiply(exact.bounds, bounds.Bounds.of(len(items)))
        if exact.cls is float or known.is_within(bounds.INT64):
            value = kernels.apply("method", ("sum", exact.sort.dtype, (), ()), exact.value)
            return number.made_of(
                [exact.giving(exact.cls, value, known if exact.cls is int else bounds.UNKNOWN)], number.Origin.of(items)
            )
    whole = None if any(map(number.is_number, items)) else _stacked(items)
    return sum(items) if whole is None else whole.sum(0, dtype=(0 + items[-1]).dtype)


def _has_rows(items: Any) -> bool:
    if type(items) not in (list, tuple) or len(items) < 2:
        return False
    middle = jax.tree.leaves(items[len(items) // 2]) if type(items[0]) in (list, tuple) else [items[len(items) // 2]]
    parts = [part for each in middle for part in (each.tracers() if number.is_number(each) else [each])]
    return any(type(part) is RowTracer for part in parts)


def _exactly(items: Sequence[Any]) -> Case | None:
    """For numbers of one type, a case whose value has them all."""
    found = [case for each in items for case in number.cases_of(each) or ()]
    if len(found) != len(items) or len({case.sort for case in found}) != 1 or found[0].sort.is_array:
        return None
    return Case(found[0].cls, rows.stacked([case.value for case in found]), bounds.union(x.bounds.plain for x in found))


def _stacked(items: Sequence[Any]) -> jax.Array | None:
    """None unless they all have one type."""
    if all(type(each) in (list, tuple) and len(each) == len(items[0]) for each in items):
        columns = [_stacked(column) for column in zip(*items)]
        is_whole = all(each is not None and each.shape == columns[0].shape for each in columns)  # type: ignore[union-attr]
        return jnp.stack(columns, axis=1) if is_whole else None  # type: ignore[arg-type]
    if not all(map(values.is_jax_value, items)):
        return None
    if (exact := _exactly(items)) is not None:
        return cases.narrowed([exact], exact.sort.narrow_dtype, weak_type=False)
    like = items[len(items) // 2]
    found = (
        [each if type(each) is RowTracer else jnp.asarray(each) for each in items] if type(like) is RowTracer else []
    )
    for position, each in enumerate(found):
        if each.shape != like.shape or jnp.result_type(each, like) != like.dtype:
            return None
        if each.dtype != like.dtype:
            found[position] = each.astype(like.dtype)
    return rows.stacked(found).astype(like.dtype) if found else None
