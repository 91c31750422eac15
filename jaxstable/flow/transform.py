"""Connects control flow to the cache: what is traced, and how the program's outcome is read.

The tracing machinery is imported at its first use, as it is a third of the time that importing jaxstable would take.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jaxstable import compat, origins
from jaxstable.cache.programs import Program
from jaxstable.cache.transform import Policy, Staged, Transform
from jaxstable.capture import values
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, session
from jaxstable.flow.session import Limits

if TYPE_CHECKING:
    from jaxstable.flow.staging import Traced

MODES = ("auto", "device", "host")
_ONE_SHAPE = "One program has one result type. Give the arms the same shapes, dtypes and structure"


def _differentiates_eagerly() -> bool:
    *inner, last = compat.trace_stack()
    return compat.is_evaluating(last) and all(map(compat.is_differentiating, inner))


class Outcomes(Policy):
    """The selector is the position of the result, or the negated code of a failure."""

    def __init__(self, traced: "Traced", mode: str, may_run_eagerly: bool) -> None:
        self._failures, self._difference, self._count = traced.failures, traced.difference, len(traced.results)
        self._mode, self._needs_python_loop = mode, traced.has_unbounded_loop and may_run_eagerly

    def __str__(self) -> str:
        return self._difference

    def executor(self, program: Program) -> Callable:
        from jaxstable.flow.host import HostExecutor

        if self._mode != "host" and self._count < 2:
            return program.jitted
        return program.executors.get("host") or program.executors.setdefault("host", HostExecutor(program))

    def runs_eagerly(self, operands: Sequence[Any]) -> bool:
        if compat.is_top_level():
            return False
        if self._mode == "host" and not _differentiates_eagerly():
            raise ControlFlowError(
                f'{origins.user_site()}: mode="host" reads each predicate on the host, so it needs concrete inputs, '
                'but this call is under jit, vmap, scan or shard_map. Use mode="auto" or mode="device".'
            )
        # Reverse mode cannot go through a while_loop, and would say so only after this call has returned.
        return self._needs_python_loop and _differentiates_eagerly() and any(map(values.is_tracer, operands))

    def select(self, selector: Any, rerun: Callable[[], Any] | None) -> int:
        if selector is None:
            return 0
        if values.is_tracer(selector):
            if self._count > 1:
                raise ControlFlowError(f"{self._difference} {_ONE_SHAPE}, or call it outside jit, vmap and scan.")
            if not self._count:
                raise failures.inevitable(self._failures)
            failures.raise_at_run_time(-selector, self._failures)
            return 0
        position = values.read_integer(selector)
        if position >= 0:
            return position
        failure = self._failures[-position - 1]
        if failure.shows_tracers and rerun is not None:
            rerun()  # raises the same exception with the real values in it
        raise failure.exception()


class Flow(Transform):
    keeps_integers = sees_scalars = True
    mode: str
    limits: Limits

    def configure(self, mode: str, max_paths: int, max_iterations: int | None) -> None:
        check_options(mode, max_paths, max_iterations)
        self.mode, self.limits = mode, Limits(max_paths, max_iterations)
        self.key = (self.key, mode, self.limits)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "mode": self.mode, **self.limits._asdict()}

    def stage(self, fun: Any, args: tuple, kwargs: dict[str, Any], python_scalars: Sequence[Any]) -> Staged:
        from jaxstable.flow import staging

        copied = {key for key in (*range(len(args)), *kwargs) if key not in self.static}
        copied -= {key + len(args) for key in self.static if type(key) is int and key < 0}
        traced = staging.trace(fun, args, kwargs, self.limits, python_scalars, copied)
        if len(traced.results) > 1 and self.mode == "device":
            raise ControlFlowError(f'{traced.difference} {_ONE_SHAPE}, or use mode="auto".')
        selector = traced.index
        if traced.code is not None:
            selector = jnp.where(traced.code != 0, -traced.code, 0 if selector is None else selector)
        if selector is None and self.mode != "host" and not traced.has_unbounded_loop:
            return Staged(traced.results)
        return Staged(traced.results or [None], selector, Outcomes(traced, self.mode, not self.is_mapped))

    def inline(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run as part of the caller's own Python."""
        from jaxstable.flow import runtime, staging

        if session.is_active():
            current = session.current()
            outer, current.max_iterations = current.max_iterations, self.limits.max_iterations or current.max_iterations
            try:
                return runtime.converted_form(fun)(*args, **kwargs)
            finally:
                current.max_iterations = outer
        if compat.jit_is_disabled() or (_differentiates_eagerly() and not self.is_mapped):
            return fun(*args, **kwargs)
        traced = staging.trace(fun, args, kwargs, self.limits)
        if len(traced.results) > 1:
            raise ControlFlowError(f"{traced.difference} {_ONE_SHAPE}.")
        if not traced.results:
            raise failures.inevitable(traced.failures)
        if traced.code is not None:
            failures.raise_at_run_time(traced.code, traced.failures)
        return traced.results[0]


def check_options(mode: Any, max_paths: Any, max_iterations: Any) -> None:
    if mode not in MODES:
        raise ValueError(f"{origins.user_site()}: mode must be one of {MODES}, not {mode!r}.")
    for name, value in (("max_paths", max_paths), ("max_iterations", 1 if max_iterations is None else max_iterations)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{origins.user_site()}: {name} must be a positive int, not {value!r}.")
