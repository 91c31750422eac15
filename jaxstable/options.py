"""The options of `jax.jit`, checked once at decoration."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxstable import compat, origins
from jaxstable.cache import places
from jaxstable.cache.transform import Transform

_ARGNUM_OPTIONS = ("donate_argnums", "donate_argnames", "static_argnums", "static_argnames")
_OPTIONS = tuple(inspect.signature(jax.jit).parameters)[1:]


def require_callable(fun: Any, wrapper: str) -> None:
    if not callable(fun):
        raise TypeError(
            f"{origins.user_site()}: {wrapper} needs a callable, but got {type(fun).__name__}. "
            "Pass the function itself, and any options by keyword."
        )


def _frozen(value: Any) -> Hashable:
    return tuple(value.items()) if type(value) is dict else value


class Jit(Transform):
    options: dict[str, Any]

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), **dict.fromkeys(_OPTIONS), **self.options}

    def __init__(self, fun: Callable, options: dict[str, Any]) -> None:
        self.options = options
        if not options:
            return
        jax.jit(fun, **options)  # for JAX's own checks and messages
        donated_nums, donated_names, static_nums, static_names = compat.resolve_argnums(
            fun, *(options.get(name) for name in _ARGNUM_OPTIONS)
        )
        self.static = frozenset((*static_nums, *static_names))
        self.donated = frozenset((*donated_nums, *donated_names))
        self.in_places, self.out_places = options.get("in_shardings"), options.get("out_shardings")
        if type(self.in_places) is list:
            self.in_places = tuple(self.in_places)
        placed = ("in_shardings", "out_shardings", *_ARGNUM_OPTIONS)
        self.jit_options = {k: _frozen(v) for k, v in sorted(options.items()) if k not in placed and v is not None}
        in_key, out_key = places.key_of(self.in_places), places.key_of(self.out_places)
        self.key = (self.static, self.donated, in_key, out_key, tuple(self.jit_options.items()))
