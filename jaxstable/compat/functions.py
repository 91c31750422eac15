"""What JAX's functions and objects do with the values that they hold or are given."""

from types import FunctionType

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


def takes_arrays(function: object) -> bool:
    """Whether this is a JAX function that converts its arguments to arrays and computes with them."""
    module = str(getattr(function, "__module__", ""))
    if not module.startswith(_ARRAY_MODULES) or "initializers" in module:
        return False
    return getattr(function, "__name__", "") not in _HAND_BACK_TO_PYTHON


def fills_in_own_variable(function: FunctionType, variable: str) -> bool:
    """Whether this is a result of `shard_map` or `vmap`, which stores a default in its own closure as it runs."""
    return variable in _SELF_FILLED_VARIABLES and is_jax_file(function.__code__.co_filename)


def is_jaxs_callable(value: object) -> bool:
    """Such as a `custom_vjp`, or the object in which JAX wraps a callback."""
    return type(value).__module__.startswith("jax.") and callable(value)
