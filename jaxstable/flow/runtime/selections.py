"""Parts of an array that a traced value selects, where the shape of the result is fixed all the same."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstable.capture import values
from jaxstable.compat import functions, primitives, tracer_hooks
from jaxstable.flow.numbers import cases, number, numpy_data
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.runtime.scalars import as_python_int, is_integer, truth

_UPDATES = ("set", "add", "subtract", "multiply", "mul", "divide", "power", "min", "max")
_MAX_DEPTH = 16  # of the arithmetic in the end of a slice
_MAX_KEY_DEPTH = 6
_CONSTANT = None  # the key of that term in a sum


class _Window(NamedTuple):
    """A slice with a traced start, and the index with the whole of that axis in its place."""

    axis: int
    start: jax.Array
    length: int
    rest: tuple


def _terms(value: Any, depth: int = _MAX_DEPTH) -> collections.Counter:
    """An integer as a sum: the factor of each traced value, by its key."""
    if number.is_number(value) and len(value.cases) == 1:
        value = value.cases[0].value
    value, eqn = tracer_hooks.definition_of(value)
    if not values.is_tracer(value) and not values.is_host_number(value):
        return collections.Counter({_CONSTANT: int(value)})
    name = "" if eqn is None or not depth else _operation(eqn)
    operands = [_terms(each, depth - 1) for each in eqn.operands] if eqn and name else []
    if name == "multiply" and (constants := [each for each in operands if set(each) <= {_CONSTANT}]):
        other = operands[1] if constants[0] is operands[0] else operands[0]
        return collections.Counter({key: factor * constants[0][_CONSTANT] for key, factor in other.items()})
    if name in ("add", "subtract"):
        (operands[0].update if name == "add" else operands[0].subtract)(operands[1])
    return operands[0] if name in ("add", "subtract", "cast") else collections.Counter({_key(value, depth): 1})


def _key(value: Any, depth: int) -> Hashable:
    """Equal for two values that were computed in the same way, as `i % 4` is at both ends of a slice."""
    value, eqn = tracer_hooks.definition_of(value)
    if not values.is_array(value) and not values.is_host_number(value) and not np.ndim(value):
        return repr(np.asarray(value))
    if eqn is None or not depth or not eqn.is_function:
        return id(value)
    params = tuple((name, each if values.is_constant(each) else id(each)) for name, each in eqn.params.items())
    return eqn.name, repr(params), *(_key(each, min(depth, _MAX_KEY_DEPTH) - 1) for each in eqn.operands)


def _operation(eqn: tracer_hooks.Definition) -> str:
    """Empty unless it is one on integers that are wide enough for any index."""
    dtypes = [jax.typeof(each).dtype for each in eqn.operands]
    if not all(dtype in (np.int32, np.int64) for dtype in dtypes):
        return ""
    if eqn.name != primitives.EXACT:
        return primitives.ARITHMETIC.get(eqn.name, "")
    return "cast" if eqn.params["kernel"] == "cast" else eqn.params["options"][0] if eqn.params["options"] else ""


def _find_window(array: Any, key: object) -> _Window | None:
    parts = key if type(key) is tuple else (key,)
    for position, part in enumerate(parts):
        if type(part) is not slice or not is_integer(part.start) or not is_integer(part.stop):
            continue
        difference = _terms(part.stop)
        difference.subtract(_terms(part.start))
        length, axis = difference.pop(_CONSTANT, 0), numpy_data.axes_of(parts, array.ndim)[position]
        is_forward = part.step is None or (type(part.step) is int and part.step > 0)
        if is_forward and not any(difference.values()) and axis < array.ndim and 0 < length <= array.shape[axis]:
            rest = (*parts[:position], slice(None, None, part.step), *parts[position + 1 :])
            return _Window(axis, _checked_start(part.start, length, array.shape[axis]), length, rest)
    return None


def _checked_start(given: object, length: int, size: int) -> jax.Array:
    """Python shortens a slice that reaches past an end."""
    start = as_python_int(given)
    (case,), last = start.cases, size - length
    if not case.bounds.is_within(Bounds(0, last)):
        is_cut = truth((start > last) | (start < -size) | ((start < 0) & (start >= -length)))
        problem = "this slice reaches past the end of its array, and so is shorter"
        cases.cannot_show_if(case, jnp.asarray(is_cut), problem, "Pad the array, or clip the start.")
    return cases.as_type(case, np.dtype("int32"), weak_type=False)


def take_window(array: Any, key: object) -> tuple[object, object] | None:
    """For `array[start : start + 3]`, another array and a key that give the same. None if there is no such slice."""
    is_array = values.is_array(array) or (type(array) is np.ndarray and cases.is_real(array))
    if not is_array or type(array) is jax.Ref or (window := _find_window(array, key)) is None:
        return None
    take = functools.partial(
        lax.dynamic_slice_in_dim, start_index=window.start, slice_size=window.length, axis=window.axis
    )
    if number.is_number(array) or type(array) is np.ndarray:
        taken = number.compute(lambda case: [case.giving(case.cls, take(case.value), case.bounds.plain)], take, array)
        taken = number.as_view_of(array, taken)
    else:
        taken = take(array)
    return take_window(taken, window.rest) or (taken, window.rest)


def traced_update(method: Callable) -> Callable | None:
    """For a method such as `array.at[key].set`, if JAX would refuse that key."""
    found = functions.indexed_by(method)
    if found is None or method.__name__ not in _UPDATES:
        return None
    array, key = found
    parts = key if type(key) is tuple else (key,)
    has_traced_shape = any(_is_mask(part) or (type(part) is slice and values.is_tracer(part.start)) for part in parts)
    return functools.partial(_update, array, parts, method.__name__) if has_traced_shape else None


def _is_mask(part: Any) -> bool:
    return values.is_tracer(part) and part.dtype == bool


def _update(array: jax.Array, key: Sequence, name: str, /, *args: Any, **options: Any) -> jax.Array:
    if (window := _find_window(array, key)) is not None:
        old = lax.dynamic_slice_in_dim(array, window.start, window.length, window.axis)
        new = _update(old, window.rest, name, *args, **options)
        return lax.dynamic_update_slice_in_dim(array, new, window.start, window.axis)
    masks = [(part, axis) for part, axis in zip(key, numpy_data.axes_of(key, array.ndim)) if _is_mask(part)]
    others_are_fixed = all(_is_mask(part) or part is ... or type(part) in (slice, int) for part in key)
    if len(masks) != 1 or not others_are_fixed or len(args) != 1 or not _is_scalar(args[0]):
        return getattr(array.at[tuple(key)], name)(*args, **options)
    ((mask, axis),) = masks
    if array.shape[axis : axis + mask.ndim] != mask.shape:
        raise IndexError(f"boolean index did not match shape of indexed array: got {mask.shape} for {array.shape}")
    whole = tuple(each for part in key for each in ([slice(None)] * part.ndim if _is_mask(part) else [part]))
    chosen = lax.broadcast_in_dim(mask, array.shape, range(axis, axis + mask.ndim))
    # The items that stay as they are must not put a NaN into a gradient.
    operand = array if name in ("set", "add", "subtract") else jnp.where(chosen, array, jnp.ones_like(array))
    return jnp.where(chosen, getattr(operand.at[whole], name)(*args, **options), array)


def _is_scalar(value: Any) -> bool:
    return values.is_python_scalar(value) or (values.is_jax_value(value) and not jax.typeof(value).shape)
