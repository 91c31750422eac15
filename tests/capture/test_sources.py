import os
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest

from jaxstable.capture import sources
from jaxstable.capture.calls import Call
from jaxstable.capture.sources import ARGS, FUN, Step
from jaxstable.capture.usage import CALLED
from jaxstable.capture.walk import snapshot_of_call

X = np.ones(2, "float32")


def nodes_of(fun, *args, **kwargs):
    snapshot = snapshot_of_call(Call(fun, args, kwargs), CALLED, "fun", (), (), 10_000)
    assert snapshot.obstacle is None
    return snapshot.nodes


def sources_of(nodes):
    return [node.source for node in nodes]


def source_of(value, nodes):
    (source,) = [node.source for node in nodes if node.value is value]
    return source


def reading(value):
    return lambda: value


@pytest.mark.parametrize(
    "source, text",
    [
        (FUN, "fun"),
        (FUN.then(Step(sources.ATTR, "rate")), "fun.rate"),
        (FUN.then(Step(sources.SLOT, "rate")), "fun.rate"),
        (FUN.then(Step(sources.MEMBER, "rate")), "vars(fun)['rate']"),
        (FUN.then(Step(sources.CLOSURE, 1)).then(sources.CONTENTS), "fun.__closure__[1].cell_contents"),
        (ARGS.then(Step(sources.ITEM, 0)).then(Step(sources.ITEM, "w")), "args[0]['w']"),
        (ARGS.then(Step(sources.ENTRY, 2)), "values(args)[2]"),
        (ARGS.then(Step(sources.BRANCH, 2)), "children(args)[2]"),
        (ARGS.then(sources.METADATA), "metadata(args)"),
        (ARGS.then(sources.KEYS), "tuple(args)"),
        (sources.start(sources.KNOWN, ("model.Config", 0)), "<model.Config>"),
        (sources.start(sources.KNOWN, ("model.Config", 1)), "<model.Config #1>"),
        (sources.start(sources.RESULT, os.getcwd), "getcwd()"),
    ],
)
def test_a_source_prints_as_an_access_path(source, text):
    assert repr(source) == str(source) == text


def test_a_source_knows_its_parent_and_last_step():
    step = Step(sources.ATTR, "rate")
    child = FUN.then(step)
    assert (child.parent, child.step, child.is_start, FUN.is_start) == (FUN, step, False, True)


def test_the_printed_path_leads_to_the_value():
    config = types.SimpleNamespace(layers=[{"weights": X.copy()}])
    fun, args, kwargs = lambda batch, mask: config.layers[0]["weights"], ({"ids": X.copy()},), {"mask": [X.copy()]}
    arrays = {str(node.source): node.value for node in nodes_of(fun, *args, **kwargs) if type(node.value) is type(X)}
    assert set(arrays) == {
        "fun.__closure__[0].cell_contents.layers[0]['weights']",
        "args[0]['ids']",
        "kwargs['mask'][0]",
    }
    for path, array in arrays.items():
        assert eval(path, {"fun": fun, "args": args, "kwargs": kwargs}) is array


def local_class(table):
    class Config:
        weights = table

    return Config


def test_two_local_classes_of_one_name_have_different_sources():
    first, second = X.copy(), X.copy()
    nodes = nodes_of(reading([local_class(first), local_class(second)]))
    assert len(set(sources_of(nodes))) == len(nodes)
    assert str(source_of(first, nodes)).endswith(".Config>)['weights']")
    assert str(source_of(second, nodes)).endswith(".Config #1>)['weights']")


class Key:
    def __repr__(self):
        return "Key()"


UNUSUAL_KEYS = {
    "floats": lambda: [0.5, 1.5],
    "nans": lambda: [float("nan"), float("nan")],
    "tuples": lambda: [(0, "a"), (0, "b")],
    "objects that print alike": lambda: [Key(), Key()],
    "an int that is the position of another key": lambda: [0.5, 0],
    "a string that spells another key": lambda: [1, "1"],
}


@pytest.mark.parametrize("make_keys", UNUSUAL_KEYS.values(), ids=UNUSUAL_KEYS)
def test_each_value_of_a_dict_has_its_own_source(make_keys):
    table = {key: X.copy() for key in make_keys()}
    nodes = nodes_of(reading(table))
    assert len({source_of(array, nodes) for array in table.values()}) == 2
    assert len(set(sources_of(nodes))) == len(nodes)


@pytest.mark.parametrize("make_keys", UNUSUAL_KEYS.values(), ids=UNUSUAL_KEYS)
def test_sources_do_not_depend_on_which_objects_the_keys_are(make_keys):
    first, second = (nodes_of(reading({key: X.copy() for key in make_keys()})) for _ in range(2))
    assert sources_of(first) == sources_of(second)


def test_an_object_that_is_reached_twice_has_a_source_for_each_way():
    shared = [X]
    found = [str(node.source) for node in nodes_of(reading([shared, shared])) if node.value is shared]
    assert found == ["fun.__closure__[0].cell_contents[0]", "fun.__closure__[0].cell_contents[1]"]


def test_two_closures_of_the_same_code_have_equal_sources():
    def make(rate):
        options, cls = types.SimpleNamespace(rate=rate, unused=object()), local_class(X * rate)
        inner = lambda x: x * options.rate
        return lambda x: inner(x) + cls().weights

    first, second = nodes_of(make(0.1), X), nodes_of(make(0.2), X * 2)
    assert sources_of(first) == sources_of(second)
    assert source_of(0.1, first) == source_of(0.2, second)


SCRIPT = """
import dataclasses, enum, functools, pickle, sys, types

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import data, helpers, layers, losses
from jaxstable.capture.calls import Call
from jaxstable.capture.usage import CALLED
from jaxstable.capture.walk import snapshot_of_call


class Mode(enum.Enum):
    TRAIN = "train"
    TEST = "test"


@dataclasses.dataclass
class Config:
    mode: Mode
    tags: set
    tables: dict = dataclasses.field(default_factory=lambda: {})


class Model(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width)(x)


def local_class(scale):
    class Local:
        factor = scale

    return Local


def make(config, model, classes):
    shift = functools.partial(helpers.shift, by=2.0)

    def step(params, x, *, mask):
        import helpers as again
        import data, layers, losses, math

        print(config, classes, again, math)
        return jnp.tanh(shift(model.apply(params, x))) * helpers.RATE

    return step


tables = {Mode.TEST: np.ones(2), frozenset("abc"): np.ones(2), object(): np.ones(2), "name": np.ones(2)}
config = Config(Mode.TRAIN, {"alpha", "beta", "gamma", "delta"}, tables)
step = make(config, Model(3), [local_class(1), local_class(2)])
call = Call(step, ({"w": np.ones(2), "b": 0.0}, np.ones(2)), {"mask": True})
with nn.logical_axis_rules([("batch", "data")]):
    snapshot = snapshot_of_call(call, CALLED, "step", (), (), 10_000)
assert snapshot.obstacle is None, snapshot.obstacle
sys.stdout.buffer.write(pickle.dumps([node.source for node in snapshot.nodes]))
"""


def test_sources_are_equal_across_processes_with_different_hash_seeds(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for module in ("data", "helpers", "layers", "losses"):
        (tmp_path / f"{module}.py").write_text("RATE = 0.5\n\ndef shift(x, by):\n    return x + by\n")

    def sources_with(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return pickle.loads(done.stdout)

    first, second = sources_with("1"), sources_with("2")
    assert first == second
    assert len(set(first)) == len(first)
    printed = "\n".join(map(str, first))
    for reached in (
        "Local #1>)['factor']",
        "['RATE']",
        "<sys.modules>['helpers']",
        ".tags[3]",
        ".default_factory",
        "<__main__.Mode.TRAIN>._value_",
        ".keywords['by']",
        "vars(<__main__.Model>)['__call__']",
        ".width",
        "thread_settings()",
    ):
        assert reached in printed
