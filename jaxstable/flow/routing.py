"""Sends a direct call to one program where there can be one, and otherwise to the host.

The host is right for any call. So the route that leads there need not be exact, and only keeps apart the calls that
might compile whole, such as those without `verbose=True`.
"""

from collections.abc import Callable
from typing import Any

from jaxstable.cache.entry import Invocation
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.reasons import HostLines
from jaxstable.cache.runner import Runner
from jaxstable.cache.verdicts import Foregone
from jaxstable.capture.calls import Call, Keywords
from jaxstable.compat import trace_caches, traces
from jaxstable.flow import whole
from jaxstable.flow.host.mesh import MeshHost
from jaxstable.flow.host.running import Host
from jaxstable.flow.route import Route
from jaxstable.flow.transform import Flow
from jaxstable.programs import fresh


class FlowRunner(Runner):
    """The runner of `cond_dispatch` and `stable_shard_map`, in the modes that allow host steps."""

    transform: Flow
    _host: Host | None = None
    _rerun_host: Host | None = None

    def reset(self) -> None:
        super().reset()
        for host in filter(None, (self._host, self._rerun_host)):
            host.clear()
        self._host = self._rerun_host = None
        self._route: Route | None = None
        self._habits: whole.Habits | None = None

    def _search(self, call: Call) -> Any:
        if fresh.is_active() or not traces.has_concrete_values():
            return super()._search(call)
        if (invocation := self._look_up(call)) is not None:
            return self._run(call, invocation, was_traced=False)
        if self._route is not None and self._route.matches(*call):
            if not self.table.rows and self._host is not None:
                route: Callable = self._call_on_host
                self._route_to(self._host.route_for_one_array(call.fun, route) if self._route.arity == 1 else route)
            return self._on_host(*call)
        return self._first_time(call)

    def _call_on_host(self, fun: Callable, /, *args: object, **kwargs: object) -> Any:
        """The fast route of a function that has never compiled whole."""
        route: Any = self._route
        host: Any = self._host
        is_usual = route is not None and HostLines.listener is None and traces.is_top_level()
        if is_usual and ((len(args) == route.arity and not kwargs) or route.guard(fun, args, kwargs, bool) is False):
            self.function.counts.host_calls += 1
            return host.run(fun, args, kwargs)
        self._route_to(self._call_recent)
        return self._search(Call(fun, args, kwargs))

    def _on_host(self, fun: Callable, args: tuple, kwargs: Keywords) -> Any:
        self.function.counts.host_calls += 1
        if (listener := HostLines.listener) is not None:
            listener(self.function.host_lines)
        return (self._host or self._new_host()).run(fun, args, kwargs)

    def _new_host(self) -> Host:
        self._host = (MeshHost if self.transform.is_mapped else Host)(self.function, self.transform)
        return self._host

    def call_aside(self, call: Call) -> Any:
        """Take host steps for one call of a function that compiles whole. They stay out of its counts and reasons."""
        cls = MeshHost if self.transform.is_mapped else Host
        self._rerun_host = self._rerun_host or cls(FunctionCache(None, None), self.transform)
        return self._rerun_host.run(*call)

    def _first_time(self, call: Call) -> Any:
        """A trial that fails leaves no mark, so the call then starts from the beginning."""
        outcome = self._try_whole(call)
        if isinstance(outcome, Invocation):
            try:
                return self._run(call, outcome, was_traced=True)
            finally:
                del outcome  # it holds the operands
                trace_caches.release_narrowed_copies()
        trace_caches.release_narrowed_copies()
        if outcome is None:
            return self.transform.call_inline(call)
        if outcome.needs_host:
            self._route_to_host(outcome)
            return self._on_host(*call)
        # Most likely the error is the user's own, and pieces would only delay it.
        result = self._on_host(*call) if self.transform.is_mapped else call.run()
        self._route_to_host(outcome)
        return result

    def _try_whole(self, call: Call) -> Invocation | whole.WhyNotWhole | None:
        """None if the call must run inline."""
        self._habits = self._habits or whole.Habits()
        trial = whole.WholeTrial(self.transform, self._habits)
        try:
            compiled = self._compile(call, trial, trial.verdict)
        except Foregone as known:
            return known.verdict._replace(snapshot=known.snapshot)
        except Exception as error:
            if (failure := trial.failure(error)) is None:
                raise
            return failure
        return None if compiled is None else compiled.invocation

    def _route_to_host(self, failure: whole.WhyNotWhole) -> None:
        """Send later calls like this one there without a trial, and keep the reason for `explain()`."""
        (self._host or self._new_host()).note(failure.reason, failure.site)
        self._route = Route.like(failure.snapshot, self._route)
