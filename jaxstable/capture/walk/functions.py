"""Follows what a function holds and names: its cells, globals, defaults and imports."""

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
    GLOBALS,
    ITEM,
    KEYWORD_DEFAULTS,
    Step,
)
from jaxstable.capture.usage import WHOLE, Usage, Use
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk import installed, modules, passing
from jaxstable.capture.walk.state import Demand, Walk
from jaxstable.compat import functions as jax_functions

_DESCRIPTIVE = ("__name__", "__qualname__", "__doc__", "__module__", "__annotations__")
_MEMOS = (("functools", "dispatch_cache"), ("functools", "cache_token"))  # of `singledispatch`, from its registry
_MAX_LABELLED_DEPTH = 8  # deeper inside a library's closures, the full label would only confuse


def is_installed(function: Node) -> bool:
    """Whether this function, whose code is read, is a library's."""
    return function.kind is Kind.KNOWN or origins.is_library_function(function.value)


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


def free_variable(walk: Walk, function: Node, position: int) -> Node:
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
    for position, name in enumerate(function.__code__.co_freevars):
        if (origins.module_name_of(function), name) in _MEMOS:
            node.fixed = True  # or the memo would come to hold copies
        else:
            walk.demand(free_variable(walk, node, position), WHOLE)
    for step in (DEFAULTS, KEYWORD_DEFAULTS):
        if objects.read(function, step) is not None:
            walk.demand(walk.read_child(node, step), WHOLE)


def _read_code(walk: Walk, node: Node) -> None:
    function, snapshot, is_users = node.value, walk.snapshot, not is_installed(node)
    code = function.__code__
    summary = summarize(code)
    snapshot.may_write |= summary.may_write
    walk.note_names(summary.names)
    snapshot.tests_identity |= summary.tests_identity if is_users else summary.compares_parts or "id" in summary.globals
    if is_users:
        walk.named_by_user |= summary.names
        snapshot.catches_errors |= summary.catches_errors
        if summary.reads_frame:
            walk.refuse(node, "calls vars(), which gives access to variables that the code does not name")
    for position, name in enumerate(code.co_freevars):
        if name in (origins.HOST_VARIABLE, origins.SITES_VARIABLE):  # to follow them would take seconds
            walk.refuse(node, "was defined in a function that runs on the host")
        else:
            _use_free_variable(walk, node, position, summary.variables[name])
    for name, usage in summary.globals.items():
        (_use_global if is_users else _use_installed_global)(walk, node, name, usage)
    for name, usage in summary.imports.items():
        modules.use_import(walk, node, name, usage)
    # The defaults of a definition are part of it, unless they can change.
    if node.kind is not Kind.KNOWN or not values.is_constant(function.__defaults__):
        passing.pass_bound_arguments(walk, node, DEFAULTS, node, code.co_argcount - len(function.__defaults__ or ()))
    keyword_defaults = tuple((function.__kwdefaults__ or {}).values())
    if code.co_kwonlyargcount and (node.kind is not Kind.KNOWN or not values.is_constant(keyword_defaults)):
        passing.pass_bound_arguments(walk, node, KEYWORD_DEFAULTS, node)


def _use_free_variable(walk: Walk, function: Node, position: int, usage: Usage) -> None:
    read: Usage | None = usage
    if usage.is_written or function.kind is not Kind.KNOWN:
        read = walk.access(_cell(walk, function, position), CONTENTS, usage)
    if read is not None:
        walk.demand(free_variable(walk, function, position), read, function)


def _use_installed_global(walk: Walk, function: Node, name: str, usage: Usage) -> None:
    namespace, builtin_names = function.value.__globals__, function.value.__builtins__
    if name in namespace or name not in builtin_names or usage.is_written:
        installed.use_global(walk, namespace, name, usage, function)
    elif name in ("globals", "eval", "type"):
        walk.demand(walk.known(builtin_names[name]), usage, function)


def _use_global(walk: Walk, function: Node, name: str, usage: Usage) -> None:
    read = modules.access_global(walk, function, walk.namespace(function, GLOBALS), name, usage)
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
