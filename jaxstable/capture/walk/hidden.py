"""Objects that the walk does not look into: those whose state is hidden from Python, and those of `key_by`."""

import array
import functools
import gc
import inspect
import queue
import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxstable import origins
from jaxstable.capture import generators, keys, kinds, objects, values
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ATTR, ITEM, MEMBER, READ, SLOT, Step
from jaxstable.capture.usage import CALLED, WHOLE
from jaxstable.capture.walk.state import Walk

MEMOISED = type(functools.cache(len))
_CONSUMABLE = (
    Iterator,
    queue.SimpleQueue,
    array.array,
    bytearray,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
)


def use_keyed(walk: Walk, node: Node) -> None:
    """The key vouches for the instance and for the data of its class, but not for the globals that methods read."""
    if not walk.is_first_read(node):
        return
    cls = type(node.value)
    if keys.function_for(cls) is not None:
        key = walk.read_child(node, Step(READ, keys.key_of), f"the key of {node.label}", fixed=True)
        walk.demand(key, WHOLE)
    for base in cls.__mro__:
        if not origins.is_library_class(base):
            for name, member in list(vars(base).items()):
                if kinds.is_descriptor(member) and objects.can_take_apart(member) and name != "__init__":
                    methods = walk.read_child(walk.known(base), Step(READ, vars), fixed=True)
                    walk.demand(walk.child(methods, Step(ITEM, name), member, f"{base.__name__}.{name}"), CALLED)


def use_opaque(walk: Walk, node: Node) -> None:
    cls = type(node.value)
    if node.is_remote and cls in generators.CLASSES and not walk.draws_from_remote:
        node.kind = Kind.KEYED  # as a rule it serves to initialise something, and the trace leaves it alone
        walk.snapshot.idle_generators[node] = generators.state_of(node.value)
        return
    if issubclass(cls, _CONSUMABLE):
        walk.snapshot.consumable = node
        walk.refuse(node, f"is a {cls.__name__}, which changes when it is used")
    if walk.is_first_read(node):
        walk.opaque.append(node)
        if node.is_remote and type(node.value) is MEMOISED:
            walk.demand(walk.known(node.value.__wrapped__), CALLED)


def settle_opaque(walk: Walk) -> list[Node]:
    """Once all code has been read, it is known which of them the user's own code names. Returns the obstacles."""
    obstacles = []
    for node in walk.opaque:
        if not issubclass(type(node.value), _CONSUMABLE) and _is_only_a_librarys(walk, node):
            node.kind, node.fixed = Kind.KEYED, True
        else:
            walk.refuse(node, f"is a {type(node.value).__name__}, whose state is hidden from Python")
            obstacles.append(node)
    walk.opaque.clear()
    return obstacles


def watch_contents(walk: Walk, node: Node) -> None:
    if walk.snapshot.may_write or inspect.isgenerator(node.value):
        held = walk.new_child(node, Step(READ, objects_inside), objects_inside(node.value))
        held.is_detached = held.is_remote = True
        walk.demand(walk.classify(held), WHOLE)


def objects_inside(opaque: Any) -> tuple:
    if type(opaque) is queue.SimpleQueue:  # Python 3.11 would show its private list
        return ()
    if type(opaque) in weakref.ProxyTypes:
        return (opaque.__reduce_ex__.__self__,)
    held = gc.get_referents(opaque)
    if type(opaque) is MEMOISED:  # its table is its own, and only the results are handed out
        held = [item for each in held for item in (each.values() if type(each) is dict else [each])]
    return tuple(each for each in held if not callable(each))


def _is_only_a_librarys(walk: Walk, node: Node) -> bool:
    member = _outermost_container(node)
    holder, step = member.parent, member.step
    if holder is None or (step.how in (ATTR, SLOT, MEMBER) and step.key in walk.named_by_user):
        return False
    is_built_by_a_library = step.how == MEMBER and step.key.startswith("__")  # as pydantic builds its validator
    if is_built_by_a_library:
        return origins.is_third_party_class(type(node.value))
    if node.is_remote:
        return callable(node.value) or _is_native_handle(node.value)
    return origins.is_third_party_class(type(holder.value)) and _is_native_handle(node.value)


def _outermost_container(node: Node) -> Node:
    """The node itself, or the tuple, list or dict in which its holder keeps it."""
    while (parent := node.parent) and parent.kind is not Kind.KNOWN and type(parent.value) in (tuple, list, dict):
        node = parent
    return node


def _is_native_handle(value: object) -> bool:
    """Whether it holds nothing that Python could change: no other object, as a data frame does, and no buffer."""
    if isinstance(value, np.ndarray) or _has_buffer(value):
        return False
    held = gc.get_referents(value)
    return all(values.is_constant(each) or each is type(value) or (type(each) is dict and not each) for each in held)


def _has_buffer(value: object) -> bool:
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    return True
