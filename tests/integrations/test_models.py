"""Flax linen, Flax NNX, Optax and Equinox under `stable_jit`."""

from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import assert_close, assert_settles, python_calls, xla_compiles
from flax import nnx
from flax.training.train_state import TrainState

from jaxstable import stable_jit, stable_scan

X = np.arange(6.0, dtype=np.float32).reshape(2, 3) / 6
KEY = jax.random.key(0)


def marker(x):
    return x


class Net(nn.Module):
    sizes: list
    options: dict
    shift: jax.Array

    @nn.compact
    def __call__(self, x, train=False):
        for size in self.sizes:
            x = self.options["activation"](nn.Dense(size, kernel_init=nn.initializers.normal(0.5))(marker(x)))
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dropout(0.5, deterministic=not train)(x) + self.shift

    def doubled(self, x):
        return 2 * self(x)


def net(shift):
    return Net([2], {"activation": lambda x: jnp.tanh(x)}, shift)


SHIFTS = [jnp.asarray(X[0, :2] + n) for n in range(3)]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"train": True, "mutable": ["batch_stats"], "rngs": {"dropout": KEY}},
        lambda: {"train": False, "mutable": False},
        lambda: {"method": "doubled"},
        lambda: {"method": lambda module, x: module.doubled(x)},
        lambda: {"capture_intermediates": True, "mutable": True},
    ],
)
def test_linen_apply(options):
    variables = stable_jit(net(SHIFTS[0]).init)(KEY, X)
    assert_settles(
        lambda shift: stable_jit(net(shift).apply)(variables, X, **options()),
        lambda shift: net(shift).apply(variables, X, **options()),
        SHIFTS,
        untraced="marker",
    )


class Cell(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return carry + nn.Dense(1)(marker(x)), x


class Lifted(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        if self.kind == "scan":
            return nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()(jnp.zeros(1), x)
        return getattr(nn, self.kind)(Cell)()(0.0, x)


class Ensemble(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(marker(x))


MODULES = {
    "scan": lambda: Lifted("scan"),
    "remat": lambda: Lifted("remat"),
    "jit": lambda: Lifted("jit"),
    "vmap": lambda: nn.vmap(Ensemble, variable_axes={"params": 0}, split_rngs={"params": True})(),
    "RNN": lambda: nn.RNN(nn.SimpleCell(2, activation_fn=marker)),
    "Sequential": lambda: nn.Sequential([nn.Dense(2), marker, nn.relu, Ensemble()]),
}


@pytest.mark.parametrize("name", MODULES)
def test_linen_lifted_transforms(name):
    variables = jax.jit(MODULES[name]().init)(KEY, X)
    reference = jax.jit(MODULES[name]().apply)
    assert_settles(
        lambda x: stable_jit(MODULES[name]().apply)(variables, x),
        lambda x: reference(variables, x),
        [X, X + 1, X + 2],
        untraced=None if name == "vmap" else "marker",  # nn.vmap makes a new class each time
    )


def test_linen_jit_inside_is_not_stale():
    settings = {"k": 2}

    class Inner(nn.Module):
        @nn.jit
        def __call__(self, x):
            return x * settings["k"]

    for settings["k"] in (2, 3):
        assert_close(stable_jit(Inner().apply)({}, X), X * settings["k"])


def test_linen_interceptors_and_axis_rules():
    model = Ensemble()
    variables, fast = model.init(KEY, X), stable_jit(model.apply)
    plain = fast(variables, X)
    for k in (2, 3):
        with nn.intercept_methods(lambda call, args, kwargs, _: call(*args, **kwargs) * k):
            assert_close(fast(variables, X), plain * k**2)
    assert_close(fast(variables, X), plain)
    count_rules = stable_jit(lambda x: x + len(nn.get_logical_axis_rules()))
    assert_close(count_rules(X), X)
    with nn.logical_axis_rules([("batch", "d")]):
        assert_close(count_rules(X), X + 1)


def test_interceptor_of_another_thread():
    model = nn.Dense(2)
    variables, fast = model.init(KEY, X), stable_jit(model.apply)
    plain = [fast(variables, X) for _ in range(3)][-1]

    def intercepted():
        with nn.intercept_methods(lambda call, args, kwargs, _: call(*args, **kwargs) * 2):
            return fast(variables, X)

    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(intercepted).result(), plain * 2)
        assert_close(pool.submit(fast, variables, X).result(), plain)


def test_stable_jit_on_a_linen_method():
    def build(wrap):
        class Block(nn.Module):
            @wrap
            @nn.compact
            def __call__(self, x):
                return nn.BatchNorm(use_running_average=False)(nn.Dense(2)(x))

        return Block()

    ours, eager = build(stable_jit), build(lambda f: f)
    for _ in range(2):
        variables = ours.init(KEY, X)
        assert_close(variables, eager.init(KEY, X))
        assert_close(ours.apply(variables, X, mutable=True), eager.apply(variables, X, mutable=True))


def test_bound_linen_module():
    model = Ensemble()
    bound = [model.bind(model.init(jax.random.key(n), X)) for n in range(3)]
    assert_settles(lambda module: stable_jit(module)(X), lambda module: module(X), bound)


@pytest.mark.parametrize(
    "make",
    [optax.adamw, lambda rate: optax.chain(optax.clip(1.0), optax.sgd(optax.cosine_decay_schedule(rate, 9), 0.9))],
)
def test_learning_rate_sweep(make):
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn(p, X).sum())(state.params))

    params, total = Ensemble().init(KEY, X), []
    stable_jit(step).clear_cache()
    for rate in (0.1, 0.2, 0.3, 0.4):
        state = TrainState.create(apply_fn=Ensemble().apply, params=params, tx=make(rate)).replace(step=jnp.int32(0))
        with xla_compiles() as compiled:
            first = stable_jit(step)(state)
            with python_calls("step") as traced:
                second = stable_jit(step)(first)
        total += compiled
        assert not traced
        assert second.tx is state.tx
        assert_close(second.params, step(step(state)).params)
    assert len(total) <= 2


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs)])
        self.shared = self.layers[0]
        self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.shared(self.drop(self.norm(self.layers[0](marker(x)))))


def training():
    model = Model()
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average())
    return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param), metrics, nnx.Rngs(1)


def train(model, optimizer, metrics, rngs, x):
    loss, grads = nnx.value_and_grad(lambda model, x: (model(x) ** 2).mean())(model, x + rngs.normal(x.shape))
    optimizer.update(model, grads)
    metrics.update(values=loss)
    return loss


def numbers(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]


class Trainer:
    def __init__(self, parts):
        self.parts = parts

    @stable_jit
    def step(self, x):
        return train(*self.parts, x)


def as_globals(parts):
    namespace = {"train": train, "parts": parts}
    exec("class Loop:\n    def step(self, x):\n        return train(*parts, x)", namespace)
    return stable_jit(namespace["Loop"]().step)(X)


STEPS = {
    "passed": lambda parts: stable_jit(train)(*parts, X),
    "donated": lambda parts: stable_jit(train, donate_argnums=(0, 1))(*parts, X),
    "captured": lambda parts: stable_jit(lambda x: train(*parts, x))(X),
    "both": lambda parts: stable_jit(lambda model: train(model, *parts[1:], X) + 0 * parts[0].norm.bias[0])(parts[0]),
    "held by self": lambda parts: Trainer(parts).step(X),
    "globals of a method": as_globals,
    "with opaque state": lambda parts: stable_jit(lambda *parts: train(*parts, X) * eval("1"))(*parts),
    "nested": lambda parts: stable_jit(lambda *parts: stable_jit(train)(*parts, X))(*parts),
    "inside nnx.jit": lambda parts: nnx.jit(stable_jit(train))(*parts, X),
    "lowered": lambda parts: stable_jit(train).lower(*parts, X).compile()(*parts, X),
}
reference_step = nnx.jit(train)


@pytest.mark.parametrize("name", STEPS)
def test_nnx_objects_are_updated_in_place(name):
    ours, theirs = training(), training()
    for _ in range(3):
        assert_close(STEPS[name](ours), reference_step(*theirs, X), 1e-4)
    assert_close(numbers(*ours), numbers(*theirs), 1e-4)
    assert ours[0].shared is ours[0].layers[0]


def test_nnx_new_objects_are_hits():
    assert_settles(
        lambda parts: stable_jit(train)(*parts, X),
        lambda _: reference_step(*training(), X),
        [training(), training()],
        untraced="marker",
    )


def test_nnx_mode_and_sharing_are_seen():
    ours, eager, fast = Model(), Model(), stable_jit(lambda model: model(X))
    unshare = lambda model: setattr(model, "shared", nnx.Linear(3, 3, rngs=nnx.Rngs(5)))
    for change in (Model.train, Model.eval, Model.train, unshare):
        change(ours), change(eager)
        assert_close(fast(ours), eager(X), 1e-4)


STRUCTURE = {
    "new variable": lambda m, x: setattr(m, "extra", nnx.Param(x * 2)),
    "sow": lambda m, x: m.sow(nnx.Intermediate, "seen", x),
    "new layer": lambda m, x: m.layers.append(nnx.Linear(3, 1, rngs=nnx.Rngs(2))),
    "new alias": lambda m, x: setattr(m, "again", m.norm),
    "deleted": lambda m, x: hasattr(m, "drop") and delattr(m, "drop"),
    "eval": lambda m, x: m.eval(),
    "plain array": lambda m, x: setattr(m, "total", nnx.data(getattr(m, "total", 0) + x)),
    "python counter": lambda m, x: setattr(m, "calls", getattr(m, "calls", 0) + 1),
    "metadata": lambda m, x: m.shared.bias.set_metadata(tag="a"),
    "nnx.update": lambda m, x: nnx.update(m, jax.tree.map(lambda p: p + 1, nnx.state(m, nnx.Param))),
}


@pytest.mark.parametrize("name", STRUCTURE)
def test_nnx_change_of_structure_is_applied(name):
    fast = stable_jit(STRUCTURE[name])
    for _ in range(2):
        ours, eager = Model(), Model()
        for x in (X, X + 1):
            fast(ours, x), STRUCTURE[name](eager, jnp.asarray(x))
        assert_close(numbers(ours), numbers(eager))
        assert nnx.graphdef(ours) == nnx.graphdef(eager)


def test_nnx_modules_as_results():
    model = Model()
    assert stable_jit(lambda model: {"model": model})(model)["model"] is model
    first, second = (stable_jit(Model)() for _ in range(2))
    assert first.shared is first.layers[0] is not second.shared
    assert_close(first(X), model(X), 1e-4)
    assert_close(numbers(second), numbers(Model()))


def test_captured_variable_that_is_only_counted_up():
    state = {"steps": nnx.Variable(jnp.int32(0))}

    def count():
        state["steps"].value += 1

    for _ in range(3):
        stable_jit(count)()
    assert state["steps"][...] == 3


def test_nnx_graphdef_is_compared_by_content():
    def forward(graphdef, state):
        return nnx.merge(graphdef, state)(X)

    models = [Model(), Model(), Model()]
    assert_settles(lambda m: stable_jit(forward)(*nnx.split(m)), lambda _: Model()(X), models, untraced="marker")
    models[0].eval()
    assert_close(stable_jit(forward)(*nnx.split(models[0])), models[0](X))


def equinox_model(seed):
    return eqx.nn.Sequential([eqx.nn.MLP(3, 3, 2, 1, marker, key=jax.random.key(seed)), eqx.nn.Dropout(0.25)])


def test_equinox_module_as_a_callable():
    models = [equinox_model(seed) for seed in range(3)]
    assert_settles(lambda m: stable_jit(m)(X[0], key=KEY), lambda m: m(X[0], key=KEY), models, untraced="marker")


@pytest.mark.parametrize("scan", [False, True])
def test_equinox_module_goes_round_a_training_loop(scan):
    def step(model):
        grads = eqx.filter_grad(lambda model: model(X[0], key=KEY).sum())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))

    ours = theirs = equinox_model(0)
    for _ in range(2):
        ours = stable_scan(lambda m, _: (step(m), None), ours, length=1)[0] if scan else stable_jit(step)(ours)
        theirs = step(theirs)
    assert_close(eqx.filter(ours, eqx.is_array), eqx.filter(theirs, eqx.is_array))


def test_equinox_module_that_is_built_or_passed_through_keeps_its_flags():
    for model in (stable_jit(lambda: equinox_model(0))(), stable_jit(lambda model: model)(equinox_model(0))):
        assert_close(stable_jit(model)(X[0], key=KEY), equinox_model(0)(X[0], key=KEY))
        assert model.layers[1].inference is False


def test_flax_flags_are_seen():
    model = nn.Sequential([nn.Dense(2)])
    fast = stable_jit(model.init)
    before = [fast(KEY, X) for _ in range(3)][-1]
    with flax.config.temp_flip_flag("fix_rng_separator", not flax.config.flax_fix_rng_separator):
        expected = model.init(KEY, X)
        assert_close(fast(KEY, X), expected)
    assert "flax_fix_rng_separator" in fast.explain()
    assert not np.allclose(*(each["params"]["layers_0"]["kernel"] for each in (before, expected)))


def test_only_the_first_step_of_a_new_train_state_is_traced():
    def descend(state):
        return state.apply_gradients(grads=state.params)

    fast = stable_jit(descend)
    for rate in (0.1, 0.2, 0.3):
        first = TrainState.create(apply_fn=None, params={"w": jnp.asarray(X)}, tx=optax.adam(rate))
        second = fast(first)
        with python_calls("descend") as traced:
            third = fast(second)
        assert not traced
        assert_close(third.params, descend(descend(first)).params)


@pytest.mark.parametrize(
    "scales",
    [(1, 3, 4, 5), (1.0, 3.0, 4.0, 5.0), tuple(map(np.float32, (1, 3, 4))), tuple(map(jnp.float32, (1, 3, 4)))],
)
def test_what_a_linen_interceptor_captures_is_seen(scales):
    stable_jit(nn.Dense(1).apply).clear_cache()
    model, variables = nn.Dense(1), {"params": {"kernel": np.ones((3, 1)), "bias": np.ones(1)}}
    for scale in scales:
        with nn.intercept_methods(lambda method, args, kwargs, _: method(*args, **kwargs) * scale):
            assert_close(stable_jit(model.apply)(variables, X), model.apply(variables, X))


def test_an_equinox_converter_is_followed():
    settings = {"k": 2}

    class Scaled(eqx.Module):
        value: jax.Array = eqx.field(converter=lambda value: value * settings["k"])

    for settings["k"] in (2, 3):
        assert_close(stable_jit(lambda x: Scaled(x).value)(X), X * settings["k"])


def test_nnx_variable_that_holds_containers(wrap):
    def bump(variable):
        variable["count"] = variable["count"] + 1
        variable.get_raw_value()["nested"][0] += 2

    variable = nnx.Variable({"count": jnp.zeros(()), "nested": [jnp.zeros(())]})
    fast = wrap(bump)
    for _ in range(3):
        fast(variable)
    assert_close(variable.get_value(), {"count": 3.0, "nested": [6.0]})


@pytest.mark.parametrize("options", [{}, dict(reduce_fn=lambda total, y: total + y, init_fn=lambda: 0.0)])
def test_nnx_sow(wrap, options):
    class Probe(nnx.Module):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x * 2, **options)

    ours, eager, fast = Probe(), Probe(), wrap(lambda model, x: model(x))
    for n in range(3):
        fast(ours, X + n), eager(X + n)
    assert_close(ours.seen.get_value(), eager.seen.get_value())


def test_nnx_context_managers_are_part_of_the_key():
    fast = stable_jit(lambda: jnp.asarray(nnx.using_eager_sharding()))
    for setting in (False, True, False):
        with nnx.use_eager_sharding(setting):
            assert_close([fast(), fast()], [setting] * 2)


def test_nnx_modules_in_a_cycle(wrap):
    class Part(nnx.Module):
        def __init__(self):
            self.weight, self.peer = nnx.Param(jnp.float32(2)), nnx.data(None)

    def double_peer(part, times):
        part.peer.weight[...] *= len(range(times)) * part.weight[...]
        return part

    first, second = Part(), Part()
    first.peer, second.peer = second, first
    assert wrap(double_peer)(first, 2) is first
    assert_close(second.weight[...], 8.0)


@pytest.mark.parametrize("settings", [(2.0, 0.5), [[2.0], 0.5], {"scale": 2.0, "shift": 0.5}])
def test_equinox_does_not_train_numbers_in_containers(settings):
    class Affine(eqx.Module):
        w: jax.Array
        settings: object

    def loss(model):
        scale, shift = jax.tree.leaves(model.settings)
        return (model.w * scale + shift).sum()

    def step(model):
        return eqx.apply_updates(model, eqx.filter_grad(loss)(model))

    model = Affine(jnp.ones(3), settings)
    for function in (step, lambda model: model):
        result = stable_jit(function)(model)
        assert_close(result, function(model))
        assert list(map(type, jax.tree.leaves(result.settings))) == [float, float]
