"""What JAX's functions and objects do with the values that they hold or are given."""

from collections.abc import Callable, Sequence
from types import FrameType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.numpy import array_methods

from jaxstable.compat.classes import JitFunction
from jaxstable.origins import is_jax_file

_ARRAY_MODULES = tuple(
    f"jax.{private}{name}" for name in ("numpy", "lax", "nn", "random", "scipy") for private in ("", "_src.")
)
_HAND_BACK_TO_PYTHON = frozenset({"piecewise", "fromfunction", "apply_along_axis", "array_repr", "array_str"})
_SELF_FILLED_VARIABLES = ("mesh", "axis_names", "spmd_axis_name")

# JAX jits the functions of these modules, which take only arrays and constants.
FIRST_ORDER_MODULES = ("jax._src.numpy.", "jax._src.lax.", "jax._src.nn.", "jax._src.random", "jax._src.scipy.")
# Except those with one of these in their name, which take the user's functions as static arguments.
HIGHER_ORDER_WORDS = ("ufunc_api", "vectorize", "control_flow", "optimize", "sparse", "piecewise", "<locals>")

# While one of these runs, no operand is handed back as it is: a jitted call, an operator, indexing, and a few more.
_MAKE_NEW_ARRAYS = frozenset({
    "cache_miss", "op", "rewriting_take", "_scatter_update", "fold_in", "dynamic_slice", "dynamic_update_slice",
    "where",
})  # fmt: skip
_UFUNCS = "jax._src.numpy.ufunc_api"
IS_ARRAY = "_is_traced_array"  # the method of a tracer that answers `isinstance(tracer, jax.Array)`
_ACCESSORS = ("<lambda>", "__jax_array__", IS_ARRAY)  # of a tracer, which JAX's C++ calls
# These ask whether an operand is concrete only to skip a copy.
_ASK_WITHOUT_SPECIALISING = ("_convert_element_type", "array")


def takes_arrays(function: object) -> bool:
    """Whether this is a JAX function that converts its arguments to arrays and computes with them."""
    module = str(getattr(function, "__module__", ""))
    if not module.startswith(_ARRAY_MODULES) or "initializers" in module:
        return False
    return getattr(function, "__name__", "") not in _HAND_BACK_TO_PYTHON


def always_stages(function: object) -> bool:
    """Whether one that `takes_arrays` gives a tracer even for concrete arrays. `asarray` would hand them back."""
    return type(function) in (JitFunction, jnp.ufunc)


def makes_new_array(frames: Sequence[FrameType]) -> bool:
    """Whether the call of JAX that has these frames, innermost first, cannot return one of its operands."""
    entry = frames[-1]
    if entry.f_code.co_name in _ACCESSORS or entry.f_globals["__name__"] == _UFUNCS:
        return True
    return any(frame.f_code.co_name in _MAKE_NEW_ARRAYS for frame in frames)


def specialises_on_integer(frame: FrameType) -> bool:
    """Whether the code that is asking for the value of a tracer may trace something else for a known int."""
    while frame.f_back is not None and frame.f_globals["__name__"] == "jax._src.core":
        frame = frame.f_back
    return frame.f_code.co_name not in _ASK_WITHOUT_SPECIALISING


def array_operator(name: str) -> Callable:
    """What a special method does for a traced array."""
    return getattr(jax.core.Tracer, name)


def is_operator_asking(attribute: str, frame: FrameType) -> bool:
    """Whether an operator of arrays wants to know if its other operand is an array. If not, it gives way to that."""
    code = frame.f_code
    return attribute == IS_ARRAY and code.co_name.startswith("_operator_") and is_jax_file(code.co_filename)


def indexed_by(method: Any) -> tuple[jax.Array, object] | None:
    """The array and the index of a method such as `array.at[index].set`."""
    owner = method.__self__
    return (owner.array, owner.index) if type(owner) is array_methods._IndexUpdateRef else None


def fills_in_own_variable(function: FunctionType, variable: str) -> bool:
    """Whether this is a result of `shard_map` or `vmap`, which stores a default in its own closure as it runs."""
    return variable in _SELF_FILLED_VARIABLES and is_jax_file(function.__code__.co_filename)


def is_jaxs_callable(value: object) -> bool:
    """Such as a `custom_vjp`, or the object in which JAX wraps a callback."""
    return type(value).__module__.startswith("jax.") and callable(value)
