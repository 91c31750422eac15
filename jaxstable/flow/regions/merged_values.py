"""The forms by which a merge makes numbers, rows and text from its leaves.

At the end of a function they make `Later`s instead, which the host turns into real values after each call.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxstable.capture.forms import FixedForm, Steps
from jaxstable.capture.later import Later, LaterNumber
from jaxstable.capture.values import MISSING
from jaxstable.flow import rows
from jaxstable.flow.lowering import devices
from jaxstable.flow.numbers import handover, number
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import Sort
from jaxstable.flow.numbers.number import Origin
from jaxstable.flow.paths import Outcome
from jaxstable.flow.text import TextTracer

_MAX_ROWS_AS_OUTPUTS = 8


class Audience(enum.Enum):
    """Who gets what a merge makes."""

    TRACE = enum.auto()  # more of the traced function
    OUTER_TRACE = enum.auto()  # its caller, of whose trace it is a part
    CALLER = enum.auto()  # each caller of its program


class MergedValue(FixedForm):
    """A form that makes a deferred tracer, or what the caller gets in its place, from the leaves of a merge."""

    def outline(self) -> Hashable:
        """Equal for two that make the same of the same leaves."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False, repr=False)
class MergedNumber(MergedValue):
    """Makes a number. Its lists have an item for each case. A loop sets `bounds` and `value` to what it has found."""

    label: str
    sorts: Sequence[Sort]
    seen: Sequence[dict[Outcome, Bounds]]
    bounds: list[Bounds]
    origin: Origin
    audience: Audience
    value: object = MISSING  # if Python knows it after all
    only_case: int | None = None  # the position of the one that a loop must have left

    def outline(self) -> Hashable:
        return tuple(self.sorts)

    def make(self, steps: Steps, *leaves: Any) -> object:
        if self.value is not MISSING:
            return self.value
        layout = handover.Layout(tuple(sort.cls for sort in self.sorts), tuple(self.bounds))
        if self.only_case is not None:
            return number.made_of([layout.cases(leaves)[self.only_case]._replace(when=True)], self.origin)
        if self.audience is Audience.TRACE:
            return number.made_of(layout.cases(leaves), self.origin)
        if self.audience is Audience.OUTER_TRACE or any(map(may_differ_by_device, leaves)):
            return handover.narrowed(layout.cases(leaves))
        return LaterNumber(handover.read, layout._replace(bounds=tuple(each.plain for each in self.bounds)), *leaves)


def may_differ_by_device(leaf: Any) -> bool:
    return not isinstance(leaf, Later) and devices.may_differ(leaf)


@dataclasses.dataclass(eq=False, repr=False)
class MergedStack(MergedValue):
    """All the rows of a stack, which is the only leaf."""

    audience: Audience
    is_exact: bool  # they belong to numbers, which only the host will read
    row_count: int = 0  # of those that are used

    def outline(self) -> Hashable:
        return "rows"

    def make(self, steps: Steps, *leaves: Any) -> object:
        (stack,) = leaves
        is_for_host = self.audience is Audience.CALLER and not may_differ_by_device(stack)
        if type(stack) is Later or (is_for_host and self.row_count > _MAX_ROWS_AS_OUTPUTS):
            return Later(handover.rows_of if self.is_exact else rows.unstack, stack)
        return rows.of(stack)


@dataclasses.dataclass(eq=False, repr=False)
class MergedRow(MergedValue):
    """Makes one row of a `MergedStack`."""

    position: int
    audience: Audience

    def outline(self) -> Hashable:
        return self.position

    def make(self, steps: Steps, *parts: Any) -> object:
        (found,) = parts
        if type(found) is Later:
            return Later(operator.getitem, found, self.position)
        return found[self.position] if self.audience is Audience.TRACE else found[self.position].resolve()


@dataclasses.dataclass(eq=False, repr=False)
class MergedText(MergedValue):
    """Makes a text that every path has put together in the same way."""

    build: Callable[[Sequence], str]
    preview: str
    need: Callable

    def outline(self) -> Hashable:
        return self.build

    def make(self, steps: Steps, *leaves: jax.Array) -> object:
        return TextTracer(self.build, leaves, self.preview, self.need)
