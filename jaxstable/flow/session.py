"""The state of one attempt to trace a function with Python control flow."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from jaxstable.compat import traces

if TYPE_CHECKING:
    from jaxstable.capture.calls import Call
    from jaxstable.capture.journal import Journal
    from jaxstable.flow.budget import Budget
    from jaxstable.flow.failures import Failure
    from jaxstable.flow.monitor import Monitor
    from jaxstable.flow.paths import Chosen, Path, StandIn
    from jaxstable.flow.precautions import Precautions
    from jaxstable.flow.regions.rolling import Guess
    from jaxstable.tracing.driver import Correction
    from jaxstable.tracing.swallowed import Questions

RUNTIME = "_jaxstable_"  # the free variable through which rewritten code reaches `runtime`


class Construct(NamedTuple):
    """An `if`, a loop or an expression in the user's source."""

    where: str  # file:line
    column: int = 0
    # For each way of leaving it, the variables that nothing reads again.
    dead: tuple[tuple[str, tuple[str, ...]], ...] = ()


# The fields of a `Construct`, as rewritten code holds them. A code object can hold only plain tuples.
At: TypeAlias = tuple


class Limits(NamedTuple):
    """The user's bounds on a trace. Released pickles name this class, so it must stay here."""

    max_paths: int
    max_iterations: int | None


class Signal(BaseException):
    """Unwinds to the top of the trace, past the user's `except Exception`."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if local.session is not None and local.session.stopped is None and type(self) is not DeadEnd:
            local.session.stopped = self


class Refusal(Signal):
    """Becomes a ControlFlowError, unless the call can take host steps."""


class NeedsHost(Refusal):
    """No other way of merging or replaying would help."""


class TouchesWorld(NeedsHost):
    """The next call would have had an effect, or read one. Its path may be taken whatever is concrete now."""


class BetterOnHost(NeedsHost):
    """One program might be found, but the search is not worth its time."""


class DevicesDisagree(Refusal):
    """Host steps would not help either, as the host takes one path for all devices."""


class NeedsValue(Refusal):
    """Python needs the value of a number that is traced only because we made it so."""


class Abandon(Signal):
    """Ends this attempt, and hands the driver a correction for the next."""

    def __init__(self, correction: "Correction") -> None:
        super().__init__()
        self.correction = correction


class DeadEnd(Signal):
    """Every way of getting here has raised."""


class Session:
    """What the regions of one attempt share. Whatever is keyed by an id also holds the object, so ids stay unique."""

    def __init__(
        self, precautions: "Precautions", limits: Limits, root_frame: FrameType, monitor: "Monitor", budget: "Budget"
    ) -> None:
        self.precautions = precautions
        self.monitor = monitor
        self.questions: Questions | None = None  # about the inputs, unless it is part of its caller's trace
        self.budget = budget
        self.max_paths = limits.max_paths
        self.max_iterations = limits.max_iterations
        self.root_frame: FrameType | None = root_frame  # the frames inside it belong to the traced function
        self.path: Path | None = None  # the innermost one that is being traced
        self.depth = 0  # of nested regions
        self.failures: list[Failure] = []  # a failure's code is its position here, plus one
        self.raising_branches = 0  # how many so far had an arm that raises
        self.journal: Journal | None = None  # of all that the function's caller can see
        self.written_before_raising: set[tuple] = set()  # in those objects, as `journal.places` gives them
        self.may_trace_again = True  # unless that would use up an iterator
        self.has_branched = False  # on a traced condition
        self.devices_may_differ = False  # on such a condition
        self.has_unbounded_loop = False
        self.has_narrowed = False  # an array has stood for a number, or a merged object for the originals
        self.has_kept_identity = False  # paths were replayed because code could tell a merged value from theirs
        self.reads_floats = False  # as with `float(x)`, which cannot be differentiated
        self.inexact_checks = 0  # how many so far are for a value that Python would go on with
        self.stopped: Signal | None = None  # the first that was raised, in case some code swallows it
        self.guesses: dict[Construct, Guess] = {}  # about the loops that have been rolled
        self.iterations = 0  # of loops that have been unrolled
        self.rolling_depth = 0  # of the loops that are being rolled
        self.long_loops: dict[Construct, bool] = {}  # those that were rolled by choice, and whether each is still open
        self.open_branches: list[tuple[tuple[Construct, str], object]] = []  # outermost first, each with its scope
        self.tracing_numbers: dict[Construct, bool] = {}  # the constructs that made some, and whether each is a loop
        self.stand_ins: dict[int, StandIn] = {}  # by the id of the merged object
        self.chosen: dict[int, Chosen] = {}  # by the id of the merged value
        # By id, each NumPy array of which a traced index took a view, with a copy of it from then, and that line.
        self.viewed: dict[int, tuple[np.ndarray, np.ndarray, str]] = {}
        self.run_nested: Callable[[Call], object]  # makes a call under a transformation that has begun since

    @property
    def current_path(self) -> "Path":
        assert self.path is not None
        return self.path

    @property
    def prefers_host(self) -> bool:
        """Whether a loop that does not roll at once should go there, as code that reads its arrays most likely will."""
        return self.monitor.has_host and self.monitor.has_read_arrays

    def owns_current_trace(self) -> bool:
        """Whether no `jit`, `scan` or `vmap` has begun since the current path did."""
        *inner, last = traces.trace_stack()
        return self.path is not None and last is self.path.trace and all(map(traces.is_differentiating, inner))

    @contextlib.contextmanager
    def forgiving(self) -> Iterator[None]:
        """For code whose result is not needed, such as a message. A refusal ends the block, and not the attempt."""
        stopped = self.stopped
        try:
            yield
        except (TouchesWorld, DevicesDisagree):
            raise
        except Refusal:
            self.stopped = stopped

    def release_tracers(self) -> None:
        self.stand_ins, self.chosen, self.viewed = {}, {}, {}
        self.root_frame = self.journal = self.stopped = None


class _Local(threading.local):
    """The innermost session of this thread."""

    session: Session | None = None


local = _Local()


def current() -> Session:
    assert local.session is not None
    return local.session


def is_active() -> bool:
    return local.session is not None and local.session.owns_current_trace()
