"""Where JAX would have frozen a variable that then changes, the call gets the new value and the user is told."""

import dataclasses
import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls, xla_compiles
from flax import nnx
from jax import lax

import jaxstable as js

X = jnp.arange(1.0, 5.0)


@pytest.fixture
def report():
    jax.clear_caches()
    with js.install(), js.watch() as report:
        yield report


def listed(report, table="changed_state", column="variable"):
    return [row[column] for row in report._as_json()[table]]


VALUES = {
    "float": lambda n: n + 0.5,
    "int": lambda n: n + 1,
    "array": lambda n: X + n,
    "scalar array": lambda n: jnp.float32(n + 1),
    "NumPy array": lambda n: np.arange(4.0) + n,
    "function": lambda n: [jnp.sin, jnp.cos, jnp.tanh][n % 3],
}


def use(value, x):
    return value(x) if callable(value) else x * value


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize("kind", VALUES)
def test_the_new_value_is_used_and_named_once(report, kind, in_a_loop):
    config = types.SimpleNamespace(value=VALUES[kind](0), unread=0)

    def body(x):
        return use(config.value, x)

    fast = functools.partial(lax.cond, True, body, jnp.negative) if in_a_loop else jax.jit(body)
    with pytest.warns(UserWarning, match="config.value") as caught:
        for n in range(5):
            config.value, config.unread = VALUES[kind](n), n
            assert_close([fast(X), fast(X)], [body(X)] * 2)
    assert len(caught) == 1 and listed(report) == ["config.value"] and "config.value" in str(report)


@pytest.mark.filterwarnings("ignore:A variable")
@pytest.mark.parametrize("kind", ["float", "int", "array", "scalar array", "NumPy array"])
def test_a_number_or_array_that_keeps_changing_costs_one_more_trace_at_most(report, kind):
    values, state = [VALUES[kind](n) for n in range(6)], {}

    @jax.jit
    def body(x):
        return x * state["value"]

    for state["value"] in values[:2]:
        body(X)
    with python_calls("body") as traces, xla_compiles() as compiled:
        results = [body(X) for state["value"] in values[2:]]
    assert (traces, compiled) == ([], [])
    assert_close(results, [X * value for value in values[2:]])


def test_an_attribute_of_a_static_self_and_then_another(report):
    class Model:
        scale, shift = 1.0, 0.0

        @functools.partial(jax.jit, static_argnums=0)
        def predict(self, x):
            return x * self.scale + self.shift

    model = Model()
    model.scale, model.shift = 1.0, 0.0
    model.predict(X)
    with pytest.warns(UserWarning):
        model.scale = 2.0
        assert_close(model.predict(X), 2 * X)
        model.shift = 1.0
        assert_close(model.predict(X), 2 * X + 1)
    assert listed(report) == ["self.scale", "self.shift"]


def test_an_object_in_the_metadata_of_an_argument(report):
    @dataclasses.dataclass(eq=False)
    class Config:
        power: int

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        x: jax.Array
        config: Config = dataclasses.field(metadata={"static": True})

    state, fast = State(X, Config(1)), jax.jit(lambda state: state.x**state.config.power)
    fast(state)
    state.config.power = 2
    with pytest.warns(UserWarning, match="power"):
        assert_close(fast(state), X**2)


def test_a_captured_model_that_is_trained_and_the_inner_functions_of_jaxs_cache(report):
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    inner = jax.jit(lambda x: model(x))
    outer = jax.jit(lambda x: inner(x) * 2)
    outer(X)
    model.bias[...] += 1
    with pytest.warns(UserWarning, match="model.bias"):
        assert_close(outer(X), model(X) * 2)


def test_a_number_is_named_once_it_makes_a_difference(report):
    progress = {"epoch": 0}
    fast = jax.jit(lambda x: x * 2 if progress["epoch"] >= 20 else x)
    with warnings.catch_warnings(action="error"):
        for progress["epoch"] in range(20):
            assert_close(fast(X), X)
    progress["epoch"] = 20
    with pytest.warns(UserWarning, match="epoch"):
        assert_close(fast(X), 2 * X)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", [lambda log: log.append("text"), lambda log: log.__setitem__(0, log[0] + 1)])
def test_a_change_that_makes_no_difference_soon_costs_nothing(report, change):
    log = [0]

    @jax.jit
    def body(x):
        return x + len(repr(log)[:0])

    for _ in range(6):
        body(X), change(log)
    with python_calls("body") as traces:
        for _ in range(3):
            assert_close(body(X), X), change(log)
    assert traces == [] and listed(report) == []
    assert "log" in listed(report, "unwatched", "reason")[0]


def test_a_variable_that_is_gone_stays_frozen(report):
    tables = {"scale": X}
    fast = jax.jit(lambda x: x * tables["scale"])
    fast(X)
    del tables["scale"]
    assert_close([fast(X), fast(X)], [X * X] * 2)
    assert "KeyError" in listed(report, "unwatched", "reason")[0]


def test_a_function_that_cannot_be_guarded_is_frozen_as_in_jax_and_listed(report):
    numbers, settings = iter(range(5)), {"scale": 1.0}
    fast = jax.jit(lambda x: x * settings["scale"] + next(numbers))
    fast(X)
    settings["scale"] = 2.0
    assert_close(fast(X), X)
    assert "`numbers`" in listed(report, "unwatched", "reason")[0]


@pytest.mark.filterwarnings("error")
def test_an_equal_array_is_no_change(report):
    state = {}
    fast = jax.jit(lambda x: x * state["w"].sum())
    for _ in range(3):
        state["w"] = jnp.ones(1000)
        assert_close(fast(X), X * 1000)
    assert listed(report) == []


@pytest.mark.parametrize(
    "inner",
    [jax.jit, jax.checkpoint, lambda f: functools.partial(lambda x, f=f: lax.cond(True, f, jnp.negative, x))],
    ids=["jit", "checkpoint", "cond"],
)
def test_a_helper_that_jax_has_traced_inside_an_earlier_function(report, inner):
    config = {"scale": 1.0}
    helper = inner(lambda x: x * config["scale"])
    with pytest.warns(UserWarning, match="scale"):
        for config["scale"] in (1.0, 2.0, 3.0):
            assert_close(jax.jit(lambda x: helper(x) + 1)(X), X * config["scale"] + 1)
    assert listed(report) == ['config["scale"]']


def test_such_a_helper_when_it_is_called_directly(report):
    config = {"scale": 1.0}
    helper = jax.jit(lambda x: x * config["scale"])
    jax.jit(lambda x: helper(x) + 1)(X)
    config["scale"] = 2.0
    with pytest.warns(UserWarning, match="scale"):
        assert_close(helper(X), X * 2)


def test_a_function_that_draws_is_not_traced_again(report):
    settings = {"scale": 1.0}
    fast = jax.jit(lambda x: x * settings["scale"] + np.random.rand())
    before = fast(X)
    settings["scale"] = 2.0
    assert_close(fast(X), before)
    assert "numpy.random" in listed(report, "unwatched", "reason")[0]


def test_only_the_change_that_makes_a_difference_is_named(report):
    state = {"checked": 0, "rate": 1.0}

    @jax.jit
    def step(x):
        assert state["checked"] >= 0
        return x * state["rate"]

    for state["checked"] in range(3):
        step(X)
    state["rate"] = 0.5
    with pytest.warns(UserWarning, match="rate"):
        assert_close(step(X), X / 2)
    assert listed(report) == ['state["rate"]']
    state["rate"] = None
    assert_close(step(X), X)  # as in JAX, since no new trace can be made


def test_a_number_that_chooses_between_leaves_at_different_depths(report):
    progress, weights = {"step": 0}, {"averaged": [X + 1], "latest": X + 2}

    def choose(weights):
        return jnp.sin(weights["averaged"][0] if progress["step"] > 1 else weights["latest"])

    fast = jax.jit(choose)
    fast(weights)
    progress["step"] = 2
    with pytest.warns(UserWarning, match="step"):
        assert_close(fast(weights), choose(weights))
