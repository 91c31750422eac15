"""Runs one program under plain JAX and under the switch."""

import contextlib
import warnings
from typing import NamedTuple

import jax
from checks import assert_close, python_calls, xla_compiles

import jaxstable as js


class Run(NamedTuple):
    results: list
    compiles: list  # for each round
    traces: int


def run_rounds(program, is_switched, rounds):
    """`program(n)` makes what it needs anew. Its functions that are called `body` are counted."""
    jax.clear_caches()
    results, compiles = [], []
    with js.install() if is_switched else contextlib.nullcontext(), python_calls("body") as traces:
        for n in range(rounds):
            with xla_compiles() as compiled:
                results.append(program(n))
            compiles.append(len(compiled))
    return Run(results, compiles, len(traces))


def types_of(tree):
    return [(jax.typeof(leaf), leaf.committed) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def compare_with_jax(make_program, rounds=4):
    """The results are the same, with no warning, and no more traces or compiles. Returns both runs."""
    plain = run_rounds(make_program(), False, rounds)
    with warnings.catch_warnings(action="error", category=UserWarning):
        switched = run_rounds(make_program(), True, rounds)
    assert_close(switched.results, plain.results, 1e-4)
    assert types_of(switched.results) == types_of(plain.results)
    assert switched.traces <= plain.traces
    assert all(ours <= theirs for ours, theirs in zip(switched.compiles, plain.compiles)), (switched, plain)
    return switched, plain
