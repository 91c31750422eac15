"""Compares one program with eager Python, in each way of calling it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxstable import ControlFlowError, cond_dispatch

ARGUMENTS = [(jnp.float32(x), jnp.int32(n)) for x, n in ((1.5, 3), (-2, 0), (0.25, 6))]


def result_of(function, *args):
    try:
        return jax.block_until_ready(function(*args))
    except Exception as error:
        return error


def assert_same(got, want):
    """Integers and text are equal, and floats close. Where eager Python has an array, so is the kind of its dtype."""
    (got_leaves, got_tree), (want_leaves, want_tree) = jax.tree.flatten(got), jax.tree.flatten(want)
    assert got_tree == want_tree, f"{got!r} is not {want!r}"
    for a, b in zip(got_leaves, want_leaves):
        if isinstance(b, Exception):
            assert type(a) is type(b), f"{a!r} is not {b!r}"
        elif not isinstance(b, jax.Array | np.ndarray | np.generic | int | float | complex):
            assert a == b
        elif np.asarray(b).dtype.kind in "biuO":
            assert np.asarray(a).tolist() == np.asarray(b).tolist()
        else:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
        if isinstance(b, jax.Array):
            assert a.dtype == b.dtype


def assert_one_program(function, arguments=ARGUMENTS):
    """It is right with no host, and under `jit` and `vmap`."""
    fast, wanted = cond_dispatch(function, mode="device"), [function(*args) for args in arguments]
    assert_same([fast(*args) for args in arguments], wanted)
    batched = jax.jit(jax.vmap(fast))(*map(jnp.stack, zip(*arguments)))
    assert_same([jax.tree.map(lambda leaf, n=n: leaf[n], batched) for n in range(len(arguments))], wanted)


def assert_right_or_refused(function, arguments=ARGUMENTS):
    """A direct call is right. Under `jit` it is right, or an error."""
    fast = cond_dispatch(function)
    for args in arguments:
        want = result_of(function, *args)
        assert_same(result_of(fast, *args), want)
        got = result_of(jax.jit(lambda *args: _without_text(fast(*args))), *args)
        if not isinstance(got, ControlFlowError | jax.errors.JaxRuntimeError | ValueError):
            assert_same(got, _without_text(want))


def _without_text(result):
    return jax.tree.map(lambda leaf: sum(leaf.encode()) if isinstance(leaf, str) else leaf, result)


def equation_count(jaxpr):
    eqns = getattr(jaxpr, "jaxpr", jaxpr).eqns
    return len(eqns) + sum(equation_count(inner) for eqn in eqns for inner in jaxprs_in_params(eqn.params))


class Cases(list):
    """A decorator that collects functions for `parametrize`."""

    def __call__(self, function):
        self.append(function)
        return function
