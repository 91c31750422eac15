"""The programs behind the README's chart are fair: all three forms of each give one result."""

import importlib
import pathlib

import pytest
from checks import assert_close, xla_compiles

from jaxstable import cond_dispatch


@pytest.mark.parametrize(
    "name", ["curve_fit", "sinkhorn", "k_means", "annealing", "trainer", "simulation", "root_search", "decoding"]
)
def test_program_agrees_with_eager_python_and_the_expert(name, monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parent.parent / "benchmarks")
    build = getattr(importlib.import_module("ordinary"), name)
    (ours, expert), (eager, _) = build(cond_dispatch), build(lambda function: function)
    expected = eager()
    assert_close(ours(), expected, 1e-3)
    assert_close(expert(), expected, 1e-3)
    with xla_compiles() as compiled:
        ours()
    assert compiled == []
