"""Where JAX runs a call, and the copies that we place there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, xla_compiles
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable.compat import devices

X = jnp.arange(4.0)


@pytest.fixture
def split():
    """Its devices are not in their usual order."""
    return NamedSharding(Mesh(np.array(jax.devices()[::-1]), ("d",)), P("d"))


def test_finds_the_devices_of_shardings_programs_and_contexts(split):
    expected = tuple(jax.devices()[::-1])
    constrained = jax.make_jaxpr(jax.jit(lambda x: jax.lax.with_sharding_constraint(x, split)))(X)
    assert devices.of_first([None, P("d"), split]) == devices.named_in(constrained) == expected
    assert devices.named_in(jax.make_jaxpr(jnp.sin)(X)) is devices.of_context() is None
    with jax.set_mesh(split.mesh):
        assert devices.of_context() == expected
    with jax.default_device(expected[0]):
        assert devices.default_device() is expected[0]


def test_sees_what_an_operand_is_committed_to_through_eager_transformations():
    there, seen = jax.devices()[1], []
    placed = jax.device_put(X, there)
    jax.grad(lambda x: jax.vmap(lambda item: seen.append(devices.committed_to(item)) or item)(x).sum())(placed)
    described = jax.ShapeDtypeStruct((4,), X.dtype, sharding=devices.sharding_on(there))
    assert [*seen, *map(devices.committed_to, (placed, jax.new_ref(placed), described))] == [(there,)] * 4
    assert [devices.committed_to(each) for each in (X, 1.0, np.ones(2))] == [None] * 3


@pytest.mark.parametrize("size", [4, 4000])
def test_an_embedded_array_is_one_that_does_not_commit_a_jitted_call(size):
    table = jax.device_put(jnp.ones(size), jax.devices()[1])
    assert devices.is_embedded(table) != jax.jit(lambda x: x * table)(1.0).committed


@pytest.mark.parametrize("make", [lambda: X, lambda: jnp.asarray(2.0), lambda: jax.random.key(1)])
def test_a_replica_has_the_same_type_and_needs_no_compile_or_later_transfer(split, make):
    array, argument, first = make(), jax.device_put(X, split), jax.jit(lambda a, b: (b, a))
    with xla_compiles() as compiled, jax.transfer_guard("disallow"):
        replica = devices.replicate(array, jax.typeof(array), devices.of_sharding(split), is_committed=True)
    assert compiled == [] and jax.typeof(replica) == jax.typeof(array)
    with jax.transfer_guard("disallow"):
        result, _ = first(argument, replica)
    assert isinstance(result.sharding, NamedSharding)
    assert_close(result, array)


def test_an_upload_is_uncommitted_and_a_copy_outlives_its_original():
    uploaded = devices.upload(np.arange(4.0), jax.typeof(X))
    with xla_compiles() as compiled:
        copy = devices.copy_in_place(uploaded)
    uploaded.delete()
    assert compiled == [] and not copy.committed
    assert_close(copy, X)
