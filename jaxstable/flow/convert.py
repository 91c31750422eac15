"""Gives the rewritten form of a callable, on the same closure and globals, or else the callable itself."""

import ast
import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from jaxstable import origins
from jaxstable.capture import objects
from jaxstable.flow import rewrite, source
from jaxstable.flow.expressions import parameters
from jaxstable.flow.session import RUNTIME

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_ITS_FRAME = frozenset({"locals", "eval", "exec", "_getframe", "currentframe"})
_MAX_REMEMBERED = 4096
_rewritten: dict[tuple[types.CodeType, str], types.CodeType | None] = {}


def _compile(code: types.CodeType, found: source.Found) -> types.CodeType:
    """Compile the new definition inside a function and a class like those around the old one."""
    name = f"{RUNTIME}function"
    inner: Any = rewrite.Rewriter(copy.deepcopy(found.node), code.co_filename).function(name)
    free = [RUNTIME, *code.co_freevars]
    body: list[ast.stmt] = [inner]
    if found.class_name:
        holder: Any = ast.parse("class _: pass").body[0]
        holder.name, holder.body = found.class_name, body
        body = [ast.Global([found.class_name])] * (found.class_name not in free) + [holder]  # type: ignore[assignment]
    module = ast.fix_missing_locations(ast.Module([rewrite.definition("_", parameters(*free), body)], []))
    compiled = source.compile_quietly(module, code.co_filename, source.future_flags(code))
    new = _renamed(next(each for each in source.nested_code(compiled) if each.co_name == name), code)
    found.source.trusted.update(each for each in source.nested_code(new) if RUNTIME not in each.co_freevars)
    return new


def _renamed(code: types.CodeType, original: types.CodeType) -> types.CodeType:
    """Tracebacks should show the user's function, and nested functions should keep their own names."""
    consts = tuple(_renamed(each, original) if inspect.iscode(each) else each for each in code.co_consts)
    if code.co_name.startswith(RUNTIME):
        return code.replace(co_consts=consts, co_name=original.co_name, co_qualname=original.co_qualname)
    own_name = code.co_qualname.rpartition(RUNTIME)[2].partition(".")[2]
    return code.replace(co_consts=consts, co_qualname=f"{original.co_qualname}.{own_name}")


def _sees_its_frame(node: ast.AST) -> bool:
    """Judged by the source, because pytest adds `locals()` to the code of every assert."""
    return any(getattr(each, "id", getattr(each, "attr", None)) in _SEES_ITS_FRAME for each in ast.walk(node))


def _rewritten_code(function: Any) -> types.CodeType | None:
    code = function.__code__
    key = code, code.co_filename
    if key not in _rewritten:
        is_suitable = not code.co_flags & _SUSPENDS and RUNTIME not in code.co_freevars
        found = source.find(code, function.__globals__) if is_suitable else None
        try:
            new = _compile(code, found) if found and not _sees_its_frame(found.node) else None
        except rewrite.Unsupported:
            new = None
        if len(_rewritten) > _MAX_REMEMBERED:
            _rewritten.clear()
        _rewritten[key] = new if new and set(new.co_freevars) <= {RUNTIME, *code.co_freevars} else None
    return _rewritten.get(key)


def _construct(cls: type, initialize: Callable, /, *args: Any, **kwargs: Any) -> Any:
    instance: Any = object.__new__(cls)
    initialize(instance, *args, **kwargs)
    return instance


def convert(fun: Any, runtime: types.ModuleType) -> Callable:
    cls = type(fun)
    if cls is types.FunctionType:
        code = None if origins.is_library_function(fun) else _rewritten_code(fun)
        if code is None:
            return fun
        cells = {**dict(zip(fun.__code__.co_freevars, fun.__closure__ or ())), RUNTIME: types.CellType(runtime)}
        new = types.FunctionType(
            code, fun.__globals__, fun.__name__, fun.__defaults__, tuple(cells[n] for n in code.co_freevars)
        )
        new.__kwdefaults__ = fun.__kwdefaults__
        return new
    if cls is types.MethodType:
        return types.MethodType(convert(fun.__func__, runtime), fun.__self__)
    if (issubclass(cls, functools.partial) and "__call__" not in vars(cls)) or cls is functools.partial:
        return functools.partial(convert(fun.func, runtime), *fun.args, **fun.keywords)
    if cls.__module__.startswith("equinox.") and cls.__name__ == "BoundMethod":
        return types.MethodType(convert(fun.__func__, runtime), fun.__self__)
    if cls is type and fun.__new__ is object.__new__:
        method = objects.class_attribute(fun, "__init__")
        if type(method) is types.FunctionType and (converted := convert(method, runtime)) is not method:
            return functools.partial(_construct, fun, converted)
    method = objects.class_attribute(cls, "__call__")
    if type(method) is types.FunctionType and (converted := convert(method, runtime)) is not method:
        return types.MethodType(converted, fun)
    return fun
