"""A bound on the work of tracing one call.

Work is counted in equations, and never in seconds, so that every machine and every process makes the same choice. Only
work that the source multiplies counts: a model that is simply large may take as long as it does under `jax.jit`.
"""

import collections

from jaxstable.flow.session import Construct, NeedsHost

_EQUATIONS = 16_000  # which take about three seconds
_COST_OF_A_PATH = 12  # besides its equations
_FREE_VISITS = 64  # to each construct, such as once for each layer of a model
_USUAL_MAX_PATHS = 64
_MAX_ITERATIONS_IN_A_PIECE = 32  # more are quicker to run one by one than to compile unrolled


class Budget:
    """Shared by all attempts of one miss. A larger `max_paths` raises it in proportion."""

    def __init__(self, max_paths: int) -> None:
        self._left = self._whole = _EQUATIONS * max(1, max_paths / _USUAL_MAX_PATHS)
        self._visits: collections.Counter[str] = collections.Counter()  # in this attempt, by line
        self._spent: collections.Counter[str] = collections.Counter()

    def start_attempt(self) -> None:
        self._visits.clear()

    def renew(self) -> None:
        """For other concrete values, with which the work may be far less. Each time it is worth half as much."""
        self._left = max(self._left, self._spent.total() / 2)
        self._spent.clear()

    def refill(self) -> None:
        """After an attempt that succeeded, and may have to be made again."""
        self._left = self._whole

    def charge_path(self, construct: Construct, equations: int) -> None:
        self._charge(construct, _COST_OF_A_PATH, equations)

    def charge_iteration(self, construct: Construct, equations: int) -> None:
        self._charge(construct, 0, equations)

    def _charge(self, construct: Construct, cost: int, equations: int) -> None:
        self._visits[construct.where] += 1
        if self._visits[construct.where] > _FREE_VISITS:
            cost += equations
        self._spent[construct.where] += cost
        self._left -= cost
        if self._left < 0:
            ((where, _),) = self._spent.most_common(1)
            raise NeedsHost(
                f"{where}: tracing has passed its budget, as this line was traced again and again. Keep the shapes "
                "and types of a loop's variables fixed, fill a preallocated array in place of a list, or raise "
                "max_paths."
            )


def limit_piece(construct: Construct, iterations: int) -> None:
    if iterations > _MAX_ITERATIONS_IN_A_PIECE:
        raise NeedsHost(f"{construct.where}: this loop is too long to unroll. Use lax.scan or stable_scan.")
