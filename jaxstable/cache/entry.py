"""A traced call, ready to run again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxstable.capture.sources import Source
from jaxstable.tracing.transform import Policy

if TYPE_CHECKING:
    from jaxstable.capture.templates import Template
    from jaxstable.guards.generate import Guard
    from jaxstable.programs.program import Program

# Unless an entry is plain, its `execute` takes fun, args, kwargs and the given objects before the program's operands.
_HEADER = 4


class Expected(NamedTuple):
    """What a new trace must repeat under JAXSTABLE_VERIFY."""

    inputs: frozenset[Source]
    top_level: bool
    summary: Hashable  # or for an entry from the disk cache, its digest


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Entry:
    """Any call that passes the guard gets from `execute` what a fresh trace would give. It never changes."""

    guard: Guard | None  # None if it serves only the call that made it
    execute: Callable  # takes what the guard passes on, and returns the call's result
    program: Program
    executor: Callable  # the program's `jax.jit`, or what the policy runs in its place
    is_plain: bool  # `execute` is the executor itself
    is_single: bool  # the program returns its only output, and no tuple
    templates: Sequence[Template]  # of each result that the policy can choose
    policy: Policy | None
    concrete_leaves: frozenset[int]  # the positions, among `kinds.leaves` of the arguments, of those not traced
    stored_bytes: int  # in the arrays that it keeps
    expected: Expected | None
    loaded_from: str | None  # its key in the disk cache, if its program came from there

    @property
    def changes_objects(self) -> bool:
        return any(template.writes for template in self.templates)


class Invocation(NamedTuple):
    """An entry, and what its `execute` takes for one call."""

    entry: Entry
    inputs: Sequence[object]

    @property
    def operands(self) -> Sequence[object]:
        """Of the program."""
        return self.inputs if self.entry.is_plain else self.inputs[_HEADER:]

    @property
    def given(self) -> tuple:
        """The caller's own objects, which the result refers to."""
        return () if self.entry.is_plain else self.inputs[_HEADER - 1]  # type: ignore[return-value]

    def with_operands(self, operands: Sequence[object]) -> Invocation:
        header = () if self.entry.is_plain else self.inputs[:_HEADER]
        return Invocation(self.entry, [*header, *operands])

    def run(self) -> object:
        return self.entry.execute(*self.inputs)
