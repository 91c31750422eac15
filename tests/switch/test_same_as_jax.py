"""An unchanged program gives JAX's results, with fewer compiles and never more traces."""

import collections
import copy
import functools
import gc
import random
import types
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from checks import assert_close, python_calls, xla_compiles
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from switch_checks import compare_with_jax

import jaxstable as js

X = jnp.arange(1.0, 5.0)
Pair = collections.namedtuple("Pair", "first second")
RECOMPILING = {}


def recompiling(program):
    RECOMPILING[program.__name__] = program
    return program


@recompiling
def closure_over_an_array(n):
    w = X + n

    def body(x):
        return Pair(jnp.tanh(w * x), {"total": w.sum()})

    return jax.jit(body)(X)


@recompiling
def closure_over_a_float_and_a_numpy_table(n):
    rate, table = 0.1 * (n + 1), np.arange(4.0) * n

    def body(x):
        return x * rate + table

    return jax.jit(body)(X)


@recompiling
def python_reads_the_captured_array(n):
    w = X + n

    def body(x):
        return x * float(np.asarray(w)[0])

    return jax.jit(body)(X)


@recompiling
def every_loop_and_branch(n):
    w = X + n

    def body(*args):
        return args[-1] * w / 4

    return (
        lax.scan(lambda carry, x: (body(carry), x + carry), X, X, reverse=True),
        lax.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, body(state[1])), (0, X)),
        lax.fori_loop(1, jnp.int32(3), body, X),
        lax.cond(n % 2 == 0, body, jnp.negative, X),
        lax.switch(n, [body, jnp.sin, jnp.cos], operand=X),
        lax.map(body, X, batch_size=3),
    )


@recompiling
def rebuilt_model_and_optimiser(n):
    model = nn.Sequential([nn.Dense(3), nn.relu, nn.Dense(1)])
    params = jax.jit(model.init)(jax.random.key(n), X)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1 / (n + 1)))

    @functools.partial(jax.jit, donate_argnums=0)
    def body(state):
        return state.apply_gradients(grads=jax.grad(lambda params: state.apply_fn(params, X).sum())(state.params))

    trained = body(body(state))
    assert trained.tx is state.tx
    return trained.params


@recompiling
def under_eager_grad_and_vmap(n):
    def loss(w):
        def body(x):
            return jnp.sin(w * x).sum()

        return jax.vmap(jax.jit(body))(X).sum()

    return jax.grad(loss)(X + n)


@recompiling
def sharded(n):
    sharding, w = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), P("d")), X + n

    def body(x):
        return x * w

    return jax.jit(body, in_shardings=sharding, out_shardings=sharding)(X)


@recompiling
def constant_on_another_device(n):
    w = jax.device_put(X + n, jax.devices()[1])
    return jax.jit(lambda x: x * w)(X), lax.scan(lambda x, _: (x * w, None), X, length=2)[0]


@recompiling
def state_that_cannot_be_guarded(n):
    draws = np.random.default_rng(n)

    def body(x):
        return x + draws.normal(size=4)

    fast = jax.jit(body)
    return fast(X), fast(X)


@recompiling
def draws_from_global_generators(n):
    random.seed(n), np.random.seed(n)

    def body(x):
        return x * random.random() + np.random.normal(size=4)

    return jax.jit(lambda x: body(x))(X), jax.jit(lambda x: body(x))(X)


@recompiling
def trace_stores_a_shape(n):
    holder = type("Holder", (), {})()

    def body(x):
        holder.shape = x.shape
        return x + 1

    return jax.jit(body)(X), holder.shape


@recompiling
def nnx_module_is_a_plain_pytree(n):
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def body(norm, x):
        return norm(x), norm

    _, returned = jax.jit(body)(norm, jnp.stack([X, X * n]))
    return norm.mean[...], returned.mean[...]


@recompiling
def captured_array_is_donated(n):
    start = X + n

    def body(x):
        return x + start

    fast = jax.jit(body, donate_argnums=0)
    return fast(fast(start))


@recompiling
def captured_array_is_deleted_later(n):
    start = X + n
    drift = jax.jit(lambda x: x - start)
    before = drift(X)
    start.delete()
    return before, drift(X)


@recompiling
def scipy_draws_by_itself(n):
    np.random.seed(n)
    results = [jax.jit(lambda x: x * scipy.sparse.random(2, 2, density=1).sum())(X) for _ in range(2)]
    return results, np.random.rand()


@recompiling
def loop_leaves_a_part_of_its_carry_alone(n):
    table = np.full(2, 1 + 1e-12)
    (_, count, same), _ = lax.scan(lambda carry, x: ((carry[0] + x * n, *carry[1:]), None), (X[0], 3, table), X)
    return type(count).__name__, same is table


@pytest.mark.parametrize("name", RECOMPILING)
def test_a_program_that_recompiles_stops_doing_so(name):
    switched, plain = compare_with_jax(lambda: RECOMPILING[name])
    assert plain.compiles[-1] > 0 == switched.compiles[-1]


def counter_that_is_read_back():
    seen = {"traces": 0}

    @jax.jit
    def body(x):
        seen["traces"] += 1
        return x * seen["traces"]

    return [body(x) for x in (X, X[:2], X, X[:2])], seen


def one_function_used_every_way():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, slope: (slope / 2,))

    def body(x):
        return clipped(x * 2).sum()

    fast = jax.jit(body)
    return fast(X), jax.jit(body)(X), jax.grad(fast)(X), jax.vmap(fast)(X), jax.jit(lambda x: fast(x) + 1)(X)


def body_shared_by_loops():
    def body(total, x):
        return total + x, None

    return [lax.scan(body, X[0], xs)[0] for xs in (X, X[:2], X)], jax.jit(lambda: lax.scan(body, X[0], X)[0])()


def stages_before_and_after_a_call():
    table = X * 2
    first, second = jax.jit(lambda x: x * table), jax.jit(lambda x: {"y": x * 3})
    return first.lower(X).compile()(X), first(X), second(X), second.lower(X).compile()(X)


def callbacks_and_refs():
    log, total = [], jax.new_ref(X)

    def body(x):
        total[...] += x
        return x

    jax.jit(body)(X), jax.jit(lambda x: jax.debug.callback(log.append, x))(X), jax.effects_barrier()
    return total[...], log


def callback_reads_state_that_changes():
    class Logger:
        def __init__(self):
            self.epoch, self.rows = 0, []

        def log(self, value):
            self.rows.append(self.epoch)

        def body(self, x):
            jax.debug.callback(self.log, x)
            return x + 1

    logger = Logger()
    step = jax.jit(logger.body)
    for logger.epoch in range(4):
        step(X), jax.effects_barrier()
    return logger.rows


def weights_are_swapped_in_and_restored():
    model = types.SimpleNamespace(weights=X)

    def body(weights):
        saved, model.weights = model.weights, weights
        loss = (model.weights**2).sum()
        model.weights = saved
        return loss

    slope = jax.jit(jax.grad(body))
    for _ in range(3):
        model.weights = model.weights - slope(model.weights) / 4
    return model.weights


def only_the_shape_of_a_changing_array_is_read():
    model = types.SimpleNamespace(weights=X)

    @jax.jit
    def body(x):
        return x / model.weights.shape[0]

    for _ in range(3):
        model.weights = body(model.weights)
    return model.weights


def helper_is_traced_again_for_each_size():
    sizes = {}

    @jax.jit
    def body(x):
        return x.reshape(sizes["n"], 1)

    return [jax.jit(lambda x: body(x) * 2)(X[: sizes["n"]]) for sizes["n"] in (1, 2, 3)]


def bounds_move_and_a_copy_is_called():
    def body(i, total):
        return total + i

    fast = jax.jit(lambda x: x - 3)
    return [lax.fori_loop(n, n + 3, body, 0) for n in range(3)], fast(X), copy.deepcopy(fast)(X)


def scalars_and_statics():
    def body(x, n, *, mode):
        return x * n if mode == "scale" else x, 3

    fast = jax.jit(body, static_argnames="mode")
    return [fast(x, n, mode=mode) for x in (X, 1.0, np.ones(2)) for n in (1, 2.0) for mode in ("scale", "keep")]


def settings_change():
    def body(x):
        return x + 1.0

    fast = jax.jit(body)
    results = [fast(1.0), fast(1.0)]
    with jax.enable_x64(True):
        results.append(str(fast(1.0).dtype))
    with jax.disable_jit():
        results.append(fast(1.0))
    return results


@pytest.mark.parametrize(
    "program",
    [
        counter_that_is_read_back,
        one_function_used_every_way,
        body_shared_by_loops,
        stages_before_and_after_a_call,
        callbacks_and_refs,
        callback_reads_state_that_changes,
        weights_are_swapped_in_and_restored,
        only_the_shape_of_a_changing_array_is_read,
        helper_is_traced_again_for_each_size,
        bounds_move_and_a_copy_is_called,
        scalars_and_statics,
        settings_change,
    ],
)
def test_a_program_is_traced_and_compiled_no_more_than_by_jax(program):
    compare_with_jax(lambda: lambda _: program(), rounds=2)


@pytest.mark.parametrize(
    "call",
    [
        lambda body: jax.jit(body)("text"),
        lambda body: jax.jit(body, static_argnums=0)([1]),
        lambda body: jax.jit(lambda x: "text")(X),
        lambda body: jax.jit(lambda n: jnp.zeros(n))(3),
        lambda body: jax.jit(lambda x: body(x) if x.sum() > 0 else x)(X),
        lambda body: jax.jit(body)(2**40),
        lambda body: lax.scan(lambda total, x: (total, None), 0.0, [1.0]),
        lambda body: lax.scan(lambda total, x: (X, None), 0.0, X),
        lambda body: lax.fori_loop(np.uint8(0), 3, lambda i, x: x, X),
        lambda body: lax.cond(X, body, body, X),
        lambda body: lax.cond(True, body, None, X),
        lambda body: lax.switch(0, [], X),
    ],
)
def test_errors_are_jaxs_own(call):
    def error():
        with pytest.raises(Exception) as caught:
            call(lambda x: x)
        return caught.type, str(caught.value)[:40]

    expected = error()
    with js.install():
        assert error() == expected


def test_a_function_that_is_made_again_with_the_same_state_is_not_even_traced():
    def closure(w):
        def body(x):
            return jnp.tanh(w * x)

        return body

    weights = [X + n for n in range(3)]
    with js.install(), js.watch() as report:
        jax.jit(closure(weights[0]))(X)
        with python_calls("body") as traces, xla_compiles() as compiled:
            results = [jax.jit(closure(w))(X) for w in weights]
    assert (traces, compiled) == ([], [])
    assert_close(results, [jnp.tanh(w * X) for w in weights])
    assert str(report).startswith("saved 3 compiles. Left: 1 XLA compile ")


def test_a_stale_trace_in_jaxs_cache_is_not_shared_with_a_new_function():
    settings = {"scale": 1.0}

    def make_body():
        return lambda total, _: (total * settings["scale"], None)

    def run(body):
        return jax.jit(lambda x: lax.scan(body, x, length=1)[0])(X)

    kept = make_body()
    run(kept)
    settings["scale"] = 2.0
    with js.install():
        assert_close([run(kept), run(make_body())], [X, 2 * X])


def test_a_closure_and_its_arrays_are_freed():
    def call_once():
        w = X + 1
        jax.jit(lambda x: x * w)(X), lax.map(lambda x: x * w, X)
        return weakref.ref(w)

    with js.install():
        references = [call_once() for _ in range(3)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_file_is_read_again_for_a_new_closure(tmp_path):
    path = tmp_path / "rate.txt"
    with js.install():
        for rate in (1, 2, 3):
            path.write_text(str(rate))
            assert_close(jax.jit(lambda x: x * float(path.read_text()))(X), X * rate)


def test_map_draws_and_reads_again_on_every_call():
    def make():
        generator, settings = np.random.default_rng(0), {}

        def noisy(x):
            return x + generator.normal()

        def scaled(x):
            return x * settings["scale"]

        def program(n):
            settings["scale"] = X[n]
            return lax.map(noisy, X), lax.map(scaled, X)

        return program

    switched, plain = compare_with_jax(make)
    assert sum(switched.compiles) < sum(plain.compiles)


def test_a_new_function_sees_a_patched_name_of_a_library(monkeypatch):
    def program(n):
        monkeypatch.setattr(nn, "relu", [jnp.sin, jnp.cos, jnp.tanh, jnp.sin][n])
        return jax.jit(lambda x: nn.relu(x))(X)

    compare_with_jax(lambda: program)
