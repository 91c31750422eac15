"""Runs one wrapper's function, and the user's functions that it calls, in the host's form."""

import dataclasses
import functools
import re
import types
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import jax

from jaxstable import origins
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.reasons import Reason
from jaxstable.capture import objects, values
from jaxstable.capture.building import picker
from jaxstable.capture.calls import Call, Keywords
from jaxstable.capture.values import read_scalar
from jaxstable.compat.classes import ArrayImpl
from jaxstable.flow.host import excerpts, form
from jaxstable.flow.host.pieces import Blame, PieceRunner, PieceTransform
from jaxstable.flow.host.sites import PieceSite
from jaxstable.flow.host.steps import HOST
from jaxstable.flow.runtime.calls import TAKE_A_FUNCTION
from jaxstable.flow.transform import Flow
from jaxstable.tracing import shardings
from jaxstable.tracing.transform import Shardings

_ITEM = ArrayImpl.item  # type: ignore[attr-defined]
_MAX_FORMS = 4096
_WHY_NO_FORM = "Only a function whose source is in a file, and that is not async and does not call locals(), is split."


def _quick(convert: type) -> Callable:
    def converted(*args: Any, **kwargs: object) -> object:
        if len(args) == 1 and type(args[0]) is ArrayImpl and not args[0].aval.shape and not kwargs:
            return convert(read_scalar(args[0]))
        return convert(*args, **kwargs)

    return converted


def _quick_item(array: ArrayImpl, *args: object) -> object:
    return array.item(*args) if args or array.aval.shape else read_scalar(array)  # type: ignore[attr-defined]


_QUICK = {cls: _quick(cls) for cls in (float, int, bool)}


@dataclasses.dataclass(slots=True, eq=False)
class _Form:
    """How to make the host's form of any function that has one code object."""

    code: CodeType
    own_cells: tuple
    arrange: Callable[[tuple], tuple]  # its closure, from those cells and the function's
    original: CodeType  # held, so that its id is not reused
    plain: Callable | None = None  # the form itself, for functions that have no closure and no defaults
    namespace: dict | None = None  # the globals of `plain`


class Host:
    """All that one wrapper has learned about the code that it runs on the host. The form's code calls its methods."""

    iterate = staticmethod(iter)

    def __init__(self, function: FunctionCache, wrapper: Flow) -> None:
        self.wrapper = wrapper
        self.transform = PieceTransform(wrapper.flow_options)
        self._function = function
        self._forms: dict[int, _Form | CodeType] = {}  # by the id of the code, which itself stands for no form
        self._runners: list[PieceRunner] = []

    def run(self, fun: Callable, args: tuple, kwargs: Keywords) -> Any:
        wrapper = self.wrapper
        if wrapper.in_shardings is None and wrapper.out_shardings is None:
            return self.callee(fun)(*args, **kwargs)
        result = self.callee(fun)(*self._placed_arguments(Call(fun, args, kwargs)), **kwargs)
        return shardings.map_leaves(_placed, wrapper.out_shardings, result, "out_shardings")

    def route_for_one_array(self, fun: Callable, otherwise: Callable) -> Callable:
        """A quicker route for a call with one array, which leaves other calls to `otherwise`. Only a mesh has one."""
        return otherwise

    def _placed_arguments(self, call: Call) -> list[object]:
        args, static = list(call.args), self.wrapper.static.keys_in(call)
        positions = [position for position in range(len(args)) if position not in static]
        for n, prefix in shardings.of_arguments(self.wrapper, [args[position] for position in positions]).items():
            args[positions[n]] = shardings.map_leaves(_placed, prefix, args[positions[n]], "in_shardings")
        return args

    # For the form's code

    def truth(self, value: Any) -> bool:
        if type(value) is ArrayImpl and not value.aval.shape:
            return bool(read_scalar(value))
        return bool(value)

    def callee(self, function: Any) -> Any:
        """What to call in place of `function`. It adds no frame, as a warning or a log record names its caller's."""
        cls = type(function)
        if cls is BuiltinFunctionType:
            return function
        if cls is FunctionType:
            found = self._forms.get(id(function.__code__)) or self._first_sight(function)
            if type(found) is not _Form:
                return self.without_form(function)
            if (namespace := function.__globals__) is found.namespace and not function.__defaults__:
                return found.plain
            closure = found.arrange(found.own_cells + (function.__closure__ or ()))
            converted = FunctionType(found.code, namespace, None, function.__defaults__, closure)
            if function.__kwdefaults__:
                converted.__kwdefaults__ = function.__kwdefaults__
            return converted
        if cls is type:
            return _QUICK.get(function, function)
        if cls is MethodType:
            if function.__func__ is _ITEM and type(function.__self__) is ArrayImpl:
                return MethodType(_quick_item, function.__self__)
            return MethodType(self.callee(function.__func__), function.__self__)
        if cls is functools.partial:
            return functools.partial(self.callee(function.func), *function.args, **function.keywords)
        method = objects.class_attribute(cls, "__call__")
        is_users = type(method) is FunctionType and not origins.is_library_function(method)
        return MethodType(self.callee(method), function) if is_users else self.without_form(function)

    def without_form(self, function: Callable) -> Callable:
        """For a library's function, and one whose source is not to be had."""
        return functools.partial(self._with_form, function) if id(function) in TAKE_A_FUNCTION else function

    def _with_form(self, transform: Callable, /, *args: object, **kwargs: object) -> object:
        if args and callable(args[0]):
            args = self.callee(args[0]), *args[1:]
        return transform(*args, **kwargs)

    def _first_sight(self, function: FunctionType) -> _Form | CodeType:
        code = function.__code__
        is_users = not origins.is_library_function(function)
        found = form.of(function, self.transform.is_mapped) if is_users else None
        if len(self._forms) > _MAX_FORMS:
            self._forms.clear()
        if found is None:
            if is_users and HOST not in code.co_freevars:
                reason = f"`{code.co_name}` runs eagerly. {_WHY_NO_FORM}"
                self.note(reason, origins.Site(code.co_filename, code.co_firstlineno, code.co_name))
            return self._forms.setdefault(id(code), code)
        sites: list[Callable | None] = []
        for position, start in enumerate(found.starts):
            sites.append(PieceSite(self, found, start, functools.partial(sites.__setitem__, position)).run)
        names = [HOST, form.SITES, *code.co_freevars]
        arrange = picker([names.index(name) for name in found.code.co_freevars])
        own_cells = types.CellType(self), types.CellType(sites)
        made = _Form(found.code, own_cells, arrange, code)
        if not code.co_freevars and not code.co_kwonlyargcount:
            made.namespace = function.__globals__
            made.plain = FunctionType(found.code, made.namespace, None, None, arrange(own_cells))
        return self._forms.setdefault(id(code), made)

    # For the sites

    def new_runner(self, code: CodeType, blame: Blame | None) -> PieceRunner:
        runner = PieceRunner(code, self.transform, self._note_miss, blame)
        self._runners.append(runner)
        return runner

    def _note_miss(self, reason: Reason) -> None:
        if not reason.is_loaded:
            self._function.counts.note_piece(reason.compiled)
        facts = {key: fact._replace(label=excerpts.without_our_names(fact.label)) for key, fact in reason.facts.items()}
        self._function.reason = reason._replace(name=f"A piece of {reason.name}", facts=facts, obstacle=None)

    def note(self, reason: str, site: origins.Site) -> None:
        """A reason that starts with a file and a line is about that one."""
        own = re.fullmatch(r"(.+?):(\d+): (.*)", reason)
        if own is None:
            self._function.host_lines.add(site.filename, site.line, reason)
        else:
            self._function.host_lines.add(own[1], int(own[2]), own[3])

    def clear(self) -> None:
        for runner in self._runners:
            runner.function.clear()


def _placed(leaf: object, sharding: Shardings) -> object:
    return leaf if sharding is None or not values.is_jax_value(leaf) else jax.device_put(leaf, sharding)
