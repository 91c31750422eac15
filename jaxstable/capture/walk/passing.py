"""Follows a value that is passed to a function into the parameter that receives it."""

import functools
import types

import jax

from jaxstable import origins
from jaxstable.capture import layouts, objects, rules, values
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import (
    FUNC,
    GLOBALS,
    PARTIAL_FUNC,
    WRAPPED,
    Step,
)
from jaxstable.capture.usage import CALLED, WHOLE, DottedName, Use
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk import functions, installed, libraries, modules
from jaxstable.capture.walk.state import Demand, Walk
from jaxstable.compat import functions as jax_functions


def resolve(walk: Walk, user: Node | None, name: DottedName) -> Node | None:
    """The node of a callee that is named by a variable, or by attributes of modules."""
    if user is None:
        return None
    first, *attributes = name.parts
    if name.is_global and functions.is_installed(user):
        if first not in user.value.__globals__:
            return None
        node = installed.global_variable(walk, user.value.__globals__, first)
    elif name.is_global:
        node = walk.global_variable(user, GLOBALS, first, first)
    else:
        node = functions.free_variable(walk, user, user.value.__code__.co_freevars.index(first))
    for attribute in attributes:
        if node.kind is Kind.MODULE:
            node = modules.module_attribute(walk, node, attribute)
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
        if callee.value is MISSING and argument.kind is Kind.ARRAY and not values.is_tracer(argument.value):
            _note_type_test(walk, callee.step.key, argument)


def only_appends(walk: Walk, callee: Node | None, key: int | str) -> bool:
    """Whether the callee does nothing with this argument but add items to it."""
    while callee is not None and (inner := _passed_on_to(walk, callee, key)) is not None:
        callee, key = inner
    if callee is None or type(callee.value) is not types.FunctionType:
        return False
    usage = summarize(callee.value.__code__).parameter(key)
    is_used_itself = usage.reading_uses or usage.aliases or usage.passed_to
    return not is_used_itself and bool(usage.parts) and all(step.key in ("append", "extend") for step in usage.parts)


def _note_type_test(walk: Walk, builtin: str, array: Node) -> None:
    """Code that asks whether a captured array is a tracer gets the array itself."""
    if builtin in ("type", "isinstance"):
        walk.when_named("type" if builtin == "type" else "Tracer", lambda: setattr(array, "fixed", True))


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
