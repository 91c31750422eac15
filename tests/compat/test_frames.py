import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxstable import origins
from jaxstable.compat import frames

X = jnp.arange(4.0)
MESH = Mesh(np.array(jax.devices()), ("i",))


def found_while_compiling(read_frame, action):
    """What `read_frame` finds on the call stack during each compile that the action causes."""
    found = []

    def listener(event, duration_secs, **details):
        if event.endswith("/backend_compile_duration"):
            found.extend(filter(None, map(read_frame, origins.frames())))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        action()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    return found


def mapped(function):
    return jax.shard_map(function, mesh=MESH, in_specs=P("i"), out_specs=P("i"))


def test_dispatched_call_gives_the_function_and_its_named_arguments():
    def scale(x, factor):
        return x * factor

    found = found_while_compiling(frames.dispatched_call, lambda: jax.jit(scale)(X, 2.0))
    assert found == [(scale, (("x", "float32[4]"), ("factor", "float32[] (weak type)")))]


def test_staged_call_gives_the_file_and_the_arguments_of_a_transformed_call():
    found = found_while_compiling(frames.staged_call, lambda: jax.vmap(jax.jit(lambda x: x * 2))(X))
    assert found == [(__file__, (("an argument", "float32[4]"),))]


def test_eager_shard_map_is_on_the_stack_only_outside_jit():
    def read(frame):
        return frames.is_eager_shard_map(frame.f_code)

    assert found_while_compiling(read, lambda: mapped(lambda x: lax.erf_inv(x))(X))
    assert not found_while_compiling(read, lambda: jax.jit(mapped(lambda x: x * 2))(X))


def test_ahead_of_time_compile_is_on_the_stack_only_for_compile():
    def read(frame):
        return frames.is_ahead_of_time_compile(frame.f_code)

    assert found_while_compiling(read, jax.jit(lambda x: x * 2).lower(X).compile)
    assert not found_while_compiling(read, lambda: jax.jit(lambda x: x * 2)(X))


CONTROL_FLOW = {
    "scan": lambda: lax.scan(lambda total, x: (total + x, x), 0.0, X),
    "while_loop": lambda: lax.while_loop(lambda x: x[0] < 3, lambda x: x + 1, X),
    "fori_loop": lambda: lax.fori_loop(0, 3, lambda i, x: x + i, X),
    "cond": lambda: lax.cond(True, lambda x: x + 1, lambda x: x - 1, X),
    "switch": lambda: lax.switch(1, [lambda x: x + 1, lambda x: x - 1], X),
    "map": lambda: lax.map(lambda x: x + 1, X),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_outermost_control_flow_frame_names_the_function_that_was_called(name):
    found = found_while_compiling(lambda frame: frames.control_flow_name(frame.f_code), CONTROL_FLOW[name])
    assert found[-1] == name


def test_a_users_function_called_scan_is_not_control_flow():
    def scan():
        pass

    assert frames.control_flow_name(scan.__code__) is None


@pytest.mark.parametrize("operation", [lax.cbrt, jnp.sinc], ids=["primitive", "jax.numpy"])
def test_functions_that_jax_jits_itself_are_eager_operations(operation):
    unusual = jax.device_put(np.ones((3, 1, 7), "float32"))
    ((function, _),) = found_while_compiling(frames.dispatched_call, lambda: operation(unusual))
    assert frames.is_eager_operation(function)


@pytest.mark.parametrize("function", [lambda x: x, functools.partial(jnp.add, 1), jax.grad(jnp.sin)])
def test_functions_that_a_user_jits_are_not_eager_operations(function):
    assert not frames.is_eager_operation(function)


def test_only_a_result_of_shard_map_is_shard_mapped():
    def double(x):
        return x * 2

    assert frames.is_shard_mapped(mapped(double))
    assert not any(map(frames.is_shard_mapped, [double, jax.vmap(double), jax.grad(double), jax.jit(double)]))
