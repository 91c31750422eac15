"""Gives the rewritten form of a callable, on the same closure and globals, or else the callable itself."""

import ast
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from jaxstable import origins
from jaxstable.capture import objects, rules
from jaxstable.flow.rewrite import definitions, statements, syntax
from jaxstable.flow.session import RUNTIME

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEE_THEIR_CALLER = frozenset({"locals", "eval", "exec"})  # unlike a method of that name, such as `model.eval`
_GIVE_A_FRAME = frozenset({"_getframe", "currentframe"})
_MAX_REMEMBERED = 4096
_rewritten: dict[tuple[types.CodeType, str], types.CodeType | None] = {}
_excerpts: dict[int, definitions.Definition] = {}  # by the id of the code


def _compile(code: types.CodeType, found: definitions.Definition) -> types.CodeType:
    function = statements.Rewriter(copy.deepcopy(found.node), code.co_filename).function(f"{RUNTIME}function")
    return definitions.compile_in_place(function, [RUNTIME, *code.co_freevars], code, found)


def remember(code: types.CodeType, definition: definitions.Definition) -> None:
    """For a function that we have put together from the user's statements, and that stands in no file."""
    _excerpts[id(code)] = definition
    weakref.finalize(code, _excerpts.pop, id(code))


def definition_of(function: types.FunctionType) -> definitions.Definition | None:
    """None unless another form of the function can be run in its place."""
    code = function.__code__
    if any(name.startswith(RUNTIME) for name in code.co_freevars) and id(code) not in _excerpts:
        return None  # it is such a form
    found = _excerpts.get(id(code)) or definitions.find(code, function.__globals__)
    return None if found is None or _sees_its_frame(found.node) else found


def _sees_its_frame(node: ast.AST) -> bool:
    """Judged by the source, because a test runner may add `locals()` to the code of every assert."""
    for each in ast.walk(node):
        match each:
            case ast.Name(name) | ast.Attribute(ast.Name("builtins"), name) if name in _SEE_THEIR_CALLER:
                return True
            case ast.Call(ast.Name("vars" | "dir"), []):
                return True
        if syntax.last_name(each) in _GIVE_A_FRAME:
            return True
    return False


def _rewritten_code(function: types.FunctionType) -> types.CodeType | None:
    code = function.__code__
    key = code, code.co_filename
    if key not in _rewritten:
        found = None if code.co_flags & _SUSPENDS else definition_of(function)
        try:
            new = _compile(code, found) if found else None
        except (statements.Unsupported, RecursionError):  # as from hundreds of `elif`s
            new = None
        if len(_rewritten) > _MAX_REMEMBERED:
            _rewritten.clear()
        _rewritten[key] = new if new and set(new.co_freevars) <= {RUNTIME, *code.co_freevars} else None
    return _rewritten.get(key)


def _construct(cls: type, initialize: Callable, /, *args: object, **kwargs: object) -> object:
    instance: object = object.__new__(cls)
    initialize(instance, *args, **kwargs)
    return instance


def _convert_function(function: types.FunctionType, runtime: types.ModuleType) -> types.FunctionType:
    code = None if origins.is_library_function(function) else _rewritten_code(function)
    if code is None:
        return function
    cells = {**dict(zip(function.__code__.co_freevars, function.__closure__ or ())), RUNTIME: types.CellType(runtime)}
    closure = tuple(cells[name] for name in code.co_freevars)
    converted = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    converted.__kwdefaults__ = function.__kwdefaults__
    return converted


def _converted_method(cls: type, name: str, runtime: types.ModuleType) -> types.FunctionType | None:
    """None if there is nothing to rewrite."""
    method = objects.class_attribute(cls, name)
    if type(method) is not types.FunctionType:
        return None
    converted = _convert_function(method, runtime)
    return None if converted is method else converted


def convert(fun: Any, runtime: types.ModuleType) -> Callable:
    cls = type(fun)
    if cls is types.FunctionType:
        return _convert_function(fun, runtime)
    if cls is types.MethodType or rules.for_class(cls).is_bound_method:
        return types.MethodType(convert(fun.__func__, runtime), fun.__self__)
    if cls is functools.partial or (issubclass(cls, functools.partial) and "__call__" not in vars(cls)):
        return functools.partial(convert(fun.func, runtime), *fun.args, **fun.keywords)
    if cls is type and fun.__new__ is object.__new__ and (initialize := _converted_method(fun, "__init__", runtime)):
        return functools.partial(_construct, fun, initialize)
    method = _converted_method(cls, "__call__", runtime)
    return fun if method is None else types.MethodType(method, fun)
