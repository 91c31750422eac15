"""The corrections that control flow can ask of the driver, and what they add up to."""

import dataclasses
from types import CodeType

from jaxstable.flow.session import Construct
from jaxstable.tracing.driver import Correction


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _AtOne(Correction):
    """A correction that applies to one construct."""

    construct: Construct


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _AtSeveral(Correction):
    """A correction that applies to a set of constructs."""

    constructs: frozenset[Construct]


class KeepNumbers(_AtSeveral):
    """At just these constructs, never turn a Python number into a tracer."""


class KeepTypes(_AtSeveral):
    """At these constructs, never merge numbers or arrays of different types."""


class MergeObjects(Correction):
    """There is no host, and replay has failed. So merge even objects that equal only themselves, and watch them.

    Weakly typed arrays of ints then merge with floats too.
    """


class KeepObjects(_AtOne):
    """At this construct, never merge two objects into one."""


class ReplayArms(_AtOne):
    """Never merge the arms of this branch."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IsolateCalls(Correction):
    """Join the paths of each call on these lines where it returns."""

    lines: frozenset[str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RollLoop(_AtOne):
    """Make this loop a `while_loop` from its first iteration. Without `is_on`, never try that again."""

    is_on: bool


class RollEarly(_AtOne):
    """This `while` has turned out to be long, so roll it after its first iteration."""


class UnrollLoops(_AtSeveral):
    """Never roll these loops just because they are long."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RewriteHanded(Correction):
    """Rewrite the function with this code where the call on this line hands it to a library."""

    line: str
    code: CodeType


@dataclasses.dataclass
class Precautions:
    """What failed attempts have shown. Only `apply` changes it, between attempts."""

    keeps_numbers: frozenset[Construct] = frozenset()
    keeps_types: frozenset[Construct] = frozenset()
    merges_objects: bool = False
    keeps_objects: set[Construct] = dataclasses.field(default_factory=set)
    replayed: dict[Construct, str] = dataclasses.field(default_factory=dict)  # with the reason
    isolated_calls: set[str] = dataclasses.field(default_factory=set)
    rolled: dict[Construct, bool] = dataclasses.field(default_factory=dict)
    long: frozenset[Construct] = frozenset()
    unrolled: frozenset[Construct] = frozenset()
    handed: dict[str, set[CodeType]] = dataclasses.field(default_factory=dict)  # by line
    is_nested: bool = False  # and so shares `handed` with the attempts around it

    @property
    def is_first_attempt(self) -> bool:
        return self == Precautions(handed=self.handed if self.is_nested else {}, is_nested=self.is_nested)

    def apply(self, correction: Correction) -> None:
        match correction:
            case KeepNumbers():
                self.keeps_numbers = correction.constructs
            case KeepTypes():
                self.keeps_types |= correction.constructs
            case MergeObjects():
                self.merges_objects = True
            case RollEarly():
                self.long |= {correction.construct}
            case UnrollLoops():
                self.unrolled |= correction.constructs
            case RewriteHanded():
                self.handed.setdefault(correction.line, set()).add(correction.code)
            case KeepObjects():
                self.keeps_objects.add(correction.construct)
            case ReplayArms():
                self.replayed[correction.construct] = correction.reason
            case IsolateCalls():
                self.isolated_calls |= correction.lines
            case RollLoop():
                self.rolled[correction.construct] = correction.is_on
            case _:
                raise AssertionError(f"{correction} is no correction of control flow")
