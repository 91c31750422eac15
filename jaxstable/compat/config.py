"""JAX's settings."""

import contextlib
from collections.abc import Callable

from jax._src import config, util
from jaxlib import _jax

trace_context: Callable[[], tuple] = config.trace_context
# JAX leaves this one out of its trace context, though a trace depends on it.
default_prng_impl = config.default_prng_impl
# Makes `jax.clear_caches()` call `cache_clear()` on an object, which it holds weakly.
register_cache = util.register_cache

_check_vma = config._check_vma
_disable_jit = config.disable_jit
_traceback_limit = config.traceback_in_locations_limit
_context_names = _jax.config.trace_context_names


def jit_is_disabled() -> bool:
    return _disable_jit.value


def runs_step_by_step() -> bool:
    """Whether a debugging aid is on that goes through a program's jaxpr."""
    return config.debug_nans.value or config.debug_infs.value or config.debug_key_reuse.value


def checks_vma() -> bool:
    """Whether the types of values say on which mesh axes they vary."""
    return _check_vma.value


def named_settings(context: tuple) -> dict[str, object]:
    """The settings in a trace context, by name. JAX gives all user contexts one name, so those are numbered."""
    settings: dict[str, object] = {}
    for position, (name, value) in enumerate(zip(_context_names(), context, strict=True)):
        settings[f"{name} {position}" if name in settings else name] = value
    return settings


def without_source_locations() -> contextlib.AbstractContextManager:
    return _traceback_limit(0)
