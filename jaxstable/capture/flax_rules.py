"""What the walk must know about Flax. Flax is looked up in `sys.modules`, never imported."""

import sys
import threading
from collections.abc import Callable
from typing import Any

LINEN_BOOKKEEPING = ("_id", "_state")
_NNX_BOOKKEEPING = ("_trace_state", "_pytree__state")
FLAGS = frozenset({"compact", "nowrap", "method_handler_wrapped", "hijax", "ref", "eager_sharding"})
LINEN_MODULES = ("flax.linen", "flax.core")
_LINEN_FLAGS = ("flax_fix_rng_separator", "flax_preserve_adopted_names", "flax_return_frozendict")
VARIABLE_VALUE = "_raw_value"
_LINEN_CLASS_BOOKKEEPING = ("parent", "name", "scope", "_state", "_parent_ref", "_compact_name_scope_methods")


def _is_instance(value: Any, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(value), cls)


def is_linen_module(value: Any) -> bool:
    return _is_instance(value, "flax.linen.module", "Module")


def is_scope(value: Any) -> bool:
    return _is_instance(value, "flax.core.scope", "Scope")


def is_variable(value: Any) -> bool:
    return _is_instance(value, "flax.nnx.variablelib", "Variable")


def is_nnx_node(value: Any) -> bool:
    return is_variable(value) or _is_instance(value, "flax.nnx.pytreelib", "Pytree")


def is_nnx_bookkeeping(name: Any) -> bool:
    return name in _NNX_BOOKKEEPING


def is_unbound_linen_module(value: Any) -> bool:
    return is_linen_module(value) and vars(value).get("scope") is None


def attribute_kinds(value: Any) -> dict | None:
    """The table inside the immutable mapping in which an NNX module lists its data attributes."""
    return value._mapping if _is_instance(value, "flax.nnx.graphlib", "HashableMapping") else None


def trace_marker(node: Any) -> tuple[str, Any]:
    """The attribute by which an NNX object knows the trace that may change it, and its value."""
    name = _NNX_BOOKKEEPING[not is_variable(node)]
    return name, object.__getattribute__(node, name)


def adopt(node: Any) -> None:
    """Let the current trace change an NNX object."""
    if is_variable(node):
        marker = sys.modules["flax.nnx.tracers"].TraceState()
    else:
        marker = sys.modules["flax.nnx.pytreelib"].PytreeState()
    object.__setattr__(node, _NNX_BOOKKEEPING[not is_variable(node)], marker)


def can_update(node: Any) -> bool:
    return node._can_update if is_variable(node) else node._pytree__state.trace_state.is_valid()


def check_can_update(node: Any) -> None:
    if is_variable(node):
        node._check_can_update()
    elif is_nnx_node(node):
        node._check_valid_context(lambda: f"Cannot mutate {type(node).__name__} from a different trace level")


def running_modules() -> list[Any]:
    """The linen modules whose methods are running. A new submodule attaches itself to the last."""
    linen = sys.modules.get("flax.linen.module")
    return [] if linen is None else [module for module in linen._context.module_stack if module is not None]


def flags() -> dict[str, Any]:
    """The live table behind `flax.config`."""
    configurations = sys.modules.get("flax.configurations")
    return configurations.config._values if configurations else {}


def flags_test(constant: Callable[[Any], str], may_use_nnx: bool) -> str:
    """Source text for "a flag has changed". Linen reads few of them, which are quicker to check one by one."""
    table = flags()
    if may_use_nnx or not table.keys() >= set(_LINEN_FLAGS):
        return f"{constant(table)} != {constant(dict(table))}"
    return " or ".join(f"{constant(table)}[{constant(name)}] is not {constant(table[name])}" for name in _LINEN_FLAGS)


def ambient_test(constant: Callable[[Any], str]) -> str:
    """Source text for `ambient() is not None`, at a fraction of the cost once linen has been imported."""
    linen, spmd = sys.modules.get("flax.linen.module"), sys.modules.get("flax.core.spmd")
    thorough = f"{constant(ambient)}() is not None"
    if linen is None or spmd is None or threading.current_thread() is not threading.main_thread():
        return thorough
    # Thread-local attributes are slow to read, so the main thread's are reached directly. Its id is never reused.
    stack, interceptors = constant(linen._context.module_stack), constant(linen._global_interceptor_stack._storage)
    rules = f"{constant(vars(spmd._axis_rules))}['rules']"
    is_other_thread = f"{constant(threading.get_ident)}() != {constant(threading.get_ident())}"
    return f"({is_other_thread} or {stack}[-1] is not None or {interceptors} or {rules}) and {thorough}"


def ambient() -> Any:
    """Flax's thread-local settings, which JAX's own cache key leaves out. None where all are defaults."""
    modules = sys.modules
    linen, spmd = modules.get("flax.linen.module"), modules.get("flax.core.spmd")
    rules = spmd._axis_rules.rules if spmd else ()
    if linen is None:
        return (rules,) if rules else None
    interceptors, inside_module = linen._global_interceptor_stack._storage, linen._context.module_stack[-1]
    if rules or interceptors or inside_module is not None:
        return rules, tuple(interceptors), inside_module is not None
    return None


def is_class_bookkeeping(cls: type, name: str) -> bool:
    """Whether Flax put this attribute on the user's class for its own use."""
    module = getattr(sys.modules.get("flax.linen.module"), "Module", ())
    return name.startswith("_pytree__") or (name in _LINEN_CLASS_BOOKKEEPING and issubclass(cls, module))
