"""The corrections that control flow can ask of the driver, and what they add up to."""

import dataclasses

from jaxstable.flow.session import Construct
from jaxstable.tracing.driver import Correction


@dataclasses.dataclass(frozen=True)
class KeepNumbers(Correction):
    """At just these constructs, never turn a Python number into a tracer."""

    constructs: frozenset[Construct]


@dataclasses.dataclass(frozen=True)
class KeepObjects(Correction):
    """At this construct, never merge two objects into one."""

    construct: Construct


@dataclasses.dataclass(frozen=True)
class ReplayArms(Correction):
    """Never merge the arms of this branch."""

    construct: Construct


@dataclasses.dataclass(frozen=True)
class IsolateCalls(Correction):
    """Join the paths of each call on these lines where it returns."""

    lines: frozenset[str]


@dataclasses.dataclass(frozen=True)
class RollLoop(Correction):
    """Make this loop a `while_loop` from its first iteration. Without `is_on`, never try that again."""

    construct: Construct
    is_on: bool


@dataclasses.dataclass
class Precautions:
    """What failed attempts have shown. Only `apply` changes it, between attempts."""

    keeps_numbers: frozenset[Construct] = frozenset()
    keeps_objects: set[Construct] = dataclasses.field(default_factory=set)
    replayed: dict[Construct, str] = dataclasses.field(default_factory=dict)  # with the reason
    isolated_calls: set[str] = dataclasses.field(default_factory=set)
    rolled: dict[Construct, bool] = dataclasses.field(default_factory=dict)

    @property
    def is_first_attempt(self) -> bool:
        return self == Precautions()

    def apply(self, correction: Correction) -> None:
        match correction:
            case KeepNumbers():
                self.keeps_numbers = correction.constructs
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
