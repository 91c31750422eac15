"""f-strings, `%`, `format` and `str`. With a traced value in it, the text is put together when the program runs."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jaxstable import origins
from jaxstable.capture import objects, rules, values
from jaxstable.capture.building import Builder
from jaxstable.capture.forms import FixedForm, Steps
from jaxstable.capture.sources import ITEM, Step
from jaxstable.capture.templates import Const, Disassembler, Leaf, New, Part, Template
from jaxstable.flow import failures, session, text
from jaxstable.flow.numbers import handover, number
from jaxstable.flow.session import NeedsHost, Refusal
from jaxstable.flow.text import TextTracer
from jaxstable.tracing import swallowed

_CONVERSIONS: dict[int, Callable[[object], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}
_CONTAINERS = (tuple, list, dict, collections.deque)
_MAX_DEPTH = 20


@dataclasses.dataclass(eq=False, repr=False)
class _Calling(FixedForm):
    """What a function gives for the parts."""

    function: Callable

    def make(self, steps: Steps, *parts: object) -> object:
        return self.function(*parts)


def _call(function: Callable, parts: Sequence[Part]) -> New:
    return New(_Calling(function), {Step(ITEM, position): part for position, part in enumerate(parts)})


def _shows_its_parts(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, _CONTAINERS):
        return objects.is_ordinary(value)
    has_own_text = any(objects.overrides(cls, name) for name in ("__repr__", "__str__", "__format__"))
    return (
        has_own_text and rules.for_class(cls) is rules.PLAIN and objects.is_ordinary(value) and objects.is_data(value)
    )


class _Freezer(Disassembler):
    """Takes values apart as they are now, down to their tracers."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Any] = []
        self.traced: list[Any] = []

    def _leaves(self, found: Sequence[object]) -> list[Part]:
        self.leaves += found
        return [Leaf(position) for position in range(len(self.leaves) - len(found), len(self.leaves))]

    def stop_at(self, value: Any, depth: int) -> Part | None:
        if not values.is_tracer(value) and not values.is_host_number(value):
            return (
                None
                if depth < _MAX_DEPTH and not values.is_constant(value) and _shows_its_parts(value)
                else Const(value)
            )
        self.traced.append(value)
        if type(value) is TextTracer:
            return _call(functools.partial(_with_list, value.build), self._leaves(value.leaves))
        if not number.is_number(value) and not values.is_host_number(value):
            return self._leaves([value])[0]
        found = number.cases_of(value) or ()
        layout = handover.Layout(tuple(case.cls for case in found), tuple(case.bounds.plain for case in found))
        whens = [case.when for case in found] if len(found) > 1 else []
        return _call(functools.partial(handover.read, layout), self._leaves([*(case.value for case in found), *whens]))


def _with_list(build: Callable, *leaves: object) -> object:
    return build(leaves)


def _with_keywords(function: Callable, args: tuple, kwargs: dict) -> object:
    return function(*args, **kwargs)


def frozen(function: Callable, args: tuple, kwargs: dict) -> tuple[Callable[[Sequence], Any], _Freezer]:
    """A function that makes this call, given values for the leaves."""
    freezer = _Freezer()
    call = _call(functools.partial(_with_keywords, function), [freezer.part(args), freezer.part(kwargs)])
    return Builder(Template(call)).build, freezer


def made_by(function: Callable, /, *args: object, **kwargs: object) -> Any:
    """The text that this call gives."""
    if not session.is_active() or all(map(values.is_constant, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    build, freezer = frozen(function, args, kwargs)
    if not freezer.traced:
        return function(*args, **kwargs)
    template = next((each for each in args[:1] if type(each) is str), None)
    preview = failures.TRACED if template is None else f"{template} with {failures.TRACED}"
    return TextTracer(build, freezer.leaves, preview, functools.partial(_need, freezer.traced))


def _need(traced: Sequence[Any]) -> NoReturn:
    arrays = [
        each
        for each in traced
        if values.is_tracer(each) and not number.is_number(each) and type(each) is not TextTracer
    ]
    if not arrays:
        traced[0].need()
    questions = swallowed.current()
    is_from_inputs = questions is not None and all([questions.note(each, is_for_text=True) for each in arrays])
    raise (Refusal if is_from_inputs else NeedsHost)(f"{origins.user_site()}: {failures.NEEDS_VALUE}")


def _formatted(value: object, conversion: int, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion in _CONVERSIONS else value, spec)


def field(value: object, conversion: int, spec: object) -> Any:
    """One `{value!r:spec}` of an f-string."""
    if type(value) is TextTracer and conversion not in _CONVERSIONS and type(spec) is str and not spec:
        return value
    return made_by(_formatted, value, conversion, spec)


def joined(*pieces: object) -> Any:
    return text.joined(pieces)


def remainder(left: Any, right: Any) -> Any:
    """`left % right`."""
    return made_by(operator.mod, left, right) if type(left) is str else left % right


def join(separator: str, items: Any) -> Any:
    """`separator.join(items)`."""
    items = list(items)
    if not any(type(each) is TextTracer for each in items):
        return separator.join(items)
    return text.joined([piece for each in items for piece in (separator, each)][1:])
