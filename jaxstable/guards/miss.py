"""What a guard returns when it fails."""

from collections.abc import Hashable

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import traces
from jaxstable.compat.classes import ArrayImpl

# After a guard has passed, the runner gets to see these errors of the program before the caller does.
RECOVERABLE = (ValueError, FloatingPointError, jax.errors.JaxRuntimeError)


class Miss:
    """The line of the guard that failed, and the value that failed it."""

    __slots__ = ("found", "line")

    def __init__(self, line: int, found: object) -> None:
        self.line = line
        self.found = found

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
