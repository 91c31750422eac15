"""Follows functions, and the user's modules: cells, globals, defaults, imports, and arguments passed on."""

import contextlib
import functools
import importlib.util
import sys
import types

import jax

from jaxstable import origins
from jaxstable.capture import kinds, layouts, objects, rules, values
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
    PARTIAL_FUNC,
    WRAPPED,
    Step,
)
from jaxstable.capture.usage import CALLED, WHOLE, DottedName, Usage, Use
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk import installed, libraries
from jaxstable.capture.walk.state import Demand, Walk
from jaxstable.compat import functions as jax_functions

_DESCRIPTIVE = ("__name__", "__qualname__", "__doc__", "__module__", "__annotations__")
_OF_EVERY_MODULE = frozenset(
    {
        *vars(types.ModuleType("")),
        "__annotations__",
        "__annotate__",
        "__builtins__",
        "__cached__",
        "__conditional_annotations__",
        "__file__",
        "__path__",
        "__warningregistry__",
    }
)
_MAX_LABELLED_DEPTH = 8  # deeper inside a library's closures, the full label would only confuse


def is_installed(function: Node) -> bool:
    """Whether this function, whose code is read, is a library's."""
    return function.kind is Kind.KNOWN or origins.is_library_function(function.value)


# Calls


def resolve(walk: Walk, user: Node | None, name: DottedName) -> Node | None:
    """The node of a callee that is named by a variable, or by attributes of modules."""
    if user is None:
        return None
    first, *attributes = name.parts
    if name.is_global and is_installed(user):
        if first not in user.value.__globals__:
            return None
        node = installed.global_variable(walk, user.value.__globals__, first)
    elif name.is_global:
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
    while callee is not None and (inner := _passed_on_to(walk, callee, key)) is not None:
        callee, key = inner
    if callee is None:
        walk.demand(argument, WHOLE)
    elif type(callee.value) is types.FunctionType and not origins.is_trusted_function(callee.value):
        reader = callee if callee.kind is Kind.FUNCTION else walk.known(callee.value)
        walk.demand(argument, summarize(callee.value.__code__).parameter(key), reader)
    elif argument.kind in (Kind.CONSTANT, Kind.ARRAY, Kind.NUMPY) and _takes_arrays(callee):
        argument.is_only_staged &= jax_functions.always_stages(callee.value)
    else:
        walk.demand(argument, WHOLE)


def _takes_arrays(callee: Node) -> bool:
    return callee.kind in (Kind.IDENTITY, Kind.KNOWN) and jax_functions.takes_arrays(callee.value)


def _passed_on_to(walk: Walk, callee: Node, key: int | str) -> tuple[Node, int | str] | None:
    """If the callee only hands this argument to another callable: that one, and where the argument goes."""
    value, cls = callee.value, type(callee.value)

    def shifted(count: int) -> int | str:
        return key + count if isinstance(key, int) else key

    if callee.kind not in (Kind.OBJECT, Kind.METHOD, Kind.FUNCTION, Kind.IDENTITY, Kind.KNOWN):
        return None
    if cls is types.MethodType and callee.kind in (Kind.OBJECT, Kind.METHOD):
        return walk.read_child(callee, FUNC, fixed=callee.kind is Kind.METHOD), shifted(1)
    if cls in (functools.partial, jax.tree_util.Partial) and callee.kind is Kind.OBJECT:
        return walk.read_child(callee, PARTIAL_FUNC), shifted(len(value.args))
    if cls is types.FunctionType and _is_unchecked_by(value, key):
        holder = callee if callee.kind is Kind.FUNCTION else walk.known(value)
        return walk.read_child(holder, WRAPPED, fixed=holder.kind is Kind.KNOWN), key
    if callee.kind is Kind.OBJECT and (step := layouts.step_to_callee(cls)) is not None:
        return walk.read_child(callee, step), key
    return None


def _is_unchecked_by(decorated: types.FunctionType, key: int | str) -> bool:
    """Whether this is a type checker's wrapper, which has no annotation to check this argument against."""
    if "__wrapped__" not in vars(decorated) or not any(each.only_checks_types(decorated) for each in rules.libraries):
        return False
    inner = decorated
    while type(vars(inner).get("__wrapped__")) is types.FunctionType:
        inner = vars(inner)["__wrapped__"]
    name = _parameter_name(inner, key)
    is_named = name in summarize(inner.__code__).variables
    # A shape such as "{self.size}" is evaluated against the arguments.
    return is_named and name not in inner.__annotations__ and "{" not in repr(list(inner.__annotations__.values()))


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


def _access_global(walk: Walk, user: Node, namespace: Node, name: str, usage: Usage) -> Usage | None:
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
        elif (read := _access_global(walk, module, namespace, step.key, part)) is not None:
            if step.key not in namespace.value:
                walk.snapshot.unimported.add(f"{module.value.__name__}.{step.key}")
            walk.demand(_module_attribute(walk, module, step.key), read, user)
    if reads_all and not namespace.whole:
        module.fixed = namespace.whole = True
        for name in list(namespace.value):
            if name not in _OF_EVERY_MODULE:
                walk.demand(_module_attribute(walk, module, name), WHOLE)


# Functions


def use_function(walk: Walk, demand: Demand) -> None:
    node, usage, user = demand
    for step, part in usage.parts.items():
        if step.key in ("__globals__", "__closure__", "__builtins__"):
            walk.refuse(node, f"is inspected through {step.key}")
        elif step.how == ATTR and (read := walk.access(node, step, part)) is not None:
            walk.demand(walk.read_child(node, step), read, user)
    if Use.WHOLE in usage.uses and not origins.is_library_function(node.value):
        walk.demand(walk.read_child(node, DICT), WHOLE)
        for name in _DESCRIPTIVE:
            walk.read_if_named(node, Step(ATTR, name))
    if usage.reading_uses:
        node.whole = True
        read_function(walk, node)


def _cell(walk: Walk, function: Node, position: int) -> Node:
    variable = label = function.value.__code__.co_freevars[position]
    if origins.is_library_function(function.value):
        label = f"{function.label}.<{variable}>" if function.depth < _MAX_LABELLED_DEPTH else f"<{variable}>"
    cell = walk.read_child(function, Step(CLOSURE, position), label)
    if jax_functions.fills_in_own_variable(function.value, variable):
        walk.snapshot.scratch.add(cell)
    return cell


def _free_variable(walk: Walk, function: Node, position: int) -> Node:
    if function.kind is Kind.KNOWN:  # what a decorator or `super()` keeps here is a definition too
        held = objects.read(function.value.__closure__[position], CONTENTS)
        if callable(held) and installed.is_definition(getattr(held, "__name__", ""), held):
            return walk.known(held)
    return walk.read_child(_cell(walk, function, position), CONTENTS)


def read_function(walk: Walk, node: Node) -> None:
    if not walk.is_first_read(node):
        return
    if is_installed(node):
        walk.snapshot.library_modules.add(origins.module_name_of(node.value))
    if origins.is_trusted_function(node.value):
        _read_trusted_closure(walk, node)
    else:
        _read_code(walk, node)


def _read_trusted_closure(walk: Walk, node: Node) -> None:
    """Its code is trusted and not read, so it may do anything with what it holds."""
    function = node.value
    for position in range(len(function.__closure__ or ())):
        walk.demand(_free_variable(walk, node, position), WHOLE)
    for step in (DEFAULTS, KEYWORD_DEFAULTS):
        if objects.read(function, step) is not None:
            walk.demand(walk.read_child(node, step), WHOLE)


def _read_code(walk: Walk, node: Node) -> None:
    function, snapshot, is_users = node.value, walk.snapshot, not is_installed(node)
    code = function.__code__
    summary = summarize(code)
    snapshot.may_write |= summary.may_write
    walk.note_names(summary.names)
    if summary.computes_names and not is_users:
        walk.note_names(frozenset([installed.any_name_in(origins.module_name_of(function))]))
    if is_users:
        walk.named_by_user |= summary.names
        snapshot.catches_errors |= summary.catches_errors
        snapshot.tests_identity |= summary.tests_identity
        if summary.reads_frame:
            walk.refuse(node, "calls vars(), which gives access to variables that the code does not name")
    for position, name in enumerate(code.co_freevars):
        usage: Usage | None = summary.variables[name]
        if usage is not None and (usage.is_written or node.kind is not Kind.KNOWN):
            usage = walk.access(_cell(walk, node, position), CONTENTS, usage)
        if usage is not None:
            walk.demand(_free_variable(walk, node, position), usage, node)
    for name, usage in summary.globals.items():
        (_use_global if is_users else _use_installed_global)(walk, node, name, usage)
    for name, usage in summary.imports.items():
        _use_import(walk, node, name, usage)
    # The defaults of a definition are part of it, unless they can change.
    if node.kind is not Kind.KNOWN or not values.is_constant(function.__defaults__):
        pass_bound_arguments(walk, node, DEFAULTS, node, code.co_argcount - len(function.__defaults__ or ()))
    keyword_defaults = tuple((function.__kwdefaults__ or {}).values())
    if code.co_kwonlyargcount and (node.kind is not Kind.KNOWN or not values.is_constant(keyword_defaults)):
        pass_bound_arguments(walk, node, KEYWORD_DEFAULTS, node)


def _use_installed_global(walk: Walk, function: Node, name: str, usage: Usage) -> None:
    namespace, builtin_names = function.value.__globals__, function.value.__builtins__
    if name in namespace or name not in builtin_names or usage.is_written:
        installed.use_global(walk, namespace, name, usage, function)
    elif name in ("globals", "eval", "type"):
        walk.demand(walk.known(builtin_names[name]), usage, function)


def _use_global(walk: Walk, function: Node, name: str, usage: Usage) -> None:
    read = _access_global(walk, function, walk.namespace(function, GLOBALS), name, usage)
    if read is None:
        return
    found = walk.global_variable(function, GLOBALS, name, name)
    builtin_names = function.value.__builtins__
    if found.value is MISSING and name in builtin_names:
        if kinds.kind_of(builtin_names[name]) is Kind.IDENTITY:
            found = walk.known(builtin_names[name])
        else:  # someone has put data there
            found = walk.read_child(walk.known(builtin_names), Step(ITEM, name), name, fixed=True)
    walk.demand(found, read, function)


def _use_import(walk: Walk, function: Node, name: str, usage: Usage) -> None:
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name(name, function.value.__globals__.get("__package__"))
    module = sys.modules.get(name)
    if module is None:
        walk.snapshot.unimported.add(name)
    elif kinds.kind_of(module) is Kind.IDENTITY:
        walk.snapshot.library_modules.add(name)
        walk.demand(walk.known(module), usage, function)
    else:
        walk.demand(walk.read_child(walk.known(sys.modules), Step(ITEM, name), name, fixed=True), usage, function)
