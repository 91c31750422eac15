"""Drop-in JAX transforms that never go stale, never recompile needlessly, and compile Python control flow."""

import sys
from typing import TYPE_CHECKING

from jaxstable import released_pickles  # noqa: F401

__all__ = [
    "ControlFlowError",
    "RecompileWarning",
    "assert_no_compiles",
    "cond_dispatch",
    "install",
    "key_by",
    "set_cache_dir",
    "stable_cond",
    "stable_fori_loop",
    "stable_jit",
    "stable_map",
    "stable_scan",
    "stable_shard_map",
    "stable_switch",
    "stable_while_loop",
    "watch",
]

# JAX reads its environment variables when it is imported, and under `python -m jaxstable script.py` the
# script must get to set them first. There, the names below are imported on first use.
_runs_a_script = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__

if TYPE_CHECKING or not _runs_a_script:
    from jaxstable.api.disk import set_cache_dir
    from jaxstable.api.dispatch import cond_dispatch
    from jaxstable.api.jit import stable_jit
    from jaxstable.api.keys import key_by
    from jaxstable.api.lax import (
        stable_cond,
        stable_fori_loop,
        stable_map,
        stable_scan,
        stable_switch,
        stable_while_loop,
    )
    from jaxstable.api.shard_map import stable_shard_map
    from jaxstable.diagnostics.watch import assert_no_compiles, watch
    from jaxstable.errors import ControlFlowError, RecompileWarning
    from jaxstable.switch.install import install
else:
    import importlib

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'jaxstable' has no attribute {name!r}")
        importlib.import_module("jax")  # which starts the report, before any module that it needs is half loaded
        return vars(importlib.reload(sys.modules[__name__]))[name]
