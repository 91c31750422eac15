"""Observes JAX itself, so that no test depends on jaxstable's own counters."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params


@contextlib.contextmanager
def xla_compiles():
    """Yields a list that gets the name of each program that XLA compiles."""
    names = []

    def listener(event, duration_secs, **details):
        if event.endswith("/backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@contextlib.contextmanager
def python_calls(function_name):
    """Yields a list that grows whenever a function of that name starts, outside JAX and jaxstable."""
    calls = []

    def on_event(frame, event, _):
        if event == "call" and frame.f_code.co_name == function_name:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in ("jax", "jaxstable"):
                calls.append(frame.f_lineno)

    previous = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield calls
    finally:
        sys.setprofile(previous)


def assert_close(actual, expected, tolerance=1e-5):
    """Both have the same pytree structure, and leaf by leaf the same shape, dtype and value.

    A leaf has the dtype that JAX gives it: unless x64 is on, a Python int or NumPy int64 counts as int32, and a
    Python float or NumPy float64 as float32. Weak types are not compared. The tolerance applies to floats and
    complex numbers only. Integers and bools must be equal, and so must leaves that are not arrays or numbers.
    """
    actual_leaves, actual_structure = jax.tree.flatten_with_path(actual)
    expected_leaves, expected_structure = jax.tree.flatten(expected)
    assert actual_structure == expected_structure, (
        f"structure of result: got {actual_structure}, expected {expected_structure}"
    )
    for (path, got), want in zip(actual_leaves, expected_leaves):
        assert_leaf_close(got, want, tolerance, f"result{jax.tree_util.keystr(path)}")


def assert_leaf_close(got, want, tolerance, name):
    got_dtype, want_dtype = dtype_in_jax(got), dtype_in_jax(want)
    if got_dtype is None or want_dtype is None:
        assert got_dtype is want_dtype and got == want, f"value of {name}: got {got!r}, expected {want!r}"
        return
    assert np.shape(got) == np.shape(want), f"shape of {name}: got {np.shape(got)}, expected {np.shape(want)}"
    assert got_dtype == want_dtype, f"dtype of {name}: got {got_dtype}, expected {want_dtype}"
    if jnp.issubdtype(got_dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    got, want = np.asarray(got), np.asarray(want)
    if jnp.issubdtype(got_dtype, jnp.inexact):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=f"value of {name}")
    else:
        np.testing.assert_array_equal(got, want, err_msg=f"value of {name}")


def dtype_in_jax(leaf):
    """None for a leaf that is neither an array nor a plain number."""
    if isinstance(leaf, jax.Array):
        return leaf.dtype
    if isinstance(leaf, np.ndarray | np.generic) or type(leaf) in (bool, int, float, complex):
        return jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype)
    return None


def assert_settles(fast, reference, inputs, warm_up=1, untraced=None):
    """`fast` agrees with `reference`. After the warm-up it compiles nothing, and never runs `untraced`."""
    inputs = list(inputs)
    assert len(inputs) > warm_up
    for position, value in enumerate(inputs):
        with xla_compiles() as compiled, python_calls(untraced) as traced:
            result = fast(value)
        assert_close(result, reference(value))
        if position >= warm_up:
            assert (compiled, traced) == ([], []), f"input {position}"


def random_vectors(count=4, size=3):
    generator = np.random.default_rng(7)
    return [jax.device_put(row) for row in generator.normal(size=(count, size)).astype(np.float32)]


def count_primitives(jaxpr, name):
    count = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == name:
            count += 1
        for inner in jaxprs_in_params(eqn.params):
            count += count_primitives(inner, name)
    return count
