"""The one loop that traces a function again. An attempt ends in a result, an error, or a correction."""

import dataclasses
from typing import Protocol, TypeVar

from jaxstable import origins
from jaxstable.errors import ControlFlowError

# Every kind of correction runs out by itself, so this is reached only where they multiply.
MAX_TRACES = 1024
_REASONS_SHOWN = 3

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Correction:
    """What the next attempt must do differently. Each subclass is one kind of change, and is plain data."""

    reason: str  # why the last attempt would not do, as a clause in the user's own names


class Strategy(Protocol[Result_co]):
    """Makes attempts, and keeps the choices that corrections change. It never starts an attempt by itself."""

    def attempt(self) -> Result_co | Correction:
        """Run the user's function under a trace. Raises the error for the user if nothing is left to try."""

    def apply(self, correction: Correction) -> None: ...


def drive(strategy: Strategy[Result]) -> Result:
    corrections: list[Correction] = []
    for _ in range(MAX_TRACES):
        outcome = strategy.attempt()
        if not isinstance(outcome, Correction):
            return outcome
        corrections.append(outcome)
        strategy.apply(outcome)
    reasons = list(dict.fromkeys(correction.reason for correction in reversed(corrections)))
    raise ControlFlowError(
        f"{origins.user_site()}: this call has been traced {MAX_TRACES} times, and no trace was right. The latest "
        f"reasons: {'; '.join(reasons[:_REASONS_SHOWN])}. Split the function, or list in static_argnums the arguments "
        "whose values Python needs."
    )
