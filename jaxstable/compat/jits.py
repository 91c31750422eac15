"""The insides of `jax.jit`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from jax._src import api_util, core, pjit, traceback_util
from jax._src.interpreters import partial_eval

from jaxstable.compat import originals, version
from jaxstable.compat.classes import ClosedJaxpr, JitFunction

# Instance attributes of JAX's objects that only describe them.
DESCRIPTIVE_ATTRIBUTES = frozenset({"_jit_info"})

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


def has_lost_its_options(value: object) -> bool:
    """Whether this is a copied or unpickled jitted function, which keeps them only where they cannot be read."""
    return type(value) is JitFunction and "_jit_info" not in vars(value)


def options_of(jitted: JitFunction) -> tuple:
    return _option_fields(jitted._jit_info)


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


def with_slow_path_hook(
    jitted: JitFunction, around: Callable[[tuple], contextlib.AbstractContextManager]
) -> JitFunction:
    """A copy of `jitted` whose calls run inside `around(args)` when they leave JAX's C++ dispatch.

    Only such a call can compile. The others cost what they did before.
    """
    state = jitted.__getstate__()
    slow_path = state["cache_miss"]

    def hooked_slow_path(*args: object) -> object:
        with around(args):
            return slow_path(*args)

    hooked = JitFunction.__new__(JitFunction)
    hooked.__setstate__({**state, "cache_miss": hooked_slow_path})
    vars(hooked).update(vars(jitted))
    return hooked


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
