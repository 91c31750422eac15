"""The cost of a call with many arrays, entries, operations or branches."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
from growth import python_ifs
from jax import lax
from timing import side_by_side

from jaxstable import RecompileWarning, cond_dispatch, stable_jit

X = jnp.ones(8)


def captured_arrays():
    def total(arrays, x):
        return x + lax.optimization_barrier(arrays)[0]  # keeps them all as inputs, and is quick to compile

    for count in (10, 100, 1_000, 10_000):
        arrays = [jax.device_put(jnp.ones(1)) + n for n in range(count)]
        ours, theirs = stable_jit(lambda x: total(arrays, x)), jax.jit(total)
        name = f"hit, {count:,} captured arrays"
        yield side_by_side(name, "jax.jit, passed by hand", lambda: ours(X), lambda: theirs(arrays, X), 1)


def specialisations():
    def head(x, size):
        return x[:size].sum()

    def in_turn(function, arguments):
        cycle = itertools.cycle(arguments)
        for _ in range(2 * len(arguments)):
            function(*next(cycle))
        return lambda: function(*next(cycle))

    warnings.simplefilter("ignore", RecompileWarning)
    shapes = [(jnp.ones(size),) for size in range(1, 101)]
    calls = (in_turn(jit(lambda x: x * 2), shapes) for jit in (stable_jit, jax.jit))
    yield side_by_side("hit, 100 shapes in turn", "jax.jit", *calls)
    statics = [(shapes[-1][0], size) for size in range(1, 101)]
    calls = in_turn(stable_jit(head), statics), in_turn(jax.jit(head, static_argnums=1), statics)
    yield side_by_side("hit, 100 static values in turn", "jax.jit, static_argnums", *calls)


def retrace():
    ones = itertools.repeat(1.0)  # an iterator keeps the function on rung 2
    for name, operations in (("3", 1), ("300", 100)):

        def build():
            def function(x):
                for _ in range(operations):
                    x = jnp.tanh(x * next(ones)) + 1
                return x

            return function

        ours, theirs = (lambda: stable_jit(build())(X)), (lambda: len(jax.make_jaxpr(build())(X).eqns))
        yield side_by_side(f"rung 2, {name} operations", "jax.make_jaxpr", ours, theirs)


def in_a_row(count):
    """A function with this many `if` statements, and the same with `lax.cond`."""

    def lax_conds(x):
        for n in range(count):
            x = lax.cond(x.sum() > n, lambda x: jnp.sin(x) + 1, lambda x: x, x)
        return x

    return python_ifs(count), lax_conds


def cold(wrap, function, argument=X):
    jax.clear_caches()
    return wrap(function)(argument)


def many_branches():
    for count in (10, 100):
        with_ifs, lax_conds = in_a_row(count)
        ours, theirs = (lambda: cold(cond_dispatch, with_ifs)), (lambda: cold(jax.jit, lax_conds))
        yield side_by_side(f"trace and compile, {count} branches", "lax.cond by hand", ours, theirs)
    host, device = (cond_dispatch(in_a_row(10)[0], mode=mode) for mode in ("host", "device"))
    yield side_by_side("10 branches, host mode", "device mode", lambda: host(X), lambda: device(X))


def unused_leaves():
    state = {"weights": X, "moments": [{"mean": X, "variance": X} for _ in range(1500)]}

    def evaluate(state):
        return state["weights"] * 2

    calls = (lambda wrap=wrap: cold(wrap, evaluate, state) for wrap in (stable_jit, jax.jit))
    yield side_by_side("first call, 3,000 unused leaves", "jax.jit, cold", *calls)
    calls = (functools.partial(wrap(evaluate), state) for wrap in (stable_jit, jax.jit))
    yield side_by_side("hit, 3,000 unused leaves", "jax.jit", *calls)


def run():
    for group in (captured_arrays, unused_leaves, specialisations, retrace, many_branches):
        yield from group()
