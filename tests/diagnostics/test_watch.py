import inspect
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import xla_compiles
from flax.training.train_state import TrainState
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.ones(4)
VARIABLES = nn.Dense(2).init(jax.random.key(0), X)
MESH = Mesh(np.array(jax.devices()), ("d",))


def line_of(function):
    return f"test_watch.py:{inspect.getsourcelines(function)[1]} "


def row_for(function, report):
    (row,) = [row for row in str(report).splitlines() if line_of(function) in row]
    return row


AS_WRITTEN = [
    (lambda: jax.jit(lambda x: x * 2, donate_argnums=0)(X + 0), "stable_jit"),
    (lambda: jax.jit(nn.Dense(2).apply)(VARIABLES, X), "stable_jit"),
    (lambda: lax.scan(lambda c, x: (c + x, c), 0.0, X), "stable_scan"),
    (lambda: lax.while_loop(lambda c: c < 3, lambda c: c + 1, 0), "stable_while_loop"),
    (lambda: lax.fori_loop(0, 3, lambda i, c: c + i, 0), "stable_fori_loop"),
    (lambda: lax.cond(True, lambda: X + 1, lambda: X), "stable_cond"),
    (lambda: lax.switch(1, [lambda: X + 1, lambda: X]), "stable_switch"),
    (lambda: lax.map(lambda x: x + 1, X), "stable_map"),
    (lambda: jax.shard_map(jnp.cbrt, mesh=MESH, in_specs=P("d"), out_specs=P("d"))(X), "stable_shard_map"),
    (lambda: jax.jit(jax.shard_map(abs, mesh=MESH, in_specs=P("d"), out_specs=P("d")))(X), "stable_shard_map"),
]


@pytest.mark.parametrize("call, wrapper", AS_WRITTEN, ids=[f"{n}-{w}" for n, (_, w) in enumerate(AS_WRITTEN)])
def test_points_to_the_line_and_the_wrapper(call, wrapper):
    with js.watch() as report, xla_compiles() as compiled:
        call(), call()
    assert report.compiles == len(compiled) > 0
    assert f"{wrapper}." in row_for(call, report)


def test_changing_shapes_are_not_blamed_on_the_function():
    kept = jax.jit(lambda tokens: tokens * 59)
    call = lambda size: kept(np.ones(size, "float32"))
    with js.watch() as report:
        call(2), call(3)
    assert "tokens: float32[2] -> float32[3]" in row_for(call, report)


def test_eager_operations_are_named_as_such():
    call = lambda: jnp.arctan(np.ones(101, "float32"))
    with js.watch() as report:
        call()
    assert "Eager operations" in row_for(call, report)


def test_our_own_compiles_carry_their_explanation():
    fast = js.stable_jit(lambda tokens: tokens * 61)
    call = lambda size: fast(np.ones(size, "float32"))
    with js.watch() as report:
        call(2), call(3)
    assert report.compiles == fast.cache_info().compiles == 2
    assert "tokens: float32[2] -> float32[3]" in row_for(call, report)


def test_flags_a_call_that_never_takes_the_fast_path():
    noisy, quiet = jax.jit(lambda x: jax.debug.callback(lambda _: None, x)), jax.jit(lambda x: x * 67)
    slow = lambda: noisy(X)
    fast = lambda: quiet(X)
    slow(), fast()
    with js.watch() as report:
        for _ in range(3):
            slow(), fast()
    assert report.compiles == 0
    assert "3 slow calls" in row_for(slow, report) and "fast path" in row_for(slow, report)
    assert line_of(fast) not in str(report)


def test_rows_are_ordered_by_time_lost():
    once = lambda: jax.jit(lambda x: x + 71)(X)
    often = lambda: jax.jit(lambda x: x + 73)(X)
    with js.watch() as report:
        once(), [often() for _ in range(3)]
    seconds = [float(row.split()[0]) for row in str(report).splitlines()[2:]]
    assert len(seconds) == 2 and seconds == sorted(seconds, reverse=True)


def test_html_escapes_names():
    with js.watch() as report:
        jax.jit(lambda x: x + 79)(X)
    assert "&lt;lambda&gt;" in report._repr_html_() and "<lambda>" not in report._repr_html_()


def test_nests_sees_threads_and_stops_at_the_end():
    compile_one = lambda: jax.jit(lambda x: x + 83)(X)
    with js.watch() as outer:
        with js.watch() as inner:
            compile_one()
        thread = threading.Thread(target=compile_one)
        thread.start(), thread.join()
    compile_one()
    assert (inner.compiles, outer.compiles) == (1, 2)


def test_assert_no_compiles_allows_what_it_is_told_to(assert_no_compiles):
    compile_one = lambda: jax.jit(lambda x: x + 89)(X)
    with assert_no_compiles(allow=1):
        compile_one()
    with pytest.raises(AssertionError, match=rf"(?s)at most 1.*{line_of(compile_one)}.*new object"):
        with assert_no_compiles(allow=1):
            compile_one(), compile_one()


def test_assert_no_compiles_lets_other_errors_through():
    with pytest.raises(KeyError), js.assert_no_compiles():
        jax.jit(lambda x: x + 97)(X)
        raise KeyError
    with pytest.raises(ValueError, match="allow"), js.assert_no_compiles(allow=-1):
        pass


@pytest.mark.parametrize(
    "call, advice",
    [
        (lambda n: jax.grad(lambda w: lax.scan(lambda c, _: (c * w, None), 1.0, length=2)[0])(2.0), "Use stable_scan"),
        (lambda n: jax.grad(jax.jit(lambda w: w * w))(2.0), "Use stable_jit"),
        (lambda n: jax.jit(lambda w: w + 1).lower(2.0).compile(), "Compiled ahead of time"),
        (lambda n: jax.vmap(js.stable_jit(lambda w: w * 59))(np.ones(n, "float32")), "Put the wrapper outermost"),
    ],
)
def test_advice_under_a_transformation(call, advice):
    with js.watch() as report:
        for n in (1, 2, 3):
            call(n)
    assert advice in str(report)


def advice_after(calls):
    with js.watch() as report:
        for call in calls:
            call()
    return " ".join(row.advice for row in report._sorted())


def test_names_the_static_argument_that_changed():
    step = jax.jit(lambda x, depth, optimiser: x * depth, static_argnames=("depth", "optimiser"))
    kept = optax.adam(0.1)
    assert "optimiser is static, and is a new" in advice_after([lambda: step(X, 1, optax.adam(0.1))] * 2)
    depths = iter([2, 3])
    assert "depth is static, and changed: 2 -> 3" in advice_after([lambda: step(X, next(depths), optimiser=kept)] * 2)


def test_names_the_field_of_a_pytree_that_changed():
    step = jax.jit(lambda states: states["actor"].params + 1)

    def call():
        return step({"actor": TrainState.create(apply_fn=abs, params=X, tx=optax.sgd(0.1))})

    assert "states['actor'].tx is static" in advice_after([call] * 2)


def test_names_the_sharding_or_the_setting_that_changed():
    step, placed = jax.jit(lambda batch: batch * 7), iter([jax.device_put(X, each) for each in jax.devices()[:2]])
    assert "The sharding of batch changed" in advice_after([lambda: step(next(placed))] * 2)
    precisions = iter(["float32", "bfloat16"])

    def call():
        with jax.default_matmul_precision(next(precisions)):
            step(X)

    assert "jax_default_matmul_precision changed" in advice_after([call] * 2)


def test_an_eager_loop_that_reads_values_is_sent_to_cond_dispatch():
    def loss(w):
        return jnp.arctan(w).sum()

    def descend(w):
        while float(loss(w)) > 3:
            w = w / 2

    jax.clear_caches()
    assert "cond_dispatch on descend" in advice_after([lambda: descend(jnp.ones(5))])
    assert "cond_dispatch" not in advice_after([lambda: float(loss(jnp.ones(6)))])
