"""Records what a path has made, before its writes are undone and the next path runs."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, MappingView
from typing import Any

import jax

from jaxstable import origins
from jaxstable.capture import forms, objects, values
from jaxstable.capture.templates import Const, Disassembler, New, Part, Parts
from jaxstable.compat import traces
from jaxstable.compat.classes import DeferredTracer, TraceState
from jaxstable.flow.session import Refusal

_MAX_DEPTH = 100
_HIDDEN = (Iterator, MappingView, bytearray, BaseExceptionGroup)


@dataclasses.dataclass(slots=True, eq=False)
class Sketch(New):
    """The template of an object that a path created, which also remembers that object."""

    original: object = None


def is_structure(value: object) -> bool:
    """Whether it can be merged with others of its class, part by part."""
    cls = type(value)
    if issubclass(cls, BaseException):
        return not issubclass(cls, BaseExceptionGroup)
    if cls in (tuple, list, dict):
        return True
    return cls is not TraceState and not values.is_constant(value) and objects.is_ordinary(value)


def original_of(part: Part) -> Any:
    """The object that a part of a sketch describes."""
    assert isinstance(part, Sketch | Const)
    return part.original if isinstance(part, Sketch) else part.value


def as_constants(contents: objects.Contents) -> Parts:
    return {step: Const(value) for step, value in contents.items()}


def parts_of(part: Part) -> Parts:
    """Those of a new object as its path left them, and those of any other as they are now."""
    return part.parts if isinstance(part, Sketch) else as_constants(forms.parts_of(original_of(part)))


def plain_tracers(value: Any) -> list[jax.Array]:
    """Those that a deferred tracer is made of, or any other itself."""
    if issubclass(type(value), DeferredTracer):
        return [each for part in value.tracers() for each in plain_tracers(part)]
    return [value] if values.is_tracer(value) else []


class Sketcher(Disassembler):
    """Takes apart the objects that are new. Those whose ids are `known` existed before, and stand for themselves."""

    def __init__(self, known: Collection[int]) -> None:
        super().__init__()
        self.convert: Callable[[Any], Any] = lambda value: value  # each deferred tracer that it comes upon
        self._known = known
        self.tracers: list[jax.Array] = []
        self.hidden_type: str | None = None

    def stop_at(self, value: object, depth: int) -> Part | None:
        if values.is_tracer(value):
            value = traces.without_finished_derivatives(value)  # it may have been stored from inside a `grad`
            value = self.convert(value) if issubclass(type(value), DeferredTracer) else value
            self.tracers += plain_tracers(value)
            return Const(value)
        if id(value) in self._known:
            return Const(value)
        if not is_structure(value):
            if issubclass(type(value), _HIDDEN) and not values.is_inert(value):
                self.hidden_type = type(value).__name__
            return Const(value)
        if depth > _MAX_DEPTH:
            raise Refusal(f"{origins.user_site()}: a branch builds an object nested more than {_MAX_DEPTH} deep.")
        return None

    def new_like(self, value: object) -> Sketch:
        return Sketch(forms.form_of(value), original=value)
