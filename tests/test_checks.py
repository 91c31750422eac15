"""The checks that the other tests rely on notice what they should."""

import collections
import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, count_primitives

Pair = collections.namedtuple("Pair", ["first", "second"])
Level = enum.IntEnum("Level", ["low", "high"])

# What differs, the actual result, and the expected one.
MISMATCHES = {
    "dict for list": ("structure", {"a": jnp.int32(1)}, [jnp.float32(1)]),
    "tuple for list": ("structure", (1.0,), [1.0]),
    "tuple for named tuple": ("structure", (1, 2), Pair(1, 2)),
    "other key": ("structure", {"a": 1.0}, {"b": 1.0}),
    "other nesting": ("structure", [[1.0], 2.0], [1.0, [2.0]]),
    "extra None": ("structure", [1.0, None], [1.0]),
    "shape that broadcasts": ("shape", jnp.ones(3), 1.0),
    "int for float": ("dtype", jnp.int32(1), jnp.float32(1)),
    "float for Python int": ("dtype", jnp.float32(1), 1),
    "int for Python bool": ("dtype", jnp.int32(1), True),
    "narrow float for Python float": ("dtype", jnp.bfloat16(1), 1.0),
    "unsigned for signed": ("dtype", jnp.uint32(1), np.int64(1)),
    "key data for key": ("dtype", jnp.uint32(0), jax.random.key(0)),
    "float": ("value", jnp.float32(1.001), 1.0),
    "NaN for a number": ("value", jnp.float32(jnp.nan), 1.0),
    "int within the tolerance": ("value", jnp.int32(10_000_001), 10_000_000),
    "int that overflowed": ("value", jnp.int32(0), 2**32),
    "bool": ("value", jnp.array([True, False]), np.array([True, True])),
    "random key": ("value", jax.random.key(0), jax.random.key(1)),
    "string": ("value", "train", "eval"),
    "string for array": ("value", "1", jnp.ones(2)),
    "int for enum": ("value", jnp.int32(1), Level.low),
}

MATCHES = {
    "Python scalars": ([jnp.bool_(True), jnp.int32(1), jnp.float32(0.1), jnp.complex64(1j)], [True, 1, 0.1, 1j]),
    "64-bit NumPy data": ([jnp.arange(3), jnp.ones(3)], [np.arange(3), np.ones(3)]),
    "float within the tolerance": (jnp.float32(1.000001), 1.0),
    "narrow float": (jnp.bfloat16(1.5), jnp.bfloat16(1.5)),
    "NaN": (jnp.float32(jnp.nan), float("nan")),
    "random key": (jax.random.key(3), jax.random.key(3)),
    "leaves that are not arrays": (["train", Level.low, {1, 2}, None], ["train", Level.low, {2, 1}, None]),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_mismatch_is_caught_on_either_side(case):
    difference, actual, expected = MISMATCHES[case]
    with pytest.raises(AssertionError, match=f"{difference} of result"):
        assert_close(actual, expected)
    with pytest.raises(AssertionError, match=f"{difference} of result"):
        assert_close(expected, actual)


@pytest.mark.parametrize("case", MATCHES)
def test_match_is_accepted(case):
    assert_close(*MATCHES[case])


def test_tolerance_is_for_floats_only():
    assert_close(1.0, 2.0, tolerance=1)
    for actual, expected in [(1, 2), (False, True)]:
        with pytest.raises(AssertionError, match="value of result"):
            assert_close(actual, expected, tolerance=1)


def test_nothing_is_narrowed_under_x64():
    with jax.enable_x64(True):
        assert_close([jnp.float64(1), jnp.int64(1)], [1.0, 1])
        with pytest.raises(AssertionError, match="dtype of result"):
            assert_close(jnp.float32(1), np.float64(1))


def test_failure_names_the_leaf():
    with pytest.raises(AssertionError, match=r"dtype of result\['loss'\]\[1\]: got int32, expected float32"):
        assert_close({"loss": [1.0, 2]}, {"loss": [1.0, 2.0]})


def test_primitives_are_counted_at_every_depth():
    def function(x):
        return jnp.sin(jax.lax.cond(x > 0, jax.jit(jnp.sin), jnp.sin, x))

    assert count_primitives(jax.make_jaxpr(function)(1.0), "sin") == 3
