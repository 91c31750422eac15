"""What linen and NNX share: Flax's flags, axis rules, method interceptors and context managers."""

import sys
import threading
from collections.abc import Collection

from jaxstable import origins
from jaxstable.capture import rules
from jaxstable.capture.rules import DefaultSigns, Flags, LibraryRule, ThreadState

_NEVER_CALL_FLAX = frozenset({"jax", "jaxlib", "jaxstable", "numpy", "scipy", "optax", "equinox"})
_LINEN_MODULES = ("flax.linen", "flax.core")
_LINEN_FLAGS = ("flax_fix_rng_separator", "flax_preserve_adopted_names", "flax_return_frozendict")
_NNX_CONTEXTS = (
    ("flax.nnx.variablelib", "VARIABLE_CONTEXT", ("variable_hijax_stack", "variable_ref_stack", "eager_shard_stack")),
    ("flax.nnx.graphlib", "GRAPH_CONTEXT", ("graph_mode_stack", "graph_updates_stack")),
)


def _may_call_flax(module_name: str) -> bool:
    package = origins.package_of(module_name)
    return package not in _NEVER_CALL_FLAX and package not in sys.stdlib_module_names


def _nnx_stacks() -> list[list]:
    """Those of `use_eager_sharding`, `set_graph_mode` and the like. The last item of each applies."""
    stacks = []
    for module_name, context_name, names in _NNX_CONTEXTS:
        if (module := sys.modules.get(module_name)) is not None:
            context = getattr(module, context_name)
            stacks += [getattr(context, name) for name in names]
    return stacks


def thread_settings() -> tuple | None:
    """The axis rules, interceptors and NNX's settings, and whether a linen method is running. None for defaults."""
    linen, spmd = sys.modules.get("flax.linen.module"), sys.modules.get("flax.core.spmd")
    axis_rules = spmd._axis_rules.rules if spmd else ()
    interceptors = tuple(linen._global_interceptor_stack._storage) if linen else ()
    is_inside_module = linen is not None and linen._context.module_stack[-1] is not None
    of_nnx = tuple(tuple(stack[-1:]) for stack in _nnx_stacks())
    if axis_rules or interceptors or is_inside_module or any(of_nnx):
        return axis_rules, interceptors, is_inside_module, of_nnx
    return None


def _default_signs(modules: Collection[str]) -> DefaultSigns | None:
    """Thread-local attributes are slow to read, so the main thread's are reached directly. Its id is never reused."""
    linen, spmd = sys.modules.get("flax.linen.module"), sys.modules.get("flax.core.spmd")
    if linen is None or spmd is None or threading.current_thread() is not threading.main_thread():
        return None
    items = [(linen._context.module_stack, -1, None), (vars(spmd._axis_rules), "rules", ())]
    stacks = [] if _uses_only_linen(modules) else _nnx_stacks()
    return DefaultSigns(threading.get_ident(), items, empty=[linen._global_interceptor_stack._storage, *stacks])


def _uses_only_linen(modules: Collection[str]) -> bool:
    return all(module.startswith(_LINEN_MODULES) for module in filter(_may_call_flax, modules))


class Flax(LibraryRule):
    """Settings that change what a module traces to."""

    stateless_package = "flax"
    has_transforms = True
    only_cleans_up = True
    environment_prefixes = ("FLAX_",)
    computing_modules = ("flax.core", "flax.linen", "flax.nnx", "flax.struct", "flax.training.train_state")
    flag_names = ("compact", "nowrap", "method_handler_wrapped", "hijax", "ref", "eager_sharding")

    def may_be_used_by(self, modules: Collection[str]) -> bool:
        return any(map(_may_call_flax, modules))

    def flags(self, modules: Collection[str]) -> Flags | None:
        configurations = sys.modules.get("flax.configurations")
        if configurations is None:
            return None
        table = configurations.config._values
        only_linen = _uses_only_linen(modules)
        # Linen reads few of them, which are quicker to check one by one.
        return Flags(table, _LINEN_FLAGS if only_linen and table.keys() >= set(_LINEN_FLAGS) else None)

    def thread_state(self) -> ThreadState:
        return ThreadState("Flax's axis rules, interceptors and settings", thread_settings, _default_signs)

    def must_inline(self) -> bool:
        return bool(rules.running_objects())


RULES = [Flax()]
