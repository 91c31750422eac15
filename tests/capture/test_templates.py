import collections
import dataclasses
import functools
import sys
import types

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxstable.capture import forms
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call
from jaxstable.capture.copies import copy_call
from jaxstable.capture.sources import ALL_ITEMS, ATTR, BRANCH, CONTENTS, GLOBALS, ITEM, METADATA, SLOT, Step
from jaxstable.capture.templates import Const, Disassembler, Given, Leaf, New, Template, Write
from jaxstable.capture.usage import CALLED
from jaxstable.capture.walk import snapshot_of_call

RATE = 2


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get(self):
        return self.content


class Slotted:
    __slots__ = ("first", "second")


class TaggedList(list):
    pass


class TaggedTuple(tuple):
    pass


Point = collections.namedtuple("Point", "x y")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: object
    name: str = dataclasses.field(metadata={"static": True})


class ArraysAsLeaves(Disassembler):
    """Stops at arrays, constants and classes."""

    def __init__(self):
        super().__init__()
        self.leaves = []

    def stop_at(self, value, depth):
        if type(value) is np.ndarray:
            self.leaves.append(value)
            return Leaf(len(self.leaves) - 1)
        return Const(value) if isinstance(value, int | str | type | None) else None


def build(result, leaves=(), given=(), writes=()):
    return Builder(Template(result, writes)).build(leaves, given)


def rebuilt(value, *leaves):
    return build(ArraysAsLeaves().part(value), leaves)


def items(*parts):
    return {Step(ITEM, position): part for position, part in enumerate(parts)}


def new_list(*parts):
    return New(forms.Instance(list), items(*parts))


def new_tuple(*parts):
    return New(forms.FrozenInstance(tuple), items(*parts))


def array():
    return np.zeros(2)


# Forms


@pytest.mark.parametrize(
    "value",
    [
        [1, "a"],
        [],
        (1, "a"),
        {"b": 1, "a": 2, (0, 1): 3},
        {1, 2},
        frozenset({1, 2}),
        Point(1, 2),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=1),
        collections.deque([1, 2], maxlen=3),
        types.SimpleNamespace(b=1, a=2),
        Layer(1, "dense"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_container_is_rebuilt_with_its_class_contents_and_order(value):
    copy = rebuilt(value)
    assert copy is not value
    assert (type(copy), copy, repr(copy)) == (type(value), value, repr(value))


@pytest.mark.parametrize("cls", [TaggedList, TaggedTuple])
def test_a_subclass_of_a_container_keeps_items_and_attributes(cls):
    value = cls([1, 2])
    value.tag = array()
    copy = rebuilt(value, "leaf")
    assert (type(copy), list(copy), vars(copy)) == (cls, [1, 2], {"tag": "leaf"})


def test_an_empty_slot_stays_empty():
    value = Slotted()
    value.second = array()
    copy = rebuilt(value, "leaf")
    assert copy.second == "leaf" and not hasattr(copy, "first")


def test_a_cell_is_rebuilt_full_or_empty():
    assert rebuilt(types.CellType(array()), "leaf").cell_contents == "leaf"
    assert rebuilt(types.CellType()) == types.CellType()


def test_a_function_gets_new_cells_and_defaults_and_keeps_the_rest():
    captured = array()
    first, second = array(), array()

    def function(positional=first, *, keyword=second):
        """Its docstring."""
        return captured, positional, keyword, RATE

    function.__name__, function.marker = "renamed", "kept"
    copy = rebuilt(function, "cell", "default", "keyword")
    assert copy() == ("cell", "default", "keyword", 2)
    assert (copy.__name__, copy.__doc__, copy.marker) == ("renamed", "Its docstring.", "kept")
    assert copy.__qualname__ == function.__qualname__
    assert copy.__globals__ is globals()
    assert function()[0] is captured


def test_a_function_can_be_given_a_copy_of_its_globals():
    new = ArraysAsLeaves().part(lambda: (RATE, Box))
    new.parts[GLOBALS] = New(forms.Namespace(globals()), {Step(ITEM, "RATE"): Leaf(0)})
    assert build(new, [5])() == (5, Box)
    assert RATE == 2


def test_a_namespace_with_a_name_is_a_new_module():
    original = {"rate": 1, "depth": 2}
    module = build(New(forms.Namespace(original, "config"), {Step(ITEM, "rate"): Leaf(0)}), [5])
    assert (type(module), module.__name__, module.rate, module.depth) == (types.ModuleType, "config", 5, 2)
    assert original == {"rate": 1, "depth": 2}


def test_a_partial_is_rebuilt_with_its_arguments_and_attributes():
    value = functools.partial(lambda a, b: (a, b), array(), b=array())
    value.tag = "kept"
    copy = rebuilt(value, "first", "second")
    assert (copy(), copy.tag) == (("first", "second"), "kept")


def test_a_method_is_bound_to_the_new_instance():
    box = Box(content=array())
    new_box, method = rebuilt([box, box.get], "leaf")
    assert method.__self__ is new_box and method() == "leaf"


def test_a_jitted_function_is_rebuilt_with_its_options():
    captured = array()
    copy = rebuilt(jax.jit(lambda count: captured[:count], static_argnums=0), np.arange(3))
    assert copy(2).tolist() == [0, 1]


def test_a_pytree_node_is_made_by_the_rule_of_its_class():
    new = New(forms.PytreeNode(Layer), {METADATA: Const(("dense",)), Step(BRANCH, 0): Leaf(0)})
    assert build(new, ["leaf"]) == Layer("leaf", "dense")


def test_each_build_gets_its_own_copy_of_a_buffer():
    builder = Builder(Template(New(forms.Buffer(np.arange(3)))))
    builder.build([])[:] = 9
    assert builder.build([]).tolist() == [0, 1, 2]


def test_an_exception_keeps_its_cause_and_traceback_and_runs_no_init():
    class DivergedError(ValueError):
        def __init__(self, *, loss):
            super().__init__("diverged", loss)
            self.loss = loss

    with pytest.raises(DivergedError) as raised:
        raise DivergedError(loss=array()) from KeyError("cause")
    error = raised.value
    error.add_note("a note")
    copy = rebuilt(error, "leaf")
    assert (type(copy), copy.args, copy.loss) == (DivergedError, ("diverged", "leaf"), "leaf")
    assert copy.__notes__ == ["a note"]
    assert copy.__cause__ is error.__cause__ and copy.__traceback__ is error.__traceback__


@pytest.mark.parametrize("base", [object, list, dict, tuple])
def test_no_code_of_the_class_runs(base):
    ran = []

    class Watched(base):
        def __new__(cls):
            ran.append("__new__")
            return super().__new__(cls)

        def __init__(self):
            ran.append("__init__")
            self.content = 1

        def __setattr__(self, name, value):
            ran.append("__setattr__")
            super().__setattr__(name, value)

    value = Watched()
    ran.clear()
    copy = rebuilt(value)
    assert (type(copy), copy.content, ran) == (Watched, 1, [])


# Leaves, given objects and sharing


def test_leaves_and_given_objects_are_taken_by_position():
    result = new_list(Given(1), Leaf(2), Const("constant"), Leaf(0), Given(0), Leaf(0))
    assert build(result, iter("abc"), ["x", "y", "z"]) == ["y", "c", "constant", "a", "x", "a"]


@pytest.mark.parametrize("part, expected", [(Const(None), None), (Leaf(0), "leaf"), (Given(0), "given")])
def test_a_result_need_not_be_a_new_object(part, expected):
    assert build(part, ["leaf"], ["given"]) == expected


def test_equal_constants_are_not_confused():
    assert repr(build(new_list(Const(1), Const(1.0), Const(True)))) == "[1, 1.0, True]"


def test_sharing_is_kept_within_a_build_and_not_between_builds():
    shared = [1]
    builder = Builder(Template(ArraysAsLeaves().part([shared, (shared,), [1]])))
    first, second = builder.build([]), builder.build([])
    assert first[0] is first[1][0] and first[0] is not first[2]
    assert second[0] is second[1][0] and second[0] is not first[0]


def test_a_constant_is_the_same_object_in_every_build():
    constant = []
    builder = Builder(Template(new_list(Const(constant))))
    assert builder.build([])[0] is builder.build([])[0] is constant


def test_an_array_that_is_reached_twice_is_one_leaf():
    shared, disassembler = array(), ArraysAsLeaves()
    new = disassembler.part([shared, array(), shared])
    assert list(new.parts.values()) == [Leaf(0), Leaf(1), Leaf(0)]
    assert disassembler.leaves[0] is shared


def test_objects_that_die_after_being_taken_apart_are_not_confused():
    disassembler = ArraysAsLeaves()
    assert build(new_list(*(disassembler.part([n]) for n in range(20)))) == [[n] for n in range(20)]


def test_a_disassembler_can_stop_at_a_depth():
    class Shallow(Disassembler):
        def stop_at(self, value, depth):
            return Const(value) if depth == 2 else None

    value = [[[1]]]
    copy = build(Shallow().part(value))
    assert copy[0] is not value[0] and copy[0][0] is value[0][0]


def test_the_object_made_for_each_part_can_be_listed():
    inner = new_list(Leaf(0))
    outer = new_tuple(inner)
    result, made = Builder(Template(outer)).build_and_list(["leaf"])
    assert made == {outer: (["leaf"],), inner: ["leaf"]}
    assert made[outer] is result and made[inner] is result[0]


# Cycles and depth


def test_a_list_can_contain_itself():
    value = []
    value.append(value)
    copy = rebuilt(value)
    assert copy[0] is copy and copy is not value


@pytest.mark.parametrize("start", [0, 1, 2], ids=["outer tuple", "inner tuple", "list"])
def test_a_cycle_through_tuples_is_built_from_any_of_its_members(start):
    holder = []
    outer = ((holder,),)
    holder.append(outer)
    value = [outer, outer[0], holder][start]
    copy = rebuilt(value)
    assert copy[0][0][0] is copy and copy is not value
    assert [type(each) for each in (copy, copy[0], copy[0][0])] == [type(value), type(value[0]), type(value[0][0])]


def test_recursive_closures_call_their_copies():
    result = array()

    def even(n):
        return result if n == 0 else odd(n - 1)

    def odd(n):
        return None if n == 0 else even(n - 1)

    copy = rebuilt(even, "leaf")
    assert (copy(4), copy(3)) == ("leaf", None)


@pytest.mark.parametrize("wrap", [new_list, new_tuple])
@pytest.mark.parametrize("is_cycle", [False, True])
def test_a_template_may_be_deeper_than_the_recursion_limit(wrap, is_cycle):
    depth = 3 * sys.getrecursionlimit()
    top = bottom = new_list()
    for _ in range(depth):
        top = wrap(top)
    bottom.parts = items(top if is_cycle else Leaf(0))
    result = inner = build(top, ["leaf"])
    for _ in range(depth + 1):
        (inner,) = inner
    reaches_the_end = inner is (result if is_cycle else "leaf")
    assert reaches_the_end


# Writes


def assign(target, step, part):
    return Write(target, (step,), {step: part})


def delete(target, step):
    return Write(target, (step,), {})


def write(*writes, leaves=(), given=()):
    build(Const(None), leaves, given, writes)


def test_a_write_sets_and_deletes_its_steps_and_leaves_the_others():
    box = Box(changed=1, deleted=2, untouched=3)
    changed, deleted, added, absent = (Step(ATTR, name) for name in ("changed", "deleted", "added", "absent"))
    parts = {changed: Leaf(0), added: Const(5)}
    write(Write(Given(0), (changed, deleted, added, absent), parts), leaves=[4], given=[box])
    assert vars(box) == {"changed": 4, "untouched": 3, "added": 5}


def test_a_write_without_steps_replaces_the_whole_contents():
    sequence, mapping, buffer = [1, 2, 3], {"old": 1}, np.zeros(2)
    write(
        Write(Const(sequence), None, items(Leaf(0))),
        Write(Const(mapping), None, {Step(ITEM, "new"): Leaf(0)}),
        Write(Const(buffer), None, {ALL_ITEMS: Leaf(0)}),
        leaves=[7],
    )
    assert (sequence, mapping, buffer.tolist()) == ([7], {"new": 7}, [7, 7])


def test_a_write_reaches_cells_classes_and_modules():
    cell, cls, module = types.CellType(), type("Config", (), {}), types.ModuleType("config")
    rate = Step(ATTR, "rate")
    targets = [(cell, CONTENTS), (cls, rate), (module, rate)]
    write(*(assign(Const(target), step, Leaf(0)) for target, step in targets), leaves=[7])
    assert (cell.cell_contents, cls.rate, module.rate) == (7, 7, 7)


def test_each_build_writes_to_the_objects_that_it_is_given():
    builder = Builder(Template(Const(None), [assign(Given(0), Step(ITEM, "loss"), Leaf(0))]))
    first, second = {}, {}
    builder.build([1], [first])
    builder.build([2], [second])
    assert (first, second) == ({"loss": 1}, {"loss": 2})


@pytest.mark.parametrize("cls, how", [(Box, ATTR), (Slotted, SLOT)])
@pytest.mark.parametrize(
    "actions, expected", [([1, 2], 2), ([1, "delete"], "absent"), (["delete", 1], 1), ([1, 2, "delete", 3, 4], 4)]
)
def test_writes_and_deletes_happen_in_order(cls, how, actions, expected):
    target, step = cls(), Step(how, "first")
    target.first = 0
    writes = [delete(Given(0), step) if each == "delete" else assign(Given(0), step, Const(each)) for each in actions]
    write(*writes, given=[target])
    assert getattr(target, "first", "absent") == expected


def test_a_run_of_slot_writes_gives_each_target_its_own_value():
    a, b = Slotted(), Slotted()
    places = [(0, "first"), (1, "second"), (1, "first")]
    writes = [assign(Given(target), Step(SLOT, name), Leaf(n)) for n, (target, name) in enumerate(places)]
    write(*writes, leaves="xyz", given=[a, b])
    assert (a.first, b.second, b.first, hasattr(a, "second")) == ("x", "y", "z", False)


def test_writes_and_the_result_share_a_new_object():
    shared, log = new_tuple(new_list(Leaf(0))), {}
    writes = [assign(Const(log), Step(ITEM, key), shared) for key in "ab"]
    result = build(new_list(shared), ["leaf"], writes=writes)
    assert result == [(["leaf"],)]
    assert log["a"] is log["b"] is result[0]


def test_the_result_is_made_after_the_writes():
    class Reader(forms.FixedForm):
        def make(self, steps, table):
            return dict(table)

    writes = [assign(Given(0), Step(ITEM, "loss"), Leaf(0))]
    assert build(New(Reader(), items(Given(0))), [7], [{}], writes) == {"loss": 7}


# Random graphs

MUTABLE = (list, dict, Box, types.CellType)
SHAPES = st.tuples(st.sampled_from([*MUTABLE, tuple, TaggedTuple]), st.lists(st.integers(0, 99), max_size=3))


def graph_from(shapes):
    """Every object of a graph. Only a mutable one can refer to a later one, so every cycle passes through one."""
    pool = [7, "text", array(), array(), *(cls() for cls, _ in shapes if cls in MUTABLE)]
    mutable = zip(pool[4:], [edges for cls, edges in shapes if cls in MUTABLE])
    for cls, edges in shapes:
        if cls not in MUTABLE:
            pool.append(cls([0, *(pool[-1 - edge % len(pool)] for edge in edges)]))
    for value, edges in mutable:
        for position, edge in enumerate(edges):
            part = pool[-1 - edge % len(pool)]
            if type(value) is list:
                value.append(part)
            elif type(value) is types.CellType:
                value.cell_contents = part
            else:
                (value if type(value) is dict else vars(value))[f"key{edge}_{position}"] = part
    return pool


def edges_of(value):
    if type(value) is types.CellType:
        return {} if value == types.CellType() else {"contents": value.cell_contents}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if type(value) is dict else vars(value)


def assert_isomorphic(original, copy):
    copies, pending = {}, [(original, copy)]
    while pending:
        old, new = pending.pop()
        if isinstance(old, int | str | np.ndarray):
            assert new is old
        elif id(old) in copies:
            assert copies[id(old)] is new
        else:
            copies[id(old)] = new
            assert type(new) is type(old)
            assert list(edges_of(new)) == list(edges_of(old))
            pending += zip(edges_of(old).values(), edges_of(new).values())
    new_ids = set(map(id, copies.values()))
    assert len(new_ids) == len(copies) and new_ids.isdisjoint(copies)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(SHAPES, min_size=1, max_size=10))
def test_taking_apart_and_building_gives_an_isomorphic_graph(shapes):
    for root in graph_from(shapes):
        disassembler = ArraysAsLeaves()
        part = disassembler.part(root)
        assert_isomorphic(root, build(part, disassembler.leaves))


# Copies of a call


def copied(old, fun, *args, **kwargs):
    """A copy of the call in which "new" stands for the array `old`."""
    snapshot = snapshot_of_call(Call(fun, args, kwargs), CALLED, "fun", (), (), 10_000)
    replaced = [node for node in snapshot.nodes if node.value is old]
    return copy_call(snapshot, replaced, ["new" for _ in replaced], snapshot.pinned())


def test_only_what_leads_to_a_replaced_value_is_copied():
    weights = array()
    model = Box(layers=[Box(weights=weights), Box(weights=array())], options={"depth": [1]})
    other = [array()]
    call, copies, _ = copied(weights, lambda: (model, other))
    new_model, new_other = call.run()
    assert new_model.layers[0].weights == "new"
    assert new_model.layers[1] is model.layers[1] and new_model.options is model.options and new_other is other
    assert {node.label for node in copies} == {"fun", "model", "model.layers", "model.layers[0]"}
    assert model.layers[0].weights is weights


def test_a_call_with_nothing_to_replace_keeps_its_function():
    model = Box(weights=array())
    fun = lambda: model
    call, copies, _ = copied(object(), fun)
    assert call == (fun, (), {}) and copies == {}


def test_a_copy_keeps_the_parts_that_the_code_does_not_name():
    model = Box(weights=array(), unread=[1])
    call, copies, _ = copied(model.weights, lambda: model.weights)
    (new_model,) = [copy for node, copy in copies.items() if node.value is model]
    assert call.run() == "new" and new_model.unread is model.unread


def test_pytrees_among_the_arguments_are_always_copied():
    old, kept = array(), array()
    batch, layer = {"b": [kept], "a": Point(old, 1)}, Layer(old, "dense")
    call, copies, _ = copied(old, lambda batch, layer: None, batch, layer=layer)
    (new_batch,) = call.args
    assert new_batch["a"] == Point("new", 1) and call.kwargs == {"layer": Layer("new", "dense")}
    assert new_batch["b"] is not batch["b"] and new_batch["b"][0] is kept
    assert batch["a"].x is layer.weights is old and copies == {}


def test_a_copy_keeps_sharing_and_cycles():
    model = Box(weights=array())
    model.owner = Box(model=model)
    first, second = copied(model.weights, lambda argument: (model, argument), model).call.run()
    assert first is second is first.owner.model
    assert first.weights == "new"


def test_a_method_runs_on_the_copy_of_its_instance():
    box = Box(content=array())
    assert copied(box.content, box.get).call.run() == "new"
    assert copied(box.content, lambda: box.get()).call.run() == "new"


def test_a_global_is_replaced_in_a_copy_of_its_module():
    module = types.ModuleType("config")
    exec("def read(): return TABLE\ndef unrelated(): return 1", vars(module))
    module.TABLE = table = array()
    call, _, _ = copied(table, lambda: (module.TABLE, module.read(), module.unrelated))
    assert call.run() == ("new", "new", module.unrelated)
    assert module.TABLE is module.read() is table
