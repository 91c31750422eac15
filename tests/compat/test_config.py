import gc
import weakref

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxstable.compat import config

MESH = Mesh(np.array(jax.devices()), ("i",))
USER_CONTEXTS = jax.make_user_context(), jax.make_user_context()  # JAX gives them all one name


def settings():
    return config.named_settings(config.trace_context())


def test_trace_context_is_a_hashable_tuple():
    context = config.trace_context()
    assert type(context) is tuple
    assert {context: "found"}[config.trace_context()] == "found"


@pytest.mark.parametrize(
    "manager, value, name",
    [
        (jax.default_matmul_precision, "highest", "jax_default_matmul_precision"),
        (jax.numpy_rank_promotion, "raise", "jax_numpy_rank_promotion"),
        (jax.numpy_dtype_promotion, "strict", "jax_numpy_dtype_promotion"),
        (jax.enable_x64, True, "jax_enable_x64"),
        (jax.disable_jit, True, "jax_disable_jit"),
        (jax.default_device, jax.devices()[1], "jax_default_device"),
    ],
)
def test_a_setting_changes_the_trace_context_under_its_own_name(manager, value, name):
    before = settings()
    with manager(value):
        inside = settings()
    assert {key for key in before if before[key] != inside[key]} == {name}
    assert settings() == before


def test_each_of_several_user_contexts_changes_the_named_settings():
    for context in USER_CONTEXTS:
        before = settings()
        with context("changed"):
            assert settings() != before


def test_the_current_mesh_changes_the_trace_context():
    before = config.trace_context()
    with jax.set_mesh(MESH):
        assert config.trace_context() != before


def test_default_prng_impl_is_missing_from_the_trace_context_but_can_be_read():
    before = config.trace_context()
    with jax.default_prng_impl("rbg"):
        assert config.default_prng_impl.value == "rbg"
        assert config.trace_context() == before


def test_jit_is_disabled_follows_disable_jit():
    assert not config.jit_is_disabled()
    with jax.disable_jit():
        assert config.jit_is_disabled()


@pytest.mark.parametrize("check_vma", [True, False])
def test_checks_vma_follows_the_option_of_shard_map(check_vma):
    seen = []

    def body(x):
        seen.append(config.checks_vma())
        return x

    jax.eval_shape(jax.shard_map(body, mesh=MESH, in_specs=P("i"), out_specs=P("i"), check_vma=check_vma), np.ones(4))
    assert seen == [check_vma]


def test_without_source_locations_a_lowered_program_names_no_line_of_this_file():
    def lowered_text():
        return jax.jit(lambda x: jax.lax.sin(x)).lower(1.0).as_text(debug_info=True)

    assert __file__ in lowered_text()
    with config.without_source_locations():
        assert __file__ not in lowered_text()


class Cache:
    cleared = 0

    def cache_clear(self):
        self.cleared += 1


def test_clear_caches_clears_a_registered_cache():
    cache = Cache()
    config.register_cache(cache, "test")
    jax.clear_caches()
    assert cache.cleared == 1


def test_a_registered_cache_is_held_weakly():
    cache = Cache()
    config.register_cache(cache, "test")
    reference = weakref.ref(cache)
    del cache
    gc.collect()
    assert reference() is None
