"""Taking pytrees apart, and putting them together, one level at a time."""

import functools
import gc
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType, NoneType
from typing import Any, TypeAlias

from jax._src import tree_util
from jax.tree_util import PyTreeDef, default_registry

from jaxstable.origins import is_jax_file

# Gives the children of a pytree node, and its metadata.
Flatten: TypeAlias = Callable[[Any], Any]
# Makes a node of its metadata and its children.
Unflatten: TypeAlias = Callable[[Any, Sequence[object]], object]

flatten_one_level: Flatten = default_registry.flatten_one_level
is_node_class: Callable[[type], bool] = default_registry.is_node

_BUILTINS: dict[type, Unflatten] = {
    tuple: lambda _, children: tuple(children),
    list: lambda _, children: list(children),
    dict: lambda keys, children: dict(zip(keys, children)),
    NoneType: lambda _, children: None,
}
# A class is registered once and for good, so what has been found stays true.
_found: dict[type, tuple] = {}


@functools.lru_cache(maxsize=1)
def _read_registry(size: int) -> dict[type, tuple]:
    """What each class was registered with. The registry only grows, so its `size` tells when to read it again.

    It is written in C++, and shows its contents only to the garbage collector: each class twice, and then the two
    rules of the class, or the names of its data fields and its static fields, or nothing for a builtin.
    """
    held = gc.get_referents(default_registry)
    starts = [
        position
        for position, (first, second, third) in enumerate(zip(held, held[1:], [*held[2:], None]))
        if isinstance(first, type) and first is second and second is not third
    ]
    return {held[start]: tuple(held[start + 2 : end]) for start, end in itertools.pairwise([*starts, len(held)])}


def registration_of(cls: type) -> tuple | None:
    """The two rules of the class, or the names of its fields."""
    if cls not in _found and is_node_class(cls):
        registered = _read_registry(len(gc.get_referents(default_registry)))
        if cls in registered:  # a plain namedtuple is a node without it
            _found[cls] = registered[cls]
    return _found.get(cls)


def rules_of(cls: type) -> tuple:
    """The functions that were registered to take its instances apart and to rebuild them, if there are any."""
    return tuple(filter(callable, registration_of(cls) or ()))


def is_unregistered_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and registration_of(cls) is None


def children_of(node: object) -> list[object]:
    return list(flatten_one_level(node)[0])


def fastest_flatten(cls: type) -> Flatten:
    """`flatten_one_level` for this class. A rule written in Python runs twice as fast if it is called directly."""
    rules = rules_of(cls)
    if rules and type(rules[0]) is FunctionType and not is_jax_file(rules[0].__code__.co_filename):
        return rules[0]
    return flatten_one_level


def unflatten_of(cls: type) -> Unflatten:
    """What undoes `flatten_one_level` for this class."""
    if cls in _BUILTINS:
        return _BUILTINS[cls]
    if rules := rules_of(cls):
        return rules[1]
    fields = registration_of(cls)
    if fields is None:  # a plain namedtuple
        return lambda _, children: cls(*children)
    return lambda static, children: cls(**dict(zip(fields, (*children, *static))))


def nodes_of(treedef: PyTreeDef) -> tuple:
    """The kind, arity, metadata and class of each node."""
    return tuple(node[:4] for node in treedef.__getstate__()[1])


def child_labels(node: object) -> list[str]:
    return [str(key) for key, _ in tree_util.flatten_one_level_with_keys(node)[0]]
