"""The state of one trace of a function with Python control flow."""

import dataclasses
import threading
from typing import Any, NamedTuple

import jax

from jaxstable import compat
from jaxstable.capture import values

RUNTIME = "_jaxstable_"  # the free variable through which rewritten code reaches `runtime`


class Site(NamedTuple):
    """A construct in the user's source. The rewriter embeds these as plain tuples."""

    where: str  # file:line
    column: int = 0
    # Variables that nothing reads again, after leaving the construct in each way.
    dead: tuple[tuple[str, tuple[str, ...]], ...] = ()


class Limits(NamedTuple):
    max_paths: int
    max_iterations: int | None


class Signal(BaseException):
    """Unwinds to the top of the trace, past the user's `except Exception`."""


class Refusal(Signal):
    """Becomes a ControlFlowError."""


class NeedsValue(Refusal):
    """Python needs the value of a number that is traced only because we made it so."""


class Restart(Signal):
    """The plan has been corrected, and the trace must start again."""


class DeadEnd(Signal):
    """Every way of getting here has raised."""


@dataclasses.dataclass
class Plan:
    """What failed attempts have shown. It outlives a restart."""

    keeps_numbers: set[Site] = dataclasses.field(default_factory=set)  # never turn Python numbers into tracers
    keeps_objects: set[Site] = dataclasses.field(default_factory=set)  # never merge two objects into one
    isolated_calls: set[str] = dataclasses.field(default_factory=set)  # join the paths of a call where it returns
    rolled: dict[Site, bool] = dataclasses.field(default_factory=dict)  # loops not to replay, unless that failed
    replayed: dict[Site, str] = dataclasses.field(default_factory=dict)  # never merge the arms, and why


@dataclasses.dataclass
class Session:
    plan: Plan
    max_paths: int
    max_iterations: int | None
    root_frame: Any
    path: Any = None
    depth: int = 0
    aborts: int = 0  # branches so far in which an arm raises
    failures: list[Any] = dataclasses.field(default_factory=list)
    has_unbounded_loop: bool = False
    python_numbers: dict[int, Any] = dataclasses.field(default_factory=dict)  # tracers that stand for one
    number_sites: dict[Site, bool] = dataclasses.field(default_factory=dict)  # and whether each is a loop
    path_dependent: dict[int, tuple[Any, Site]] = dataclasses.field(default_factory=dict)  # written objects
    stand_ins: dict[int, Any] = dataclasses.field(default_factory=dict)  # merged objects, see `merge.StandIn`

    def owns_current_trace(self) -> bool:
        """Whether no `jit`, `scan` or `vmap` has begun since the current path did."""
        *inner, last = compat.trace_stack()
        return self.path is not None and last is self.path.trace and all(map(compat.is_differentiating, inner))

    def may_be_python_number(self, value: Any) -> bool:
        if not values.is_tracer(value) or not self.python_numbers:
            return False
        aval = jax.typeof(value)
        return id(value) in self.python_numbers or (getattr(aval, "weak_type", False) and not aval.shape)


class _Local(threading.local):
    session: Session | None = None


local = _Local()


def current() -> Session:
    assert local.session is not None
    return local.session


def is_active() -> bool:
    return local.session is not None and local.session.owns_current_trace()
