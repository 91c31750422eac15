"""The text of `explain()`."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

from jaxstable.guards.explanation import Facts, difference, hash_of

_REMEDY = (
    "Read the values that it needs outside the function, and pass them in. If that object cannot change the result, "
    "or a few values say how it does, declare so with jaxstable.key_by."
)
_EVICTED = (
    "Some of its entries have been evicted, past JAXSTABLE_MAX_PER_FUNCTION or JAXSTABLE_MAX_TOTAL, or because they "
    "kept copies of large NumPy arrays. A JAX array that is made outside the function needs no copy."
)


class HostLines:
    """The lines of one function, and of its helpers, that run on the host. Each has its reason and remedy."""

    # While a `watch` block is open, it is told of every call that takes host steps.
    listener: ClassVar[Callable[["HostLines"], None] | None] = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.reasons: dict[tuple[str, int], str] = {}  # by file and line

    def __bool__(self) -> bool:
        return bool(self.reasons)

    def add(self, filename: str, line: int, reason: str) -> None:
        self.reasons.setdefault((filename, line), reason)

    def in_order(self) -> list[tuple[str, int, str]]:
        return sorted((filename, line, reason) for (filename, line), reason in self.reasons.copy().items())

    def __str__(self) -> str:
        lines = [f"  {filename}:{line}: {reason}" for filename, line, reason in self.in_order()]
        return "\n".join([f"{self.name} runs as compiled pieces, with these lines on the host between them:", *lines])


class DiskListener(Protocol):
    """Hears what the disk cache does."""

    def note_loaded_program(self) -> None: ...
    def note_not_stored(self, function: str, problem: str) -> None: ...


class DiskEvents:
    """Holds the listener to the disk cache, which is there while a `watch` block is open."""

    listener: ClassVar[DiskListener | None] = None


class Reason(NamedTuple):
    """Why a call missed. The text is made only when someone asks for it."""

    name: str
    compiled: bool
    facts: Facts
    earlier: Sequence[Facts]  # of other calls, the latest first
    obstacle: str | None = None  # why it has no guard
    was_evicted: bool = False
    is_loaded: bool = False  # from the disk cache, with no trace
    is_executable_loaded: bool = False  # after the trace
    not_stored: str | None = None  # why the disk cache has not taken it

    def __str__(self) -> str:
        if self.is_loaded:
            return f"{self.name} was loaded from the disk cache."
        lines = []
        # With an obstacle, a retrace needs no other cause.
        if self.compiled or not self.obstacle:
            lines.append(self._cause())
        if self.was_evicted:
            lines.append(_EVICTED)
        if self.obstacle:
            lines.append(f"{self.name} is traced on every call (rung 2), because {self.obstacle}.")
            lines.append(_REMEDY)
        if self.is_executable_loaded:
            lines.append("The disk cache had its executable.")
        if self.not_stored:
            lines.append(f"It is not stored in the disk cache, because {self.not_stored}.")
        return "\n".join(lines)

    def _cause(self) -> str:
        verb = "compiled" if self.compiled else "traced"
        if not self.earlier:
            return f"{self.name} was {verb} for the first time."
        reused = "" if self.compiled else ", and its program reused"
        if self.was_evicted and any(hash_of(earlier) == hash_of(self.facts) for earlier in self.earlier):
            return f"{self.name} was {verb} again{reused}, for a call like an earlier one."
        return f"{self.name} was {verb} again{reused}: {difference(self.facts, self.earlier)}"
