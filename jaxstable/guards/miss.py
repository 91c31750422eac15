"""What a guard returns when it fails."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import traces
from jaxstable.compat.classes import ArrayImpl

# After a guard has passed, the runner gets to see these errors of the program before the caller does.
RECOVERABLE = (ValueError, FloatingPointError, jax.errors.JaxRuntimeError)


def argument_hint(argument: Any) -> Hashable:
    """The type of an array, or a simple static value. As with any hint, the entry that it leads to has its guard."""
    cls = type(argument)
    if cls is ArrayImpl:
        return id(traces.interned_aval(argument))
    return argument if cls is int or cls is str or cls is bool else None


class Miss:
    """The line of the guard that failed, and the value that failed it."""

    __slots__ = ("found", "line")

    def __init__(self, line: int, found: object) -> None:
        self.line = line
        self.found = found

    def position_in(self, args: tuple) -> int | None:
        """Of the argument that failed the guard, if it was a whole one that has a hint."""
        found = (position for position, argument in enumerate(args) if argument is self.found)
        return None if argument_hint(self.found) is None else next(found, None)

    def hint(self) -> Hashable:
        """Names this way of failing. It is only a shortcut, since the entry that it leads to has its own guard."""
        found = self.found
        if type(found) is ArrayImpl:
            return self.line, id(traces.interned_aval(found))
        if values.is_array(found) or type(found) is np.ndarray:
            return self.line, found.shape, found.dtype
        if type(found) is tuple and not values.is_constant(found):  # a trace context
            return self.line, tuple(map(id, found))
        try:
            return self.line, hash(found) if values.is_constant(found) else id(found)
        except TypeError:  # such as a slice
            return self.line
