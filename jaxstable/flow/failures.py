"""Exceptions that a path raises: recorded during the trace, and raised when the path is taken.

A program reports one by a positive code, with zero for none.
"""

import bisect
import contextlib
import dis
import functools
import sys
import types
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import origins
from jaxstable.capture import forms, rules
from jaxstable.compat import error_kinds, originals
from jaxstable.errors import ControlFlowError
from jaxstable.flow import markers, session, text
from jaxstable.programs import jaxprs

TRACED = "<traced value>"  # in a message, where the real value is not known yet
NEEDS_VALUE = (
    "Python needs the value of a traced array here, as NumPy, a key, text and assignment to a list item do. Use "
    "jax.numpy on it, and arrays in place of lists."
)
NEEDS_NUMBER = (
    "Python needs the value of a number that depends on a traced condition. Compute with it only through arithmetic, "
    "math and JAX functions."
)
CHANGED_IN_PLACE = (
    "a NumPy array that depends on a traced value is changed in place, and another name or a view would see that. "
    "Write `a = a + b`, or use a JAX array and `.at`."
)
ONE_SHAPE = "One program has one result type. Give the arms the same shapes, dtypes and structure"
NEEDS_SHAPE = (
    "the value of a traced array decides a shape here. Keep the shape fixed, with jnp.where in place of a mask and "
    "lax.dynamic_slice in place of a slice."
)


class Failure:
    """An exception without its frames, which would keep the trace and its arrays alive."""

    def __init__(self, error: BaseException, needs_python: bool = False) -> None:
        """With `needs_python`, a direct call is left to Python, which may go on where the program cannot."""
        self.needs_python = needs_python
        self.sites = origins.sites_of(error)
        self._type, self._args = type(error), tuple(map(text.without_values, error.args))
        self._attributes = {name: text.without_values(value) for name, value in vars(error).items()}
        cause = error.__cause__
        self._cause = None if cause is None or error_kinds.is_stack_trace_note(cause) else Failure(cause)
        place = f" (raised at {self.sites[-1]})" if self.sites else ""
        self.text = f"{type(error).__name__}: {_message(error)}{place}"
        self.is_pythons = not isinstance(error, ControlFlowError)  # eager Python would raise it too
        held = _message((self._args, self._attributes))
        self.shows_tracers = error_kinds.shows_a_tracer(held) or TRACED in held + self.text

    def exception(self) -> BaseException:
        error = forms.new_exception(self._type, self._args, self._attributes)
        if self._cause:
            error.__cause__ = self._cause.exception()
        traceback = None
        for site in reversed(self.sites):
            traceback = traceback_at(site, traceback)
        return error.with_traceback(traceback)


def _message(value: object) -> str:
    current = session.local.session
    with contextlib.nullcontext() if current is None else current.forgiving():
        return str(value)
    return TRACED


def traceback_at(site: origins.Site, inner: types.TracebackType | None = None) -> types.TracebackType:
    """A traceback entry for a line that is not running."""
    code = _own_frame.__code__.replace(co_filename=site.filename, co_name=site.function, co_firstlineno=site.line)
    frame = types.FunctionType(code, {"sys": sys})()
    return types.TracebackType(inner, frame, -1, site.line)


def _own_frame() -> types.FrameType:
    return sys._getframe()


# Codes


def code_of(error: BaseException, needs_python: bool = False) -> int:
    failures, failure = session.current().failures, Failure(error, needs_python)
    for code, known in enumerate(failures, 1):
        if known.text == failure.text and known.sites == failure.sites:
            return code
    failures.append(failure)
    return len(failures)


def as_array(code: int) -> jax.Array:
    return jaxprs.as_operand(np.int32(code))


def code_if(failed: jax.Array, error: BaseException, needs_python: bool = False) -> jax.Array:
    return jax.lax.select_n(failed, as_array(0), as_array(code_of(error, needs_python)))


def abort_if(failed: jax.Array, error: BaseException, needs_python: bool = False) -> None:
    markers.abort_p.bind(code_if(failed, error, needs_python))


def first_code(earlier: jax.Array | None, later: jax.Array | None) -> jax.Array | None:
    """None stands for code that cannot raise."""
    if earlier is None:
        return later
    return earlier if later is None else jnp.where(earlier != 0, earlier, later)


def inevitable(failures: Sequence[Failure]) -> BaseException:
    """What to raise under an outer trace if no path returns, so that there is no result to go on with."""
    if len(failures) == 1:
        return failures[0].exception()
    texts = "; ".join(failure.text for failure in failures)
    return ControlFlowError(
        f"{origins.user_site()}: every path through this function raises, and a traced value decides which of "
        f"these it is: {texts}. Call it outside jit, vmap and scan to find out."
    )


def raise_at_run_time(code: jax.Array, failures: Sequence[Failure]) -> None:
    """Under an outer trace, only a callback can stop the program."""

    def check(found: np.ndarray) -> None:
        if worst := int(np.max(found)):
            raise RuntimeError(messages[worst - 1])

    messages = tuple(failure.text for failure in failures)
    failed = markers.gate(code != 0)
    masked = jnp.where(failed, code, 0)
    originals.cond(failed, lambda: jax.debug.callback(check, masked), lambda: None)


# Whose exception is it?


def may_be_retried(error: BaseException) -> bool:
    """Whether a trace with fewer tracers might not raise it."""
    return is_tracing_mistake(error) or error_kinds.is_from_jax(error)


def is_tracing_mistake(error: BaseException) -> bool:
    """Whether eager Python would not have raised this."""
    if isinstance(error, (ControlFlowError, RecursionError, *error_kinds.TRACER_ERRORS)):
        return True
    # The message of the user's own `assert` or `raise` may well show a tracer.
    if type(error) is AssertionError and not error_kinds.is_from_jax(error):
        return False
    return not _is_from_users_raise(error) and error_kinds.is_about_a_tracer(error)


def _is_from_users_raise(error: BaseException) -> bool:
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    if innermost is None or innermost.tb_lasti < 0:
        return False
    code = innermost.tb_frame.f_code
    is_raise = code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise and not origins.is_library_file(code.co_filename)


def as_unbound_local(error: Exception) -> Exception:
    """Rewriting turns local variables into free ones, whose error has another type."""
    if type(error) is not NameError or "free variable" not in str(error):
        return error
    message = str(error).replace("free variable", "local variable").removesuffix(" in enclosing scope")
    return UnboundLocalError(message).with_traceback(error.__traceback__)


def may_be_caught() -> bool:
    """Whether a `try` or `with` of the traced function is open, so that a raising path may go on."""
    root = session.current().root_frame
    for frame in origins.frames():
        if frame is root:
            break
        if _may_catch(frame):
            return True
    return False


def _may_catch(frame: types.FrameType) -> bool:
    filename = frame.f_code.co_filename
    if origins.is_own_file(filename) or origins.is_jax_file(filename):
        return False
    is_inside_block = bisect.bisect_right(_block_edges(frame.f_code), frame.f_lasti) % 2 == 1
    if not is_inside_block:
        return False
    module = frame.f_globals.get("__name__", "")
    return module != "contextlib" and not any(library.only_cleans_up for library in rules.for_module(module))


@functools.lru_cache(1024)
def _block_edges(code: types.CodeType) -> list[int]:
    """The offsets at which each stretch of code that has a handler starts and ends, in order."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [offset for entry in entries for offset in (entry.start, entry.end)]
