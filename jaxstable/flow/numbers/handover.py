"""Turns the outputs of a program into the number that eager Python would have had."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import traces
from jaxstable.flow import failures, rows
from jaxstable.flow.numbers import cases, operations
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import DTYPES, Case


class Layout(NamedTuple):
    """The leaves of a number are the value of each case, and then, if there are several, when each applies."""

    classes: tuple[type, ...]
    bounds: tuple[Bounds, ...]

    def cases(self, leaves: Sequence[Any]) -> list[Case]:
        whens = leaves[len(self.classes) :] or [True]
        return [Case(*fields) for fields in zip(self.classes, leaves, self.bounds, whens)]


def read(layout: Layout, *leaves: Any) -> object:
    """Under an outer trace it stays an array, as JAX would make one of it there."""
    if len(leaves) == 1 and values.is_concrete_array(leaves[0]) and layout.classes[0] in DTYPES:
        return values.read_scalar(leaves[0])
    if len(leaves) == 1 and isinstance(leaves[0], np.generic) and layout.classes[0] in DTYPES:
        return leaves[0].item()
    found = layout.cases(leaves)
    if type(leaves[0]) is jax.ShapeDtypeStruct:
        return operations.narrow_type(found)
    plain: Any = traces.without_derivatives
    exact = [plain(each) for case in found for each in (case.when, None if case.sort.is_array else case.value)]
    if any(map(values.is_tracer, exact)):
        return narrowed(found)
    case = next(case for case in found if case.when is True or np.asarray(plain(case.when)))
    if case.sort.is_array:
        return case.value
    value = np.array(plain(case.value))
    return value if case.cls is np.ndarray else value.item() if case.sort.is_python else value[()]


def rows_of(stack: Any) -> Sequence[Any]:
    """For `read`. Those of a concrete stack come to the host together."""
    stack = traces.without_derivatives(stack)
    if not values.is_concrete_array(stack):
        return rows.unstack(stack)
    return list(np.asarray(stack))


def narrowed(found: Sequence[Case]) -> jax.Array:
    """As `operations.narrowed`, after the program in which a check could have been."""
    common = operations.narrow_type(found)
    for case in found:
        allowed = cases.allowed_as(case.sort, common.dtype)
        if case.cls is int and jnp.issubdtype(common.dtype, jnp.floating):
            allowed = cases.exact_in(common.dtype)
        if not case.bounds.is_within(allowed):
            failed = jnp.asarray(cases.both(case.when, cases.outside(case, allowed)))
            failures.raise_at_run_time(failed.astype(jnp.int32), [failures.Failure(cases.too_large(common.dtype))])
    return cases.select(found, lambda case: cases.as_type(case, common.dtype, common.weak_type))
