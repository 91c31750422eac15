import gc
import types
import weakref

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable import stable_jit
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind
from jaxstable.capture.sources import ARGS, ITEM, Step
from jaxstable.capture.usage import CALLED
from jaxstable.capture.walk import snapshot_of_call
from jaxstable.guards.build import Requirements, build_plan
from jaxstable.guards.explanation import ExpectedType, Fact, Topic, difference
from jaxstable.guards.facts import facts_of, settings_facts

X = jnp.ones(4)
FIRST_ARGUMENT = ARGS.then(Step(ITEM, 0))


def facts_for(fun, *args):
    snapshot = snapshot_of_call(Call(fun, args, {}), CALLED, "fun", "xyz", (), 10_000)
    guard_plan = build_plan(snapshot, Requirements(inputs=snapshot.of_kind(Kind.INPUT, Kind.SCALAR)))
    return facts_of(guard_plan, {node.source: node.label for node in snapshot.nodes})


def ignore(*args):
    pass


def passing(*args):
    return facts_for(ignore, *args)


def capturing(held):
    return facts_for(lambda: held)


def explained(change, *topics):
    return f"{change}.\n" + " ".join(topic.value for topic in topics)


def on_mesh(spec):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))
    return jax.device_put(X, NamedSharding(mesh, spec))


def with_precision(precision):
    with jax.default_matmul_precision(precision):
        return passing()


def twice(first, second):
    return [first, second]


SHARED = [1]

# The topic, a function that gives facts, its argument before and after, and the text of the change.
CHANGES = [
    (Topic.SHAPE, passing, X, X[:2], "x: float32[4] -> float32[2]"),
    (Topic.SHAPE, passing, {"a": [np.ones(4)]}, {"a": [np.ones((2, 2), int)]}, 'x["a"][0]: float32[4] -> int32[2,2]'),
    (Topic.DTYPE, passing, X, X.astype(int), "x: float32[4] -> int32[4]"),
    (Topic.WEAK_TYPE, passing, 1.0, X[0], "x: float32[] (weak type) -> float32[]"),
    (
        Topic.SHARDING,
        lambda spec: passing(on_mesh(spec)),
        P(None),
        P("d"),
        f"x: sharding {P(None)} on mesh {{'d': 4}} -> sharding {P('d')} on mesh {{'d': 4}}",
    ),
    (Topic.CHOICE, passing, "train", "test", "x: 'train' -> 'test'"),
    (Topic.VALUE, capturing, 1, 1.0, "held: 1 -> 1.0"),
    (Topic.VALUE, capturing, types.SimpleNamespace(depth=1), types.SimpleNamespace(depth=2), "held.depth: 1 -> 2"),
    (Topic.VALUE, capturing, [0] * 9, [1] * 9, f"held: {[0] * 9} -> {[1] * 9}"),
    (Topic.STRUCTURE, passing, [X], [X, X], "x: list of length 1 -> list of length 2"),
    (Topic.STRUCTURE, passing, [X], (X,), "x: list of length 1 -> tuple of length 1"),
    (Topic.STRUCTURE, passing, {"a": X}, {"b": X}, "x: dict with keys ['a'] -> dict with keys ['b']"),
    (Topic.STRUCTURE, passing, None, X, "x: None -> float32[4]"),
    (
        Topic.STRUCTURE,
        capturing,
        types.SimpleNamespace(),
        types.SimpleNamespace(a=1),
        "held: SimpleNamespace -> SimpleNamespace with attributes ['a']",
    ),
    (
        Topic.STRUCTURE,
        capturing,
        [[1], [1]],
        [SHARED, SHARED],
        "held[1]: list of length 1 -> the same object as held[0]",
    ),
    (Topic.CODE, capturing, np.sin, np.cos, "held: sin -> cos"),
    (
        Topic.CODE,
        facts_for,
        ignore,
        twice,
        f"fun: ignore (line {ignore.__code__.co_firstlineno}) -> twice (line {twice.__code__.co_firstlineno})",
    ),
    (Topic.CONTENTS, capturing, np.arange(2), np.arange(3), "held: [0 1] -> [0 1 2]"),
    (Topic.CONTENTS, capturing, X[:2], X[:2] * 2, "held: [1. 1.] -> [2. 2.]"),
    (Topic.CONTENTS, capturing, np.zeros(9), np.ones(9), "held: another float64[9]"),
    (Topic.CONTENTS, capturing, jnp.zeros(1000), jnp.ones(1000), "held: another float32[1000]"),
    (Topic.SETTING, with_precision, None, "highest", "jax_default_matmul_precision: None -> 'highest'"),
    (Topic.SETTING, settings_facts, {"max_paths": 8}, {"max_paths": 16}, "max_paths: 8 -> 16"),
]


def test_every_topic_has_an_example():
    assert {topic for topic, *_ in CHANGES} == set(Topic)


@pytest.mark.parametrize("topic, facts, before, after, change", CHANGES, ids=[each[-1][:40] for each in CHANGES])
def test_a_difference_names_the_change_and_the_remedy_of_its_topic(topic, facts, before, after, change):
    assert difference(facts(after), [facts(before)]) == explained(change, topic)


def test_facts_are_listed_by_source_with_the_users_name():
    assert passing(X)[FIRST_ARGUMENT] == Fact("x", ExpectedType(jax.typeof(X)))


def test_calls_that_pass_the_same_guard_have_equal_facts():
    assert passing({"a": X, "b": 1.0}) == passing({"b": 2.0, "a": np.zeros(4, "float32")})


def test_without_a_change_the_cause_is_unknown():
    assert difference(passing(X), [passing(X)]).startswith("the cause is unknown")


def test_a_python_scalar_is_told_from_an_array_of_the_same_type():
    text = difference(passing(jnp.asarray(1.0)), [passing(1.0)])
    assert text.startswith("x: Python scalar -> ") and text.endswith(Topic.WEAK_TYPE.value)


def test_an_attribute_that_appears_was_not_defined():
    config = types.SimpleNamespace()
    before = facts_for(lambda: config.rate)
    config.rate = 2
    assert "config.rate: <not defined> -> 2" in difference(facts_for(lambda: config.rate), [before])


def test_a_flag_of_a_library_is_a_setting():
    before = capturing(nn.Dense)
    with flax.config.temp_flip_flag("return_frozendict", True):
        after = capturing(nn.Dense)
    assert difference(after, [before]) == explained("flax_return_frozendict: False -> True", Topic.SETTING)


def test_long_values_that_differ_only_past_the_shown_part_are_told_apart():
    text = difference(capturing("a" * 500 + "b"), [capturing("a" * 500 + "c")])
    assert text == explained("held: another '" + "a" * 79, Topic.CHOICE)


def local_class():
    class Local:
        pass

    return Local


def test_a_class_that_is_defined_again_is_another_of_the_same_name():
    first, second = local_class(), local_class()
    text = difference(capturing(second), [capturing(first)])
    name = "local_class.<locals>.Local"
    assert text == explained(f"held: another {name}; Local: another {name}", Topic.CODE)


def test_the_nearest_earlier_call_is_compared():
    earlier = [passing("a", "a", "a"), passing("b", "b", "a"), passing("a", "b", "a")]
    assert difference(passing("b", "b", "b"), earlier) == explained("z: 'a' -> 'b'", Topic.CHOICE)


def test_of_equally_near_calls_the_first_is_compared():
    assert difference(passing("c"), [passing("a"), passing("b")]) == explained("x: 'a' -> 'c'", Topic.CHOICE)


def test_at_most_five_changes_and_two_remedies_are_given():
    text = difference(passing([X[:1], X[:1], X.astype(int), *"bbbb"]), [passing([X, X, X, *"aaaa"])])
    assert text.count(" -> ") == 5
    assert text.endswith(explained("x[4]: 'a' -> 'b', and 2 more", Topic.SHAPE, Topic.DTYPE))


def test_facts_keep_none_of_the_users_objects_alive():
    cls = local_class()
    held = [cls, cls(), np.ones(3), X * 2, jnp.ones(1000), lambda: None]
    references, facts = list(map(weakref.ref, held)), capturing(held)
    del cls, held
    gc.collect()
    assert [reference() for reference in references] == [None for _ in references]
    assert {f"held[{n}]" for n in range(6)} <= {fact.label for fact in facts.values()}


@pytest.mark.parametrize("choices", [("a", "b"), (True, False)])
def test_no_array_is_suggested_for_a_flag(choices):
    settings = {}
    fast = stable_jit(lambda x: x if settings["mode"] == choices[0] else -x)
    fast.clear_cache()
    for settings["mode"] in choices:
        fast(jnp.ones(2))
    assert "mode" in fast.explain() and "JAX array" not in fast.explain()
