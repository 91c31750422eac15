"""Stages a function with control flow, for the cache or as part of its caller's trace."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable.capture.calls import Call
from jaxstable.compat import config
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, policy, runtime, session
from jaxstable.flow.attempts import Attempts
from jaxstable.flow.policy import ONE_SHAPE, FlowPolicy
from jaxstable.flow.regions.function import TracedFunction
from jaxstable.flow.transform import Flow
from jaxstable.tracing import driver
from jaxstable.tracing.driver import Correction
from jaxstable.tracing.transform import Staged, Stager


class FlowStager(Stager):
    """Gives the cache the results of all paths, and a policy if one program with one result is not enough."""

    def __init__(self, transform: Flow) -> None:
        super().__init__(transform)
        self._mode = transform.flow_options.mode
        self._attempts = Attempts(transform.flow_options.limits)

    def apply(self, correction: Correction) -> None:
        self._attempts.apply(correction)

    def stage(self, call: Call, python_scalars: Sequence[jax.Array]) -> Staged | Correction:
        static = self._transform.static.keys_in(call)
        copied = [key for key in (*range(len(call.args)), *call.kwargs) if key not in static]
        traced = self._attempts.trace(call, python_scalars, copied)
        if isinstance(traced, Correction):
            return traced
        if len(traced.endings) > 1 and self._mode == "device":
            raise ControlFlowError(f'{traced.difference} {ONE_SHAPE}, or use mode="auto".')
        selector = traced.index
        if traced.code is not None:
            selector = jnp.where(traced.code != 0, -traced.code, 0 if selector is None else selector)
        if selector is None and self._mode != "host" and not traced.has_unbounded_loop:
            return Staged(traced.endings, has_branched=traced.has_branched)
        chooser = FlowPolicy(traced, is_host_mode=self._mode == "host", may_run_eagerly=not self._transform.is_mapped)
        return Staged(traced.endings or [lambda: None], selector, chooser, traced.has_branched)


class _InlineStrategy:
    """Attempts that stage into the current trace, on the caller's own objects."""

    def __init__(self, call: Call, limits: session.Limits) -> None:
        self._call = call
        self._attempts = Attempts(limits)

    def attempt(self) -> TracedFunction | Correction:
        return self._attempts.trace(self._call, python_scalars=(), copied_arguments=None)

    def apply(self, correction: Correction) -> None:
        self._attempts.apply(correction)


def inline(transform: Flow, call: Call) -> Any:
    limits = transform.flow_options.limits
    if session.is_active():
        return _call_in_session(call, limits)
    if config.jit_is_disabled() or (policy.differentiates_eagerly() and not transform.is_mapped):
        return call.run()
    traced = driver.drive(_InlineStrategy(call, limits)).result
    if len(traced.endings) > 1:
        raise ControlFlowError(f"{traced.difference} {ONE_SHAPE}.")
    if not traced.endings:
        raise failures.inevitable(traced.failures)
    if traced.code is not None:
        failures.raise_at_run_time(traced.code, traced.failures)
    return traced.endings[0]()


def _call_in_session(call: Call, limits: session.Limits) -> object:
    """Inside another function with control flow, a wrapper is a helper that may bound its own loops."""
    current = session.current()
    outer_bound = current.max_iterations
    current.max_iterations = limits.max_iterations or outer_bound
    try:
        return runtime.rewritten(call.fun)(*call.args, **call.kwargs)
    finally:
        current.max_iterations = outer_bound
