"""A call, and the choice of some of its arguments."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

Keywords: TypeAlias = dict[str, Any]


class Call(NamedTuple):
    """What a wrapper was called with. For a replacement of `jax.lax`, `fun` may be a tuple of functions."""

    fun: Any
    args: tuple
    kwargs: Keywords

    def run(self) -> Any:
        return self.fun(*self.args, **self.kwargs)


class Selection(frozenset[int | str]):
    """Arguments by position or keyword, as `static_argnums` and `static_argnames` give them together."""

    __slots__ = ()

    def keys_in(self, call: Call) -> list[int | str]:
        """The positions and keywords of this call that are selected. A negative position counts from the end."""
        count = len(call.args)
        positions = [position for position in range(count) if position in self or position - count in self]
        return [*positions, *(name for name in call.kwargs if name in self)]

    def after_binding(self) -> "Selection":
        """The same arguments of a method, whose first has become part of the callable."""
        shifted: Iterable[int | str] = (key - 1 if type(key) is int and key > 0 else key for key in self if key != 0)
        return type(self)(shifted)


class AllExcept(Selection):
    """Every argument other than these."""

    __slots__ = ()

    def __contains__(self, key: object) -> bool:
        return not (type(key) is int and key < 0) and not super().__contains__(key)
