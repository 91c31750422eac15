"""Turning the switch on and off, and whose calls it takes."""

import copy
import functools
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, xla_compiles
from flax import nnx
from jax import lax

import jaxstable as js

X = jnp.arange(4.0)
JIT_CLASS = type(jax.jit(abs))


def names():
    return jax.jit, lax.scan, lax.while_loop, lax.fori_loop, lax.cond, lax.switch, lax.map


def test_it_swaps_seven_names_and_is_undone():
    before, shard_map = names(), jax.shard_map
    with js.install():
        assert set(names()).isdisjoint(before) and jax.shard_map is shard_map
    assert names() == before


def test_an_inner_block_leaves_it_on_and_uninstall_always_turns_it_off():
    before = names()
    with js.install():
        during = names()
        with js.install():
            assert names() == during
        assert names() == during
        js.install().uninstall()
        assert names() == before
    assert names() == before


def test_it_reaches_names_that_were_imported_before_and_after(monkeypatch):
    early, late = types.ModuleType("early"), types.ModuleType("late")
    for module in (early, late):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("from jax import jit; from jax.lax import scan; original = jit", vars(early))
    with js.install():
        exec("from jax import jit", vars(late))
        assert (early.jit, early.scan, late.jit) == (jax.jit, lax.scan, jax.jit) and early.original is not jax.jit
    assert (early.jit, early.scan, late.jit) == (jax.jit, lax.scan, jax.jit)


def test_a_kept_reference_leads_to_jax_afterwards_and_a_jitted_function_stays_warm():
    with js.install():
        kept, fast = functools.partial(jax.jit), jax.jit(lambda x: x * 3)
        fast(X)
    assert type(kept(abs)) is JIT_CLASS
    with xla_compiles() as compiled:
        fast(X)
    assert compiled == []


def test_the_transforms_of_flax_and_equinox_reach_the_original():
    with js.install():
        of_nnx, of_equinox, own = nnx.jit(lambda x: x), eqx.filter_jit(lambda x: x + 2), jax.jit(lambda x: x)
    assert type(of_nnx.jitted_fn) is type(of_equinox._cached) is JIT_CLASS is not type(own)


def test_under_a_trace_the_jaxpr_is_jaxs_own():
    def model(x):
        x = jax.jit(lambda x: lax.scan(lambda total, item: (total + item, total), 0.0, x)[1])(x)
        return lax.cond(x[0] > 0, jnp.sin, jnp.cos, lax.fori_loop(0, 2, lambda i, x: x * i, x))

    expected = str(jax.make_jaxpr(functools.partial(model))(X))
    with js.install():
        assert str(jax.make_jaxpr(functools.partial(model))(X)) == expected


def test_a_switched_function_passes_for_jaxs_own():
    class Model:
        pass

    def scale(self, x, power=1):
        """Scales."""
        return x**power

    with js.install():
        Model.scale = fast = jax.jit(static_argnums=0)(scale)
        copied = copy.deepcopy(jax.jit(abs))
    assert isinstance(fast, JIT_CLASS) and isinstance(fast, jax.stages.Wrapped)
    assert (fast.__name__, fast.__doc__, fast.__wrapped__) == ("scale", "Scales.", scale)
    assert_close([Model().scale(X, power=2), copied(-X)], [X**2, X])
    assert fast.eval_shape(None, X).shape == (4,) and fast._cache_size() == 1


@pytest.mark.parametrize("clear", [lambda fast: fast.clear_cache(), lambda _: jax.clear_caches()])
def test_clearing_makes_it_trace_and_compile_again(clear):
    with js.install():
        fast = jax.jit(lambda x: x * 5)
    fast(X), fast(X)
    clear(fast)
    with xla_compiles() as compiled:
        fast(X)
    assert len(compiled) == 1


def test_our_own_wrappers_work_beside_it(wrap):
    settings = {"scale": 2.0}
    with js.install():
        inner = jax.jit(lambda x: lax.scan(lambda _, item: (None, item * settings["scale"]), None, x)[1])
        fast = wrap(lambda x: inner(x) + 1)
        for settings["scale"] in (2.0, 3.0, 4.0):
            assert_close(fast(X), X * settings["scale"] + 1)
        branching = js.cond_dispatch(lambda x: lax.map(jax.jit(lambda item: item if item > 1 else -item), x))
        assert branching(X).tolist() == [0, -1, 2, 3]
