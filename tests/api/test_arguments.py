"""Arguments need no static declarations, and results may hold more than arrays."""

import collections
import dataclasses
import enum
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, python_calls, random_vectors, xla_compiles

from jaxstable import stable_jit

X = np.arange(1.0, 4.0, dtype=np.float32)
Mode = enum.IntEnum("Mode", "one two")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Config:
    sizes: list


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    w: jax.Array
    extra: object = dataclasses.field(metadata={"static": True})


STATICS = {
    "string": (lambda x, s: x * len(s), lambda n: "a" * n),
    "callable": (lambda x, g: g(x), lambda n: lambda x: x * n),
    "unhashable object": (lambda x, c: x[: c.sizes[0]], lambda n: Config([n])),
    "set": (lambda x, s: x * max(s), lambda n: {n}),
    "enum": (lambda x, m: x * (m is Mode.one), Mode),
    "dtype": (lambda x, d: x * jnp.dtype(d).itemsize, lambda n: (jnp.int8, jnp.int16)[n - 1]),
    "slice": (lambda x, s: x[s], slice),
    "int": (lambda x, n: x[:n], int),
    "numpy int": (lambda x, n: x[:n], np.int64),
    "bool": (lambda x, b: x if b else -x, lambda n: n == 1),
    "float": (lambda x, p: x if p > 1 else -x, float),
    "shape": (lambda x, shape: jnp.zeros(shape), lambda n: (n, 2)),
    "leaf of a dict": (lambda x, d: x[: d["n"]] * d["w"], lambda n: {"n": n, "w": np.float32(2)}),
    "keys that are not strings": (lambda x, d: x * next(iter(d)), lambda n: {n: X}),
    "metadata": (lambda x, s: s.extra(s.w), lambda n: State(X, lambda x: x * n)),
    "metadata of another type": (lambda x, s: x * (s.extra is True), lambda n: State(X, (1, True)[n - 1])),
}


@pytest.mark.parametrize("name", STATICS)
def test_static_without_being_declared(name):
    body, make = STATICS[name]

    def counted(x, other):
        return body(x, other)

    fast = stable_jit(counted)
    fast.clear_cache()
    assert_settles(lambda n: fast(X, make(n)), lambda n: body(X, make(n)), [1, 2, 1, 2, 2, 1], 2, "counted")


def test_only_the_scalars_that_are_needed_are_static():
    def mixed(x, size, step, rate, *, flip):
        return (x[::-1] if flip else x)[:size] * rate + step.astype(float)

    fast = stable_jit(mixed)
    assert_settles(
        lambda n: fast(X, 2, n, n / 2, flip=True),
        lambda n: mixed(X, 2, np.int32(n), n / 2, flip=True),
        range(4),
        untraced="mixed",
    )


def test_scalar_is_traced_where_a_captured_array_is_needed():
    size = jnp.array(2)

    def f(x, n, m):
        return x[: int(size)] * n.astype(float) * m.astype(float)

    assert_close(stable_jit(f)(X, 2, 3), jax.jit(f)(X, 2, 3))


def test_scalar_that_one_mode_needs_is_still_an_array_for_another():
    fast = stable_jit(lambda mode, n: jnp.ones(n) if mode == "size" else n.astype(float))
    assert_close([fast("size", 2), fast("value", 2)], [np.ones(2), 2.0])


@pytest.mark.parametrize("value", [1, 1.0, True, 1j, np.float16(1), np.int64(1), jnp.asarray(1.0), np.ones((), "f")])
def test_types_are_those_of_jit(value):
    def double(x):
        return x * 2, x, 3

    assert jax.tree.map(jax.typeof, stable_jit(double)(value)) == jax.tree.map(jax.typeof, jax.jit(double)(value))


@pytest.mark.parametrize("pack", [lambda w, n: {"w": w, "z": n}, Pair])
def test_needed_scalar_survives_being_passed_round_a_loop(pack):
    def step(state):
        w, n = jax.tree.leaves(state)
        return pack(w + w[:n].sum(), n)

    ours = eager = pack(X, 2)
    for _ in range(3):
        ours, eager = stable_jit(step)(ours), step(eager)
    assert_close(ours, eager)


def test_results_hold_other_leaves_and_the_callers_own_metadata():
    fast = stable_jit(lambda s: (dataclasses.replace(s, w=s.w + 1), "done", jnp.sin))
    for _ in range(2):
        state = State(X, Config([1]))
        result, text, function = fast(state)
        assert (result.extra is state.extra, text, function) == (True, "done", jnp.sin)
        assert_close(result.w, X + 1)


def test_returned_objects_are_new_for_every_call():
    fast = stable_jit(lambda x: types.SimpleNamespace(y=x * 2, notes=[], get=lambda: x + 1))
    first = fast(X)
    first.notes.append("mine")
    second = fast(X + 1)
    assert second.notes == []
    assert_close([first.y, first.get(), second.y, second.get()], [X * 2, X + 1, X * 2 + 2, X + 2])


def test_returned_function_reads_the_real_globals():
    namespace = {"w": jnp.ones(3)}
    exec("def f(x):\n    y = x * w\n    return lambda: y + w", namespace)
    assert_close(stable_jit(namespace["f"])(X)(), X + 1)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, lambda n: jax.random.key(n, impl="rbg")])
def test_keys_passed_and_captured(make):
    def sampler(key):
        def sample(other):
            return jax.random.normal(key) + jax.random.uniform(other)

        return sample

    keys = [make(n) for n in range(3)]
    assert_settles(lambda k: stable_jit(sampler(k))(k), lambda k: sampler(k)(k), keys, untraced="sample")


def test_refs_passed_and_captured():
    def adder(total):
        def add(other, x):
            total[...] += x
            other[0] = total[1]

        return stable_jit(add)

    for n in range(3):
        total, other, x = jax.new_ref(jnp.zeros(3)), jax.new_ref(jnp.zeros(3)), X * n
        with xla_compiles() as compiled, python_calls("add") as traced:
            adder(total)(other, x)
        assert not n or not (compiled or traced)
        assert_close([total[...], other[0]], [x, x[1]])


def scaled(w):
    return lambda x: jax.nn.relu(jnp.sin(w * x)).sum()


COMPOSITIONS = {
    "jit": lambda wrap, w: jax.jit(lambda w: wrap(scaled(w))(X))(w),
    "grad of a capture": lambda wrap, w: jax.grad(lambda w: wrap(scaled(w))(X))(w),
    "grad of an argument": lambda wrap, w: jax.grad(wrap(scaled(w)))(X),
    "jvp": lambda wrap, w: jax.jvp(lambda w: wrap(scaled(w))(X), (w,), (w,)),
    "vmap": lambda wrap, w: jax.vmap(lambda w: wrap(scaled(w))(X))(w),
    "named axis": lambda wrap, w: jax.vmap(wrap(lambda x: jax.lax.psum(x * w, "i")), axis_name="i")(X),
    "checkpoint": lambda wrap, w: jax.grad(jax.checkpoint(lambda w: wrap(scaled(w))(X)))(w),
    "scan": lambda wrap, w: jax.lax.scan(lambda c, y: (wrap(scaled(y))(c), c), 1.0, w),
    "nested": lambda wrap, w: wrap(jax.grad(lambda w: wrap(scaled(w))(X)))(w),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composes_and_leaks_no_tracer(name):
    for w in random_vectors(2):
        with jax.checking_leaks():
            found = COMPOSITIONS[name](stable_jit, w)
        assert_close(found, COMPOSITIONS[name](lambda f: f, w))


def test_users_exception_comes_out_as_it_is():
    raised = []

    def picky(x, n, mode):
        if mode == "bad":
            error = ValueError("mine")
            raised.append(error)
            raise error
        return x * n

    with pytest.raises(ValueError) as caught:
        stable_jit(picky)(X, 1, "bad")
    assert caught.value in raised
    assert_settles(lambda n: stable_jit(picky)(X, n, "good"), lambda n: X * n, range(3), untraced="picky")


OTHER_TYPES = {
    "shape": lambda: jnp.ones(5),
    "rank": lambda: jnp.ones((3, 3)),
    "dtype": lambda: jnp.ones(3, jnp.int8),
    "weak type": lambda: jnp.full(3, 1.0),
    "NumPy": lambda: np.ones(4, np.float32),
    "no array": lambda: types.SimpleNamespace(shape=(9,), size=9, dtype=X.dtype, aval=jax.typeof(X)),
}


@pytest.mark.parametrize("options", [{}, {"in_shardings": None}, {"donate_argnums": 0}], ids=str)
@pytest.mark.parametrize("other", OTHER_TYPES)
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_an_unused_argument_changes_type_after_many_hits(other, options):
    def describe(x):
        return jnp.array([x.size, len(x.shape), x.dtype.itemsize, getattr(x, "weak_type", False)])

    fast = stable_jit(describe, **options)
    fast.clear_cache()
    for make in [lambda: jnp.ones(3)] * 4 + [OTHER_TYPES[other]] * 3 + [lambda: jnp.ones(3)]:
        assert_close(fast(make()), describe(make()))


def test_calls_that_alternate_in_any_order_are_hits():
    def head(x, size):
        return x[:size].mean()

    calls = [(jnp.arange(float(length)), size) for length in (4, 5, 6) for size in (1, 2, 3)]
    order = [*calls, *(calls[n] for n in np.random.default_rng(0).integers(len(calls), size=60))]
    fast = stable_jit(head)
    assert_settles(lambda call: fast(*call), lambda call: head(*call), order, len(calls), untraced="head")


def test_known_shapes_pass_no_tracing():
    fast = stable_jit(lambda x: x / x.size)
    short, long = jnp.ones(2), jnp.ones(4)
    for x in (short, long, long, long):
        fast(x)
    with jax.no_tracing():
        results = fast(long), fast(short)
    assert_close(results, (long / 4, short / 2))
