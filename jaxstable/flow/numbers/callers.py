"""Who is looking at a number. To JAX it must be a tracer, and to other code a number."""

import dis
from types import FrameType

from jaxstable import origins
from jaxstable.tracing import swallowed


def _asker(caller: FrameType) -> FrameType:
    return next((each for each in origins.frames(caller) if not origins.only_relays(each)), caller)


def sees_arrays(caller: FrameType) -> bool:
    """Whether the code is JAX's. Another library may treat numbers unlike arrays, as when it picks parameters."""
    frame = _asker(caller)
    return origins.is_jax_file(frame.f_code.co_filename) or _is_ours(frame)


def expects_tracers(caller: FrameType) -> bool:
    """Whether the code is JAX's or that of a library like it, which knows a tracer's errors."""
    frame = _asker(caller)
    module = frame.f_globals.get("__name__", "")
    is_library = origins.is_library_file(frame.f_code.co_filename) and origins.is_stateless_package(module)
    return is_library and not module.startswith(swallowed.REWRITTEN_CALLS)


def _is_ours(frame: FrameType) -> bool:
    is_for_the_user = frame.f_globals.get("__name__", "").startswith(swallowed.REWRITTEN_CALLS)
    return origins.is_own_file(frame.f_code.co_filename) and not is_for_the_user


def is_spelled_out(frame: FrameType) -> bool:
    """Whether the frame is at `value.name`, and not in a call such as `hasattr`."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return dis.opname[code[offset]] in ("LOAD_ATTR", "LOAD_METHOD")
