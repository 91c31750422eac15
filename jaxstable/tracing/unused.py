"""Keeps arguments that a trace never used out of its program, as when an evaluation is given a whole training state.

JAX drops them from the executable too, but it still traces and places each one, and checks it on every call.
"""

from jaxstable.capture.snapshot import Kind
from jaxstable.compat import equations
from jaxstable.tracing.attempt import Recording
from jaxstable.tracing.request import Request

MIN_COUNT = 32  # with fewer, the saving does not pay for a second fingerprint


def left_out(request: Request, recording: Recording) -> Recording | None:
    """The recording with those arguments among its captured inputs, of which a program takes only what it uses."""
    transform, arguments = request.transform, recording.arguments
    # In these cases an argument matters by its position, or even though it is unused.
    must_keep = transform.is_mapped or transform.in_shardings is not None or transform.jit_options.get("keep_unused")
    if len(arguments) < MIN_COUNT or must_keep or recording.jaxpr.effects:
        return None
    used = equations.used_positions(recording.jaxpr)
    unused = {
        position: node
        for position, node in enumerate(arguments)
        if position not in used and node.kind is Kind.INPUT and node not in request.donated
    }
    if len(unused) < MIN_COUNT:
        return None
    kept = [position for position in range(len(recording.inputs)) if position not in unused]
    return recording._replace(
        jaxpr=equations.with_inputs_in_order(recording.jaxpr, [*kept, *unused]),
        arguments=[node for position, node in enumerate(arguments) if position not in unused],
        captured=[*recording.captured, *unused.values()],
    )
