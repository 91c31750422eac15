"""The insides of `jax.jit`."""

import contextlib
import copy
import functools
import inspect
import keyword
import operator
import re
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import api_util, core, pjit, source_info_util, traceback_util, tree_util
from jax._src.interpreters import partial_eval
from jax._src.lib import jax_jit
from jax._src.sharding_impls import UnspecifiedValue
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from jaxstable import origins
from jaxstable.compat import config, originals, traces, version
from jaxstable.compat.classes import AnyJaxpr, ArrayImpl, Aval, ClosedJaxpr, JitFunction, KeyArray

# Instance attributes of JAX's objects that only describe them.
DESCRIPTIVE_ATTRIBUTES = frozenset({"_jit_info"})

# The value of `inline` with which an outer trace gets the equations of a jitted function, and no call.
INLINE_WHEN_TRACED = jax.Inline.JAX_EARLY if version.INSTALLED >= (0, 11) else True  # type: ignore[attr-defined]

_option_fields = operator.itemgetter(
    *(position for position, name in enumerate(pjit.PjitInfo._fields) if not name.startswith("fun_"))
)
_make_jit = pjit._cpp_pjit
_infer_params = pjit._infer_params
_resolve_argnums = api_util.resolve_argnums


class ResolvedArgnums(NamedTuple):
    """The four options of `jax.jit` that select arguments, each completed from the others."""

    donate_argnums: tuple[int, ...]
    donate_argnames: tuple[str, ...]
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]


def resolve_argnums(fun: Callable, options: Mapping[str, object]) -> ResolvedArgnums:
    given: list = [options.get(name) for name in ResolvedArgnums._fields]
    return ResolvedArgnums(*_resolve_argnums(fun, api_util.fun_signature(fun), *given))


def name_inputs(traced: Callable, definition: str, names: Iterable[str]) -> None:
    """Make JAX's errors about `traced` speak of the user's function and variables."""
    vars(traced)["__fun_debug_info__"] = core.DebugInfo("jit", definition, tuple(names), core.initial_result_paths)


def copy_names(named: Callable, other: Callable) -> None:
    """From a function that has been through `name_inputs`. Some errors take them from the signature."""
    names = vars(other)["__fun_debug_info__"] = vars(named)["__fun_debug_info__"]
    other.__name__ = other.__qualname__ = names.func_name
    words = ["_".join(re.findall(r"\w+", name, re.ASCII)) for name in names.arg_names]
    if len(set(words)) == len(words) and all(word.isidentifier() and not keyword.iskeyword(word) for word in words):
        parameters = [inspect.Parameter(word, inspect.Parameter.POSITIONAL_ONLY) for word in words]
        vars(other)["__signature__"] = inspect.Signature(parameters)


def leaf_names(
    fun: Callable, args: tuple, kwargs: dict, static_argnums: Sequence[int], static_argnames: Sequence[str]
) -> list[str]:
    """What `jax.jit` would call each traced leaf of these arguments."""
    statics = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    return list(api_util.debug_info("jit", fun, args, kwargs, **statics).arg_names)  # type: ignore[arg-type]


def definition_of(jaxpr: AnyJaxpr) -> str:
    """The name, file and line of the function that was traced."""
    return jaxpr.debug_info.func_src_info


def name_like(function: Callable, name: str, jaxpr: AnyJaxpr) -> None:
    """For a function that evaluates this jaxpr again."""
    function.__name__ = function.__qualname__ = name
    vars(function)["__fun_debug_info__"] = jaxpr.debug_info._replace(result_paths=core.initial_result_paths)


@functools.cache
def hide_own_frames() -> None:
    """From now on, the line that JAX records for an operation is never one of ours."""
    source_info_util.register_exclusion(origins.OWN_FOLDER)
    source_info_util.register_exclusion(origins.GENERATED_FILE)


def has_lost_its_options(value: object) -> bool:
    """Whether this is a copied or unpickled jitted function, which keeps them only where they cannot be read."""
    return type(value) is JitFunction and "_jit_info" not in vars(value)


def options_of(jitted: JitFunction) -> tuple:
    return _option_fields(jitted._jit_info)


def statics_of(jitted: JitFunction) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and the names of its static arguments."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def function_of(jitted: JitFunction) -> Callable:
    return jitted._fun


def jit_like(jitted: JitFunction, fun: Callable) -> JitFunction:
    return _make_jit(fun, jitted._jit_info)


@functools.cache
def _default_options() -> pjit.PjitInfo:
    def traced(*inputs: object) -> None: ...

    return vars(originals.jit(traced))["_jit_info"]


@traceback_util.api_boundary
def make_jaxpr(function: Callable, *args: object) -> ClosedJaxpr:
    """`jax.make_jaxpr(function)(*args)`, which spends a quarter of a small trace on setting up a `jit`."""
    options = _default_options()._replace(fun_sourceinfo=api_util.fun_sourceinfo(function))
    found, _ = _infer_params(function, options, args, {})
    return _closed_jaxpr(found)


def _closed_jaxpr(found: pjit.PjitParams) -> ClosedJaxpr:
    closed = found.params["jaxpr"]
    if not found.consts:
        return closed
    # `jit` turns captured tracers into its first inputs. Turn them back into consts.
    if version.INSTALLED >= (0, 11, 1):
        return closed.with_consts(found.consts)
    with_constvars = vars(partial_eval)["convert_invars_to_constvars"](closed.jaxpr, len(found.consts))
    if version.INSTALLED >= (0, 11):
        return with_constvars.with_consts(found.consts)
    return ClosedJaxpr(with_constvars, found.consts)


def flatten_call(
    args: tuple, kwargs: dict, static_argnums: Sequence[int], static_argnames: Sequence[str]
) -> tuple[Hashable, list]:
    """The static arguments with the structure of the others, as `jax.jit` compares them, and the leaves."""
    return jax_jit.parse_arguments(
        args, tuple(kwargs.values()), tuple(kwargs), static_argnums, static_argnames, tree_util.tracing_registry
    )


def key_of_call(structure: Hashable, leaves: Sequence[Any]) -> Hashable:
    """What `jax.jit` keys the traces of a function on, and whether a transformation is running."""
    types = [leaf.aval if type(leaf) is ArrayImpl else _type_of(leaf) for leaf in leaves]
    return structure, config.trace_context(), traces.is_top_level(), *types


def _type_of(leaf: object) -> Hashable:
    return traces.key_data_type(leaf) if type(leaf) is KeyArray else core.shaped_abstractify(leaf)


class JaxsTrace(NamedTuple):
    """What `jax.jit` makes of a call."""

    closed: ClosedJaxpr
    name: str
    argument_names: Sequence[str]
    out_tree: PyTreeDef
    in_shardings: tuple[Sharding | None, ...] | None  # None in place of a tuple of them
    out_shardings: tuple[Sharding | None, ...] | None
    donated: tuple[int, ...]


@traceback_util.api_boundary
def trace_as_jax(jitted: JitFunction, args: tuple, kwargs: dict) -> JaxsTrace | None:
    """Through JAX's cache. None if the call has more to it: layouts, a chosen device, or values other than arrays."""
    options = jitted._jit_info
    found, _ = _infer_params(jitted._fun, options, args, kwargs)
    params, closed, start = found.params, _closed_jaxpr(found), len(found.consts)
    shardings = (*params["in_shardings"], *params["out_shardings"])
    avals = (*closed.in_avals, *closed.out_avals, *map(core.typeof, closed.consts))
    if (
        options.device
        or options.backend
        or closed.is_high
        or any(type(aval) is not Aval for aval in avals)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or not all(isinstance(sharding, Sharding | UnspecifiedValue) for sharding in shardings)
    ):
        return None
    return JaxsTrace(
        closed,
        params["name"],
        found.arg_names,
        found.out_tree,
        _specified(params["in_shardings"][start:]),
        _specified(params["out_shardings"]),
        tuple(position for position, is_donated in enumerate(params["donated_invars"][start:]) if is_donated),
    )


def _specified(shardings: Sequence[object]) -> tuple[Sharding | None, ...] | None:
    found = tuple(sharding if isinstance(sharding, Sharding) else None for sharding in shardings)
    return None if all(sharding is None for sharding in found) else found


def with_program_of(traced: jax.stages.Traced, other: jax.stages.Traced) -> jax.stages.Traced:
    """A stage with the pytrees of the first, which lowers and compiles as the second, whose leaves are the same."""
    mixed = copy.copy(traced)
    mixed._params = other._params
    return mixed


class Detour(NamedTuple):
    """What to do about a call that has left JAX's C++ dispatch, and about later ones of its types and shardings."""

    args: Sequence[object]
    # It takes every such call, with these arguments. Without it, later calls run on their own arguments whatever JAX
    # has compiled for these, which must lie on the same devices.
    function: Callable | None = None


def with_slow_path_hook(
    jitted: JitFunction,
    around: Callable[[tuple], contextlib.AbstractContextManager],
    detour: Callable[[tuple], Detour | None] = lambda _: None,
    other_slow_path: Callable[[tuple], Callable | None] = lambda _: None,
) -> JitFunction:
    """A copy of `jitted` whose calls run inside `around(args)` when they leave JAX's C++ dispatch.

    Only such a call can compile. The others cost what they did before. `other_slow_path(args)` may give one that
    stands in for JAX's own.
    """
    state = jitted.__getstate__()
    slow_path = state["cache_miss"]

    def hooked_slow_path(*args: object) -> object:
        if (found := detour(args)) is not None:
            if found.function is not None:
                return found.function(*found.args), None, False
            args = tuple(found.args)
        with around(args):
            return (other_slow_path(args) or slow_path)(*args)

    hooked = JitFunction.__new__(JitFunction)
    hooked.__setstate__({**state, "cache_miss": hooked_slow_path})
    vars(hooked).update(vars(jitted))
    return hooked


def slow_path_of_jit(jitted: JitFunction) -> Callable:
    return jitted.__getstate__()["cache_miss"]


def slow_path_of(compiled: jax.stages.Compiled) -> Callable:
    """For operands that it was compiled for. It answers as that of a `jax.jit` does, so later calls stay in C++."""
    executable: Any = compiled._executable
    # A compiled stage checks its arguments more strictly than `jax.jit`, which moves them to the device of its options.
    unchecked = compiled._params._replace(executable=types.SimpleNamespace(call=executable.unsafe_call))  # type: ignore[arg-type]
    return slow_path_of_jit(executable.create_cpp_call(unchecked))


@contextlib.contextmanager
def observing_slow_paths(
    around: Callable[[Callable, ClosedJaxpr], contextlib.AbstractContextManager],
) -> Iterator[None]:
    """Run every jitted call of the process that leaves JAX's C++ dispatch inside `around(function, jaxpr)`."""
    original = pjit._run_python_pjit

    def observed(params: pjit.PjitParams, args_flat: list, fun: Callable, *rest: object) -> object:
        with around(fun, params.params["jaxpr"]):
            return original(params, args_flat, fun, *rest)

    pjit._run_python_pjit = observed  # type: ignore[assignment]
    try:
        yield
    finally:
        pjit._run_python_pjit = original
