"""Memory over many calls, and import time."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc

import jax
import jax.numpy as jnp

from jaxstable import stable_jit

X = jnp.ones(8)


def _growth(call, warm_up, count):
    """Bytes by which Python's heap grows, and how many more arrays are alive, over `count` calls."""

    def measure():
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    tracemalloc.start()
    for n in range(warm_up):
        call(n)
    before = measure()
    for n in range(warm_up, warm_up + count):
        call(n)
    after = measure()
    tracemalloc.stop()
    return f"heap {(after[0] - before[0]) / 1e3:+.1f} kB, live arrays {after[1] - before[1]:+d}"


def _new_closure(n):
    w = X + n
    return stable_jit(lambda x: w * x)(X)


def _new_integer(n):
    return stable_jit(lambda x: int(n) * x)(X)  # `int` needs the value, so that each is a retrace


def _import_seconds():
    code = "import time, jax; start = time.perf_counter(); import jaxstable; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as bytecode:  # as after `pip install`; the first run fills it
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        times = [float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(8)]
    return statistics.median(times[1:])


def run():
    yield f"100,000 new closures, each a hit: {_growth(_new_closure, 100, 100_000)}"
    yield f"1,000 new integers, each a retrace, with the cache full: {_growth(_new_integer, 600, 1_000)}"
    yield f"import, on top of jax: {_import_seconds() * 1e3:.0f} ms"
