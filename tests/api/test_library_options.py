"""`stable_jit` in place of `nnx.jit` and `eqx.filter_jit`, and as a method."""

import copy
import dataclasses
import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, xla_compiles
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.arange(4.0)


def sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()), ("d",)), P(*spec))


@pytest.mark.parametrize("donate", ["none", "all", "all-except-first", "warn", "warn-except-first"])
@pytest.mark.parametrize("by_name", [False, True])
def test_donate_takes_and_warns_as_filter_jit_does(donate, by_name):
    def outcome(jit):
        def step(first, second, *, unusable):
            return first + 1, second["w"] * 2, unusable.sum()

        jax.clear_caches()  # as the warning comes with the compile
        first, second, unusable = X + 1, {"w": X + 2, "name": "text"}, jnp.ones(3)
        with warnings.catch_warnings(record=True, action="always") as caught:
            fast = jit(step, donate=donate)
            if by_name:
                result = fast(first=first, second=second, unusable=unusable)
            else:
                result = fast(first, second, unusable=unusable)
        has_warned = any("donated buffers" in str(each.message) for each in caught)
        return result, first.is_deleted(), second["w"].is_deleted(), has_warned

    assert_close(outcome(js.stable_jit), outcome(eqx.filter_jit))


@pytest.mark.parametrize(
    "options, words", [({"donate": "some"}, "must be one of"), ({"donate": "all", "donate_argnums": 0}, "not both")]
)
def test_a_bad_donate_names_the_line(options, words):
    with pytest.raises(ValueError, match=f"{__file__}.*{words}"):
        js.stable_jit(lambda x: x, **options)


@pytest.mark.parametrize(
    "options", [{"graph": True, "graph_updates": True}, {"graph": False}, {"graph_updates": False}]
)
def test_graph_options_decide_whether_new_attributes_come_back(options):
    def outcome(jit):
        def step(model):
            model.bias[...] += 1
            model.extra = nnx.Variable(model.bias[...] * 2)

        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        fast = jit(step, **options)
        fast(model), fast(model)
        return model.bias[...], hasattr(model, "extra")

    assert_close(outcome(js.stable_jit), outcome(nnx.jit))


def make_layer():
    return nnx.Linear(4, 4, rngs=nnx.Rngs(0))


BY_NAME = {nnx.PathContains("kernel"): sharding("d"), ...: sharding()}


@pytest.mark.parametrize(
    "prefix",
    [
        lambda: nnx.StateSharding(BY_NAME),
        lambda: nnx.prefix(make_layer(), BY_NAME, graph=True),
        lambda: nnx.prefix(make_layer(), BY_NAME, graph=False),
    ],
    ids=["StateSharding", "graph prefix", "tree prefix"],
)
def test_nnx_prefixes_shard_each_variable(prefix):
    def grow(layer, x):
        layer.kernel[...] += 1
        layer.bias[...] += x

    made, passed = js.stable_jit(make_layer, out_shardings=prefix())(), make_layer()
    fast = js.stable_jit(grow, in_shardings=(prefix(), None))
    fast.lower(passed, X).compile()(passed, X)
    for layer in (made, passed):
        assert (layer.kernel[...].sharding, layer.bias[...].sharding) == (sharding("d"), sharding())
    assert_close(passed.kernel[...], made.kernel[...] + 1)


class Gain(eqx.Module):
    factor: jax.Array

    @js.stable_jit
    def amplify(self, signal):
        return self.factor * signal

    @js.stable_jit
    def __call__(self, signal):
        return self.amplify(signal) + 1


def test_methods_of_an_equinox_module():
    first, second = Gain(X), Gain(X + 1)
    assert_close([first.amplify(X), first(X)], [X * X, X * X + 1])
    with xla_compiles() as compiled:
        results = [second.amplify(X), second(X)]
    assert compiled == []
    assert_close(results, [(X + 1) * X, (X + 1) * X + 1])
    assert_close(jax.jit(lambda method: method(X))(second.amplify), results[0])


def tally_class(jit, **options):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Tally:
        counts: jax.Array

        @functools.partial(jit, **options)
        def plus(self, x):
            return type(self)(self.counts + x)

    return Tally


@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnames": "self"}, {"donate": "all"}])
def test_a_method_donates_self(options):
    tally = tally_class(js.stable_jit, **options)(X + 1)
    assert copy.deepcopy(tally.plus)(X + 0).counts.tolist() == [1, 3, 5, 7]
    for _ in range(3):
        before, tally = tally, tally.plus(X + 0)
        assert before.counts.is_deleted()
    assert_close(tally.counts, 4 * X + 1)


def test_a_method_shards_self():
    ours, theirs = (tally_class(jit, in_shardings=(sharding("d"), None))(X) for jit in (js.stable_jit, jax.jit))
    assert ours.plus(X).counts.sharding == theirs.plus(X).counts.sharding == sharding("d")


@pytest.mark.parametrize("options", [{}, {"donate_argnums": 0}])
def test_the_stages_of_a_method_may_be_given_self_as_in_jax(options):
    tally = tally_class(js.stable_jit, **options)(X)
    assert tally.plus.eval_shape(tally, X).counts.shape == tally.plus.eval_shape(X).counts.shape == (4,)


def test_a_staticmethod_stays_one(wrap):
    class Holder:
        triple = wrap(staticmethod(lambda x: 3 * x))

    assert_close([Holder().triple(X), Holder.triple(X)], [3 * X] * 2)


def test_a_result_that_is_no_array_can_be_lowered():
    mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    compiled = js.stable_jit(lambda model: model).lower(mlp).compile()
    assert eqx.tree_equal(compiled(mlp), mlp)


def test_a_wrapped_module_is_trained_as_part_of_another(wrap):
    def gradient(jit):
        model = eqx.nn.Sequential([jit(eqx.nn.Linear(4, 1, key=jax.random.key(0)))])
        grads = js.stable_jit(eqx.filter_grad(lambda model: model.layers[0](X).sum()))(model)
        return jax.tree.leaves(grads), eqx.apply_updates(model, grads).layers[0](X)

    assert_close(gradient(wrap), gradient(eqx.filter_jit))


def test_state_sharding_shards_a_module_that_is_only_read():
    ours, theirs = make_layer(), make_layer()
    for jit, layer in ((js.stable_jit, ours), (nnx.jit, theirs)):
        jit(lambda layer: None, in_shardings=(nnx.StateSharding(BY_NAME),), graph=True, graph_updates=True)(layer)
    assert ours.kernel[...].sharding == theirs.kernel[...].sharding == sharding("d")
