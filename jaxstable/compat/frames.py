"""Recognises JAX's own frames and functions, to tell which plain JAX call is compiling."""

import gc
import inspect
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

import jax
from jax._src import pjit, shard_map

from jaxstable.compat import equations
from jaxstable.compat.classes import Aval
from jaxstable.origins import is_jax_file

_DISPATCH = pjit._run_python_pjit.__code__
_STAGED_CALL = pjit._pjit_call_impl_python.__code__
_EAGER_SHARD_MAP = shard_map._shard_map_impl.__code__
_AHEAD_OF_TIME = inspect.unwrap(jax.stages.Lowered.compile).__code__
_CONTROL_FLOW = frozenset({"scan", "while_loop", "fori_loop", "cond", "switch", "map"})


class ArgumentType(NamedTuple):
    """One argument of a jitted call, as text."""

    name: str
    type: str


def _argument_types(names: Sequence[str] | None, avals: Sequence[Aval]) -> tuple[ArgumentType, ...]:
    found = []
    for name, aval in zip(names or ["an argument"] * len(avals), avals):
        note = " (weak type)" if getattr(aval, "weak_type", False) else ""  # a Ref or a token has none
        found.append(ArgumentType(name, aval.str_short() + note))
    return tuple(found)


def dispatched_call(frame: FrameType) -> tuple[Callable, tuple[ArgumentType, ...]] | None:
    """If this frame dispatches a jitted call: its function and its arguments."""
    if frame.f_code is not _DISPATCH:
        return None
    params = frame.f_locals["p"]
    return frame.f_locals["fun"], _argument_types(params.arg_names, params.in_avals)


class Dispatched(NamedTuple):
    """What else JAX keys a jitted call on, beside the types of its arguments."""

    arguments: dict[str, object]  # by the user's names
    static: set[str]
    shardings: dict[str, object]  # of the committed arrays, and None for the others


def dispatched_arguments(frame: FrameType) -> Dispatched | None:
    """If this frame takes a call of a jitted function that has left JAX's C++ dispatch."""
    if frame.f_code not in pjit._cpp_pjit.__code__.co_consts or "args_flat" not in frame.f_locals:
        return None
    options, args, kwargs = (frame.f_locals[name] for name in ("jit_info", "args", "kwargs"))
    parameters = options.fun_signature.parameters.values() if options.fun_signature else ()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][: len(args)]
    names += [f"args[{position}]" for position in range(len(names), len(args))]
    static = {name for n, name in enumerate(names) if {n, n - len(args)}.intersection(options.static_argnums)}
    leaves = zip(frame.f_locals["p"].arg_names or (), frame.f_locals["args_flat"])
    return Dispatched(
        {**dict(zip(names, args)), **kwargs},
        static.union(options.static_argnames),
        {name: leaf.sharding if getattr(leaf, "_committed", False) else None for name, leaf in leaves},
    )


def staged_call(frame: FrameType) -> tuple[str, tuple[ArgumentType, ...]] | None:
    """The same for a jitted call that a transformation makes, with the function's file in place of the function."""
    if frame.f_code is not _STAGED_CALL:
        return None
    closed = frame.f_locals["jaxpr"]
    filename = equations.open_jaxpr(closed).debug_info.func_filename
    return (filename, _argument_types(None, closed.in_avals)) if filename else None


def is_eager_shard_map(code: CodeType) -> bool:
    return code is _EAGER_SHARD_MAP


def is_ahead_of_time_compile(code: CodeType) -> bool:
    return code is _AHEAD_OF_TIME


def control_flow_name(code: CodeType) -> str | None:
    """The name of the loop or branch of `jax.lax` that this code of JAX's implements, if any."""
    name = code.co_name.removeprefix("_")
    return name if name in _CONTROL_FLOW and "control_flow" in code.co_filename else None


def is_eager_operation(function: Callable) -> bool:
    """Whether JAX jitted this function itself, to run one primitive or one function of `jax.numpy`."""
    if getattr(function, "_apply_primitive", False):
        return True
    module = getattr(function, "__module__", None) or ""
    return module.startswith("jax.") and not hasattr(function, "__wrapped__")


def is_shard_mapped(function: Callable) -> bool:
    """`jax.shard_map` returns its own function behind the one that filters tracebacks."""
    if type(function) is not FunctionType or not is_jax_file(function.__code__.co_filename):
        return False
    held = gc.get_referents(*function.__closure__ or ())
    codes = [inner.__code__ for inner in held if type(inner) is FunctionType]
    return any(is_jax_file(code.co_filename) and "shard_map" in code.co_qualname for code in codes)
