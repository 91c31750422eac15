import collections
import dataclasses

import jax
import pytest

from jaxstable.compat import pytrees

Point = collections.namedtuple("Point", "x y")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    name: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(kw_only=True)
class Interleaved:
    name: str = dataclasses.field(metadata={"static": True})
    weight: object
    size: int = dataclasses.field(metadata={"static": True})
    bias: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Empty:
    pass


@dataclasses.dataclass
class Box:
    content: object
    label: str


def flatten_box(box):
    return (box.content,), box.label


class Swapped(collections.namedtuple("Swapped", "x y")):
    pass


Named = collections.namedtuple("Named", "name value")

jax.tree_util.register_dataclass(Named, data_fields=["value"], meta_fields=["name"])
jax.tree_util.register_pytree_node(Box, flatten_box, lambda label, children: Box(*children, label))
jax.tree_util.register_pytree_node(Swapped, lambda p: ((p.y, p.x), None), lambda _, yx: Swapped(*reversed(yx)))

NODES = [
    (1, [2]),
    [1, (2,)],
    {"b": [1], "a": 2},
    None,
    collections.OrderedDict(b=1, a=[2]),
    collections.defaultdict(list, b=1, a=[2]),
    Point(1, [2]),
    Swapped(1, [2]),
    Layer([1], "dense"),
    Interleaved(name="dense", weight=[1], size=2, bias=3),
    Empty(),
    Named("loss", [1]),
    Box([1], "fragile"),
]


def class_name(node):
    return type(node).__name__


each_node = pytest.mark.parametrize("node", NODES, ids=class_name)


def one_level_with_paths(node):
    return jax.tree.leaves_with_path(node, is_leaf=lambda value: value is not node)


@each_node
def test_children_are_those_of_jax_tree(node):
    expected = [child for _, child in one_level_with_paths(node)]
    assert pytrees.children_of(node) == expected
    assert list(pytrees.fastest_flatten(type(node))(node)[0]) == expected


# A plain namedtuple is labelled by position instead. JAX 0.10 gives all its children the name of the first.
@pytest.mark.parametrize("node", [node for node in NODES if type(node) is not Point], ids=class_name)
def test_child_labels_are_those_of_keystr(node):
    assert pytrees.child_labels(node) == [jax.tree_util.keystr(path) for path, _ in one_level_with_paths(node)]


@each_node
def test_unflatten_of_undoes_flatten_one_level(node):
    children, metadata = pytrees.flatten_one_level(node)
    rebuilt = pytrees.unflatten_of(type(node))(metadata, children)
    assert (type(rebuilt), rebuilt) == (type(node), node)


@each_node
def test_is_node_class(node):
    assert pytrees.is_node_class(type(node))


@pytest.mark.parametrize("cls", [int, str, set, type("ListSubclass", (list,), {})])
def test_a_leafs_class_is_not_a_node_class(cls):
    assert not pytrees.is_node_class(cls)


def test_only_a_users_python_rule_is_called_directly():
    assert pytrees.fastest_flatten(Box) is flatten_box
    assert pytrees.fastest_flatten(dict) is pytrees.flatten_one_level
    assert pytrees.fastest_flatten(Layer) is pytrees.flatten_one_level


def test_a_registered_namedtuple_is_told_from_a_plain_one():
    assert pytrees.is_unregistered_namedtuple(Point)
    assert not pytrees.is_unregistered_namedtuple(Swapped)
    assert not pytrees.is_unregistered_namedtuple(tuple)


def test_a_namedtuple_may_be_registered_after_it_was_looked_up():
    cls = collections.namedtuple("Late", "x y")
    assert pytrees.is_unregistered_namedtuple(cls)
    jax.tree_util.register_pytree_node(cls, lambda p: ((p.y,), p.x), lambda x, children: cls(x, *children))
    assert not pytrees.is_unregistered_namedtuple(cls)
    assert pytrees.unflatten_of(cls)(1, [2]) == cls(1, 2)


def test_each_class_has_its_own_rules_whatever_lies_beside_it_in_the_registry():
    classes = [type(f"Node{number}", (), {}) for number in range(200)]
    # A rule may be any callable, even a class that is registered too.
    expected = [(lambda node: ((), None), classes[0]) for _ in classes]
    for cls, rules in zip(classes, expected):
        jax.tree_util.register_pytree_node(cls, *rules)
    assert [pytrees.rules_of(cls) for cls in classes] == expected


@pytest.mark.parametrize("cls", [int, dict, Point, Layer, Empty])
def test_a_class_that_jax_takes_apart_by_itself_has_no_rules(cls):
    assert pytrees.rules_of(cls) == ()


def test_nodes_of_a_treedef_give_arity_metadata_and_class_with_children_first():
    leaf, box, outer = pytrees.nodes_of(jax.tree.structure([Box(1, "fragile")]))
    assert leaf[1:] == (0, None, None)
    assert box[1:] == (1, "fragile", Box)
    assert outer[1:] == (1, None, None)
    assert len({leaf[0], box[0], outer[0]}) == 3
