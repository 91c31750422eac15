"""One type that a number can have, with its exact value, and the checks on it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.compat import traces, wide
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, session
from jaxstable.flow.numbers import bounds, kernels
from jaxstable.flow.numbers.bounds import UNKNOWN, Bounds

Condition: TypeAlias = bool | jax.Array  # a traced one is a scalar bool
DTYPES: dict[type, np.dtype] = {bool: np.dtype("bool"), int: np.dtype("int64"), float: np.dtype("float64")}


class Sort(NamedTuple):
    """A type as Python sees it. `cls` is `bool`, `int`, `float`, one of NumPy's, or `jax.Array`."""

    cls: type
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def is_python(self) -> bool:
        return self.cls in DTYPES

    @property
    def is_array(self) -> bool:
        return self.cls is jax.Array

    @property
    def narrow_dtype(self) -> np.dtype:
        """What JAX makes of it."""
        return self.dtype if self.is_array else jax.dtypes.canonicalize_dtype(self.dtype)

    def sample(self) -> Any:
        """A value of this type, from which to learn the type of a result."""
        return np.broadcast_to(self.dtype.type(1), self.shape) if self.cls is np.ndarray else self.cls(1)


class Case(NamedTuple):
    """A number has this type and value wherever `when` holds. Elsewhere the value means nothing."""

    cls: type
    value: jax.Array
    bounds: Bounds = UNKNOWN
    when: Condition = True

    @property
    def sort(self) -> Sort:
        aval = jax.typeof(self.value)
        return Sort(self.cls, aval.shape, aval.dtype)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.sort.dtype, jnp.inexact)

    @property
    def is_weak(self) -> bool:
        """Whether it takes the dtype of an array that it meets."""
        return self.cls in (int, float) or (self.cls is jax.Array and jax.typeof(self.value).weak_type)

    def giving(self, cls: type, value: jax.Array, known: Bounds = UNKNOWN) -> "Case":
        """The result of an operation on this one."""
        return Case(cls, value, known.clipped(Bounds.of_dtype(jax.typeof(value).dtype)), self.when)


def is_real(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and array.dtype.isnative


def class_of(value: object) -> type:
    """The `cls` of a case that stands for this value."""
    return np.ndarray if isinstance(value, np.ndarray) else type(value)


def constant(value: Any) -> Case | None:
    """None unless it is a real number or a NumPy array of such, and fits 64 bits."""
    if values.is_numeric_numpy(value) and is_real(value):
        is_whole = value.dtype.kind != "f" and value.size > 0
        known = Bounds(int(value.min()), int(value.max())) if is_whole else UNKNOWN
        return Case(class_of(value), wide.constant(value), known)
    cls = next((each for each in DTYPES if isinstance(value, each)), None) if values.is_python_scalar(value) else None
    if cls is None or (cls is int and not bounds.INT64.includes(value)):
        return None
    return Case(cls, wide.constant(value, DTYPES[cls]), Bounds.of(value))


def literal(value: float, like: Case) -> Case:
    return like.giving(type(value), wide.constant(value, DTYPES[type(value)]), Bounds.of(value))


@contextlib.contextmanager
def staging() -> Iterator[None]:
    """Eager Python computes with its numbers at once, even inside a `scan`. So we do in the trace of the path."""
    current = session.local.session
    with contextlib.nullcontext() if current is None or current.path is None else traces.using(current.path.trace):
        yield


def ufunc(name: str, dtype: np.dtype, *operands: Case) -> jax.Array:
    kernel = "python" if all(each.sort.is_python for each in operands) else "numpy"
    return kernels.apply(kernel, (name, dtype), *(each.value for each in operands))


def both(left: Condition, right: Condition) -> Condition:
    return right if left is True else left if right is True else left & right


def truth(case: Case) -> jax.Array:
    """Of a case with one item."""
    sort = case.sort
    if sort.dtype == bool:
        found = case.value
    elif sort.is_array:
        found = case.value != 0
    else:
        found = kernels.apply("cast", (DTYPES[bool],), case.value)
    return jnp.reshape(found, ()) if sort.shape else found


def select(cases: Sequence[Case], value_of: Callable[[Case], jax.Array]) -> jax.Array:
    """`value_of` the one that applies. They must all have one type."""
    result = value_of(cases[0])
    for case in cases[1:]:
        result = jax.lax.select_n(case.when, result, value_of(case))
    return result


def joined(cases: Sequence[Case]) -> list[Case]:
    """One case for each type."""
    by_sort: dict[Sort, list[Case]] = {}
    for case in cases:
        by_sort.setdefault(case.sort, []).append(case)
    found = []
    for alike in by_sort.values():
        with staging():
            when = True if len(by_sort) == 1 else functools.reduce(jnp.logical_or, [each.when for each in alike])
        known = bounds.union(each.bounds for each in alike)
        found.append(Case(alike[0].cls, select(alike, lambda each: each.value), known, when))
    return found


# Checks. Where one fires, a direct call is made again by Python, and any other raises.


def raises_if(case: Case, failed: jax.Array, error: Exception | Callable[[], object]) -> None:
    """Python raises there. In place of its error, this takes a function that raises it."""
    if not isinstance(error, Exception):
        try:
            error()
        except Exception as raised:
            error = raised
    assert isinstance(error, Exception)
    if failures.may_be_caught():
        cannot_show_if(
            case, failed, f"this raises {type(error).__name__} inside a `try` or `with`", "Test for it first."
        )
    else:
        _flag(case, failed, error)


def cannot_show_if(case: Case, failed: jax.Array, problem: str, remedy: str) -> None:
    """Python goes on there, with a value that 64 bits cannot show."""
    session.current().inexact_checks += 1
    _flag(
        case, failed, ControlFlowError(f"{origins.user_site()}: {problem}, which one program cannot follow. {remedy}")
    )


def _flag(case: Case, failed: jax.Array, error: Exception) -> None:
    error = error.with_traceback(failures.traceback_at(origins.user_site()))
    failures.abort_if(jnp.asarray(both(case.when, failed)), error, needs_python=True)


def outside(case: Case, allowed: Bounds) -> jax.Array:
    return kernels.apply("outside", allowed[:2], case.value)


def exact_in(dtype: np.dtype) -> Bounds:
    """The ints that a float of this dtype holds without rounding."""
    limit = 2 ** (jnp.finfo(dtype).nmant + 1)
    return Bounds(-limit, limit)


def require_exact_as(case: Case, dtype: np.dtype) -> None:
    """For an int that becomes a float of this dtype."""
    if case.cls is int and not case.bounds.is_within(exact_in(dtype)):
        is_rounded = outside(case, exact_in(dtype))
        cannot_show_if(case, is_rounded, f"an int has more digits than a {dtype}", "Keep it smaller, or use floats.")


def allowed_as(sort: Sort, dtype: np.dtype) -> Bounds:
    """The values of this type that stay the same as `dtype`, apart from JAX's own rounding of a float."""
    if sort.is_array or sort.dtype.kind not in "iu":
        return UNKNOWN
    return Bounds.of_dtype(dtype if dtype.kind in "iu" else sort.narrow_dtype)


def narrowed(cases: Sequence[Case], dtype: np.dtype, weak_type: bool) -> jax.Array:
    """The one array that JAX computes with in place of these."""
    for case in cases:
        allowed = allowed_as(case.sort, dtype)
        if not case.bounds.is_within(allowed):
            with staging():
                _flag(case, outside(case, allowed), too_large(dtype))
    # An array may belong to a `grad`. Anything else belongs to the path, and so can be used again after that.
    with contextlib.nullcontext() if any(case.sort.is_array for case in cases) else staging():
        return select(cases, lambda case: as_type(case, dtype, weak_type))


def too_large(dtype: np.dtype) -> OverflowError:
    problem = f"{origins.user_site()}: an int is too large for the {dtype} in which JAX gets it."
    return OverflowError(f"{problem} Make it a float, or turn on jax_enable_x64.")


def as_type(case: Case, dtype: np.dtype, weak_type: bool) -> jax.Array:
    aval = jax.typeof(case.value)
    if values.is_tracer(case.value) and (aval.dtype, aval.weak_type) == (dtype, weak_type):
        return case.value
    return traces.set_weak_type(case.value, dtype, weak_type)
