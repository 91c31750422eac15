"""Saving and loading an executable."""

import jax
import jax.numpy as jnp
import numpy as np
from checks import assert_close

from jaxstable.compat import executables, jits


def round_trip(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    return executables.load(executables.save(compiled))(compiled.out_tree)


def test_results_have_the_very_types_of_the_original():
    args = jnp.ones((3, 7), jnp.bfloat16), jax.random.key(0)
    loaded = round_trip(lambda x, key: (x * 2, jax.random.split(key)), *args)
    (doubled, keys), fast_path, _ = jits.slow_path_of(loaded)(*args)
    assert jax.typeof(doubled) is jax.typeof(args[0]) and keys.dtype == args[1].dtype and fast_path is not None
    assert_close(jax.random.key_data(keys), jax.random.key_data(jax.random.split(args[1])))


def test_it_runs_on_its_own_device():
    x = jax.device_put(np.ones(2, "float32"), jax.devices()[3])
    assert round_trip(jnp.sin, x)(x).devices() == {jax.devices()[3]}


def test_callback_is_a_python_object():
    functions = jnp.sin, lambda x: jax.pure_callback(np.sin, x, x)
    compiled = [jax.jit(function).lower(jnp.ones(2)).compile() for function in functions]
    assert list(map(executables.holds_python_objects, compiled)) == [False, True]


def test_placement_is_that_of_committed_arrays_and_their_descriptions():
    x = np.ones((2, 2), "float32")
    placed = jax.device_put(x, jax.devices()[1])
    described = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed.sharding)
    assert [executables.placement_of(each) for each in (x, 1.0, jnp.asarray(x))] == [None] * 3
    assert executables.placement_of(placed) == executables.placement_of(described) == (placed.sharding, None)
