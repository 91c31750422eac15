"""Observes JAX itself, so that no test depends on jaxstable's own counters."""

import contextlib
import sys

import jax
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
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(got) == np.shape(want)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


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
