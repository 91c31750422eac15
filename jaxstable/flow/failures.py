"""Exceptions that a path raises: recorded during the trace, and raised when the path is taken."""

import bisect
import dis
import functools
import traceback
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstable import compat, origins
from jaxstable.cache.tracing import is_about_tracing
from jaxstable.errors import ControlFlowError
from jaxstable.flow import session

# Marks the point in a path's jaxpr after which a nonzero code means that nothing more may happen.
abort_p = compat.Primitive("jaxstable_abort")
abort_p.multiple_results = True
abort_p.def_abstract_eval(lambda code: [])


def jaxstable_gate(flag: Any) -> Any:
    return flag


# An identity that enclosing branches find by name, and narrow to the lanes of a `vmap` that took them.
gate = jax.jit(jaxstable_gate)


def sites_of(error: BaseException) -> list[origins.Site]:
    return [
        origins.Site(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not origins.is_own_file(frame.f_code.co_filename)
    ]


def new_exception(cls: Any, args: tuple, attributes: dict[str, Any]) -> BaseException:
    """Runs no `__init__` of the user's, whose parameters need not be the exception's `args`."""
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    error.args = args
    vars(error).update({name: list(value) if name == "__notes__" else value for name, value in attributes.items()})
    return error


class Failure:
    """An exception without its frames, which would keep the trace and its arrays alive."""

    def __init__(self, error: BaseException) -> None:
        self.sites = sites_of(error)
        self._type, self._args, self._attributes = type(error), error.args, dict(vars(error))
        self._cause = (
            Failure(error.__cause__) if error.__cause__ and "JaxStackTrace" not in repr(error.__cause__) else None
        )
        place = f" (raised at {self.sites[-1]})" if self.sites else ""
        self.text = f"{type(error).__name__}: {error}{place}"
        self.shows_tracers = "Tracer" in f"{error.args!r}{self._attributes!r}" or TRACED in self.text

    def exception(self) -> BaseException:
        error = new_exception(self._type, self._args, self._attributes)
        if self._cause:
            error.__cause__ = self._cause.exception()
        return error.with_traceback(
            functools.reduce(lambda inner, site: frame_at(site, inner), reversed(self.sites), None)
        )


TRACED = "<traced value>"


def frame_at(site: origins.Site, inner: types.TracebackType | None) -> types.TracebackType:
    """A traceback entry for a line that is not running."""
    code = compile("frame = __import__('sys')._getframe()", site.filename, "exec")
    namespace: dict[str, Any] = {}
    exec(code.replace(co_name=site.function, co_firstlineno=site.line), namespace)
    return types.TracebackType(inner, namespace.pop("frame"), -1, site.line)


def code_of(error: BaseException) -> int:
    """The positive number by which the program reports this exception."""
    failures, failure = session.current().failures, Failure(error)
    for code, known in enumerate(failures, 1):
        if known.text == failure.text and known.sites == failure.sites:
            return code
    failures.append(failure)
    return len(failures)


def abort_if(failed: Any, error: BaseException) -> None:
    abort_p.bind(jnp.where(failed, np.int32(code_of(error)), np.int32(0)))


def _innermost(error: BaseException) -> types.TracebackType | None:
    tb = error.__traceback__
    while tb is not None and tb.tb_next is not None:
        tb = tb.tb_next
    return tb


def is_tracing_mistake(error: BaseException) -> bool:
    """Whether eager Python would not have raised this."""
    if isinstance(error, ControlFlowError | RecursionError | jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return True
    if type(error) is AssertionError and not is_from_jax(error):  # whatever its message says about tracers
        return False
    tb = _innermost(error)
    if tb is not None and not origins.is_library_file((code := tb.tb_frame.f_code).co_filename):
        raise_statement = dis.opmap["RAISE_VARARGS"]
        if tb.tb_lasti >= 0 and code.co_code[tb.tb_lasti] == raise_statement:
            return False
    return is_about_tracing(error)


def is_from_jax(error: BaseException) -> bool:
    """Such as a shape error. JAX may have removed its own frames from the traceback, and then says so."""
    tb = _innermost(error)
    notes = f"{getattr(error, '__notes__', '')}{error.__cause__!r}"
    return "JAX has removed" in notes or (tb is not None and origins.is_jax_file(tb.tb_frame.f_code.co_filename))


def as_unbound_local(error: BaseException) -> BaseException:
    """Rewriting turns local variables into free ones, whose error has another type."""
    if type(error) is not NameError or "free variable" not in str(error):
        return error
    message = str(error).replace("free variable", "local variable").removesuffix(" in enclosing scope")
    return UnboundLocalError(message).with_traceback(error.__traceback__)


@functools.lru_cache(1024)
def _handled_ranges(code: types.CodeType) -> list[int]:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [offset for entry in entries for offset in (entry.start, entry.end)]


def may_be_caught() -> bool:
    """Whether a `try` or `with` of the traced function is open, so that a raising path may go on."""
    root = session.current().root_frame
    for frame in origins.frames():
        if frame is root:
            break
        filename = frame.f_code.co_filename
        is_foreign = not origins.is_own_file(filename) and not origins.is_jax_file(filename)
        if is_foreign and bisect.bisect_right(_handled_ranges(frame.f_code), frame.f_lasti) % 2:
            is_flax = frame.f_globals.get("__name__", "").startswith(("flax.", "contextlib"))
            if not is_flax:  # Flax only cleans up
                return True
    return False


def inevitable(failures: Sequence[Failure]) -> BaseException:
    """What to raise under an outer trace if no path returns, so that there is no result to go on with."""
    if len(failures) == 1:
        return failures[0].exception()
    texts = "; ".join(failure.text for failure in failures)
    return ControlFlowError(
        f"{origins.user_site()}: every path through this function raises, and a traced value decides which of "
        f"these it is: {texts}. Call it outside jit, vmap and scan to find out."
    )


def raise_at_run_time(code: Any, failures: Sequence[Failure]) -> None:
    """Under an outer trace, only a callback can stop the program."""

    def check(found: Any) -> None:
        if worst := int(np.max(found)):
            raise RuntimeError(messages[worst - 1])

    messages = tuple(failure.text for failure in failures)
    failed = gate(code != 0)
    masked = jnp.where(failed, code, 0)
    lax.cond(failed, lambda: jax.debug.callback(check, masked), lambda: None)
