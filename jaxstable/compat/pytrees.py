"""Taking pytrees apart, and putting them together, one level at a time."""

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeAlias

from jax._src import tree_util
from jax.tree_util import PyTreeDef

from jaxstable.origins import is_jax_file

# Gives the children of a pytree node, and its metadata.
Flatten: TypeAlias = Callable[[Any], Any]

flatten_one_level: Flatten = tree_util.default_registry.flatten_one_level
_registered = tree_util._registry


def children_of(node: object) -> list[object]:
    return list(flatten_one_level(node)[0])


def fastest_flatten(node: object) -> Flatten:
    """`flatten_one_level` for this class. A rule written in Python runs twice as fast if it is called directly."""
    entry = _registered.get(type(node))
    if entry is None or type(entry.to_iter) is not FunctionType or is_jax_file(entry.to_iter.__code__.co_filename):
        return flatten_one_level
    # The table of rules is shared by all registries, so this rule may belong to another.
    direct_children = entry.to_iter(node)[0]
    if list(map(id, direct_children)) != list(map(id, children_of(node))):
        return flatten_one_level
    return entry.to_iter


def rules_of(cls: type) -> tuple:
    """The functions that were registered to take its instances apart and to rebuild them, if there are any."""
    entry = _registered.get(cls)
    return () if entry is None else (entry.to_iter, entry.from_iter)


def is_unregistered_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and cls not in _registered


def is_node_class(cls: type) -> bool:
    return tree_util.default_registry.is_node(cls) or is_unregistered_namedtuple(cls)


def nodes_of(treedef: PyTreeDef) -> tuple:
    """The kind, arity, metadata and class of each node."""
    return tuple(node[:4] for node in treedef.__getstate__()[1])


def child_labels(node: object) -> list[str]:
    return [str(key) for key, _ in tree_util.flatten_one_level_with_keys(node)[0]]


def unflatten_one_level(cls: type, metadata: object, children: Iterable[object]) -> object:
    entry = _registered.get(cls)
    return cls(*children) if entry is None else entry.from_iter(metadata, tuple(children))
