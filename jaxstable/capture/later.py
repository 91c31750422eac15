"""Parts of a result that the host makes from the program's outputs, once it has run."""

from collections.abc import Callable

from jaxstable.capture import layouts
from jaxstable.capture.sources import SLOT, Step


class Later:
    """`function(*parts)`, yet to be called. It exists only from the end of a trace until its template is made."""

    __slots__ = ("function", "parts")

    def __init__(self, function: Callable, *parts: object) -> None:
        self.function = function
        self.parts = parts


class LaterNumber(Later):
    """One that gives a Python number, at least on some paths."""

    __slots__ = ()


layouts.COMPOSITES[Later] = layouts.COMPOSITES[LaterNumber] = layouts.Composite(
    (Step(SLOT, "function"), Step(SLOT, "parts")), lambda _, function, parts: function(*parts)
)
