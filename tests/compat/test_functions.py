import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxstable.compat import functions, jits

X = jnp.arange(4.0)
MESH = Mesh(np.array(jax.devices()), ("i",))


@pytest.mark.parametrize(
    "function", [jnp.sin, jnp.add, jnp.linalg.norm, jax.lax.mul, jax.nn.relu, jax.random.normal, jax.scipy.special.erf]
)
def test_array_functions_take_arrays(function):
    assert functions.takes_arrays(function)


@pytest.mark.parametrize(
    "function",
    [
        np.sin,
        jax.tree.map,
        jax.nn.initializers.constant,
        jnp.piecewise,
        jnp.fromfunction,
        jnp.apply_along_axis,
        jnp.array_repr,
        jnp.array_str,
    ],
)
def test_functions_that_hand_values_back_to_python_do_not(function):
    assert not functions.takes_arrays(function)


@pytest.mark.parametrize(
    "jitted", [jnp.sin, jnp.linalg.norm, jax.nn.softplus, jax._src.random.core._normal, jax.scipy.special.expi.fun]
)
def test_jaxs_jitted_array_functions_live_in_the_first_order_modules(jitted):
    function = jits.function_of(jitted)
    name = f"{function.__globals__['__name__']}.{function.__code__.co_qualname}"
    assert name.startswith(functions.FIRST_ORDER_MODULES)
    assert not any(word in name for word in functions.HIGHER_ORDER_WORDS)


def test_functions_that_take_the_users_functions_have_a_higher_order_word_in_their_name():
    from jax._src.numpy import lax_numpy
    from jax._src.scipy.optimize import minimize
    from jax._src.scipy.sparse import linalg

    assert "ufunc_api" in jnp.ufunc.reduce.__wrapped__.__globals__["__name__"]
    assert "vectorize" in jnp.vectorize.__globals__["__name__"]
    assert "control_flow" in jax.lax.scan.__module__
    assert "optimize" in minimize.minimize.__module__
    assert "sparse" in linalg.cg.__module__
    assert "piecewise" in lax_numpy._piecewise.__qualname__
    words = {"ufunc_api", "vectorize", "control_flow", "optimize", "sparse", "piecewise"}
    assert words <= set(functions.HIGHER_ORDER_WORDS)


def cells_below(function):
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield function, name, cell
        if type(cell.cell_contents) is type(function):
            yield from cells_below(cell.cell_contents)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.shard_map(f, in_specs=P("i"), out_specs=P("i")),
        jax.vmap,
        lambda f: jax.vmap(f, spmd_axis_name="i"),
    ],
    ids=["shard_map", "vmap", "vmap with spmd_axis_name"],
)
def test_a_transformed_function_changes_no_variable_of_its_own_but_the_known_ones(transform):
    transformed = transform(lambda x: x * 2)
    before = [(function, name, cell, cell.cell_contents) for function, name, cell in cells_below(transformed)]
    with jax.set_mesh(MESH):
        jax.eval_shape(transformed, X)
    assert before
    for function, name, cell, value in before:
        assert cell.cell_contents is value or functions.fills_in_own_variable(function, name), name


def test_a_users_variable_called_mesh_is_not_filled_in_by_jax():
    assert not functions.fills_in_own_variable(lambda: None, "mesh")


def test_custom_derivatives_and_wrapped_callbacks_are_jaxs_callables():
    (eqn,) = jax.make_jaxpr(lambda x: jax.pure_callback(np.sin, x, x))(X).eqns
    assert functions.is_jaxs_callable(eqn.params["callback"])
    assert functions.is_jaxs_callable(jax.custom_vjp(abs))
    assert not functions.is_jaxs_callable(lambda x: x)
    assert not functions.is_jaxs_callable(X)
