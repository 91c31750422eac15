"""Shared by the six scenarios: runs code as people write it and with jaxstable, and compares the two."""

import logging
import logging.handlers
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxstable

# Four devices on any machine. Accelerators, where there are some, are used instead.
if jax.config.jax_num_cpu_devices != 4:
    jax.config.update("jax_num_cpu_devices", 4)

CALLS = 4


class Run(NamedTuple):
    results: list[Any]
    seconds_per_call: float
    compiles_per_call: float
    misses: int  # of jaxstable's guards


class Comparison(NamedTuple):
    title: str
    before: Run
    after: Run


def _run(call: Callable[[int], Any]) -> Run:
    """Everything is counted from the second call on."""
    results, times = [jax.device_get(call(0))], []
    logger, misses = logging.getLogger("jaxstable"), logging.handlers.BufferingHandler(10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(misses)
    with jaxstable.watch() as report:
        results += [jax.device_get(call(n)) for n in range(1, CALLS)]
    deadline = time.perf_counter() + 0.3
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        jax.block_until_ready(call(len(times) % CALLS))
        times.append(time.perf_counter() - start)
    logger.removeHandler(misses)
    return Run(results, statistics.median(times), report.compiles / (CALLS - 1), len(misses.buffer))


def compare(title: str, as_written: Callable[[int], Any], with_jaxstable: Callable[[int], Any]) -> Comparison:
    """Both functions take the number of the call, and must return the same."""
    before, after = _run(as_written), _run(with_jaxstable)
    for got, want in zip(jax.tree.leaves(after.results), jax.tree.leaves(before.results), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)
    return Comparison(title, before, after)


def show(comparisons: Sequence[Comparison]) -> None:
    print(f"{'':44}{'as written':^22}{'with jaxstable':^22}")
    print(f"{'per call, after the first':44}" + f"{'time':>12}{'compiles':>10}" * 2 + f"{'speed-up':>10}  cache")
    for title, before, after in comparisons:
        runs = "".join(f"{run.seconds_per_call * 1e3:9.3f} ms{run.compiles_per_call:10.3g}" for run in (before, after))
        rung = f"{after.misses} misses" if after.misses else "rung 1"
        print(f"{title:44}{runs}{before.seconds_per_call / after.seconds_per_call:9,.0f}x  {rung}")
    print("The results agree.")
