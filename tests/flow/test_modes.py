"""Host and device strategies, the cache, and staying out of other code's way."""

import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, xla_compiles

from jaxstable import ControlFlowError, cond_dispatch, stable_scan

VECTORS = [jax.device_put(np.float32(row)) for row in ([1, 2, 3], [-1, -2, -3], [9, 9, 9])]


def ragged(x):
    y = x * 2
    if y.sum() > 20:
        return {"large": y}
    return y[:2] if y.sum() > 0 else (y, None)


def shrink(x):
    if x.sum() < 0:
        return -x
    while x.sum() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize("mode", ["auto", "host"])
def test_after_precompile_no_branch_compiles(mode):
    fast = cond_dispatch(ragged, mode=mode)
    fast.clear_cache()
    fast.precompile(jax.ShapeDtypeStruct((3,), jnp.float32))
    with xla_compiles() as compiled:
        results = [fast(x) for x in VECTORS]
    expected = [ragged(x) for x in VECTORS]
    assert compiled == []
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    assert_close(results, expected)


def test_each_mode_refuses_what_it_cannot_do():
    with pytest.raises(ControlFlowError, match='mode="auto"'):
        cond_dispatch(ragged, mode="device")(VECTORS[0])
    with pytest.raises(ControlFlowError, match="concrete inputs"):
        jax.jit(cond_dispatch(shrink, mode="host"))(VECTORS[0])


@pytest.mark.parametrize("mode", ["device", "host"])
def test_work_before_a_branch_runs_once_and_other_arms_not_at_all(mode):
    events = []

    def function(x):
        jax.debug.callback(lambda: events.append("before"), ordered=True)
        label = "yes" if x.sum() > 0 else "no"
        jax.debug.callback(lambda: events.append(label), ordered=True)
        return x

    for x in VECTORS[:2]:
        cond_dispatch(function, mode=mode)(x)
    jax.effects_barrier()
    assert events == ["before", "yes", "before", "no"]


@pytest.mark.parametrize("mode", ["device", "host"])
def test_a_new_closure_is_a_plain_hit(mode):
    def make(limit):
        def step(x):
            return shrink(x) if x.sum() > limit.sum() else x + limit

        return step

    x = VECTORS[0]
    warm_up = 2 if mode == "host" else 1  # each arm is compiled when it is first taken
    assert_settles(lambda v: cond_dispatch(make(v), mode=mode)(x), lambda v: make(v)(x), VECTORS * 2, warm_up, "step")


def test_changed_state_in_an_arm_is_seen():
    settings = {"op": "double"}

    @cond_dispatch
    def function(x):
        if x.sum() > 0:
            return x * 2 if settings["op"] == "double" else x * 3
        return x

    assert_close(function(VECTORS[0]), VECTORS[0] * 2)
    settings["op"] = "triple"
    assert_close(function(VECTORS[0]), VECTORS[0] * 3)


@pytest.mark.parametrize("scan", [stable_scan, jax.lax.scan])
def test_as_a_scan_body(scan):
    def body(carry, x):
        return shrink(carry + x), carry.sum()

    carry, sums = jnp.zeros(3), []
    for x in VECTORS:
        carry, total = body(carry, x)
        sums.append(total)
    assert_close(scan(cond_dispatch(body), jnp.zeros(3), jnp.stack(VECTORS)), (carry, jnp.stack(sums)))


@pytest.mark.parametrize("transform", [jax.pmap, jax.vmap, lambda f: jax.vmap(jax.checkpoint(f))])
def test_under_a_map(transform):
    assert_close(transform(cond_dispatch(shrink))(np.stack(VECTORS)), np.stack([shrink(x) for x in VECTORS]))


def test_a_wrapper_inside_a_map_inside_a_wrapper():
    def function(x, inner):
        return jax.vmap(inner)(x) if x.sum() > 0 else x

    x = jnp.stack(VECTORS)
    assert_close(cond_dispatch(function)(x, cond_dispatch(shrink)), np.stack([shrink(row) for row in x]))


def test_jax_is_unchanged_in_other_threads_and_afterwards():
    def plain_branch():
        try:
            return jax.jit(lambda x: x if x > 0 else -x)(1.0)
        except jax.errors.TracerBoolConversionError:
            return "refused"

    seen = {}

    def meanwhile():
        thread = threading.Thread(target=lambda: seen.update(other=plain_branch()))
        thread.start()
        thread.join()

    def function(x):
        meanwhile()
        return shrink(x)

    cond_dispatch(function)(VECTORS[0])
    assert (seen, plain_branch()) == ({"other": "refused"}, "refused")


def test_threads_trace_at_the_same_time():
    results, inputs = {}, [jnp.full(n, n - 2.5) for n in range(1, 5)]
    threads = [threading.Thread(target=lambda x=x: results.update({x.size: cond_dispatch(shrink)(x)})) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {x.size: shrink(x) for x in inputs})


def test_no_captured_array_is_kept_alive():
    def call(weights):
        def function(x):
            if x.sum() > 100:
                raise ValueError("large", weights)
            while x.sum() < 20:
                x = x + weights
            return x * weights if x[0] > 0 else x

        cond_dispatch(function)(VECTORS[0])
        return weakref.ref(weights)

    reference = call(jnp.ones(3))
    gc.collect()
    assert reference() is None
