"""What `jax.jit` returns while the switch is on."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import jax

from jaxstable.capture import layouts
from jaxstable.capture.calls import Keywords
from jaxstable.compat import jits
from jaxstable.compat.classes import JitFunction
from jaxstable.switch.calls import Calls
from jaxstable.switch.transforms import PlainJit


class SwitchedJit:
    """Passes for JAX's own jitted function, whose attributes it shares. Only a call is different."""

    __slots__ = ("__dict__", "__weakref__", "_calls", "_options", "_plain")
    __class__ = property(lambda self: JitFunction)  # type: ignore[assignment]
    _fun: Callable

    def __init__(self, plain: JitFunction, options: Keywords) -> None:
        self._plain, self._options = plain, options
        self._calls: Calls | None = None  # most functions that a library jits are never called
        self.__dict__ = vars(plain)

    def _find_calls(self) -> Calls:
        self._calls = self._calls or Calls.of(self._fun, PlainJit(self._plain, self._options))
        return self._calls

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return (self._calls or self._find_calls()).run(self._fun, self._plain, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __repr__(self) -> str:
        return repr(self._plain)

    def __reduce_ex__(self, protocol: object) -> Any:
        return _unchanged, (self._plain,)

    def __copy__(self) -> "SwitchedJit":
        return SwitchedJit(self._plain, self._options)

    def __deepcopy__(self, memo: dict) -> "SwitchedJit":
        return SwitchedJit(jits.jit_like(self._plain, copy.deepcopy(self._fun, memo)), self._options)

    def trace(self, /, *args: object, **kwargs: object) -> jax.stages.Traced:
        return self._find_calls().ahead_of_time(self._plain.trace(*args, **kwargs), args, kwargs)

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        self._plain.clear_cache()
        self._find_calls().clear_with_programs()

    def _cache_size(self) -> int:
        return self._plain._cache_size() + self._find_calls().count_own()


def _unchanged(plain: JitFunction) -> JitFunction:
    return plain


# A function that captures one reads it, and copies it, as it would JAX's own.
layouts.COMPOSITES[SwitchedJit] = layouts.COMPOSITES[JitFunction]
