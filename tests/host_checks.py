"""Compares all that a call does with what it does in eager Python."""

import contextlib
import io
import random
import warnings

import jax
import numpy as np
from checks import python_calls, random_vectors, xla_compiles

from jaxstable import cond_dispatch


def described(value):
    """As plain data that shows every type and the order of every dict. Floats are rounded, as XLA may fuse."""
    if isinstance(value, jax.Array | np.ndarray):
        rounded = np.round(np.asarray(value).astype(np.float64), 3)
        return "jax" if isinstance(value, jax.Array) else "numpy", str(value.dtype), rounded.tolist()
    if isinstance(value, dict):
        return type(value).__name__, [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(item) for item in value]
    if isinstance(value, BaseException):
        return type(value).__name__, str(value).partition("\n")[0]
    if hasattr(value, "__dict__"):
        return type(value).__name__, described(vars(value))
    return type(value).__name__, round(value, 3) if isinstance(value, float) else value


def observed(function, *args):
    """Its result or exception, its arguments afterwards, its output, and how far it has drawn."""
    with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args)
        except Exception as error:
            result = error
    warned = [(str(each.message), each.filename, each.lineno) for each in caught]
    return described(result), described(args), output.getvalue(), warned, random.random(), np.random.rand()


def run_on_vectors(function, make_others):
    random.seed(0), np.random.seed(0)
    others = make_others()
    return [observed(function, x, *others) for x in random_vectors()]


def assert_like_eager(function, make_others=tuple, wrap=cond_dispatch, compiled="work"):
    """From the first call on. Once it has settled, nothing is compiled, and the helper of that name never runs."""
    expected = run_on_vectors(function, make_others)
    for _ in range(2):
        assert (found := run_on_vectors(wrap(function), make_others)) == expected, f"{found}\n{expected}"
    with xla_compiles() as programs, python_calls(compiled) as calls:
        assert run_on_vectors(wrap(function), make_others) == expected
    assert (programs, calls) == ([], []), f"compiled {programs}, and called the helper {len(calls)} times"
