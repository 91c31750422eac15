"""The events by which JAX reports that it has traced, lowered or compiled."""

import enum
from collections.abc import Callable

import jax
from jax._src import dispatch


class Phase(enum.Enum):
    """Each value names a constant of JAX's. So a renamed event is followed, and a renamed constant is an error."""

    TRACE = "JAXPR_TRACE_EVENT"
    LOWER = "JAXPR_TO_MLIR_MODULE_EVENT"
    COMPILE = "BACKEND_COMPILE_EVENT"


def _phases_by_event() -> dict[str, Phase]:
    return {getattr(dispatch, phase.value): phase for phase in Phase}


def listen(on_phase: Callable[[Phase, float, str], None]) -> Callable[[], None]:
    """Call `on_phase(phase, seconds, function_name)` on the thread that finishes a phase. Returns how to stop."""

    def listener(event: str, duration_secs: float, **details: str | int) -> None:
        phase = _phases_by_event().get(event)
        if phase is not None:
            name = str(details["fun_name"]).removeprefix("jit(").removesuffix(")")
            on_phase(phase, duration_secs, name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    return lambda: jax.monitoring.unregister_event_duration_listener(listener)


_phases_by_event()  # a missing constant should fail at import
