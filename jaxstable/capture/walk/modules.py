"""Follows the user's modules, and the imports inside functions."""

import contextlib
import importlib.util
import sys
import types

from jaxstable.capture import kinds
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import (
    ATTR,
    DICT,
    ITEM,
    Step,
)
from jaxstable.capture.usage import WHOLE, Usage
from jaxstable.capture.walk.state import Demand, Walk

_OF_EVERY_MODULE = frozenset({
    *vars(types.ModuleType("")), "__annotations__", "__annotate__", "__builtins__", "__cached__",
    "__conditional_annotations__", "__file__", "__path__", "__warningregistry__",
})  # fmt: skip


def module_attribute(walk: Walk, module: Node, name: str) -> Node:
    return walk.global_variable(module, DICT, name, f"{module.label}.{name}")


def access_global(walk: Walk, user: Node, namespace: Node, name: str, usage: Usage) -> Usage | None:
    if usage.is_written:
        walk.global_writes.append((user, namespace, Step(ITEM, name)))
    return walk.access(namespace, Step(ITEM, name), usage)


def use_module(walk: Walk, demand: Demand) -> None:
    module, usage, user = demand
    namespace = walk.namespace(module, DICT)
    reads_all = bool(usage.reading_uses)
    for step, part in usage.parts.items():
        is_computed = step.key not in namespace.value and "__getattr__" in namespace.value
        if step.how != ATTR or step == DICT or is_computed:
            reads_all = True
        elif (read := access_global(walk, module, namespace, step.key, part)) is not None:
            if step.key not in namespace.value:
                walk.snapshot.note_import(f"{module.value.__name__}.{step.key}")
            walk.demand(module_attribute(walk, module, step.key), read, user)
    if reads_all and not namespace.whole:
        module.fixed = namespace.whole = True
        for name in list(namespace.value):
            if name not in _OF_EVERY_MODULE:
                walk.demand(module_attribute(walk, module, name), WHOLE)


def use_import(walk: Walk, function: Node, name: str, usage: Usage) -> None:
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name(name, function.value.__globals__.get("__package__"))
    module = sys.modules.get(name)
    if module is None:
        walk.snapshot.note_import(name)
        if not function.is_remote:  # an optional import may succeed later
            walk.read_child(walk.known(sys.modules), Step(ITEM, name), name, fixed=True)
    elif kinds.kind_of(module) is Kind.IDENTITY:
        walk.snapshot.library_modules.add(name)
        walk.demand(walk.known(module), usage, function)
    else:
        walk.demand(walk.read_child(walk.known(sys.modules), Step(ITEM, name), name, fixed=True), usage, function)
