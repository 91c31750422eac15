"""`stable_jit`."""

import functools
from collections.abc import Callable
from typing import Any, overload

from jaxstable.api.options import Jit, require_callable
from jaxstable.api.wrapper import P, R, Shortcut, Wrapped, wrap, wrap_with


class StableJit(Jit):
    """`stable_jit` with some options."""

    embeds_constants = True

    def decorator(self) -> Callable[[Callable], Callable]:
        return functools.partial(stable_jit, **self.options)


_without_options = Shortcut(StableJit(len, {}))


@overload
def stable_jit(fun: Callable[P, R], /, **options: object) -> Wrapped[P, R]: ...
@overload
def stable_jit(fun: None = None, /, **options: object) -> Callable[[Callable[P, R]], Wrapped[P, R]]: ...
def stable_jit(fun: Callable | None = None, /, **options: object) -> Any:
    """`jax.jit`, keyed on what the function is and reads instead of on its identity.

    A closure, partial, method or Flax module that is made again reuses the compiled program, and a change
    to captured state is always seen. Strings, callables and other objects may be passed without
    `static_argnums`, as may Python scalars whose value is needed.

    Args:
        fun: Any callable. Without it, the result is a decorator.
        **options: The options of `jax.jit`, `graph` and `graph_updates` of `nnx.jit`, and `donate` of `eqx.filter_jit`.

    Example:
        >>> import jax.numpy as jnp
        >>> def scaled(w):
        ...     return stable_jit(lambda x: w * x)
        >>> [float(scaled(jnp.float32(w))(2.0)) for w in (1, 2, 3)]
        [2.0, 4.0, 6.0]
        >>> scaled(None).cache_info()
        CacheInfo(hits=2, retraces=0, compiles=1)
    """
    if not callable(fun):
        if fun is None:
            return functools.partial(stable_jit, **options)
        require_callable(fun, "stable_jit")
    return wrap_with(fun, StableJit(fun, options)) if options else wrap(fun, _without_options.runner(fun))
