"""A verdict says that a call cannot be one program. On disk, it spares later processes the traces that show that."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from jaxstable.capture.snapshot import Snapshot

# Gives the verdict for the error of a trial, or None if another try might end otherwise.
VerdictOf: TypeAlias = Callable[[Exception], object]


class Foregone(Exception):
    """Takes the place of a trial that has failed in another process."""

    def __init__(self, verdict: Any, snapshot: Snapshot) -> None:
        self.verdict = verdict
        self.snapshot = snapshot
