"""`raise`, `except` and `with`, and the values in messages."""

import contextlib
import sys
from collections.abc import Iterator

import jax

from jaxstable.capture import forms, values
from jaxstable.flow import failures, session
from jaxstable.flow.runtime.branches import Thunk
from jaxstable.flow.session import Signal


class _Placeholder:
    """Shows in a message where a traced value would."""

    def __format__(self, _: str) -> str:
        return failures.TRACED

    def __repr__(self) -> str:
        return failures.TRACED


def shown(value: Thunk, is_text: bool = True) -> object:
    """A value in the message of an exception. Its path may never run, so tracing it must not fail."""
    try:
        result = value()
    except jax.errors.JAXTypeError:
        return _Placeholder()
    return _Placeholder() if is_text and values.is_tracer(result) else result


def written(value: object) -> object:
    """A value in a line of output."""
    if session.is_active() and (values.is_tracer(value) or values.is_host_number(value)):
        session.current().monitor.note_shown()
    return value


def exception(cls: object, make: Thunk) -> object:
    """What a `raise` raises. If making it needs traced values, a direct call makes it again with the real ones."""
    try:
        return make()
    except Exception as error:
        if not (isinstance(cls, type) and issubclass(cls, BaseException)):
            raise
        if not (session.is_active() and failures.is_tracing_mistake(error)) or failures.may_be_caught():
            raise
    return forms.new_exception(cls, (failures.TRACED,), {})


def check_raised(raised: object) -> object:
    """A path can end only in an `Exception`. Any other, such as `KeyboardInterrupt`, would end the whole trace."""
    cls = raised if isinstance(raised, type) else type(raised)
    current = session.local.session
    if current is not None and issubclass(cls, BaseException) and not issubclass(cls, Exception | Signal):
        current.monitor.note_host_step(f"this raises {cls.__name__}. Raise a subclass of Exception.")
    return raised


def check_caught() -> None:
    """A handler must not swallow an error that only the trace has."""
    error = sys.exception()
    if isinstance(error, Signal):
        raise error
    if isinstance(error, Exception) and session.is_active() and failures.is_tracing_mistake(error):
        raise error


def context(manager: contextlib.AbstractContextManager) -> contextlib.AbstractContextManager:
    """Nor must `contextlib.suppress`."""
    return _suppressing(manager) if type(manager) is contextlib.suppress else manager


@contextlib.contextmanager
def _suppressing(manager: contextlib.suppress) -> Iterator[None]:
    caught = None
    with manager:
        try:
            yield
        except BaseException as error:
            caught = error
            raise
    if isinstance(caught, Signal) or (isinstance(caught, Exception) and failures.is_tracing_mistake(caught)):
        raise caught
