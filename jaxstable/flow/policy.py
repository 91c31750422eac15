"""Runs a program with control flow, and reads which result or exception it has chosen."""

from collections.abc import Callable, Sequence

import jax

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.compat import traces
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures
from jaxstable.flow.cutting.executor import HostExecutor
from jaxstable.flow.regions.function import TracedFunction
from jaxstable.programs.program import Program
from jaxstable.tracing.transform import Policy


def is_staged() -> bool:
    """Whether the call is under `jit`, `vmap`, `scan` or the like, so that it can take no host steps."""
    return not traces.has_concrete_values()


class FlowPolicy(Policy):
    """Its selector is the position of the result, or the negated code of a failure. It keeps no tracer."""

    def __init__(self, traced: TracedFunction, is_host_mode: bool, may_run_eagerly: bool, has_host: bool) -> None:
        self._has_host = has_host
        self._failures = traced.failures
        self._raises_after_writes = traced.raises_after_writes
        self._difference = traced.difference
        self._result_count = len(traced.endings)
        self._is_host_mode = is_host_mode
        self._needs_python_loop = traced.has_unbounded_loop and may_run_eagerly

    def difference(self) -> str:
        return self._difference

    def executor(self, program: Program) -> Callable:
        if not self._is_host_mode and self._result_count < 2:
            return program.jitted
        variant = HostExecutor, program.shelf is None  # only one that is made for a shelf numbers its parts for that
        if variant not in program.variants:
            program.variants[variant] = HostExecutor(program)
        return program.variants[variant]

    def runs_eagerly(self, operands: Sequence[object]) -> bool:
        if self._is_host_mode and is_staged():
            raise ControlFlowError(
                f'{origins.user_site()}: mode="host" reads each predicate on the host, so it needs concrete inputs, '
                'but this call is under jit, vmap, scan or shard_map. Use mode="auto" or mode="device".'
            )
        # Reverse mode cannot go through a while_loop, and would say so only after this call has returned.
        return self._needs_python_loop and not is_staged() and any(map(values.is_tracer, operands))

    def select(
        self, selector: jax.Array, rerun: Callable[[], object] | None, has_writes: bool, has_left_mark: bool
    ) -> int | None:
        if values.is_tracer(selector):
            if self._result_count > 1:
                raise ControlFlowError(
                    f"{self._difference} {failures.ONE_SHAPE}, or call it outside jit, vmap and scan."
                )
            if not self._result_count:
                raise failures.inevitable(self._failures)
            failures.raise_at_run_time(-selector, self._failures)
            return 0
        position = values.read_integer(selector)
        if position >= 0:
            return position
        failure = self._failures[-position - 1]
        if failure.needs_python and self._has_host and not has_left_mark and not is_staged():
            return None
        is_incomplete = failure.shows_tracers or has_writes or (self._raises_after_writes and not is_staged())
        if failure.is_pythons and not failure.needs_python and is_incomplete and rerun is not None:
            rerun()  # makes the writes up to the exception, and raises it with the real values in it
        raise failure.exception()
