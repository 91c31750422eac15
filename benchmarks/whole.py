"""Times the ordinary programs: under `cond_dispatch`, in eager Python, and in the expert's form.

Each runs in a process of its own, `python whole.py NAME`, so that its first call finds nothing loaded or compiled.
"""

import json
import subprocess
import sys
import time

import jax
import numpy as np
from ordinary import BUILDERS
from timing import Result, side_by_side

from jaxstable import cond_dispatch


def _first_seconds(call):
    jax.clear_caches()
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def measure(name):
    wrapping = []

    def timed_decorator(function):
        began = time.perf_counter()
        wrapper = cond_dispatch(function)
        wrapping.append(time.perf_counter() - began)
        return wrapper

    _first_seconds(lambda: jax.numpy.ones(2) * 2)  # the first compile of a process also starts the compiler
    (ours, expert), (eager, _) = BUILDERS[name](timed_decorator), BUILDERS[name](lambda function: function)
    first, experts_first = _first_seconds(ours), _first_seconds(expert)
    for got, expected in zip(jax.tree.leaves(ours()), jax.tree.leaves(eager()), strict=True):
        assert got == expected if isinstance(got, str) else np.allclose(got, expected, 1e-3, 1e-3), name
    loaded = first + sum(wrapping)
    return [
        side_by_side(name, "the expert's form", ours, expert, 4),
        side_by_side("  eager Python", "the expert's form", eager, expert, 1),
        Result("  first call", "the expert's first", first / experts_first, first, experts_first),
        Result("  and with the decorator", "the expert's first", loaded / experts_first, loaded, experts_first),
    ]


def run():
    import chart  # here, as Matplotlib would weigh on each measured process

    ratios = {}
    for name in BUILDERS:
        printed = subprocess.run([sys.executable, __file__, name], check=True, stdout=subprocess.PIPE).stdout
        ours, eager, *first_calls = (Result(*fields) for fields in json.loads(printed))
        ratios[name] = ours.ratio, eager.ratio
        yield from (ours, eager, *first_calls)
    yield f"drew {chart.draw(ratios)}"


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
