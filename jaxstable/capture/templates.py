"""Templates: how to build objects from flat leaves, as data.

One kind serves the copy of a call that is traced, the result of a program, the merged arms of a branch, and the writes
of each. `building.Builder` runs them.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from jaxstable.capture import forms
from jaxstable.capture.objects import Contents
from jaxstable.capture.sources import Step


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Const:
    """This very object, in every build."""

    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Leaf:
    """One of the flat leaves: a tracer, or an output of a program."""

    position: int


@dataclasses.dataclass(frozen=True, slots=True)
class Given:
    """One of the objects that the caller passes to a build beside the leaves, such as its own model."""

    position: int


@dataclasses.dataclass(slots=True, eq=False)
class New:
    """An object that each build makes once, however many parts refer to it. A cycle must pass through a mutable one."""

    form: forms.Form
    parts: "Parts" = dataclasses.field(default_factory=dict)


Part: TypeAlias = Const | Leaf | Given | New
Parts: TypeAlias = dict[Step, Part]


class Write(NamedTuple):
    """A change to an object that exists already. Each of `steps` gets its part, or is deleted if it has none."""

    target: Const | Given
    steps: tuple[Step, ...] | None  # None: the parts become its whole contents
    parts: Parts


class Append(NamedTuple):
    """New items for a list or deque that exists already, however long it is by now."""

    target: Const | Given
    parts: Parts


class Template(NamedTuple):
    """A build makes the writes, in order, and then the result."""

    result: Part
    writes: Sequence[Write | Append] = ()

    def all_parts(self) -> Iterator[Part]:
        pending = [self.result, *(part for write in self.writes for part in write.parts.values())]
        seen: set[Part] = set()
        while pending:
            yield (part := pending.pop())
            if isinstance(part, New) and part not in seen:
                seen.add(part)
                pending += part.parts.values()


class Disassembler:
    """Turns live objects into parts of a template, keeping what they share. A subclass says where to stop."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, Part]] = {}  # holding each object keeps its id from being reused

    def stop_at(self, value: object, depth: int) -> Part | None:
        """The part that stands for the whole of this value, or None to take it apart."""
        raise NotImplementedError

    def new_like(self, value: object) -> New:
        return New(forms.form_of(value))

    def part(self, value: object, depth: int = 0) -> Part:
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        whole = self.stop_at(value, depth)
        if whole is not None:
            self._seen[id(value)] = value, whole
            return whole
        new = self.new_like(value)
        self._seen[id(value)] = value, new  # before its parts, which may lead back to it
        new.parts = self.parts(forms.parts_of(value), depth + 1)
        return new

    def parts(self, contents: Contents, depth: int = 0) -> Parts:
        return {step: self.part(value, depth) for step, value in contents.items()}
