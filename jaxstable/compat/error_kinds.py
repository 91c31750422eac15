"""Tells JAX's errors apart: by type wherever JAX has one, and by wording only where it has none."""

import contextlib
import re
import traceback
import warnings
from collections.abc import Iterator

import jax
from jax._src import source_info_util, traceback_util

from jaxstable.origins import is_jax_file, is_library_file

# `UnexpectedTracerError` and the conversion errors are all kinds of the first.
TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

_FILTERED_NOTE = traceback_util._simplified_tb_msg
_UNFILTERED = traceback_util.UnfilteredStackTrace
_BEFORE_TRANSFORMATION = source_info_util.JaxStackTraceBeforeTransformation
_DEVICE_MISMATCHES = ("incompatible devices", "does not match the sharding")


def shows_a_tracer(text: str) -> bool:
    """Whether the text holds the `repr` of a tracer or the name of its class."""
    return "Tracer" in text


def _raising_file(error: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_code.co_filename if frames else ""


def is_from_jax(error: BaseException) -> bool:
    """Such as a shape error. JAX may have removed its own frames from the traceback, and then says so."""
    was_filtered = any(_FILTERED_NOTE in note for note in getattr(error, "__notes__", ()))
    return was_filtered or isinstance(error.__cause__, _UNFILTERED) or is_jax_file(_raising_file(error))


def is_about_a_tracer(error: BaseException) -> bool:
    """Whether the error itself says that a tracer stood where a value was needed."""
    if isinstance(error, TRACER_ERRORS):
        return True
    # There is no type for Python's own errors, such as "unhashable type", nor for a traced shape or slice.
    text = str(error)
    if shows_a_tracer(text):
        return True
    if isinstance(error, KeyError):  # its text is the user's key
        return False
    is_librarys = is_from_jax(error) or is_library_file(_raising_file(error))
    return is_librarys and any(word in text.lower() for word in ("tracer", "traced"))


def is_about_a_traced_shape(error: BaseException) -> bool:
    """Of an error that `is_about_a_tracer`: whether it comes from a mask, a slice or a size."""
    return isinstance(error, IndexError) or str(error).startswith("Shapes must be")


def is_stack_trace_note(cause: BaseException) -> bool:
    """Whether JAX attached this cause only to show where an equation was traced."""
    return isinstance(cause, _BEFORE_TRANSFORMATION)


def is_device_mismatch(error: ValueError) -> bool:
    """Whether a jitted call refused operands that lie on different devices. JAX raises a plain ValueError."""
    return any(wording in str(error) for wording in _DEVICE_MISMATCHES)


def is_refused_transfer(error: Exception) -> bool:
    """Whether `jax.transfer_guard` kept a call from starting."""
    return isinstance(error, jax.errors.JaxRuntimeError) and "Disallowed host-to-device transfer" in str(error)


def is_invalid_value(error: Exception) -> bool:
    """Whether `jax.debug_nans` or `jax.debug_infs` has found the operation that made such a value."""
    return isinstance(error, FloatingPointError) and bool(re.fullmatch(r"invalid value \(\w+\) .* in \S+", str(error)))


@contextlib.contextmanager
def ignoring_unused_donations() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Some donated buffers were not usable")
        yield
