"""Follows the user's functions and modules: cells, globals, defaults, imports, and arguments passed on."""

import builtins
import contextlib
import importlib.util
import sys
import types

import numpy as np

from jaxstable import origins
from jaxstable.capture import kinds, objects, values
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import (
    ATTR,
    CLOSURE,
    CONTENTS,
    DEFAULTS,
    DICT,
    FUNC,
    GLOBALS,
    ITEM,
    KEYWORD_DEFAULTS,
    Step,
)
from jaxstable.capture.usage import CALLED, WHOLE, DottedName, Usage, Use
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk import libraries
from jaxstable.capture.walk.state import Demand, Walk
from jaxstable.compat import functions as jax_functions

_CONVERSIONS = frozenset(map(id, (bool, int, float, complex, np.array, np.asarray)))
_MAX_LABELLED_DEPTH = 8  # deeper inside a library's closures, the full label would only confuse

# Calls


def resolve(walk: Walk, user: Node | None, name: DottedName) -> Node | None:
    """The node of a callee that is named by a variable, or by attributes of modules."""
    if user is None:
        return None
    first, *attributes = name.parts
    if name.is_global:
        node = walk.global_variable(user, GLOBALS, first, first)
    else:
        node = _free_variable(walk, user, user.value.__code__.co_freevars.index(first))
    for attribute in attributes:
        if node.kind is Kind.MODULE:
            node = _module_attribute(walk, node, attribute)
        elif issubclass(type(node.value), types.ModuleType):
            node = libraries.attribute(walk, walk.known(node.value), attribute)
        else:
            return None
    return node


def pass_argument(walk: Walk, callee: Node | None, key: int | str, argument: Node) -> None:
    """Follow a value into a parameter. If the callee's code cannot be followed, it may do anything with the value."""
    if callee is None:
        walk.demand(argument, WHOLE)
        return
    if type(callee.value) is types.MethodType:
        callee = walk.read_child(callee, FUNC, fixed=callee.kind is Kind.METHOD)
        key = key + 1 if isinstance(key, int) else key
    if not argument.stateful and not values.is_tracer(argument.value):
        function = vars(builtins).get(callee.step.key) if callee.value is MISSING else callee.value
        argument.fixed |= function is id and argument.kind in (Kind.ARRAY, Kind.OBJECT)
        argument.is_converted |= id(function) in _CONVERSIONS
    if callee.kind is Kind.FUNCTION and not origins.is_library_function(callee.value):
        walk.demand(argument, summarize(callee.value.__code__).parameter(key), callee)
        return
    is_leaf = argument.kind in (Kind.CONSTANT, Kind.ARRAY, Kind.NUMPY)
    if not (is_leaf and callee.kind in (Kind.IDENTITY, Kind.KNOWN) and jax_functions.takes_arrays(callee.value)):
        walk.demand(argument, WHOLE)


def pass_bound_arguments(walk: Walk, holder: Node, step: Step, callee: Node, first_position: int = 0) -> None:
    """Follow the items of a tuple or dict of defaults, or of a partial's arguments, into the parameters of `callee`."""
    bound = objects.read(holder.value, step)
    node = walk.child(holder, step, bound)
    if node.kind is Kind.CONSTANT and any(type(item) is float for item in bound or ()):
        node.kind = Kind.OBJECT  # so that each float can become an input by itself
    if node.kind is Kind.OBJECT:
        contents = objects.contents(bound)
        node.whole, node.item_keys = True, tuple(item_step.key for item_step in contents)
        for item_step, item in contents.items():
            key = item_step.key + first_position if type(item_step.key) is int else item_step.key
            pass_argument(walk, callee, key, walk.child(node, item_step, item, _parameter_name(callee.value, key)))


def _parameter_name(callee: object, key: int | str) -> str | None:
    if isinstance(key, str):
        return key
    if type(callee) is types.FunctionType and 0 <= key < callee.__code__.co_argcount:
        return callee.__code__.co_varnames[key]
    return None


def call_with_self(walk: Walk, function: Node, instance: Node) -> None:
    walk.demand(function, CALLED)
    pass_argument(walk, function, 0, instance)


def use_method(walk: Walk, demand: Demand) -> None:
    method, usage, _ = demand
    assert method.parent is not None
    function = walk.read_child(method, FUNC, fixed=True)
    walk.demand(function, CALLED if usage.uses == {Use.CALLED} and not usage.parts else WHOLE)
    pass_argument(walk, function, 0, method.parent)
    if usage.parts:
        walk.demand(method.parent, WHOLE)


# Modules


def _module_attribute(walk: Walk, module: Node, name: str) -> Node:
    return walk.global_variable(module, DICT, name, f"{module.label}.{name}")


def use_module(walk: Walk, demand: Demand) -> None:
    module, usage, user = demand
    namespace = walk.namespace(module, DICT)
    reads_all = bool(usage.reading_uses)
    for step, part in usage.parts.items():
        if part.is_written:
            namespace.note_write(Step(ITEM, step.key))
        is_computed = step.key not in namespace.value and "__getattr__" in namespace.value
        if step.how != ATTR or step == DICT or is_computed:
            reads_all = True
        elif part.is_read:
            walk.demand(_module_attribute(walk, module, step.key), part, user)
    if reads_all and not namespace.whole:
        module.fixed = namespace.whole = True
        for name in list(namespace.value):
            if not name.startswith("__") or name == "__getattr__":
                walk.demand(_module_attribute(walk, module, name), WHOLE)


# Functions


def use_function(walk: Walk, demand: Demand) -> None:
    node, usage, user = demand
    is_library = origins.is_library_function(node.value)
    for step, part in usage.parts.items():
        if part.is_written:
            node.note_write(step)
        if step.key in ("__globals__", "__closure__", "__builtins__"):
            walk.refuse(node, f"is inspected through {step.key}")
        elif step.how == ATTR and part.is_read:
            walk.demand(walk.read_child(node, step), part, user)
    if Use.WHOLE in usage.uses and not is_library:
        walk.demand(walk.read_child(node, DICT), WHOLE)
    if usage.reading_uses and not node.whole:
        node.whole = True
        if is_library:
            _read_library_closure(walk, node)
        else:
            _read_users_function(walk, node)


def _cell(walk: Walk, function: Node, position: int) -> Node:
    variable = label = function.value.__code__.co_freevars[position]
    if origins.is_library_function(function.value):
        label = f"{function.label}.<{variable}>" if function.depth < _MAX_LABELLED_DEPTH else f"<{variable}>"
    cell = walk.read_child(function, Step(CLOSURE, position), label)
    if jax_functions.fills_in_own_variable(function.value, variable):
        walk.snapshot.scratch.add(cell)
    return cell


def _free_variable(walk: Walk, function: Node, position: int) -> Node:
    return walk.read_child(_cell(walk, function, position), CONTENTS)


def _read_library_closure(walk: Walk, node: Node) -> None:
    """Its code is trusted and not read, so it may do anything with what it holds."""
    function = node.value
    walk.snapshot.library_modules.add(origins.module_name_of(function))
    libraries.read_globals(walk, function)
    for position in range(len(function.__closure__ or ())):
        walk.demand(_free_variable(walk, node, position), WHOLE)
    for step in (DEFAULTS, KEYWORD_DEFAULTS):
        if objects.read(function, step) is not None:
            walk.demand(walk.read_child(node, step), WHOLE)


def _read_users_function(walk: Walk, node: Node) -> None:
    function, snapshot = node.value, walk.snapshot
    code = function.__code__
    summary = summarize(code)
    snapshot.may_write |= summary.may_write
    snapshot.catches_errors |= summary.catches_errors
    snapshot.tests_identity |= summary.tests_identity
    walk.named_dunders |= summary.dunders
    if summary.reads_frame:
        walk.refuse(node, "calls vars(), which gives access to variables that the code does not name")
    for position, name in enumerate(code.co_freevars):
        cell, usage = _cell(walk, node, position), summary.variables[name]
        if usage.is_written:
            cell.note_write(CONTENTS)
        if usage.is_read:
            walk.demand(walk.read_child(cell, CONTENTS), usage, node)
    for name, usage in summary.globals.items():
        _use_global(walk, node, name, usage)
    for name in sorted(summary.imports):
        _use_import(walk, node, name)
    pass_bound_arguments(walk, node, DEFAULTS, node, code.co_argcount - len(function.__defaults__ or ()))
    if code.co_kwonlyargcount:
        pass_bound_arguments(walk, node, KEYWORD_DEFAULTS, node)


def _use_global(walk: Walk, function: Node, name: str, usage: Usage) -> None:
    namespace = walk.namespace(function, GLOBALS)
    if usage.is_written:
        namespace.note_write(Step(ITEM, name))
    if not usage.is_read:
        return
    found = walk.global_variable(function, GLOBALS, name, name)
    builtin_names = function.value.__builtins__
    if found.value is MISSING and name in builtin_names:
        if kinds.kind_of(builtin_names[name]) is Kind.IDENTITY:
            found = walk.known(builtin_names[name])
        else:  # someone has put data there
            found = walk.read_child(walk.known(builtin_names), Step(ITEM, name), name, fixed=True)
    walk.demand(found, usage, function)


def _use_import(walk: Walk, function: Node, name: str) -> None:
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name(name, function.value.__globals__.get("__package__"))
    module = sys.modules.get(name)
    if module is None:
        walk.refuse(function, f"imports {name} as it runs")
    elif origins.is_library_module(module):
        walk.snapshot.library_modules.add(name)
    else:
        for imported in (name, origins.package_of(name)):
            walk.demand(walk.read_child(walk.known(sys.modules), Step(ITEM, imported), imported, fixed=True), WHOLE)
