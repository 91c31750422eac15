"""Gives the rewritten form of a callable, on the same closure and globals, or else the callable itself."""

import ast
import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from jaxstable import origins
from jaxstable.capture import objects, rules
from jaxstable.flow.rewrite import definitions, statements, syntax
from jaxstable.flow.session import RUNTIME

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_ITS_FRAME = frozenset({"locals", "eval", "exec", "_getframe", "currentframe"})
_MAX_REMEMBERED = 4096
_rewritten: dict[tuple[types.CodeType, str], types.CodeType | None] = {}


def _compile(code: types.CodeType, found: definitions.Definition) -> types.CodeType:
    """Compile the new definition inside a function and a class like those around the old one."""
    name, free = f"{RUNTIME}function", [RUNTIME, *code.co_freevars]
    body: syntax.Statements = [statements.Rewriter(copy.deepcopy(found.node), code.co_filename).function(name)]
    if found.class_name:
        body = [syntax.class_definition(found.class_name, body)]
        if found.class_name not in free:  # or else the method would take it for a variable of the function around it
            body.insert(0, ast.Global([found.class_name]))
    outer = syntax.function_definition("_", syntax.parameters(*free), body)
    module = ast.fix_missing_locations(ast.Module([outer], []))
    compiled = definitions.compile_quietly(module, code.co_filename, definitions.future_flags(code))
    new = _renamed(next(each for each in definitions.nested_code(compiled) if each.co_name == name), code)
    found.file.trusted.update(each for each in definitions.nested_code(new) if RUNTIME not in each.co_freevars)
    return new


def _renamed(code: types.CodeType, original: types.CodeType) -> types.CodeType:
    """Tracebacks should show the user's function, and nested functions should keep their own names."""
    consts = tuple(_renamed(each, original) if inspect.iscode(each) else each for each in code.co_consts)
    if code.co_name.startswith(RUNTIME):
        return code.replace(co_consts=consts, co_name=original.co_name, co_qualname=original.co_qualname)
    own_name = code.co_qualname.rpartition(RUNTIME)[2].partition(".")[2]
    return code.replace(co_consts=consts, co_qualname=f"{original.co_qualname}.{own_name}")


def _sees_its_frame(node: ast.AST) -> bool:
    """Judged by the source, because a test runner may add `locals()` to the code of every assert."""
    return any(syntax.last_name(each) in _SEES_ITS_FRAME for each in ast.walk(node))


def _rewritten_code(function: types.FunctionType) -> types.CodeType | None:
    code = function.__code__
    key = code, code.co_filename
    if key not in _rewritten:
        is_suitable = not code.co_flags & _SUSPENDS and RUNTIME not in code.co_freevars
        found = definitions.find(code, function.__globals__) if is_suitable else None
        try:
            new = _compile(code, found) if found and not _sees_its_frame(found.node) else None
        except statements.Unsupported:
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
