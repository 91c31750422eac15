"""The replacements for `jax.lax` control flow."""

import functools
import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, random_vectors
from jax import lax

import jaxstable

NAMES = ("scan", "while_loop", "fori_loop", "cond", "switch", "map")
stable = types.SimpleNamespace(**{name: getattr(jaxstable, f"stable_{name}") for name in NAMES})
X = np.arange(1.0, 4.0, dtype=np.float32)


def kernel(w, x):
    return jnp.sin(w * x).sum()


CALLS = {
    "scan": lambda ops, w: ops.scan(lambda c, x: (c + kernel(w, x), c), 0, X, reverse=True, unroll=2)[0],
    "while_loop": lambda ops, w: ops.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, kernel(w, s[1])), (0, 1.0))[1],
    "fori_loop": lambda ops, w: ops.fori_loop(0, 3, lambda i, c: kernel(w, c + i), 1.0),
    "cond": lambda ops, w: ops.cond(w[0] > 0, lambda x: kernel(w, x), lambda x: -kernel(x, w), X),
    "switch": lambda ops, w: ops.switch(w.argmax(), [lambda k=k: kernel(w, k) for k in range(3)]),
    "map": lambda ops, w: ops.map(lambda x: kernel(w, x), X, batch_size=2).sum(),
}


@pytest.mark.parametrize("name", NAMES)
def test_signature_is_that_of_lax(name):
    ours, theirs = (inspect.signature(getattr(ops, name)).parameters.values() for ops in (stable, lax))
    assert [(p.name, p.kind) for p in ours] == [(p.name, p.kind) for p in theirs]


TRANSFORMS = {
    "eager": lambda f: f,
    "grad": jax.grad,
    "vmap": lambda f: lambda w: jax.vmap(f)(jnp.stack([w, -w])),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_new_closures_are_neither_traced_nor_compiled(name, transform):
    apply = jax.jacfwd if (name, transform) == ("while_loop", "grad") else TRANSFORMS[transform]
    ours, theirs = apply(lambda w: CALLS[name](stable, w)), jax.jit(apply(lambda w: CALLS[name](lax, w)))
    assert_settles(ours, theirs, random_vectors(3), untraced="kernel")


@pytest.mark.parametrize("name", NAMES)
def test_under_jit_and_checkpoint(name):
    def run(ops):
        differentiate = jax.jacfwd if name == "while_loop" else jax.grad
        return jax.jit(differentiate(jax.checkpoint(lambda w: CALLS[name](ops, w))))(X)

    assert_close(run(stable), run(lax))


def with_bounds(lower, upper, **options):
    return lambda ops: ops.fori_loop(lower, upper, lambda i, c: (c[0] + i, (i * np.int8(1)).sum()), (0, 0), **options)


MASK, SIZE = jnp.array([True, False, True]), jnp.array(2)
CORNERS = {
    "weak carry": lambda ops: ops.scan(lambda c, x: (c + x, 1), 0, X.astype(np.float16)),
    "no xs": lambda ops: ops.scan(lambda c, _: (c + 1, None), 0.0, length=np.int64(3)),
    "length as an array": lambda ops: ops.scan(lambda c, _: (c + 1, c), 0.0, length=SIZE),
    "empty scan": lambda ops: ops.scan(lambda c, x: (c + x, c), 0.0, X[:0]),
    "empty loop": with_bounds(3, 1),
    "python bounds": with_bounds(1, 4),
    "numpy bounds": with_bounds(np.int16(1), np.int16(4)),
    "mixed bounds": with_bounds(1, jnp.int8(4)),
    "unrolled": with_bounds(jnp.array(1), 4, unroll=True),
    "index type": lambda ops: ops.fori_loop(0, 2, lambda i, c: c + (i * np.int8(1)).dtype.itemsize, 0),
    "number as predicate": lambda ops: ops.cond(0.5, lambda: 1, lambda: 2),
    "operand keyword": lambda ops: ops.cond(False, jnp.sin, jnp.cos, operand=X),
    "index out of range": lambda ops: ops.switch(7, [jnp.sin, jnp.cos], X),
    "needed captures": lambda ops: ops.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + s[1][MASK].sum() * int(SIZE)), (0, X)
    ),
    "random generator": lambda ops: ops.scan(
        lambda c, x, rng=np.random.default_rng(0): (c + x * rng.normal(), c),  # noqa: B008
        jnp.float32(0),
        X,
    ),
    "iterator and a python carry": lambda ops: ops.fori_loop(0, 3, lambda i, c, it=iter([2, 3]): c * next(it), 1),  # noqa: B008
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner_cases_match_lax(name):
    found, expected = CORNERS[name](stable), CORNERS[name](lax)
    assert jax.tree.map(lambda x: x.dtype, found) == jax.tree.map(lambda x: x.dtype, expected)
    assert_close(found, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda ops: ops.scan(lambda c, x: ((c, c), x), 0.0, X),
        lambda ops: ops.scan(lambda c, x: (c, x), 0.0, X, length=2),
        lambda ops: ops.while_loop(lambda c: c, lambda c: c, X),
        lambda ops: ops.cond(True, lambda: X, lambda: X[:1]),
        lambda ops: ops.cond(None, lambda: X, lambda: X),
        lambda ops: ops.switch(0.5, [lambda: X, lambda: X]),
        lambda ops: ops.fori_loop(0, 2, "body", 0.0),
    ],
)
def test_mistakes_raise_what_lax_raises(call):
    with pytest.raises((TypeError, ValueError)) as expected:
        call(lax)
    with pytest.raises(expected.type):
        call(stable)


def test_new_bounds_need_no_compile():
    assert_settles(lambda n: stable.fori_loop(0, n, lambda i, c: c + i, 0), lambda n: sum(range(n)), [2, 5, 0, 9])


def test_carry_may_hold_leaves_that_are_not_arrays():
    def step(carry, x):
        count, total, size, activation = carry
        return (count + 1, total + activation(x[:size]).sum(), size, activation), "note"

    (count, total, size, activation), note = stable.scan(step, (0, 0.0, 2, jnp.tanh), np.stack([X, X]))
    assert (int(count), size, activation, note) == (2, 2, jnp.tanh, "note")
    assert_close(total, 2 * np.tanh(X[:2]).sum())


def test_changed_static_leaf_is_refused():
    with pytest.raises(TypeError, match="must stay the same"):
        stable.scan(lambda c, x: ((c[0] + x, c[1] + "!"), None), (0.0, "text"), X)


def test_retrace_with_a_symbolic_shape():
    scale = functools.cache(lambda: 2.0)
    total = jax.jit(lambda x: jaxstable.stable_scan(lambda c, _: (c + scale() * x.sum(), None), 0.0, x)[0])
    exported = jax.export.export(total)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "float32"))
    assert_close(exported.call(np.ones(4, np.float32)), 32.0)
