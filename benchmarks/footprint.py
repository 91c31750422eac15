"""Time and memory over many calls, and import time."""

import collections
import gc
import os
import random
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
from timing import side_by_side

from jaxstable import RecompileWarning, cond_dispatch, stable_jit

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


class _Walker:
    """Writes an array, a counter and a history on every call, and draws on the host in between."""

    def __init__(self, history):
        self.position, self.steps, self.history = X, 0, history

    def move(self):
        self.steps += 1
        self.position = jnp.cos(self.position) * (1 + 1 / self.steps)
        if random.random() < 0.5:
            self.position = self.position + random.random()
        self.history.append(float(self.position.sum()))


class _WholeWalker(_Walker):
    """The same writes in one program."""

    def move(self):
        self.steps += 1
        self.position = jnp.cos(self.position) * (1 + 1 / self.steps)
        self.history.append(float(self.position.sum()))


def _long_runs():
    for name, cls in (("host steps and written state", _Walker), ("written state in one program", _WholeWalker)):
        # Their options differ, so that the young wrapper shares no entries with the old one.
        old, young = cond_dispatch(cls([]).move), cond_dispatch(cls([]).move, max_paths=65)
        for _ in range(100_000):
            old()
        yield side_by_side(f"call 100,000, {name}", "the first calls", old, young, 0.5)
        bounded = cond_dispatch(cls(collections.deque(maxlen=100)).move)
        yield f"100,000 calls with {name}: {_growth(lambda _: bounded(), 1_000, 100_000)}"


def _import_seconds():
    code = "import time, jax; start = time.perf_counter(); import jaxstable; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as bytecode:  # as after `pip install`; the first run fills it
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        times = [float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(8)]
    return statistics.median(times[1:])


def run():
    warnings.simplefilter("ignore", RecompileWarning)
    yield from _long_runs()
    yield f"100,000 new closures, each a hit: {_growth(_new_closure, 100, 100_000)}"
    yield f"1,000 new integers, each a retrace, with the cache full: {_growth(_new_integer, 600, 1_000)}"
    yield f"import, on top of jax: {_import_seconds() * 1e3:.0f} ms"
