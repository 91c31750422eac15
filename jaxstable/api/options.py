"""The options of `jax.jit`, checked once at decoration."""

import inspect
from collections.abc import Callable, Hashable

from jaxstable import origins
from jaxstable.capture.calls import Keywords, Selection
from jaxstable.compat import jits, originals
from jaxstable.tracing import shardings
from jaxstable.tracing.transform import Transform

_OPTION_NAMES = tuple(inspect.signature(originals.jit).parameters)[1:]
# The program takes other arguments than the user's function, so these cannot be passed on as they are.
_ABOUT_ARGUMENTS = ("in_shardings", "out_shardings", *jits.ResolvedArgnums._fields)


def require_callable(fun: object, wrapper: str) -> None:
    if not callable(fun):
        raise TypeError(
            f"{origins.user_site()}: {wrapper} needs a callable, but got {type(fun).__name__}. "
            "Pass the function itself, and any options by keyword."
        )


def _frozen(value: Hashable | dict) -> Hashable:
    return tuple(value.items()) if isinstance(value, dict) else value


class Jit(Transform):
    """The options of `jax.jit`. They are checked against `fun`, which is not kept."""

    def __init__(self, fun: Callable, options: Keywords) -> None:
        self.options = options
        if not options:
            return
        originals.jit(fun, **options)  # for JAX's own checks and messages
        argnums = jits.resolve_argnums(fun, options)
        self.static = Selection([*argnums.static_argnums, *argnums.static_argnames])
        self.donated = Selection([*argnums.donate_argnums, *argnums.donate_argnames])
        self.in_shardings, self.out_shardings = options.get("in_shardings"), options.get("out_shardings")
        if type(self.in_shardings) is list:
            self.in_shardings = tuple(self.in_shardings)
        self.jit_options = {
            name: _frozen(value)
            for name, value in sorted(options.items())
            if name not in _ABOUT_ARGUMENTS and value is not None
        }
        in_key, out_key = shardings.key_of(self.in_shardings), shardings.key_of(self.out_shardings)
        self.key = (self.static, self.donated, in_key, out_key, tuple(self.jit_options.items()))

    def describe(self) -> dict[str, object]:
        return {**super().describe(), **dict.fromkeys(_OPTION_NAMES), **self.options}
