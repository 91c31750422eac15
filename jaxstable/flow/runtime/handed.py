"""The user's functions that a library calls: behind a decorator, or under a transformation such as `scan`.

The library gets a new function in their place, and copies of whatever held them. So plain callers see no change, and
nothing that JAX has cached is shared with them.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from jaxstable import origins
from jaxstable.capture import forms, kinds, objects, rules, values
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call
from jaxstable.capture.templates import Const, New, Template
from jaxstable.flow import session
from jaxstable.flow.rewrite import convert

_MAX_DEPTH = 32  # of the objects between what a library is given and the function


def rewritten(function: Callable) -> Callable:
    """Itself if there is nothing to rewrite."""
    plain = function.__func__ if type(function) is types.MethodType else function
    if type(plain) is types.FunctionType and _is_librarys(plain) and (inner := _decorated(plain)) is not None:
        wrapper = _Replacer(lambda value: value is inner).replaced(plain)
        return wrapper if plain is function else types.MethodType(wrapper, function.__self__)  # type: ignore[attr-defined]
    return convert.convert(function, sys.modules["jaxstable.flow.runtime"])


def _is_librarys(function: types.FunctionType) -> bool:
    return origins.is_library_function(function) or any(each.only_checks_types(function) for each in rules.libraries)


def _decorated(wrapper: types.FunctionType) -> types.FunctionType | None:
    """The first function of the user's inside it."""
    if "__wrapped__" not in vars(wrapper) or origins.is_own_file(wrapper.__code__.co_filename):
        return None
    inner = inspect.unwrap(wrapper, stop=lambda each: type(each) is types.FunctionType and not _is_librarys(each))
    is_users = type(inner) is types.FunctionType and not _is_librarys(inner)
    return inner if is_users and not inspect.isgeneratorfunction(inner) else None


def code_of(function: Any) -> types.CodeType | None:
    """That of the user's function that calling this value runs first."""
    if type(function) is types.MethodType:
        function = function.__func__
    elif type(function) is not types.FunctionType:
        function = objects.class_attribute(type(function), "__call__")
    return function.__code__ if type(function) is types.FunctionType and not _is_librarys(function) else None


def is_marked(function: object) -> bool:
    """Whether an earlier attempt has found that it branches under a transformation."""
    return any(code_of(function) in codes for codes in session.current().precautions.handed.values())


def in_place_of(function: Callable, may_nest: bool, replace: Callable[[Callable], Callable] = rewritten) -> Callable:
    """With `may_nest` it has control flow of its own under a transformation. Without, it is plain Python there."""

    def handed(*args: object, **kwargs: object) -> object:
        if session.is_active():
            return replace(function)(*args, **kwargs)
        if may_nest and session.local.session is not None:
            return session.local.session.run_nested(Call(function, args, kwargs))
        return function(*args, **kwargs)

    return functools.update_wrapper(handed, function, updated=())


def call_library(codes: Collection[types.CodeType], function: Callable, /, *args: object, **kwargs: object) -> object:
    """Make the call, with the functions that have these codes replaced wherever it holds them."""
    replaced = _Replacer(lambda value: code_of(value) in codes).replaced((function, args, kwargs))
    return replaced[0](*replaced[1], **replaced[2])


class _Replacer:
    """Copies only what leads to a chosen function. The user's own objects stay, as the call may change them."""

    def __init__(self, is_chosen: Callable[[object], bool]) -> None:
        self._is_chosen = is_chosen
        self._seen: dict[int, tuple[object, object]] = {}

    def replaced(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # for a cycle
            self._seen[id(value)] = value, self._replace(value, depth)
        return self._seen[id(value)][1]

    def _replace(self, value: Any, depth: int) -> object:
        if self._is_chosen(value):
            return in_place_of(value, may_nest=is_marked(value))
        if depth > _MAX_DEPTH or values.is_constant(value) or not objects.is_ordinary(value) or _is_users(value):
            return value
        before = objects.contents(value)
        after = {step: self.replaced(part, depth + 1) for step, part in before.items()}
        if all(after[step] is part for step, part in before.items()):
            return value
        return Builder(Template(New(forms.form_of(value), {step: Const(x) for step, x in after.items()}))).build(())


def _is_users(value: object) -> bool:
    if type(value) is types.FunctionType:
        return not _is_librarys(value)
    is_users_object = not origins.is_library_class(type(value)) and not kinds.is_tree_node(value)
    return is_users_object or rules.is_stateful(value)
