"""What code does with a value, as `bytecode` reports it and the walk follows it."""

import enum
from typing import NamedTuple

from jaxstable.capture.sources import ATTR, ITEM, Step


class Use(enum.Enum):
    """One thing that is done with a value itself."""

    WHOLE = enum.auto()  # anything may be done with it
    CALLED = enum.auto()
    OPERAND = enum.auto()  # of arithmetic or of an ordering
    WRITTEN = enum.auto()  # replaced, without the old value going anywhere
    COUNTED = enum.auto()  # the old value plus a literal int is written back, and goes nowhere else
    ASSIGNED = enum.auto()  # something other than that is written
    TESTED = enum.auto()  # for being None, or for being there at all

    __hash__ = object.__hash__  # Enum's own is written in Python


_NOT_LOOKING_INSIDE = frozenset({Use.WRITTEN, Use.COUNTED, Use.ASSIGNED, Use.TESTED})


# The part of `self` that stands for `super()`. Its own parts are what is read from that.
SUPER = Step("super", None)
EACH = Step("each", None)  # whatever a `for` loop gets from it
RETURNED = Step("returned", None)  # of a method called `setdefault`: what any call of it gives


class DottedName(NamedTuple):
    """A global or free variable, and the attributes after it."""

    is_global: bool
    parts: tuple[str, ...]


class Usage:
    """Everything that code does with one value. It may list more than really happens, and never less."""

    __slots__ = ("aliases", "in_place", "is_part", "name", "parts", "passed_to", "uses")

    def __init__(self, *uses: Use, name: DottedName | None = None) -> None:
        self.uses = set(uses)
        self.name = name
        self.is_part = False  # of another value, and no variable
        self.in_place = False  # on the left of `+=` or the like
        self.parts: dict[Step, Usage] = {}  # attributes and subscripts. A computed subscript is `ALL_ITEMS`
        self.aliases: list[Usage] = []  # local variables that it is assigned to
        self.passed_to: list[tuple[DottedName, int | str]] = []  # callee, and position or keyword

    def part(self, step: Step) -> "Usage":
        if step not in self.parts:
            name = None
            if self.name is not None and step.how == ATTR:
                name = DottedName(self.name.is_global, (*self.name.parts, step.key))
            self.parts[step] = Usage(name=name)
            self.parts[step].is_part = True
            if step == Step(ATTR, "setdefault"):
                self.parts[step].part(RETURNED)
        return self.parts[step]

    @property
    def reading_uses(self) -> set[Use]:
        """What is done with the value itself, apart from replacing it or testing for it."""
        return self.uses - _NOT_LOOKING_INSIDE

    @property
    def is_read(self) -> bool:
        return bool(self.parts or self.aliases or self.passed_to or self.reading_uses or Use.TESTED in self.uses)

    @property
    def is_written(self) -> bool:
        return Use.WRITTEN in self.uses


WHOLE = Usage(Use.WHOLE)
CALLED = Usage(Use.CALLED)


def each_called(count: int) -> Usage:
    """For a tuple of this many functions."""
    usage = Usage()
    usage.parts = {Step(ITEM, position): CALLED for position in range(count)}
    return usage
