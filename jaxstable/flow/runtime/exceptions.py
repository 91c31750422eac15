"""`raise`, `except` and `with`, and the values in messages."""

import sys

import jax

from jaxstable.capture import forms
from jaxstable.flow import failures, session
from jaxstable.flow.runtime.branches import Thunk
from jaxstable.flow.session import Signal


def shown(message: Thunk) -> object:
    """That of an exception, or a part of it. Its path may never run, so tracing it must not fail."""
    if not session.is_active() or failures.may_be_caught():
        return message()
    with session.current().forgiving():
        try:
            return message()
        except jax.errors.JAXTypeError:
            pass
    return failures.TRACED


def exception(cls: object, make: Thunk) -> object:
    """What a `raise` raises. If making it needs traced values, a direct call makes it again with the real ones."""
    is_class = isinstance(cls, type) and issubclass(cls, BaseException)
    if not is_class or not session.is_active() or failures.may_be_caught():
        return make()
    with session.current().forgiving():
        try:
            return make()
        except Exception as error:
            if not failures.is_tracing_mistake(error):
                raise
    return forms.new_exception(cls, (failures.TRACED,), {})  # type: ignore[arg-type]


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


class Context:
    """Wraps a context manager of the user's, so that it swallows no signal of ours and no mistake about tracing."""

    def __init__(self, manager: object) -> None:
        cls = type(manager)
        if not hasattr(cls, "__enter__") or not hasattr(cls, "__exit__"):
            raise TypeError(f"'{cls.__name__}' object does not support the context manager protocol")
        self._enter, self._exit = manager.__enter__, manager.__exit__  # type: ignore[attr-defined]

    def __enter__(self) -> object:
        return self._enter()

    def __exit__(self, cls: type | None, error: BaseException | None, traceback: object) -> bool:
        swallows = self._exit(cls, error, traceback)
        is_ours = isinstance(error, Signal) or (isinstance(error, Exception) and failures.is_tracing_mistake(error))
        return cls is not None and not is_ours and bool(swallows)
