"""Whole programs that recompile: unchanged under the switch, refits under one `stable_jit`, and new processes."""

import json
import os
import pathlib
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import jax
from calls import VECTOR, WEIGHTS, bound, closure_over, neuron
from timing import Result, side_by_side

import jaxstable

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"


def _sweep(*options):
    """The seconds of the whole process, and its compiles."""
    with tempfile.TemporaryDirectory() as folder:
        report, start = pathlib.Path(folder, "report.json"), time.perf_counter()
        command = [sys.executable, "-m", "jaxstable", *options, "--json", report, EXAMPLES / "sweep.py"]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start, json.loads(report.read_text())["compiles"]


def switch():
    (theirs, their_compiles), (ours, our_compiles) = _sweep(), _sweep("--fix")
    yield Result(
        "sweep.py with --fix", f"without: {our_compiles} compiles for {their_compiles}", ours / theirs, ours, theirs
    )
    plain_jit = jax.jit
    kept = bound(plain_jit(neuron), WEIGHTS, VECTOR)
    with jaxstable.install():
        yield side_by_side("switch, kept function", "jax.jit", bound(jax.jit(neuron), WEIGHTS, VECTOR), kept)
        calls = (lambda jit=jit: jit(closure_over(WEIGHTS))(VECTOR) for jit in (jax.jit, plain_jit))
        yield side_by_side("switch, new closure", "jax.jit, as written", *calls)


def _median_seconds(call):
    call(), call()
    return statistics.median(timeit.repeat(lambda: call().block_until_ready(), number=1, repeat=3))


def refits():
    example = runpy.run_path(str(EXAMPLES / "bayesian_refit.py"))
    data = example["dataset"](0)
    for library in ("blackjax", "numpyro"):
        fit = example[f"with_{library}"]
        # One after the other: a plain fit changes a memo of NumPyro's, which would cost the next wrapped one a retrace.
        theirs, ours = (_median_seconds(bound(each, *data)) for each in (fit, jaxstable.stable_jit(fit)))
        yield Result(f"NUTS refit, {library}", "as written", ours / theirs, ours, theirs)


def _first_step(transform, **variables):
    command = [sys.executable, pathlib.Path(__file__).with_name("first_step.py"), transform]
    environment = {**os.environ, "JAXSTABLE_CACHE_DIR": "", **variables}
    return float(subprocess.run(command, check=True, capture_output=True, env=environment).stdout)


def _first_steps():
    """In new processes: with no cache, then with each cache while it is filled, then with each cache again."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        jaxs_cache = {"JAX_COMPILATION_CACHE_DIR": theirs, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        times = {"jax, no cache": _first_step("jax"), "ours, no cache": _first_step("jaxstable")}
        for state in ("cold", "warm"):
            times[f"ours, {state}"] = _first_step("jaxstable", JAXSTABLE_CACHE_DIR=ours)
            times[f"jax, {state}"] = _first_step("jax", **jaxs_cache)
        return times


def warm_start():
    rounds = [_first_steps() for _ in range(5)]
    for name, against, ours, theirs in (
        ("first step, disk cache", "JAX's persistent cache", "ours, warm", "jax, warm"),
        ("first step, disk cache", "jax.jit with no cache", "ours, warm", "jax, no cache"),
        ("first step, filling the disk cache", "stable_jit with no cache", "ours, cold", "ours, no cache"),
    ):
        columns = zip(*((times[ours] / times[theirs], times[ours], times[theirs]) for times in rounds))
        yield Result(name, against, *map(statistics.median, columns))


def run():
    yield from switch()
    yield from refits()
    yield from warm_start()
