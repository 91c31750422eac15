"""The options of `stable_jit`, checked once at decoration."""

import inspect
import itertools
from collections.abc import Callable, Hashable

from jaxstable import origins
from jaxstable.capture.calls import AllExcept, Keywords, Selection
from jaxstable.compat import jits, originals
from jaxstable.tracing import shardings
from jaxstable.tracing.transform import Transform

_OF_LIBRARIES = ("donate", "graph", "graph_updates")
_DONATE_CHOICES = ("none", "all", "all-except-first", "warn", "warn-except-first")
_OPTION_NAMES = (*tuple(inspect.signature(originals.jit).parameters)[1:], *_OF_LIBRARIES)
SHARDING_OPTIONS = ("in_shardings", "out_shardings")
# The program takes other arguments than the user's function, so these cannot be passed on as they are.
_ABOUT_ARGUMENTS = (*SHARDING_OPTIONS, *jits.ResolvedArgnums._fields)


def require_callable(fun: object, wrapper: str) -> None:
    if not callable(fun):
        raise TypeError(
            f"{origins.user_site()}: {wrapper} needs a callable, but got {type(fun).__name__}. "
            "Pass the function itself, and any options by keyword."
        )


def _frozen(value: Hashable | dict) -> Hashable:
    return tuple(value.items()) if isinstance(value, dict) else value


class Jit(Transform):
    """The options of `jax.jit`, `nnx.jit` and `eqx.filter_jit`. They are checked against `fun`, which is not kept."""

    def __init__(self, fun: Callable, options: Keywords) -> None:
        self.options = options
        if not options:
            return
        of_jax = {name: value for name, value in options.items() if name not in _OF_LIBRARIES}
        for name in of_jax.keys() & SHARDING_OPTIONS:
            of_jax[name] = shardings.without_library_prefixes(of_jax[name])
        originals.jit(fun, **of_jax)  # for JAX's own checks and messages
        argnums = jits.resolve_argnums(fun, options)
        self.static = Selection([*argnums.static_argnums, *argnums.static_argnames])
        self.donated = Selection([*argnums.donate_argnums, *argnums.donate_argnames])
        self.in_shardings, self.out_shardings = options.get("in_shardings"), options.get("out_shardings")
        if type(self.in_shardings) is list:
            self.in_shardings = tuple(self.in_shardings)
        self.jit_options = {
            name: _frozen(value)
            for name, value in sorted(of_jax.items())
            if name not in _ABOUT_ARGUMENTS and value is not None
        }
        donate = options.get("donate", "none")
        if donate != "none":
            self._donate_as_equinox(fun, donate)
        self.repeats_structure = options.get("graph") is not False and options.get("graph_updates") is not False
        in_key, out_key = shardings.key_of(self.in_shardings), shardings.key_of(self.out_shardings)
        of_libraries = donate, self.repeats_structure
        self.key = (self.static, self.donated, in_key, out_key, tuple(self.jit_options.items()), of_libraries)

    def _donate_as_equinox(self, fun: Callable, donate: str) -> None:
        if donate not in _DONATE_CHOICES:
            raise ValueError(f"{origins.user_site()}: donate must be one of {_DONATE_CHOICES}, not {donate!r}.")
        if self.donated:
            raise ValueError(f"{origins.user_site()}: pass donate, or donate_argnums and donate_argnames, not both.")
        first = jits.resolve_argnums(fun, {"donate_argnums": 0}) if donate.endswith("-except-first") else ()
        self.donated = AllExcept([*self.static, *itertools.chain(*first)])
        self.hides_unused_donations = donate.startswith("all")

    def describe(self) -> dict[str, object]:
        return {**super().describe(), **dict.fromkeys(_OPTION_NAMES), **self.options}
