"""Sorts the outcomes of a region into as few merges as will hold them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxstable.flow.lowering.columns import INT32, Column
from jaxstable.flow.paths import Outcome
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.mismatches import Mismatch


class Option(NamedTuple):
    """One merge, and the outputs of the program that are its leaves."""

    merge: Merge
    leaves: Sequence[jax.Array]


class Groups(NamedTuple):
    """Each outcome is in one merge. Where there are several, the program also says which one applies."""

    merges: list[Merge]
    difference: str  # what keeps apart two merges that end in the same way, if there are such

    @property
    def has_index(self) -> bool:
        return len(self.merges) > 1

    def columns(self) -> list[Column]:
        """The index if there is one, and then the leaves of each merge."""
        columns = [column for merge in self.merges for column in merge.columns()]
        if not self.has_index:
            return columns
        numbers = {outcome: np.int32(number) for number, merge in enumerate(self.merges) for outcome in merge.outcomes}
        return [Column(INT32, numbers), *columns]

    @property
    def first_leaves(self) -> slice:
        """Where the leaves of the first merge are among the columns."""
        start = 1 if self.has_index else 0
        return slice(start, start + len(self.merges[0].leaves.variations))

    def split(self, outputs: Sequence[jax.Array]) -> tuple[jax.Array | None, list[Option]]:
        """The inverse of `columns`."""
        rest = iter(outputs)
        index = next(rest) if self.has_index else None
        return index, [Option(merge, [next(rest) for _ in merge.leaves.variations]) for merge in self.merges]


def group(
    outcomes: Sequence[Outcome], merge: Callable[[Sequence[Outcome]], Merge], first: Merge | None = None
) -> Groups:
    """With `first`, the first merge starts from that one's outcomes."""
    if outcomes and first is None:
        with contextlib.suppress(Mismatch):
            return Groups([merge(outcomes)], "")
    merges = [] if first is None else [first]
    difference = ""
    for outcome in outcomes:
        for position, candidate in enumerate(merges):
            if candidate.kind != outcome.kind:
                continue
            try:
                merges[position] = merge([*candidate.outcomes, outcome])
                break
            except Mismatch as mismatch:
                difference = difference or str(mismatch)
        else:
            merges.append(merge([outcome]))
    return Groups(merges, difference)
