"""Bounds for the ints that a loop carries. Each round of tracing assumes some, and shows whether they hold."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxstable.flow.numbers import bounds
from jaxstable.flow.numbers.bounds import INT64, ZERO, Bounds, Drift
from jaxstable.flow.paths import Outcome
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.merged_values import MergedNumber

# A loop of unknown length is taken to end within this many iterations, for which eager JAX would need hours.
MAX_ITERATIONS = 2**29
_STEP_OF_A_COUNTER = Bounds(-1024, 1024)
_LARGEST_RESET = 2**48  # past which a variable is likely to grow without bound
_MAX_REVISIONS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Assumption:
    """Each iteration adds `step` to the variable, or sets it to something within `resets`."""

    step: Bounds = ZERO
    resets: Bounds | None = None
    revisions: int = 0

    def range_from(self, initial: Sequence[Bounds], iterations: int) -> Bounds:
        start = bounds.union([*initial, *([self.resets] if self.resets else [])] or [ZERO])
        return bounds.add(start, bounds.multiply(self.step, Bounds(0, iterations))).clipped(INT64)


_ANY_INT = Assumption(resets=INT64, revisions=_MAX_REVISIONS)


def _first_guess(initial: Sequence[Bounds], later: Sequence[Bounds]) -> Assumption:
    if not initial or not later:
        return Assumption(resets=bounds.union(later).plain if later else None)
    (before,), after = initial, bounds.union(later)
    step = bounds.union([ZERO, Bounds.of(after.low - before.low), Bounds.of(after.high - before.high)])
    return Assumption(step) if step.is_within(_STEP_OF_A_COUNTER) else Assumption(resets=after.plain)


class Counters:
    """Assumes and checks the bounds of the ints that one loop carries.

    `before` is its state before the first iteration, and `seeds` are the outcomes that are no iteration's.
    """

    def __init__(self, iterations: int | None, before: Outcome, guesses: Mapping[str, Assumption]) -> None:
        self.by_label = dict(guesses)
        self._iterations = MAX_ITERATIONS if iterations is None else iterations
        self._before = before
        self._assumed: list[Assumption] = []  # in the latest round, for each int of its carry
        self._ranges: dict[object, Bounds] = {}  # of each variable, as seen from outside the loop

    def _ints(self, carry: Merge, seeds: Collection[Outcome]) -> Iterator[tuple[MergedNumber, int, list, list]]:
        for form, _ in carry.leaves.numbers:
            for position, (sort, seen) in enumerate(zip(form.sorts, form.seen)):
                form.bounds[position] = Bounds.of_dtype(sort.dtype)
                if sort.cls is int:
                    initial = [seen[self._before]] if self._before in seen else []
                    yield form, position, initial, [each for outcome, each in seen.items() if outcome not in seeds]

    def assume(self, carry: Merge, seeds: Collection[Outcome]) -> None:
        """Set the bounds with which the next round starts."""
        self._assumed = []
        for form, position, initial, later in self._ints(carry, seeds):
            known = self.by_label.setdefault(form.label, _first_guess(initial, later))
            self._assumed.append(assumption := dataclasses.replace(known))  # which also names this variable
            whole = assumption.range_from(initial, self._iterations)
            form.bounds[position] = whole._replace(drift=Drift(assumption, ZERO))

    def hold_in(self, carry: Merge, seeds: Collection[Outcome]) -> bool:
        """For a carry that is like the one with which the round started. Those that do not hold are revised."""
        all_hold = True
        for assumption, (form, _, initial, later) in zip(self._assumed, self._ints(carry, seeds), strict=True):
            whole = assumption.range_from(initial, self._iterations)
            drift = bounds.union([whole._replace(drift=Drift(assumption, ZERO)), *later]).drift
            assert drift is not None
            start = assumption.range_from(initial, 0)
            is_counter = drift.step.is_within(assumption.step) and (not drift.reset or drift.reset.is_within(start))
            self._ranges[assumption] = whole if is_counter else whole.plain
            if not is_counter and not all(each.is_within(whole) for each in later):
                self.by_label[form.label] = _revised(assumption, drift)
                all_hold = False
        return all_hold

    def conclude(self, merges: Sequence[Merge]) -> None:
        """Set the bounds that hold after the loop."""
        for merge in merges:
            for form, _ in merge.leaves.numbers:
                form.bounds = [bounds.union(map(self._from_outside, seen.values())) for seen in form.seen]

    def _from_outside(self, known: Bounds) -> Bounds:
        if known.drift is None or known.drift.variable not in self._ranges:
            return known
        variable, step, reset = known.drift
        return bounds.union([bounds.add(self._ranges[variable], step), *([reset] if reset else [])]).clipped(known)


def _revised(assumption: Assumption, found: Drift) -> Assumption:
    if assumption.revisions >= _MAX_REVISIONS or (found.reset and found.reset.magnitude > _LARGEST_RESET):
        return _ANY_INT
    resets = [each for each in (assumption.resets, found.reset) if each]
    return Assumption(found.step, bounds.union(resets) if resets else None, assumption.revisions + 1)
