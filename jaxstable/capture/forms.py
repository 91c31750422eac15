"""The ways of making an object from its parts. None runs the object's own `__init__`."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxstable.capture import objects, rules
from jaxstable.capture.layouts import COMPOSITES, known_layout
from jaxstable.capture.objects import Contents
from jaxstable.capture.sources import (
    ATTR,
    CLOSURE,
    DEFAULTS,
    GLOBALS,
    ITEM,
    KEYWORD_DEFAULTS,
    PARTIAL_ARGS,
    PARTIAL_FUNC,
    PARTIAL_KEYWORDS,
    Step,
)
from jaxstable.compat import pytrees

Steps = tuple[Step, ...]


class MutableForm:
    """An object that is made blank and filled in afterwards, so that its parts may refer to it."""

    def blank(self) -> object:
        raise NotImplementedError

    def fill(self, steps: Steps, made: Any, *parts: object) -> None:
        raise NotImplementedError

    def filler(self, steps: Steps) -> Callable[..., None]:
        """`fill` for these steps. A form overrides it where that can be done more quickly."""
        return functools.partial(self.fill, steps)


class FixedForm:
    """An object that is made from its finished parts."""

    def make(self, steps: Steps, *parts: Any) -> object:
        raise NotImplementedError

    def maker(self, steps: Steps) -> Callable[..., object]:
        """The same for `make`."""
        return functools.partial(self.make, steps)


Form = MutableForm | FixedForm


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Instance(MutableForm):
    """A list, dict, cell or instance of a plain class."""

    cls: type

    def blank(self) -> object:
        if self.cls in (dict, list, types.CellType):
            return self.cls()
        made = known_layout(self.cls).base.__new__(self.cls)
        rules.for_class(self.cls).adopt(made)
        return made

    def fill(self, steps: Steps, made: object, *parts: object) -> None:
        objects.overwrite(made, dict(zip(steps, parts)))

    def filler(self, steps: Steps) -> Callable[..., None]:
        keys = [step.key for step in steps]
        if self.cls is list:
            return lambda made, *parts: made.extend(parts)
        if self.cls is dict:
            return lambda made, *parts: made.update(zip(keys, parts))
        if self.cls is not types.CellType and steps and all(step.how == ATTR for step in steps):
            return lambda made, *parts: objects.instance_dict(made).update(zip(keys, parts))
        return super().filler(steps)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Namespace(MutableForm):
    """A copy of some globals, alone or as a module. Its parts are only the entries that differ."""

    original: dict[str, object]
    module_name: str | None = None

    def blank(self) -> object:
        if self.module_name is None:
            return dict(self.original)
        module = types.ModuleType(self.module_name)
        vars(module).update(self.original)
        return module

    def fill(self, steps: Steps, made: object, *parts: object) -> None:
        for step, part in zip(steps, parts):
            objects.write(made, step, part)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FrozenInstance(FixedForm):
    """A tuple, frozenset or partial, or an instance of a subclass."""

    cls: Any

    def make(self, steps: Steps, *parts: object) -> object:
        by_step = dict(zip(steps, parts))
        if issubclass(self.cls, functools.partial):
            made: Any = functools.partial.__new__(self.cls, len)
            made.__setstate__((by_step[PARTIAL_FUNC], by_step[PARTIAL_ARGS], by_step[PARTIAL_KEYWORDS], None))
        else:
            items = [part for step, part in by_step.items() if step.how == ITEM]
            made = known_layout(self.cls).base.__new__(self.cls, items)
        for step, part in by_step.items():
            if step.how == ATTR:
                objects.write(made, step, part)
        return made

    def maker(self, steps: Steps) -> Callable[..., object]:
        if self.cls is tuple:
            return lambda *parts: parts
        if issubclass(self.cls, tuple) and all(step.how == ITEM for step in steps):
            return lambda *parts: tuple.__new__(self.cls, parts)
        return super().maker(steps)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Function(FixedForm):
    """A function. A part at `GLOBALS`, if there is one, takes the place of `namespace`."""

    code: types.CodeType
    namespace: dict[str, object]
    names: Mapping[str, object]
    attributes: Mapping[str, object]

    def make(self, steps: Steps, *parts: Any) -> object:
        by_step = dict(zip(steps, parts))
        namespace = by_step.pop(GLOBALS, self.namespace)
        cells = tuple(cell for step, cell in by_step.items() if step.how == CLOSURE)
        function = types.FunctionType(self.code, namespace, None, by_step.pop(DEFAULTS), cells)
        function.__kwdefaults__ = by_step.pop(KEYWORD_DEFAULTS)
        vars(function).update(self.attributes)
        for name, value in self.names.items():
            setattr(function, name, value)
        for step, part in by_step.items():
            if step.how == ATTR:
                setattr(function, step.key, part)
        return function


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Remade(FixedForm):
    """One of `layouts.COMPOSITES`, with the options of `model`."""

    cls: type
    model: object

    def make(self, steps: Steps, *parts: object) -> object:
        return self.maker(steps)(*parts)

    def maker(self, steps: Steps) -> Callable[..., object]:
        remake = COMPOSITES[self.cls].remake
        assert remake is not None
        return functools.partial(remake, self.model)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PytreeNode(FixedForm):
    """What JAX's rule for the class makes of the first part, its metadata, and the others, its children."""

    cls: type

    @functools.cached_property
    def _unflatten(self) -> pytrees.Unflatten:
        return pytrees.unflatten_of(self.cls)

    def make(self, steps: Steps, *parts: object) -> object:
        return self._unflatten(parts[0], parts[1:])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Buffer(FixedForm):
    """A new copy of a NumPy array. It has no parts."""

    saved: np.ndarray

    def make(self, steps: Steps, *parts: object) -> object:
        return self.saved.copy()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Raised(FixedForm):
    """An exception with the cause and traceback of `model`. Its parts are its `args` and attributes."""

    model: BaseException

    def make(self, steps: Steps, *parts: Any) -> object:
        attributes = {step.key: part for step, part in zip(steps, parts)}
        error = new_exception(type(self.model), attributes.pop("args"), attributes)
        error.__cause__, error.__context__ = self.model.__cause__, self.model.__context__
        error.__suppress_context__ = self.model.__suppress_context__
        return error.with_traceback(self.model.__traceback__)


def new_exception(cls: type, args: tuple, attributes: Mapping[str, Any]) -> BaseException:
    """Runs no `__init__` of the user's, whose parameters need not be the exception's `args`."""
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    error.args = args
    vars(error).update(attributes)
    if "__notes__" in attributes:
        error.__notes__ = list(attributes["__notes__"])
    return error


def form_of(value: Any) -> Form:
    """How to make another like an exception, or like an object that `can_copy`."""
    cls = type(value)
    if cls is types.FunctionType:
        names: dict[str, object] = {name: getattr(value, name) for name in functools.WRAPPER_ASSIGNMENTS}
        return Function(value.__code__, value.__globals__, names, dict(vars(value)))
    if cls in COMPOSITES:
        # Without options there is no need for the original, which may hold tracers.
        return Remade(cls, value if COMPOSITES[cls].options else None)
    if issubclass(cls, BaseException):
        return Raised(value)
    return Instance(cls) if objects.is_mutable(value) else FrozenInstance(cls)


def parts_of(value: Any) -> Contents:
    """The parts from which `form_of(value)` makes it."""
    if not issubclass(type(value), BaseException):
        return objects.contents(value)
    return {Step(ATTR, name): part for name, part in {"args": value.args, **vars(value)}.items()}
