"""What linen and NNX share: Flax's flags, axis rules and method interceptors."""

import sys
import threading
from collections.abc import Collection

from jaxstable import origins
from jaxstable.capture.rules import DefaultSigns, Flags, LibraryRule, ThreadState

_NEVER_CALL_FLAX = frozenset({"jax", "jaxlib", "jaxstable", "numpy", "scipy", "optax", "equinox"})
_LINEN_MODULES = ("flax.linen", "flax.core")
_LINEN_FLAGS = ("flax_fix_rng_separator", "flax_preserve_adopted_names", "flax_return_frozendict")


def _may_call_flax(module_name: str) -> bool:
    package = origins.package_of(module_name)
    return package not in _NEVER_CALL_FLAX and package not in sys.stdlib_module_names


def thread_settings() -> tuple | None:
    """The axis rules, the interceptors, and whether a linen method is running. None where all are defaults."""
    linen, spmd = sys.modules.get("flax.linen.module"), sys.modules.get("flax.core.spmd")
    axis_rules = spmd._axis_rules.rules if spmd else ()
    if linen is None:
        return (axis_rules,) if axis_rules else None
    interceptors = linen._global_interceptor_stack._storage
    is_inside_module = linen._context.module_stack[-1] is not None
    if axis_rules or interceptors or is_inside_module:
        return axis_rules, tuple(interceptors), is_inside_module
    return None


def _default_signs() -> DefaultSigns | None:
    """Thread-local attributes are slow to read, so the main thread's are reached directly. Its id is never reused."""
    linen, spmd = sys.modules.get("flax.linen.module"), sys.modules.get("flax.core.spmd")
    if linen is None or spmd is None or threading.current_thread() is not threading.main_thread():
        return None
    items = [(linen._context.module_stack, -1, None), (vars(spmd._axis_rules), "rules", ())]
    return DefaultSigns(threading.get_ident(), items, empty=[linen._global_interceptor_stack._storage])


class Flax(LibraryRule):
    """Settings that change what a module traces to."""

    stateless_package = "flax"
    only_cleans_up = True
    flag_names = ("compact", "nowrap", "method_handler_wrapped", "hijax", "ref", "eager_sharding")

    def may_be_used_by(self, modules: Collection[str]) -> bool:
        return any(map(_may_call_flax, modules))

    def flags(self, modules: Collection[str]) -> Flags | None:
        configurations = sys.modules.get("flax.configurations")
        if configurations is None:
            return None
        table = configurations.config._values
        only_linen = all(module.startswith(_LINEN_MODULES) for module in filter(_may_call_flax, modules))
        # Linen reads few of them, which are quicker to check one by one.
        return Flags(table, _LINEN_FLAGS if only_linen and table.keys() >= set(_LINEN_FLAGS) else None)

    def thread_state(self) -> ThreadState:
        return ThreadState("Flax's axis rules and interceptors", thread_settings, _default_signs)


RULES = [Flax()]
