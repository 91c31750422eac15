"""Text that shows a traced value. It can be added to, written out or raised. Any other use needs the value."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxstable import origins
from jaxstable.compat.classes import DeferredTracer


class TextTracer(DeferredTracer):
    """`build(leaves)` gives the string, once the leaves have values. As a tracer, it is never looked into or copied."""

    __slots__ = ("build", "leaves", "need", "preview")

    def __init__(
        self, build: Callable[[Sequence], str], leaves: Sequence[jax.Array], preview: str, need: Callable[[], NoReturn]
    ) -> None:
        super().__init__(jax.typeof(np.zeros(0, bool)))
        self.build = build
        self.leaves = leaves
        self.preview = preview  # with a placeholder for each value
        self.need = need

    def tracers(self) -> list[jax.Array]:
        return list(self.leaves)

    def __getattribute__(self, name: str) -> Any:
        if not origins.is_own_file(sys._getframe(1).f_code.co_filename) and name != "aval":
            self.need()
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        is_for_a_message = sys._getframe(1).f_globals["__name__"] == "jaxstable.flow.failures"
        return self.preview if is_for_a_message else self.need()

    def __add__(self, other: object) -> Any:
        return _concatenated(self, other)

    def __radd__(self, other: object) -> Any:
        return _concatenated(other, self)

    def resolve(self, *_: object) -> NoReturn:
        self.need()

    __hash__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = resolve  # type: ignore[assignment]
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __mul__ = __rmul__ = __mod__ = resolve  # type: ignore[assignment]
    __format__ = __int__ = __float__ = __array__ = resolve  # type: ignore[assignment]


def joined(pieces: Sequence[Any]) -> str | TextTracer:
    traced = [piece for piece in pieces if type(piece) is TextTracer]
    if not traced:
        return "".join(pieces)
    # Only these go into the program's callback, which must hold no tracer.
    recipes: list[Any] = [(piece.build, len(piece.leaves)) if type(piece) is TextTracer else piece for piece in pieces]

    def build(leaves: Sequence) -> str:
        rest = iter(leaves)
        return "".join(
            each[0]([next(rest) for _ in range(each[1])]) if type(each) is tuple else each for each in recipes
        )

    preview = "".join(map(without_values, pieces))
    return TextTracer(build, [leaf for piece in traced for leaf in piece.leaves], preview, traced[0].need)


def _concatenated(*pieces: object) -> object:
    return joined(pieces) if all(type(piece) in (str, TextTracer) for piece in pieces) else NotImplemented


def without_values(value: Any) -> Any:
    return value.preview if type(value) is TextTracer else value
