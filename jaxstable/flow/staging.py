"""Stages a function with control flow, for the cache or as part of its caller's trace."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable import origins
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.compat import config, traces
from jaxstable.errors import ControlFlowError
from jaxstable.flow import attempts, failures, policy, runtime, session
from jaxstable.flow.attempts import Attempts
from jaxstable.flow.budget import Budget
from jaxstable.flow.monitor import Monitor
from jaxstable.flow.numbers import inputs
from jaxstable.flow.policy import FlowPolicy
from jaxstable.flow.precautions import RewriteHanded
from jaxstable.flow.regions.function import TracedFunction
from jaxstable.flow.transform import Flow
from jaxstable.tracing.call import TracedCall
from jaxstable.tracing.driver import Correction
from jaxstable.tracing.numbers import Ledger
from jaxstable.tracing.transform import Policy, Staged, Stager, Trial


class FlowTrial(Trial):
    """The attempts to make one program of a function with control flow."""

    transform: Flow

    def __init__(self, transform: Flow, has_host: bool) -> None:
        super().__init__(transform)
        self.has_host = has_host
        self.budget = Budget(transform.flow_options.max_paths, transform.is_piece)
        self.snapshot: Snapshot | None = None  # the latest
        self.errors: list[Exception] = []  # that the function has raised, in any attempt
        self.wanted_data = False  # in some attempt, Python wanted the value of an array
        self.has_nested_flow = False  # a branch under a transformation, which eager Python could not take
        self.monitor = Monitor()  # of the latest attempt that succeeded
        self._may_read_floats = not has_host or traces.is_top_level()
        self._reads_floats = self._tells_objects_apart = False  # in that attempt

    def stager(self, snapshot: Snapshot) -> Stager:
        self.snapshot = snapshot
        self.budget.renew()
        return FlowStager(self, snapshot)

    def new_monitor(self, snapshot: Snapshot) -> Monitor:
        monitor = Monitor(snapshot, self.has_host, self.transform.is_piece)
        monitor.may_read_floats = self._may_read_floats
        return monitor

    def staged(self, traced: TracedFunction) -> Staged:
        """Gives the cache the results of all paths, and a policy if one program with one result is not enough."""
        mode = self.transform.flow_options.mode
        self._reads_floats = traced.reads_floats
        self._tells_objects_apart = traced.has_kept_identity and len(traced.endings) > 1
        if len(traced.endings) > 1 and mode == "device":
            raise ControlFlowError(f'{traced.difference} {failures.ONE_SHAPE}, or use mode="auto".')
        selector = traced.which
        if traced.code is not None:
            selector = jnp.where(traced.code != 0, -traced.code, 0 if selector is None else selector)
        if selector is None and mode != "host" and not traced.has_unbounded_loop:
            return Staged(traced.endings, has_branched=traced.has_branched)
        return Staged(traced.endings or [lambda: None], selector, self.policy(traced), traced.has_branched)

    def policy(self, traced: TracedFunction) -> Policy:
        mode = self.transform.flow_options.mode
        return FlowPolicy(traced, mode == "host", not self.transform.is_mapped, has_host=mode != "device")

    def accept(self, traced: TracedCall) -> None:
        _require_one_name_each(traced)
        self.condition = self._condition()
        for write_out in self.monitor.held:
            write_out()

    def _condition(self) -> Callable[[], bool] | None:
        """Where else the program may serve. Other calls take host steps, or need another program."""
        if self.transform.flow_options.mode == "device" and not self.transform.is_piece:
            return None
        if self.monitor.has_let_through:
            return policy.is_staged
        if self._tells_objects_apart:
            return traces.is_top_level if self._may_read_floats and self._reads_floats else traces.has_concrete_values
        return _is_not_under_eager_grad if self._reads_floats and self._may_read_floats else None


def _is_not_under_eager_grad() -> bool:
    return traces.is_top_level() or policy.is_staged()


def _require_one_name_each(traced: TracedCall) -> None:
    """A trace has a copy of a list or dict for each place at which it is passed in, so one would miss the changes."""
    nodes = [node for node in traced.request.snapshot.nodes if node.kind in (Kind.TREE, Kind.OBJECT, Kind.FLAT)]
    for changed in traced.recording.results.updated:
        names = [node for node in nodes if node.value is changed.value]
        if len(names) > 1 and any(node.is_callers_own for node in names):
            raise ControlFlowError(
                f"{origins.user_site()}: the function changes `{names[0].label}`, which is also `{names[1].label}`. "
                "Pass it in only once."
            )


def _require_repeatable(call: Call, snapshot: Snapshot) -> None:
    """Such a call cannot be tried without leaving a mark."""
    code = getattr(call.fun, "__code__", None) if type(call.fun) in (FunctionType, MethodType) else None
    where = origins.user_site() if code is None else f"{code.co_filename}:{code.co_firstlineno}"
    if (used_up := snapshot.consumable) is not None:
        raise ControlFlowError(
            f"{where}: `{used_up.label}` is a {type(used_up.value).__name__}, which changes when it is used. Take what "
            "the function needs from it outside, and pass that in."
        )
    if code is not None and code.co_flags & inspect.CO_COROUTINE:
        raise ControlFlowError(f"{where}: this function is async. Decorate the functions that do its array work.")


class FlowStager(Stager):
    """Runs the attempts that trace the same values, with the precautions that each shows to be needed."""

    def __init__(self, trial: FlowTrial, snapshot: Snapshot) -> None:
        super().__init__(trial.transform)
        self._trial = trial
        self._snapshot = snapshot
        self._attempts = Attempts(trial.transform.flow_options.limits, trial.budget)

    def apply(self, correction: Correction) -> None:
        self._trial.has_nested_flow |= isinstance(correction, RewriteHanded)
        self._attempts.apply(correction)

    def stand_in(self, node: Node, tracer: jax.Array, ledger: Ledger) -> jax.Array:
        return tracer if self._transform.is_mapped else inputs.stand_in(node, tracer, ledger)

    def stage(self, call: Call) -> Staged | Correction:
        trial = self._trial
        trial.is_hopeless = True
        try:
            if trial.has_host:
                _require_repeatable(call, self._snapshot)
            monitor = trial.new_monitor(self._snapshot)
            traced = self._trace(call, monitor)
            if isinstance(traced, Correction):
                return traced
            trial.monitor = monitor
            trial.budget.refill()
            return trial.staged(traced)
        except Exception as error:
            trial.errors.append(error)
            trial.wanted_data |= attempts.depends_on_data(error)
            raise

    def _trace(self, call: Call, monitor: Monitor) -> TracedFunction | Correction:
        static, keys = self._transform.static.keys_in(call), (*range(len(call.args)), *call.kwargs)
        copied = [] if self._transform.shares_containers else [key for key in keys if key not in static]
        try:
            return self._attempts.trace(call, monitor, copied)
        finally:
            self._trial.is_hopeless = self._attempts.is_hopeless


def inline(transform: Flow, call: Call) -> Any:
    limits = transform.flow_options.limits
    if session.is_active():
        return _call_in_session(call, limits)
    if config.jit_is_disabled() or (traces.has_concrete_values() and not transform.is_mapped):
        return call.run()
    return attempts.inline(call, limits)


def _call_in_session(call: Call, limits: session.Limits) -> object:
    """Inside another function with control flow, a wrapper is a helper that may bound its own loops."""
    current = session.current()
    outer_bound = current.max_iterations
    current.max_iterations = limits.max_iterations or outer_bound
    try:
        return runtime.rewritten(call.fun)(*call.args, **call.kwargs)
    finally:
        current.max_iterations = outer_bound
