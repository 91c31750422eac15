"""A bound on the work of tracing one call.

Work is counted in equations, and never in seconds, so that every machine and every process makes the same choice. Only
work that the source multiplies counts: a model that is simply large may take as long as it does under `jax.jit`.
"""

import collections

from jaxstable.flow.session import Construct, NeedsHost

_EQUATIONS = 32_000  # which take a few seconds
_COST_OF_A_PATH = 4  # besides its equations
_COST_OF_A_JOIN = 8
_COST_OF_A_LEVEL = 8  # of nesting, as each region around a join has to look at its equations again
_VALUES_PER_EQUATION = 2  # to watch for a path's writes
_FREE_VISITS = 128  # to each construct, such as once for each layer of a model
_USUAL_MAX_PATHS = 64
_SHARE_OF_A_PIECE = 1 / 16  # as one function has many, and each can be cut further
_MAX_ITERATIONS_IN_A_PIECE = 32  # more are quicker to run one by one than to compile unrolled


class Budget:
    """Shared by all attempts of one miss. A larger `max_paths` raises it in proportion."""

    def __init__(self, max_paths: int, is_piece: bool = False) -> None:
        share = _SHARE_OF_A_PIECE if is_piece else 1
        self._left = self._whole = _EQUATIONS * share * max(1, max_paths / _USUAL_MAX_PATHS)
        self._visits: collections.Counter[str] = collections.Counter()  # in this attempt, by line
        self._spent: collections.Counter[str] = collections.Counter()

    def start_attempt(self) -> None:
        self._visits.clear()

    def renew(self) -> None:
        """For other concrete values, with which the work may be far less. Each time it is worth half as much."""
        self._left = max(self._left, self._spent.total() / 2)
        self._spent.clear()

    def refill(self) -> None:
        """After an attempt that succeeded and may have to be made again, or before one that goes another way."""
        self._left = self._whole

    def charge_path(self, construct: Construct, equations: int, values_in_reach: int) -> None:
        self._charge(construct, _COST_OF_A_PATH, equations + values_in_reach // _VALUES_PER_EQUATION)

    def charge_join(self, construct: Construct, depth: int) -> None:
        self._charge(construct, _COST_OF_A_JOIN + _COST_OF_A_LEVEL * depth, 0)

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
