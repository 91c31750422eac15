"""What an executable depends on besides its program: Python, JAX's settings and flags, the devices and the CPU."""

import contextlib
import functools
import os
import platform
import sys

import jax

from jaxstable.cache.disk import folder
from jaxstable.capture import rules
from jaxstable.compat import config, devices, executables

_VARIABLES = ("JAX_", "XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE", "TF_XLA_FLAGS")
# Settings and variables with these in their names only say what is logged, or concern JAX's own cache.
_WITHOUT_EFFECT = (
    "compilation_cache", "persistent_cache", "explain_cache_misses", "log_compiles", "logging_level", "no_tracing",
    "traceback_filtering", "transfer_guard",
)  # fmt: skip


def context() -> tuple:
    """The settings of this thread that are no plain values."""
    return config.trace_context(), devices.of_context()


def describe() -> str:
    """Settings can change at any time, so this is made anew for each miss."""
    prefixes = (*_VARIABLES, *(prefix for library in rules.libraries for prefix in library.environment_prefixes))
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    settings = {**jax.config.values, **variables}
    chosen = sorted((name, str(value)) for name, value in settings.items() if _may_have_effect(name))
    python = sys.version, sys.flags.optimize
    versions = folder.FORMAT, jax.__version__
    return folder.digest(repr((python, versions, _cpu(), executables.compiler_identity(), chosen)))


@functools.cache
def _may_have_effect(name: str) -> bool:
    return not any(word in name.lower() for word in _WITHOUT_EFFECT)


@functools.cache
def _cpu() -> tuple[str, ...]:
    """XLA compiles for all the features of the CPU at hand, and another may lack some."""
    found = [platform.system(), platform.machine()]
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as file:
        for line in file:
            if line.isspace():  # the end of the first core
                break
            if line.startswith(("model name", "flags", "Features", "CPU part")):
                found.append(line)
    return tuple(found)
