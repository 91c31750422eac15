"""Whether a first call grows faster than its input: each is timed at a usual size, and at ten times that."""

import contextlib
import gc
import linecache
import random
import statistics
import time
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from timing import Result

from jaxstable import cond_dispatch, stable_jit

X = jnp.ones(8)


def defined(name, lines):
    """The function `job` of these lines, with source that can be found."""
    filename, namespace = f"<{name}, {len(lines)} lines>", {"jnp": jnp, "random": random, "__name__": __name__}
    linecache.cache[filename] = (0, None, [f"{line}\n" for line in lines], filename)
    exec(compile("\n".join(lines), filename, "exec"), namespace)
    return namespace["job"]


def arrays(count):
    return {f"array{n}": jax.device_put(np.full(8, n, np.float32)) for n in range(count)}


def argument_leaves(count):
    tree = arrays(count)
    return lambda: stable_jit(lambda tree: jax.lax.optimization_barrier(tree))(tree)


def leaves_under_jax_jit(count):
    tree = arrays(count)
    return lambda: jax.jit(lambda tree: jax.lax.optimization_barrier(tree))(tree)


def written_attributes(count):
    state = types.SimpleNamespace(**arrays(count))
    lines = [f"    state.array{n} = state.array{n} + x" for n in range(count)]
    job = defined("writes", ["def job(state, x):", *lines])
    return lambda: cond_dispatch(job)(state, X)


def linen_layers(count):
    model = nn.Sequential([nn.Dense(8) for _ in range(count)])
    variables = model.init(jax.random.key(0), X)
    return lambda: stable_jit(model.apply)(variables, X)


def nnx_layers(count):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=rngs) for _ in range(count)))
    return lambda: stable_jit(lambda model, x: model(x))(model, X)


def helpers(count):
    lines = [f"def helper{n}(x):\n    return jnp.sin(x) + {n}" for n in range(count)]
    calls = [f"    x = helper{n}(x)" for n in range(count)]
    job = defined("helpers", "\n".join([*lines, "def job(x):", *calls, "    return x"]).splitlines())
    return lambda: cond_dispatch(job)(X)


def python_ifs(count):
    lines = [line for n in range(count) for line in (f"    if x.sum() > {n}:", "        x = jnp.sin(x) + 1")]
    return defined("branches", ["def job(x):", *lines, "    return x"])


def branches(count):
    job = python_ifs(count)
    return lambda: cond_dispatch(job)(X)


def host_steps(count):
    lines = ["    x = jnp.sin(x) * random.random()"] * count
    job = defined("draws", ["def job(x):", *lines, "    return x"])
    return lambda: cond_dispatch(job)(X)


def lines_in_a_piece(count):
    lines = ["    x = jnp.sin(x) * scale + 1"] * count
    job = defined("piece", ["def job(x):", "    scale = random.random()", *lines, "    return x"])
    return lambda: cond_dispatch(job)(X)


def loop_steps(count):
    def job(x):
        path = []
        for step in range(count):
            x = jnp.sin(x + step / count)
            path.append(x)
        return jnp.stack(path)

    return lambda: cond_dispatch(job)(X)


def history_items(count):
    def job(x, history):
        history.append(float(x.sum()))
        return x * len(history)

    return lambda: cond_dispatch(job)(X, [float(n) for n in range(count)])


SIZES = {
    argument_leaves: 300,
    leaves_under_jax_jit: 300,  # for comparison, as XLA's own time grows faster than the input there
    written_attributes: 30,
    linen_layers: 20,
    nnx_layers: 20,
    helpers: 30,
    branches: 10,
    host_steps: 10,
    lines_in_a_piece: 30,
    loop_steps: 1000,
    history_items: 1000,
}


@contextlib.contextmanager
def _pauses():
    """Gathers the seconds that XLA compiles for, and that Python's collector runs for."""
    seconds, collection_began = [], 0.0

    def on_event(event, duration_secs, **_):
        if event.endswith("/backend_compile_duration"):
            seconds.append(duration_secs)

    def on_collection(phase, _):
        nonlocal collection_began
        if phase == "start":
            collection_began = time.perf_counter()
        else:
            seconds.append(time.perf_counter() - collection_began)

    jax.monitoring.register_event_duration_secs_listener(on_event)
    gc.callbacks.append(on_collection)
    yield seconds
    gc.callbacks.remove(on_collection)
    jax.monitoring.unregister_event_duration_listener(on_event)


def _first_seconds(build, count):
    """The time of the whole call, and of what is left without XLA and the collector."""
    call = build(count)
    jax.clear_caches()
    with _pauses() as pauses:
        began = time.perf_counter()
        jax.block_until_ready(call())
        whole = time.perf_counter() - began
    return whole, whole - sum(pauses)


def run():
    for build, count in SIZES.items():
        _first_seconds(build, 2)
        # The sizes differ a little from round to round, so that no source or guard is found compiled.
        rounds = [(_first_seconds(build, 10 * (count + n)), _first_seconds(build, count + n)) for n in range(3)]
        names = f"{10 * count:,} {build.__name__.replace('_', ' ')}", "  without XLA and the collector"
        for part, name in enumerate(names):
            columns = zip(*((large[part] / usual[part], large[part], usual[part]) for large, usual in rounds))
            yield Result(name, f"the first call with {count:,}", *map(statistics.median, columns))
