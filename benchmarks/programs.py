"""Whole programs that recompile: unchanged under the switch, and refits under one `stable_jit`."""

import json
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


def run():
    yield from switch()
    yield from refits()
