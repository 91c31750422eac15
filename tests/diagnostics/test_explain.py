import logging
import random
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import xla_compiles
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.ones(4)


def test_before_any_call_and_after_the_first():
    fast = js.stable_jit(lambda x: x * 41)
    assert "not been traced" in fast.explain()
    fast(X)
    assert "first time" in fast.explain()


@pytest.mark.parametrize(
    "changed, expected",
    [
        ({"ids": np.ones(6, "float32")}, 'batch["ids"]: float32[4] -> float32[6]'),
        ({"ids": np.ones(4, "int32")}, 'batch["ids"]: float32[4] -> int32[4]'),
        ({"ids": X, "mask": X}, "batch: dict with keys ['ids'] -> dict with keys ['ids', 'mask']"),
    ],
)
def test_names_the_argument(changed, expected):
    fast = js.stable_jit(lambda batch: jax.tree.map(jnp.sin, batch))
    fast.clear_cache()
    fast({"ids": X})
    fast(changed)
    assert expected in fast.explain()


def test_compares_with_the_nearest_call_not_the_latest():
    fast = js.stable_jit(lambda a, b, c: a.sum() + b.sum() + c.sum())
    fast(X, X, X)
    fast(X[:1], X[:1], X[:1])
    fast(X, X[:2], X)
    assert "b: float32[4] -> float32[2]." in fast.explain()
    assert "Pad" in fast.explain()


def test_names_captured_state_a_weak_type_and_a_setting():
    options = types.SimpleNamespace(repeats=1)
    fast = js.stable_jit(lambda time: jnp.repeat(time, options.repeats))
    fast(1.0)
    fast(np.float32(1))
    assert "time: float32[] (weak type) -> float32[]" in fast.explain()
    options.repeats = 3
    fast(np.float32(1))
    assert "options.repeats: 1 -> 3" in fast.explain()
    with jax.default_matmul_precision("highest"):
        fast(np.float32(1))
    assert "matmul_precision: None -> 'highest'" in fast.explain()


def test_names_a_sharding_that_only_xla_sees():
    mesh = Mesh(np.array(jax.devices()), ("d",))
    fast = js.stable_jit(lambda rows: rows - 43)
    whole, split = (jax.device_put(X, NamedSharding(mesh, spec)) for spec in (P(), P("d")))
    with xla_compiles() as compiled:
        for rows in (whole, split, split, whole):
            fast(rows)
    assert "rows: sharding" in fast.explain() and "'d'" in fast.explain()
    assert fast.cache_info() == (2, 0, len(compiled))


def test_names_the_option_that_changed():
    def double(x):
        return x * 2

    js.stable_jit(double, keep_unused=False)(X)
    js.stable_jit(double, keep_unused=True)(X)
    assert "keep_unused: False -> True" in js.stable_jit(double).explain()
    js.cond_dispatch(double, mode="device")(X)
    js.cond_dispatch(double, mode="device", max_paths=8)(X)
    assert "max_paths: 64 -> 8" in js.cond_dispatch(double).explain()


def test_names_the_object_that_prevents_a_hit():
    scales = iter([1.0, 1.0])
    fast = js.stable_jit(lambda x: x * next(scales))
    fast(X), fast(X)
    assert "rung 2" in fast.explain() and "`scales`" in fast.explain()
    assert fast.cache_info() == (0, 1, 1)


def test_admits_an_unknown_cause():
    def logged(sink):
        return js.stable_jit(lambda x: jax.debug.callback(lambda value: sink.append(value), x))

    logged([])(X)
    logged([])(X)
    assert "unknown" in logged([]).explain()


def test_wrappers_of_one_function_share_counters_and_log_each_miss(caplog):
    def make():
        return js.stable_jit(lambda x: x + 47)

    with caplog.at_level(logging.INFO, "jaxstable"):
        for x in (X, X, X[:2]):
            make()(x)
    assert make().cache_info() == (1, 0, 2)
    assert [record.getMessage() for record in caplog.records][1:] == [make().explain()]


def test_the_eighth_compile_warns_once_at_the_callers_line():
    fast = js.stable_jit(lambda sequence: sequence + 53)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [(fast(np.ones(size, "float32")), len(caught))[1] for size in range(1, 12)]
    assert counts == [0] * 7 + [1] * 4
    assert (caught[0].category, caught[0].filename) == (js.RecompileWarning, __file__)
    assert "sequence: float32[7] -> float32[8]" in str(caught[0].message)


def test_a_function_that_is_always_retraced_warns_once_with_the_object_and_the_remedy():
    noise = iter(range(100))
    fast = js.stable_jit(lambda x: x + 0 * next(noise))
    with pytest.warns(js.RecompileWarning, match=r"(?s)`noise` is a range_iterator.*key_by") as caught:
        for _ in range(20):
            fast(1.0)
    assert len(caught) == 1


def test_a_sweep_with_many_hits_warns_only_once_it_stops_hitting():
    fast = js.stable_jit(lambda sequence: sequence + 59)
    with warnings.catch_warnings(action="error"):
        for size in range(1, 12):
            for _ in range(20):
                fast(np.ones(size, "float32"))
    with pytest.warns(js.RecompileWarning, match="sequence"):
        for size in range(12, 20):
            fast(np.ones(size, "float32"))


@pytest.mark.parametrize("draw", [lambda x: x * random.random(), lambda x: x * np.random.normal()])
def test_a_frozen_draw_warns_once(draw):
    with pytest.warns(UserWarning, match="global generator of `(numpy.)?random`") as caught:
        results = [js.stable_jit(draw)(1.0), js.stable_jit(draw)(1.0), js.stable_jit(draw)(np.ones(2))]
    assert results[0] == results[1] and [each.filename for each in caught] == [__file__]


def test_a_generator_that_is_not_drawn_from_gives_no_warning():
    with warnings.catch_warnings(action="error"):
        js.stable_jit(lambda x, is_noisy: x * random.random() if is_noisy else x * np.random.default_rng(0).normal())(
            1.0, False
        )


def test_does_not_name_what_a_library_has_normalised():
    schedule = optax.cosine_decay_schedule(1.0, decay_steps=8)
    fast = js.stable_jit(lambda step: schedule(step))
    fast(np.ones(1, "float32")), fast(np.ones(2, "float32"))
    assert "again: step: float32[1] -> float32[2].\n" in fast.explain()


def test_names_a_table_that_the_first_call_filled():
    tables = {}

    @js.stable_jit
    def scaled(x):
        if "ramp" not in tables:
            tables["ramp"] = jnp.arange(4.0)
        return x * tables["ramp"]

    scaled(X), scaled(X)
    assert "tables: dict -> dict with keys ['ramp']" in scaled.explain()


def test_advises_against_a_class_that_is_defined_again():
    def new_config():
        class Config:
            pass

        return Config()

    fast = js.stable_jit(lambda config, x: x * 101)
    fast(new_config(), X), fast(new_config(), X)
    assert "Define classes once" in fast.explain()


def test_blames_the_argument_that_a_captured_array_has_followed():
    first, second = jax.devices()[:2]
    weights = jax.device_put(X, first)
    fast = js.stable_jit(lambda x: x * weights * 103)
    fast(jax.device_put(X, first)), fast(jax.device_put(X, second))
    assert "again: x: sharding whole on devices [0] -> sharding whole on devices [1]" in fast.explain()
