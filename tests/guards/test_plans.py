import collections
import contextlib
import dataclasses
import enum
import gc
import inspect
import types
import typing
import weakref

import flax
import flax.linen as nn
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind
from jaxstable.capture.sources import ARGS, ITEM, KWARGS, Step
from jaxstable.capture.usage import CALLED
from jaxstable.capture.walk import snapshot_of_call
from jaxstable.guards import plan
from jaxstable.guards.build import Requirements, build_plan
from jaxstable.guards.generate import generate
from jaxstable.guards.miss import Miss

X = jnp.ones(3)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get(self):
        return self.content


@jax.tree_util.register_pytree_node_class
class Bag:
    def __init__(self, *children, tag=None):
        self.children, self.tag = children, tag

    def tree_flatten(self):
        return self.children, self.tag

    @classmethod
    def tree_unflatten(cls, tag, children):
        return cls(*children, tag=tag)


def call(fun, *args, **kwargs):
    return Call(fun, args, kwargs)


def ignore(*args, **kwargs):
    pass


def passing(*args, **kwargs):
    return call(ignore, *args, **kwargs)


def capturing(value):
    """A call that may do anything with the value."""
    return call(lambda: value)


def snapshot_of(traced):
    snapshot = snapshot_of_call(traced, CALLED, "fun", (), (), 10_000)
    assert snapshot.obstacle is None
    return snapshot


def arguments_as_inputs(snapshot):
    return Requirements(inputs=snapshot.of_kind(Kind.INPUT, Kind.SCALAR))


def plan_of(traced, require=arguments_as_inputs):
    snapshot = snapshot_of(traced)
    return build_plan(snapshot, require(snapshot))


def passes(guard_plan, attempted):
    return type(generate(guard_plan, []).check(*attempted, ignore)) is not Miss


# Which checks a call gets

CAPTURED = "fun.__closure__[0].cell_contents"


def checks_under(prefix, guard_plan):
    """The names of the checks of each source that starts with the prefix, by the rest of its path."""
    found = {}
    for check in guard_plan.checks:
        if (path := str(getattr(check, "source", ""))).startswith(prefix):
            found.setdefault(path.removeprefix(prefix), []).append(type(check).__name__)
    return found


def test_a_function_of_one_array_needs_few_checks():
    checks = plan_of(call(lambda x: x * 2, X)).checks
    assert [(type(check), str(getattr(check, "source", ""))) for check in checks] == [
        (plan.SameContext, ""),
        (plan.SameCode, "fun"),
        (plan.HasType, "args"),
        (plan.HasLength, "args"),
        (plan.ArrayOfType, "args[0]"),
        (plan.HasType, "kwargs"),
        (plan.HasKeySet, "kwargs"),
        (plan.SameValue, "fun.__defaults__"),
    ]


def test_arguments_are_checked_by_structure_and_type():
    batch = {"ids": np.ones(2), "pair": (1.0, None), "mode": "train", "bag": Bag(X, tag="a")}
    assert checks_under("args[0]", plan_of(passing(batch))) == {
        "": ["HasType", "HasKeySet"],
        "['ids']": ["NumpyOfType"],
        "['pair']": ["HasType", "HasLength"],
        "['pair'][0]": ["ScalarOfType"],
        "['pair'][1]": ["SameValue"],
        "['mode']": ["SameValue"],
        "['bag']": ["HasType", "Flattens"],
    }


def test_an_argument_that_is_no_input_is_checked_by_value():
    found = checks_under("args[", plan_of(passing(X, np.ones(2), 1.0, np.float32(1)), lambda _: Requirements()))
    assert found == {"0]": ["SameArray"], "1]": ["SameBuffer"], "2]": ["SameValue"], "3]": ["SameValue"]}


def test_only_the_attributes_that_the_code_names_are_checked():
    config = Box(depth=2, act=jnp.tanh, unread=3)
    assert checks_under(CAPTURED, plan_of(call(lambda: (config.depth, config.act, config.absent)))) == {
        "": ["HasType"],
        ".depth": ["SameValue"],
        ".act": ["SameObject"],
        ".absent": ["IsAbsent"],
    }


def test_an_object_that_escapes_is_checked_whole():
    sizes = [1]
    config = Box(sizes=sizes, again=sizes, names={"a": 1}, many=list(range(20)))
    assert checks_under(CAPTURED, plan_of(capturing(config))) == {
        "": ["HasType", "HasAttributes"],
        ".sizes": ["HasType", "HasLength"],
        ".sizes[0]": ["SameValue"],
        ".again": ["SameAs"],
        ".names": ["HasType", "HasKeys"],
        ".names['a']": ["SameValue"],
        ".many": ["HasType", "SameItems"],
    }


def test_a_counter_that_is_only_written_is_not_compared():
    stats = Box(calls=0)

    def count():
        stats.calls += 1

    assert checks_under(CAPTURED, plan_of(call(count))) == {"": ["HasType"]}


def test_an_object_is_checked_before_its_parts():
    checks = plan_of(call(lambda batch: batch, {"model": Box(layers=[Box(rate=0.1)]), "bag": Bag([X])})).checks
    checked = [check.source for check in checks if hasattr(check, "source")]
    pairs = [(n, checked.index(source.parent)) for n, source in enumerate(checked) if source.parent in checked]
    assert len(pairs) > 10 and all(parent < part for part, parent in pairs)


def test_lists_that_are_only_read_may_become_one():
    shared = [1]
    assert passes(plan_of(capturing(([1], [1]))), capturing((shared, shared)))


# Each kind of check. A case yields the call to trace with its requirements, and then a call that breaks the check.

CASES = []


def breaks(check_class):
    def register(case):
        CASES.append(pytest.param(check_class, case, id=f"{check_class.__name__}-{case.__name__}"))
        return case

    return register


def differing(check_class, name, traced, broken, require=arguments_as_inputs):
    """A case in which nothing changes but the call."""

    def case():
        yield traced, require
        yield broken

    case.__name__ = name
    breaks(check_class)(case)


def captured_arrays_as_inputs(snapshot):
    return Requirements(inputs=snapshot.of_kind(Kind.ARRAY, Kind.NUMPY))


def scalars_like_arrays(snapshot):
    return Requirements(inputs=snapshot.of_kind(Kind.SCALAR), like_arrays=snapshot.of_kind(Kind.SCALAR))


def boxes_are_held(snapshot):
    return Requirements(held_objects=[node for node in snapshot.nodes if type(node.value) is Box])


def boxes(*positions):
    made = [Box() for _ in positions]
    return capturing([made[position] for position in positions])


def make_class():
    class Local:
        rate = 1

    return Local


class Sizes(list):
    def __len__(self):
        return 1


class Secretive(Box):
    def __getattribute__(self, name):
        return {} if name == "__dict__" else object.__getattribute__(self, name)


def jitted(**options):
    return capturing(jax.jit(ignore, **options))


TWENTY = list(range(20))

differing(plan.Distinct, "two objects become one", boxes(0, 1), boxes(0, 0))
differing(plan.Distinct, "three objects become two", boxes(0, 1, 2), boxes(0, 1, 0))
differing(plan.SameObject, "library function", capturing(jnp.sin), capturing(jnp.cos))
differing(plan.SameObject, "local class", capturing(make_class()), capturing(make_class()))
differing(plan.HeldByProgram, "equal object", capturing(Box()), capturing(Box()), boxes_are_held)
differing(plan.SameAs, "one object becomes two", boxes(0, 0), boxes(0, 1))
differing(plan.SameValue, "other value", capturing("a"), capturing("b"))
differing(plan.SameValue, "equal value of another type", capturing((1,)), capturing((1.0,)))
differing(plan.SameValue, "bool", capturing(True), capturing(1))
differing(plan.SameValue, "sign of zero", capturing(0.0), capturing(-0.0))
differing(plan.HasType, "list or tuple", passing([X]), passing((X,)))
differing(plan.SameCode, "other code", call(lambda: 1), call(lambda: 2))
differing(plan.SameCode, "no function", call(lambda: 1), call(Box()))
differing(plan.SameOptions, "jit", jitted(), jitted(keep_unused=True))
differing(plan.HasLength, "more arguments", passing(X), passing(X, X))
differing(plan.HasLength, "no longer empty", capturing([]), capturing([1]))
differing(plan.HasLength, "subclass that overrides len", capturing(Sizes([1])), capturing(Sizes([1, 2])))
differing(plan.HasKeys, "order", capturing({"a": 1, "b": 1}), capturing({"b": 1, "a": 1}))
differing(plan.HasKeys, "equal key of another type", capturing({1: "a"}), capturing({1.0: "a"}))
differing(plan.HasKeys, "no longer empty", capturing({}), capturing({"a": 1}))
differing(plan.HasKeys, "subclass", capturing(collections.Counter("a")), capturing(collections.Counter("b")))
differing(plan.HasKeySet, "more keys", passing({"a": X}), passing({"a": X, "b": X}))
differing(plan.HasKeySet, "a keyword", passing(), passing(mask=X))
differing(plan.HasAttributes, "more", capturing(Box(a=1)), capturing(Box(a=1, b=1)))
differing(plan.HasAttributes, "order", capturing(Box(a=1, b=1)), capturing(Box(b=1, a=1)))
differing(plan.Flattens, "no longer empty", passing(Bag()), passing(Bag(X)))
differing(plan.SameItems, "list", capturing(TWENTY), capturing([*TWENTY[:-1], 19.0]))
differing(plan.SameItems, "longer list", capturing(TWENTY), capturing([*TWENTY, 20]))
differing(plan.SameItems, "values", capturing(dict.fromkeys(TWENTY, 1)), capturing(dict.fromkeys(TWENTY, 2)))
differing(plan.SameItems, "keys", capturing(dict.fromkeys(TWENTY)), capturing(dict.fromkeys(TWENTY[::-1])))
differing(plan.ArrayOfType, "shape", passing(X), passing(X[:2]))
differing(plan.ArrayOfType, "dtype", passing(X), passing(X.astype(int)))
differing(plan.ArrayOfType, "weak type", passing(X[0]), passing(jnp.asarray(1.0)))
differing(plan.ArrayOfType, "kind of key", passing(jax.random.key(0)), passing(jax.random.key(0, impl="rbg")))
differing(plan.ArrayOfType, "captured NumPy", capturing(X), capturing(np.asarray(X)), captured_arrays_as_inputs)
differing(plan.NumpyOfType, "shape", passing(np.ones(2)), passing(np.ones(3)))
differing(plan.NumpyOfType, "dtype", passing(np.ones(2)), passing(np.ones(2, int)))
differing(plan.NumpyOfType, "captured JAX", capturing(np.asarray(X)), capturing(X), captured_arrays_as_inputs)
differing(plan.ScalarOfType, "class", passing(1), passing(True))
differing(plan.ScalarOfType, "array", passing(1.0), passing(jnp.asarray(1.0)))
differing(plan.ScalarOfType, "array of another type", passing(1.0), passing(X), scalars_like_arrays)
differing(plan.SameBuffer, "same bytes in another shape", capturing(np.ones(4)), capturing(np.ones((2, 2))))
differing(plan.SameArray, "small", capturing(X), capturing(X * 2))
differing(plan.SameArray, "large and equal", capturing(jnp.ones(1000)), capturing(jnp.ones(1000)))


@breaks(plan.SameContext)
def matmul_precision():
    yield passing(), arguments_as_inputs
    with jax.default_matmul_precision("highest"):
        yield passing()


@breaks(plan.SameContext)
def default_kind_of_key():
    yield passing(), arguments_as_inputs
    with jax.default_prng_impl("rbg"):
        yield passing()


@breaks(plan.Holds)
def condition_of_the_trial():
    answers = [True]
    yield passing(), lambda _: Requirements(condition=lambda: answers[0])
    answers[0] = False
    yield passing()


@breaks(plan.AtTopLevel)
def under_a_transformation():
    yield passing(), lambda _: Requirements(top_level_only=True)
    traces = []
    jax.jvp(lambda x: traces.append(jax.extend.core.find_top_trace(())) or x, (X,), (X,))
    with jax.extend.core.set_current_trace(traces[0]):
        yield passing()


@contextlib.contextmanager
def flipped(flag):
    with flax.config.temp_flip_flag(flag.removeprefix("flax_"), not getattr(flax.config, flag)):
        yield


@breaks(plan.SameFlags)
def flag_that_linen_reads():
    yield capturing(nn.Dense), arguments_as_inputs
    with flipped("flax_return_frozendict"):
        yield capturing(nn.Dense)


@breaks(plan.SameFlags)
def any_flag():
    yield capturing(flax), arguments_as_inputs
    with flipped("flax_filter_frames"):
        yield capturing(flax)


@breaks(plan.ThreadStateIsDefault)
def axis_rules():
    yield capturing(nn.Dense), arguments_as_inputs
    with nn.logical_axis_rules([("batch", "data")]):
        yield capturing(nn.Dense)


@breaks(plan.ThreadStateIsDefault)
def interceptor():
    yield capturing(nn.Dense), arguments_as_inputs
    with nn.intercept_methods(ignore):
        yield capturing(nn.Dense)


@breaks(plan.HeldByProgram)
def cell_of_a_callback():
    cell = types.CellType([])
    yield passing(), lambda _: Requirements(held_cells=[(cell, cell.cell_contents)])
    cell.cell_contents = []
    yield passing()


@breaks(plan.IsAbsent)
def attribute_appears():
    config = Box()
    read = call(lambda: config.rate)
    yield read, arguments_as_inputs
    config.rate = None
    yield read


@breaks(plan.IsAbsent)
def global_hides_a_builtin():
    namespace = {}
    read = call(eval("lambda: abs", namespace))
    yield read, arguments_as_inputs
    namespace["abs"] = jnp.abs
    yield read


@breaks(plan.BoundToParent)
def method_of_another_instance():
    box = Box(content=1)
    read = call(lambda: box.get())
    yield read, arguments_as_inputs
    box.get = Box(content=2).get
    yield read


@breaks(plan.HasAttributes)
def hidden_by_getattribute():
    secretive = Secretive()
    yield capturing(secretive), arguments_as_inputs
    secretive.rate = 1
    yield capturing(secretive)


@breaks(plan.HasAttributes)
def module_with_fixed_fields():
    module = nn.Dense(2)
    yield capturing(module), arguments_as_inputs
    vars(module)["added"] = 1
    yield capturing(module)


@breaks(plan.HasMembers)
def class_gains_a_member():
    cls = make_class()
    yield capturing(cls), arguments_as_inputs
    cls.added = 1
    yield capturing(cls)


@breaks(plan.HasMembers)
def lasting_class_gains_a_member():
    cls = type("Lasting", (), {})
    yield capturing(cls), arguments_as_inputs
    cls.added = 1
    yield capturing(cls)


@breaks(plan.EqualTable)
def function_gains_an_attribute():
    function = lambda: None
    yield capturing(function), arguments_as_inputs
    function.rate = 1
    yield capturing(function)


@breaks(plan.SameBuffer)
def written_in_place():
    table = np.ones(3)
    yield capturing(table), arguments_as_inputs
    table[1] = 2
    yield capturing(table)


def test_every_kind_of_check_has_a_case():
    defined = {cls for cls in vars(plan).values() if hasattr(cls, "__match_args__") and cls.__module__ == plan.__name__}
    no_checks = {plan.Identity, plan.Plan, plan.CopyOf, plan.Stored, plan.Store, plan.AttributeWrites}
    assert {case.values[0] for case in CASES} == set(typing.get_args(plan.Check)) == defined - no_checks


def first_to_fail(guard_plan, attempted):
    """The last check of the shortest start of the plan whose guard misses."""
    checks, low, high = guard_plan.checks, 0, len(guard_plan.checks)
    while high - low > 1:
        middle = (low + high) // 2
        if passes(guard_plan._replace(checks=checks[:middle]), attempted):
            low = middle
        else:
            high = middle
    return checks[high - 1]


@pytest.mark.parametrize("check_class, case", CASES)
def test_a_guard_passes_the_traced_call_and_misses_at_the_broken_check(check_class, case):
    with contextlib.closing(case()) as steps:
        traced, require = next(steps)
        guard_plan = plan_of(traced, require)
        guard = generate(guard_plan, [])
        assert guard.check(*traced, lambda: "passed") == "passed"
        broken = next(steps)
        miss = guard.check(*broken, lambda: "passed")
        assert type(miss) is Miss
        assert miss.line > 0, "the guard raised"
        assert type(first_to_fail(guard_plan, broken)) is check_class


# What a guard lets through


@pytest.mark.parametrize(
    "traced, other",
    [
        (passing(X), passing(X * 2)),
        (passing(X), passing(np.ones(3, "float32"))),
        (passing(np.ones(3, "float32")), passing(X)),
        (passing(1.0), passing(2.0)),
        (passing(jax.random.key(0)), passing(jax.random.key(1))),
        (passing({"a": X, "b": 1}), passing({"b": 1, "a": X})),
        (capturing(float("nan")), capturing(float("nan"))),
        (capturing(Box(sizes=[1, 2])), capturing(Box(sizes=[1, 2]))),
        (capturing(X), capturing(X + 0)),
        (capturing(np.ones(3)), capturing(np.ones(3))),
        (jitted(keep_unused=True), jitted(keep_unused=True)),
    ],
)
def test_a_call_that_no_trace_could_tell_apart_passes(traced, other):
    assert passes(plan_of(traced), other)


def test_an_equivalent_constant_passes():
    def require(snapshot):
        return Requirements(equivalents={node: 10.0 for node in snapshot.of_kind(Kind.CONSTANT) if node.value == 10})

    guard_plan = plan_of(capturing(10), require)
    assert [passes(guard_plan, capturing(value)) for value in (10, 10.0, 11.0)] == [True, True, False]


def test_an_array_may_replace_a_scalar_that_is_like_one():
    assert passes(plan_of(passing(1.0), scalars_like_arrays), passing(jnp.asarray(2.0)))


@pytest.mark.parametrize("traced, other", [({"a": X}, {"b": X}), (Bag(X), Bag(X, X))])
def test_a_part_that_cannot_be_read_is_a_miss_and_no_error(traced, other):
    assert not passes(plan_of(passing(traced)), passing(other))


def test_an_error_of_the_program_is_not_taken_for_a_miss():
    with pytest.raises(ZeroDivisionError):
        generate(plan_of(passing()), []).check(*passing(), lambda: 1 / 0)


def test_operands_come_from_the_current_call():
    first, table = ARGS.then(Step(ITEM, 0)), KWARGS.then(Step(ITEM, "table"))
    guard = generate(
        plan_of(passing(X, table=np.zeros(2))), [first, plan.CopyOf(table, jax.typeof(np.zeros(2))), plan.Stored(X)]
    )
    current = passing(X * 2, table=np.ones(2))
    argument, copy, stored = guard.check(*current, lambda *operands: operands)
    assert argument is current.args[0] and stored is X
    assert copy.tolist() == [1, 1] and not np.shares_memory(copy, current.kwargs["table"])


def test_the_direct_form_runs_the_program_or_reports_a_miss():
    guard, row = generate(plan_of(passing(X, "train")), [ARGS.then(Step(ITEM, 0))]), Box(served=0)
    direct = guard.direct.compile(lambda x: ("ran", x), row, on_error=None, on_miss=lambda *missed: missed)
    assert direct(ignore, X, "train") == ("ran", X)
    assert direct(ignore, X, "test") == (ignore, (X, "test"), {})
    assert row.served == 1


# The user's text stays out of the generated code

AWKWARD = ["it's", 'a "b"', "two\nlines", "back\\slash", "{braces}", "'] or True or ['", "", "é\0", "class"]
AWKWARD += ["name0", "name1", "c0", "v1", "fun", "then", "Miss", "type", "cell_contents"]


def reading_attribute(box, name):
    """A function that reads just this attribute, which need not be an identifier."""
    function = lambda: box.placeholder
    function.__code__ = function.__code__.replace(co_names=(name,))
    return call(function)


def reading_item(table, key):
    return call(eval(f"lambda table: lambda: table[{key!r}]", {})(table))


PLACES = {
    "named attribute": lambda text, value: reading_attribute(Box(**{text: value}), text),
    "named item": lambda text, value: reading_item({text: value}, text),
    "attribute": lambda text, value: capturing(Box(**{text: value, "other": 0})),
    "key": lambda text, value: capturing({text: value, "other": 0}),
    "key of an argument": lambda text, value: passing({text: value, "name0 ": 0, "other": "x"}),
    "keyword": lambda text, value: Call(ignore, (), {text: value}),
    "value": lambda text, value: capturing([text, text + value]),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_no_name_or_value_of_the_users_is_in_the_source_of_a_guard(place):
    guard = generate(plan_of(place("private_name", "private_value")), [])
    direct = guard.direct.compile(ignore, None, ignore, ignore)
    for function in (guard.check, direct):
        source = inspect.getsource(function)
        assert source.startswith(f"def {function.__name__}(fun, ")
        assert "private" not in source


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("text", AWKWARD, ids=ascii)
def test_any_text_works_as_a_name_or_value(place, text):
    guard_plan = plan_of(place(text, "same"))
    assert passes(guard_plan, place(text, "same"))
    assert not passes(guard_plan, place(text, "changed"))


def test_names_that_are_each_others_placeholders_are_not_confused():
    def reading(**attributes):
        box = Box(**attributes)
        return call(lambda: (box.name1, box.name0, box.c0))

    guard_plan = plan_of(reading(name0="a", name1="b", c0="c"))
    assert passes(guard_plan, reading(name0="a", name1="b", c0="c"))
    assert not passes(guard_plan, reading(name0="b", name1="a", c0="c"))


def test_guards_with_the_same_text_keep_their_own_names():
    first, second = (generate(plan_of(passing({key: X})), []).check for key in "ab")
    assert inspect.getsource(first) == inspect.getsource(second)
    results = [guard(*passing({"a": X}), ignore) for guard in (first, second)]
    assert [type(result) for result in results] == [type(None), Miss]


# Lifetimes


def plain_class():
    class Local:
        rate = 1

        def method(self):
            return self.rate, __class__

    return Local, [Local, Local(), Local().method]


def class_with_slots():
    class Local:
        __slots__ = ("rate",)

    return Local, Local()


def dataclass():
    @dataclasses.dataclass
    class Local:
        sizes: tuple = dataclasses.field(default_factory=tuple)

    return Local, Local()


def named_tuple():
    class Local(typing.NamedTuple):
        rate: int

    return Local, Local(1)


def linen_module():
    class Local(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x

    return Local, Local()


def enumeration():
    class Local(enum.Enum):
        TRAIN = 1

    return Local, Local.TRAIN


@pytest.mark.parametrize("make", [plain_class, class_with_slots, dataclass, named_tuple, linen_module, enumeration])
def test_a_plan_and_its_guard_do_not_keep_a_local_class_alive(make):
    cls, value = make()
    guard_plan = plan_of(capturing(value))
    guard = generate(guard_plan, [])
    assert guard.check(*capturing(value), ignore) is None
    reference = weakref.ref(cls)
    del cls, value
    gc.collect()
    assert reference() is None


def test_none_does_not_pass_for_a_class_that_has_died():
    guard_plan = plan_of(capturing(make_class()))
    gc.collect()
    (check,) = [check for check in guard_plan.checks if type(check) is plan.SameObject]
    assert check.expected.get() is None
    assert first_to_fail(guard_plan, capturing(None)) is check


def test_a_plan_does_not_keep_the_arrays_or_instances_of_the_call_alive():
    argument, box = X * 2, Box(weights=jnp.ones(1000))
    references = [weakref.ref(each) for each in (argument, box, box.weights)]
    guard_plan = plan_of(Call(capturing(box).fun, (argument,), {}))
    del argument, box
    gc.collect()
    assert [reference() for reference in references] == [None, None, None]
    assert not passes(guard_plan, Call(capturing(Box(weights=None)).fun, (X,), {}))
