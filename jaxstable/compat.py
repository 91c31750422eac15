"""Every private JAX name that jaxstable uses, and every difference between JAX versions."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

import jax
import numpy as np
from jax._src import api_util, config, core, dtypes, pjit, shard_map, source_info_util, traceback_util, tree_util, util
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.sharding_impls import UnspecifiedValue
from jaxlib import _jax

from jaxstable.origins import is_jax_file, is_library_file

ArrayImpl: Any = _jax.ArrayImpl
JitFunction: Any = _jax.PjitFunction
Infer: Any = shard_map.Infer  # the default of in_specs
KeyArray: Any = type("KeyArray", (), {})
for _module in ("jax._src.random.prng", "jax._src.prng"):
    KeyArray = getattr(sys.modules.get(_module), "PRNGKeyArray", KeyArray)

# `jax.extend` exports these too, but importing it loads Pallas, which takes half as long as all of jaxstable.
Literal, Primitive, Var = core.Literal, core.Primitive, core.Var
jaxpr_as_fun, get_opaque_trace_state = core.jaxpr_as_fun, core.get_opaque_trace_state
register_cache = util.register_cache

# Configuration

trace_context: Callable[[], tuple] = config.trace_context
default_prng_impl: Any = config.default_prng_impl
is_top_level: Callable[[], bool] = core.trace_state_clean


def jit_is_disabled() -> bool:
    return config.disable_jit.value


def checks_vma() -> bool:
    return config._check_vma.value


def context_settings() -> dict[str, Any]:
    """The settings in JAX's trace context, by name."""
    settings = dict(zip(_jax.config.trace_context_names(), trace_context()))
    settings["jax_default_prng_impl"] = default_prng_impl.value
    return settings


def without_source_locations() -> contextlib.AbstractContextManager:
    return config.traceback_in_locations_limit(0)


# Pytrees

flatten_one_level: Callable[[Any], Any] = tree_util.default_registry.flatten_one_level


def flattener(node: Any) -> Callable[[Any], Any]:
    """`flatten_one_level` for this class. A rule written in Python runs twice as fast if it is called directly."""
    rule = getattr(tree_util._registry.get(type(node)), "to_iter", None)
    if type(rule) is not FunctionType or is_jax_file(rule.__code__.co_filename):
        return flatten_one_level
    # The table of rules is shared by all registries, so this one may belong to another.
    direct, registered = (list(flatten(node)[0]) for flatten in (rule, flatten_one_level))
    return rule if list(map(id, direct)) == list(map(id, registered)) else flatten_one_level


def is_unregistered_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and cls not in tree_util._registry


def is_tree_node(cls: type) -> bool:
    return tree_util.default_registry.is_node(cls) or is_unregistered_namedtuple(cls)


def tree_nodes(treedef: Any) -> tuple:
    """The kind, arity, metadata and class of each node."""
    return tuple(node[:4] for node in treedef.__getstate__()[1])


def child_labels(node: Any) -> list[str]:
    return [str(key) for key, _ in tree_util.flatten_one_level_with_keys(node)[0]]


def unflatten_one_level(cls: Any, metadata: Any, children: Iterable[Any]) -> Any:
    entry = tree_util._registry.get(cls)
    return cls(*children) if entry is None else entry.from_iter(metadata, tuple(children))


# jax.jit


def resolve_argnums(fun: Callable, *donated_and_static: Any) -> tuple:
    """Complete donate_argnums, donate_argnames, static_argnums and static_argnames from one another."""
    return api_util.resolve_argnums(fun, api_util.fun_signature(fun), *donated_and_static)


def name_inputs(traced: Any, source: str, names: Iterable[str]) -> None:
    """Make JAX's errors about `traced` speak of the user's function and variables."""
    traced.__fun_debug_info__ = core.DebugInfo("jit", source, tuple(names), core.initial_result_paths)


def jit_options(jitted: Any) -> tuple:
    return _get_jit_options(jitted._jit_info)


_get_jit_options = operator.itemgetter(
    *(n for n, name in enumerate(pjit.PjitInfo._fields) if not name.startswith("fun_"))
)


def jit_target(jitted: Any) -> Any:
    return jitted._fun


def jit_like(jitted: Any, fun: Callable) -> Any:
    return pjit._cpp_pjit(fun, jitted._jit_info)


@functools.cache
def _default_jit_options() -> Any:
    def traced(*inputs: Any) -> None: ...

    return jax.jit(traced)._jit_info  # type: ignore[attr-defined]


@traceback_util.api_boundary
def make_jaxpr(function: Callable, *args: Any) -> Any:
    """`jax.make_jaxpr(function)(*args)`, which spends a quarter of a small trace on setting up a `jit`."""
    options = _default_jit_options()._replace(fun_sourceinfo=api_util.fun_sourceinfo(function))
    found, _ = pjit._infer_params(function, options, args, {})
    closed = found.params["jaxpr"]
    if not found.consts:
        return closed
    if hasattr(closed, "with_consts"):
        return closed.with_consts(found.consts)
    return _ClosedJaxpr(partial_eval.convert_invars_to_constvars(closed.jaxpr, len(found.consts)), found.consts)


@contextlib.contextmanager
def observing_python_dispatch(around: Callable[[Any, Any], contextlib.AbstractContextManager]) -> Iterator[None]:
    """Run each jitted call that leaves JAX's C++ dispatch inside `around(function, jaxpr)`."""
    original = pjit._run_python_pjit

    def run(params: Any, args_flat: Any, fun: Any, *rest: Any) -> Any:
        with around(fun, params.params["jaxpr"]):
            return original(params, args_flat, fun, *rest)

    pjit._run_python_pjit = run  # type: ignore[assignment]
    try:
        yield
    finally:
        pjit._run_python_pjit = original


def python_dispatch_in(frame: FrameType) -> tuple[Any, tuple[tuple[str, str], ...]] | None:
    """If this frame dispatches a jitted call: its function, and the name and type of each argument."""
    if frame.f_code.co_name != "_run_python_pjit":
        return None
    params, fun = frame.f_locals["p"], frame.f_locals["fun"]
    return fun, _named_types(params.arg_names, params.in_avals)


def staged_call_in(frame: FrameType) -> tuple[str, tuple[tuple[str, str], ...]] | None:
    """The same for a jitted call that a transformation makes, with the function's file in place of the function."""
    if frame.f_code.co_name != "_pjit_call_impl_python":
        return None
    closed = frame.f_locals["jaxpr"]
    filename = open_jaxpr(closed)[0].debug_info.func_filename
    return (filename, _named_types(None, closed.in_avals)) if filename else None


def _named_types(names: Any, avals: Any) -> tuple[tuple[str, str], ...]:
    types = (aval.str_short() + " (weak type)" * getattr(aval, "weak_type", False) for aval in avals)
    return tuple(zip(names or ["an argument"] * len(avals), types))


def normalises(function: FunctionType, variable: str) -> bool:
    """Whether this is a result of `shard_map` or `vmap`, which fills in a default in its own closure as it runs."""
    return variable in ("mesh", "axis_names", "spmd_axis_name") and is_jax_file(function.__code__.co_filename)


# JAX's caches of traced functions

_OTHER_TRACE_CACHES = (
    ("jax._src.ad_checkpoint", "_trace_to_jaxpr"),
    ("jax._src.custom_derivatives", "_closure_convert_for_avals"),
    ("jax._src.lax.lax", "_trace_composite_to_jaxpr"),
    ("jax._src.state.discharge", "_initial_style_jaxpr"),
)


def trace_cache_misses() -> tuple[int, int]:
    """Traces stored so far in the main cache, and in those whose keys cannot be listed."""
    caches: list[Any] = [getattr(sys.modules.get(module), name, None) for module, name in _OTHER_TRACE_CACHES]
    others = sum(cache.cache_info().misses for cache in caches if hasattr(cache, "cache_info"))
    return partial_eval.trace_to_jaxpr.cache_info().misses, others


def reduction_cache_misses() -> int:
    """Traces stored so far by `lax.reduce`, `.at[].apply` and the like, mostly of JAX's own functions."""
    lax = sys.modules["jax._src.lax.lax"]
    return lax._reduction_jaxpr.cache_info().misses + lax._variadic_reduction_jaxpr.cache_info().misses


def refresh_narrowed_copy(array: np.ndarray) -> None:
    """JAX keeps the 32-bit copy of a 64-bit NumPy array by identity, for as long as any jaxpr holds it."""
    if array.dtype != dtypes.canonicalize_dtype(array.dtype):
        with np.errstate(all="ignore"):
            narrowed = np.asarray(dtypes.canonicalize_value(array))
            if narrowed.shape == array.shape and narrowed.flags.writeable:
                np.copyto(narrowed, array, casting="unsafe")


def functions_traced_under(token: object) -> list[Any]:
    position = next(n for n, value in enumerate(trace_context()) if value is token)
    keys = partial_eval.trace_to_jaxpr.cache_keys()
    return [key[0]() for key in keys if key[1][position : position + 1] == (token,)]


def clear_trace_cache() -> None:
    partial_eval.trace_to_jaxpr.cache_clear()


# Traces and tracers


def current_trace() -> Any:
    return core.trace_ctx.trace


def is_differentiating(trace: Any) -> bool:
    return isinstance(trace, ad.JVPTrace | ad.LinearizeTrace)


def is_batching(trace: Any) -> bool:
    return isinstance(trace, batching.BatchTrace)


def trace_stack() -> Iterator[Any]:
    """The running transformations, innermost first, up to one that stages or evaluates."""
    trace = current_trace()
    yield trace
    while is_differentiating(trace) or is_batching(trace):
        trace = trace.parent_trace
        yield trace


def is_evaluating(trace: Any) -> bool:
    return trace is None or trace is core.eval_trace


def trace_of(tracer: Any) -> Any:
    return tracer._trace


def key_data_aval(key: Any) -> tuple:
    """What decides a typed key's abstract value, which itself takes 15 µs to compute."""
    return key._impl, key._base_array.aval


class BoolHook:
    """Lets `answer` decide `bool(tracer)` while any thread is inside the block.

    JAX offers no hook for this. `answer` returns None to leave a tracer to JAX.
    """

    def __init__(self, answer: Callable[[Any], bool | None]) -> None:
        self._answer, self._lock, self._users = answer, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._original = original = core.ShapedArray._bool

                def _bool(aval: Any, tracer: Any) -> bool:
                    answer = self._answer(tracer)
                    return original(aval, tracer) if answer is None else answer

                core.ShapedArray._bool = _bool  # type: ignore[method-assign]

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                core.ShapedArray._bool = self._original  # type: ignore[method-assign]


# Jaxprs

_ClosedJaxpr: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)
JAXPR_TYPES = (core.Jaxpr, _ClosedJaxpr)


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr with `constvars`, `invars` and `eqns`, and the values of its constvars."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def bind(eqn: Any, operands: Iterable[Any], **changed_params: Any) -> list[Any]:
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changed_params}))
    return list(result) if eqn.primitive.multiple_results else [result]


@contextlib.contextmanager
def equation_context(eqn: Any) -> Iterator[None]:
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def equation_site(eqn: Any) -> str:
    for frame in eqn.source_info.traceback.frames if eqn.source_info.traceback else ():
        if not is_library_file(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}"
    return "an unknown line"


def scan_sizes(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def is_plain_scan(eqn: Any) -> bool:
    return len(eqn.outvars) == len(open_jaxpr(eqn.params["jaxpr"])[0].outvars)


def is_plain_jit(eqn: Any) -> bool:
    """Whether inlining this `jit` equation loses nothing."""
    params = eqn.params
    return (
        all(isinstance(s, UnspecifiedValue) for s in (*params["in_shardings"], *params["out_shardings"]))
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
    )


def set_weak_type(value: Any, dtype: Any, weak_type: bool) -> Any:
    return jax.lax.convert_element_type_p.bind(value, new_dtype=dtype, weak_type=weak_type, sharding=None)


_MODULES_WITH_RULES = ("nn.functions", "numpy.ufuncs", "numpy.linalg", "lax.other", "scipy.special")


@functools.lru_cache(1)
def _builtin_rules(_modules_loaded: int) -> frozenset[int]:
    modules = [sys.modules.get(f"jax._src.{name}") for name in _MODULES_WITH_RULES]
    members = [member for module in modules if module for member in vars(module).values()]
    members += [jit_target(member) for member in members if type(member) is JitFunction]
    return frozenset(id(member.jvp) for member in members if type(member) is jax.custom_jvp)


def builtin_rule(eqn: Any) -> Any:
    """The derivative rule of a `custom_jvp_call` if it is one of JAX's own, such as relu's, else None."""
    found = eqn.params["jvp_jaxpr_fun"].f
    for name in ("fn", "jvp"):
        if type(found) is not FunctionType or name not in found.__code__.co_freevars:
            return None
        found = found.__closure__[found.__code__.co_freevars.index(name)].cell_contents  # type: ignore[index]
    return found.f if id(getattr(found, "f", None)) in _builtin_rules(len(sys.modules)) else None
