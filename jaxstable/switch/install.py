"""`install`, which swaps the names by which a program finds JAX's transforms."""

import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Self

import jax

from jaxstable import collector, origins

_lock = threading.Lock()


class Installation:
    """What `install` returns. As a context manager, it leaves the switch as that call found it."""

    def __init__(self, was_installed: bool) -> None:
        self._was_installed = was_installed

    def uninstall(self) -> None:
        """Put JAX's functions back, however often `install` has been called."""
        _switch(is_on=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._was_installed:
            self.uninstall()

    def __repr__(self) -> str:
        return "<jaxstable.install(): call .uninstall() to undo it>"


def install() -> Installation:
    """Remove the needless compiles of code that uses plain JAX, as `python -m jaxstable --fix` does.

    It replaces `jax.jit`, and `scan`, `while_loop`, `fori_loop`, `cond`, `switch` and `map` of `jax.lax`. Functions
    that were jitted earlier stay as they are, so call it before importing other libraries. Results are JAX's own,
    unless JAX would have kept an old value of a variable: then the new value is used, with a warning.

    Example:
        >>> import jax
        >>> def total(w):
        ...     return jax.lax.scan(lambda c, x: (c + w * x, None), 0.0, xs)[0]
        >>> xs, weights = jax.numpy.ones(3), [jax.numpy.float32(w) for w in (1, 2, 3)]
        >>> with install(), watch() as report:
        ...     totals = [total(w) for w in weights]
        >>> [float(each) for each in totals], report.compiles
        ([3.0, 6.0, 9.0], 1)
    """
    return Installation(was_installed=_switch(is_on=True))


def _switch(is_on: bool) -> bool:
    """Returns whether it was on."""
    with collector.paused():
        from jaxstable.switch import replacements

    with _lock:
        was_on, replacements.is_on = replacements.is_on, is_on
        pairs = replacements.BY_ORIGINAL.items()
        _rebind({old.__name__: (old, new) if is_on else (new, old) for old, new in pairs})
    return was_on


def _rebind(swaps: Mapping[str, tuple[Callable, Callable]]) -> None:
    """In JAX's public modules, and wherever `from jax import jit` or the like has copied one of these names."""
    others = [
        module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and origins.package_of(name) not in ("jax", "jaxstable")
    ]
    for module in (jax, jax.lax, *others):
        namespace = object.__getattribute__(module, "__dict__")  # a lazy module would load at a plain access
        for name, (old, new) in swaps.items():
            if namespace.get(name) is old:
                namespace[name] = new
