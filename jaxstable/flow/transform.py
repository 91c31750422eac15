"""Connects control flow to the cache.

The stages are imported when the first function is wrapped, as a program that only uses `stable_jit` never needs them.
"""

import contextlib
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from jaxstable import origins
from jaxstable.cache.runner import runner_of
from jaxstable.capture.calls import Call, Keywords
from jaxstable.errors import ControlFlowError
from jaxstable.flow.session import Limits
from jaxstable.tracing.transform import Transform, Trial

Mode: TypeAlias = Literal["auto", "device", "host"]


class FlowOptions(NamedTuple):
    """The options that `cond_dispatch` and `stable_shard_map` share."""

    mode: Mode
    max_paths: int
    max_iterations: int | None

    @property
    def limits(self) -> Limits:
        return Limits(self.max_paths, self.max_iterations)

    def check(self) -> None:
        if self.mode not in get_args(Mode):
            raise ValueError(f"{origins.user_site()}: mode must be one of {get_args(Mode)}, not {self.mode!r}.")
        _require_positive("max_paths", self.max_paths)
        if self.max_iterations is not None:
            _require_positive("max_iterations", self.max_iterations)


def _require_positive(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{origins.user_site()}: {name} must be a positive int, not {value!r}.")


class Flow(Transform):
    """A transform whose function may branch and loop on traced values."""

    keeps_integers = True
    sees_scalars = True
    flow_options: FlowOptions
    map_options: Keywords  # for `jax.shard_map`, apart from the specs, if it `is_mapped`

    def configure(self, options: FlowOptions) -> None:
        options.check()
        self.flow_options = options
        self.follows_python = options.mode != "device"
        self.key = (self.key, options)

    def describe(self) -> dict[str, object]:
        return {**super().describe(), **self.flow_options._asdict()}

    def trial(self) -> Trial:
        """One that demands a single program."""
        from jaxstable.flow import staging

        return staging.FlowTrial(self, has_host=False)

    def runner_class(self) -> type | None:
        from jaxstable.flow import routing

        return None if self.flow_options.mode == "device" else routing.FlowRunner

    def rerun(self, call: Call) -> None:
        if not self.is_mapped:
            super().rerun(call)
        elif self.flow_options.mode != "device":
            with contextlib.suppress(ControlFlowError):  # as for a message that shows a per-device value
                self.call_on_host(call)

    def call_on_host(self, call: Call) -> Any:
        return runner_of(call.fun, self).call_aside(call)  # type: ignore[attr-defined]

    def inline(self, call: Call) -> Any:
        """Run as part of the caller's own Python."""
        from jaxstable.flow import staging

        return staging.inline(self, call)
