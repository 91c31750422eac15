"""Calls from rewritten code: the user's functions are rewritten in turn, and some others get traced forms."""

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.compat import functions
from jaxstable.flow import failures, session, text
from jaxstable.flow.numbers import number, operations
from jaxstable.flow.paths import Exit
from jaxstable.flow.regions import branching, stand_ins
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.runtime import casts, handed, operators, output, scalars, selections, stacking, strings
from jaxstable.flow.runtime.branches import choose, switch
from jaxstable.flow.runtime.handed import rewritten
from jaxstable.flow.runtime.indexing import item, position_in
from jaxstable.flow.runtime.scalars import python_bool, truth
from jaxstable.flow.session import At, Construct
from jaxstable.tracing import leaks, numbers

_DERIVATIVES = jax.grad, jax.value_and_grad, jax.jvp, jax.vjp
_TREE_MAPS = (
    jax.tree.map,
    jax.tree.map_with_path,
    jax.tree.reduce,
    jax.tree_util.tree_map,
    jax.tree_util.tree_map_with_path,
)
# The modules of Python's library that only hold, compare, copy or compute with what they are given.
_TAKE_ANY_OBJECT = frozenset({
    "bisect", "builtins", "collections", "contextlib", "copy", "dataclasses", "functools", "heapq", "itertools",
    "operator", "types", "typing",
})  # fmt: skip
TAKE_A_FUNCTION = frozenset(map(id, (*_DERIVATIVES, *_TREE_MAPS, map, filter, functools.reduce)))


def callee(at: At, function: Callable, is_message: bool = False) -> Callable:
    """What to call in place of `function`. `is_message` is for that of an exception, which may show a placeholder."""
    if not session.is_active():
        return function
    current, (where, column, _) = session.current(), at
    if is_message and function in (int, float) and not failures.may_be_caught():
        return function
    if (traced_form := _traced_form(at, function)) is not None:
        return traced_form
    if (replacement := current.monitor.replacement(function, output.stage)) is not None:
        return replacement
    is_jaxs = str(getattr(function, "__module__", "")).startswith("jax.")
    found = rewritten(function)
    if (codes := current.precautions.handed.get(where)) and handed.code_of(function) is None:
        found = functools.partial(handed.call_library, codes, found)
    if where in current.precautions.isolated_calls and not is_jaxs:
        return functools.partial(_isolated_call, Construct(where, column), function, found)
    if is_jaxs and functions.takes_arrays(function):
        return functools.partial(_array_call, found)
    if _may_refuse_a_number(function):
        return functools.partial(_with_real_numbers, found)
    if current.precautions.merges_objects and not is_jaxs and handed.code_of(function) is None:
        return functools.partial(_unseen_call, found)
    return found


def _traced_form(at: At, function: Any) -> Callable | None:
    if (form := _FORMS.get(id(function))) is not None:
        return form
    if function is min or function is max:
        return functools.partial(_extremum, at, function)
    if id(function) in TAKE_A_FUNCTION:
        return functools.partial(_with_rewritten_argument, at, function)
    if id(function) in stacking.JOINING:
        return functools.partial(_array_call, functools.partial(stacking.join, function))
    if type(function) is types.BuiltinFunctionType and function.__self__ is math:
        return functools.partial(scalars.apply_math, function)
    if type(function) is types.BuiltinMethodType and type(function.__self__) is str:
        if function.__name__ == "format":
            return functools.partial(strings.made_by, str.format, function.__self__)
        return functools.partial(strings.join, function.__self__) if function.__name__ == "join" else None
    if type(function) is not types.MethodType:
        return None
    owner = function.__self__
    if values.is_tracer(owner) and not number.is_number(owner) and function == getattr(owner, "item", None):
        return functools.partial(scalars.item_of, owner)
    return selections.traced_update(function)


def _array_call(function: Callable, /, *args: object, **kwargs: object) -> object:
    """Of a JAX function, which makes an array of each number."""
    if not any(map(_may_hold_a_number, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    leaves, tree = jax.tree.flatten((args, kwargs))
    mixed = {
        n: each
        for n, each in enumerate(leaves)
        if number.is_number(each) and each.input is None and len(each.cases) > 1
    }

    def call(*given: object) -> object:
        replaced = dict(zip(mixed, given))
        args, kwargs = jax.tree.unflatten(tree, [replaced.get(position, each) for position, each in enumerate(leaves)])
        return function(*args, **kwargs)

    if mixed:
        others = [each for each in leaves if values.is_array(each) and not number.is_number(each)]
        try:
            operations.require_one_type(call, [each.cases for each in mixed.values()], others)
        except operations.TypesDiffer:
            next(iter(mixed.values())).keep_types_apart()
    result = call(*(each.narrowed() for each in mixed.values())) if mixed else function(*args, **kwargs)
    return result.narrowed() if number.is_number(result) else result  # it has handed an operand back


def _make_array(function: Callable, /, *args: object, **kwargs: object) -> object:
    """`jnp.array` or `jnp.asarray`."""
    if args and (exact := casts.as_array(args[0], args[1] if len(args) > 1 else kwargs.get("dtype"))) is not None:
        return function(exact, *args[1:], **kwargs)
    return _array_call(functools.partial(stacking.join, function), *args, **kwargs)


def _may_hold_a_number(value: object) -> bool:
    return number.is_number(value) or (type(value) in (list, tuple) and any(map(number.is_number, value)))  # type: ignore[call-overload]


def _may_refuse_a_number(function: Any) -> bool:
    """Whether it is Python's, and may test a type in C, where a traced number does not learn that it was asked."""
    plain = function.__func__ if type(function) is types.MethodType else function
    module = origins.module_name_of(plain) if type(plain) is types.FunctionType else getattr(plain, "__module__", None)
    package = origins.package_of(module) if type(module) is str else "builtins"
    return package in sys.stdlib_module_names and package.lstrip("_") not in _TAKE_ANY_OBJECT


def _with_real_numbers(function: Callable, /, *args: object, **kwargs: object) -> object:
    for value, _ in leaks.held_by((args, kwargs)):
        if number.is_number(value) or type(value) is text.TextTracer:
            value.need()
    return function(*args, **kwargs)


def _unseen_call(function: Callable, /, *args: object, **kwargs: object) -> object:
    stand_ins.require_no_copies(getattr(function, "__self__", None) if args else None, *args, *kwargs.values())
    return function(*args, **kwargs)


def _extremum(at: At, function: Callable, *args: Any, **options: Any) -> object:
    """`min` or `max`."""
    if len(args) > 1 and not options and all(map(numbers.is_number, args)):
        return numbers.apply(function, *args)  # and so neither order needs an entry of its own
    if len(args) == 1:
        args = (list(args[0]),)  # it may be an iterator, and is read twice
    items, key = args[0] if len(args) == 1 else args, options.get("key")
    may_branch = key is not None or any(map(values.is_tracer, items))
    if not items or not may_branch or options.keys() - {"key", "default"}:
        return function(*args, **options)
    is_better = operator.gt if function is max else operator.lt
    scores = [callee(at, key)(each) for each in items] if key else items
    best, position = scores[0], 0
    for later, score in enumerate(scores[1:], 1):
        found = (
            None if key or not any(map(number.is_number, (best, score))) else scalars.extremum(function, best, score)
        )
        if found is None:
            candidate, so_far = (score, later if key else 0), (best, position)
            found, position = choose(at, truth(is_better(score, best)), lambda: candidate, lambda: so_far)
        best = found
    # Choosing only now, objects that cannot be merged take one path each.
    return item(at, list(items), position) if key else best


def _quantifier(function: Callable, items: Iterable) -> object:
    """`any` or `all`."""
    if values.is_tracer(items) and items.ndim == 1:
        return python_bool(truth(items.any() if function is any else items.all()))
    if type(items) not in (list, tuple) or not any(map(values.is_tracer, items)):
        return function(items)
    return python_bool(functools.reduce(operator.or_ if function is any else operator.and_, map(truth, items)))


def _type(*args: Any, **kwargs: Any) -> type:
    if len(args) == 1 and number.is_number(value := args[0]):
        return value.cases[0].cls if len(value.cases) == 1 else value.keep_types_apart()
    return str if len(args) == 1 and type(args[0]) is text.TextTracer else type(*args, **kwargs)


def _is_instance(value: Any, classes: Any) -> bool:
    if type(value) is text.TextTracer:
        return isinstance("", classes)
    if not number.is_number(value):
        return value.need() if values.is_host_number(value) else isinstance(value, classes)
    found = {isinstance(case.value if case.sort.is_array else case.sort.sample(), classes) for case in value.cases}
    return found.pop() if len(found) == 1 else value.keep_types_apart()


def _power(base: Any, exponent: Any) -> object:
    """`jnp.power`, which has a rule of its own for an exponent that is a Python int."""
    is_whole = number.is_number(exponent) and all(case.cls is int for case in exponent.cases)
    return jnp.asarray(base) ** exponent if is_whole else _array_call(jnp.power, base, exponent)


_FORMS: dict[int, Callable] = {
    **{id(each): functools.partial(scalars.convert, each) for each in (int, float)},
    **{id(each): functools.partial(_quantifier, each) for each in (any, all)},
    **{id(each): functools.partial(strings.made_by, each) for each in (str, repr, format)},
    **casts.FORMS,
    **{id(each): functools.partial(_make_array, each) for each in (jnp.array, jnp.asarray)},
    id(bool): lambda value=False: python_bool(truth(value)),
    id(sum): stacking.total,
    id(type): _type,
    id(isinstance): _is_instance,
    id(id): operators.identity,
    id(operator.is_): operators.is_,
    id(jnp.power): _power,
    id(jax.named_scope): lambda name: jax.named_scope(text.without_values(name)),
}


def _with_rewritten_argument(at: At, transform: Callable, /, *args: Any, **kwargs: object) -> object:
    if args and callable(args[0]):
        args = handed.in_place_of(args[0], handed.is_marked(args[0]), functools.partial(callee, at)), *args[1:]
    return transform(*args, **kwargs)


def _isolated_call(
    construct: Construct, original: Callable, function: Callable, /, *args: object, **kwargs: object
) -> object:
    def run() -> Exit:
        return Exit("return", function(*args, **kwargs))

    return branching.resolve(branching.isolate(construct, run, Scope([original], (args, kwargs)))).value


def callee_item(at: At, container: Any, key: object) -> Callable:
    """`functions[i](x)` as one switch."""
    position = position_in(at, container, key)
    if position is None:
        return callee(at, item(at, container, key))  # type: ignore[arg-type]

    def call(*args: object, **kwargs: object) -> object:
        def calling(function: Callable) -> Callable[[], object]:
            return lambda: callee(at, function)(*args, **kwargs)

        return switch(at, position, [calling(function) for function in container])

    return call
