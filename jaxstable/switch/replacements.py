"""What stands in for `jax.jit`, and for the loops and branches of `jax.lax`, while the switch is on."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax

from jaxstable import origins
from jaxstable.api.lax import as_predicate, on_host
from jaxstable.capture import rules, values
from jaxstable.compat import config, originals, traces
from jaxstable.switch.calls import Calls
from jaxstable.switch.jitted import SwitchedJit
from jaxstable.switch.transforms import PlainLax

# A reference to a replacement may outlive the switch, as in a partial. It then leads to JAX's own function.
is_on = False
_OWN_PACKAGES = ("jax", "jaxlib", "jaxstable")


def _is_switched_for(frame: FrameType) -> bool:
    """A library's own transforms rest on just how JAX's cache, and are switched only for a library that asks."""
    if not is_on:
        return False
    is_in_a_transform = False
    for each in origins.frames(frame):
        module = each.f_globals.get("__name__") or ""
        libraries = rules.for_module(module)
        if not any(library.has_transforms for library in libraries):
            if is_in_a_transform:
                return any(library.switches_transforms for library in libraries)
            return origins.package_of(module) not in _OWN_PACKAGES
        is_in_a_transform = True
    return False


def jit(*args: Any, **options: Any) -> Any:
    jitted = originals.jit(*args, **options)
    if not args:
        return functools.partial(jit, **options)
    return SwitchedJit(jitted, options) if _is_switched_for(sys._getframe(1)) else jitted


def _runs_a_lax_call() -> bool:
    """Under a trace, a loop or branch is compiled with the function around it."""
    return traces.is_top_level() and not config.jit_is_disabled() and _is_switched_for(sys._getframe(2))


def _scan(functions: tuple, init: object, xs: object, *options: Any) -> object:
    return originals.scan(functions[0], init, xs, *options)


def _while_loop(functions: tuple, init: object) -> object:
    return originals.while_loop(functions[0], functions[1], init)


def _fori_loop(functions: tuple, init: object, lower: Any, upper: Any, unroll: Any) -> object:
    return originals.fori_loop(lower, upper, functions[0], init, unroll=unroll)


def _cond(functions: tuple, pred: object, operands: tuple) -> object:
    return originals.cond(pred, functions[0], functions[1], *operands)


def _switch(functions: tuple, index: object, operands: tuple) -> object:
    return originals.switch(index, functions, *operands)


def _map(functions: tuple, xs: object, batch_size: int | None) -> object:
    return originals.map(functions[0], xs, batch_size=batch_size)


_SCAN = PlainLax("scan", _scan, 1, ["init", "xs"], ["length", "reverse", "unroll"])
_WHILE = PlainLax("while", _while_loop, 2, ["init_val"])
_FORI = PlainLax("fori_loop", _fori_loop, 1, ["init_val"], ["lower", "upper", "unroll"])
_COND = PlainLax("cond", _cond, 2, ["pred", "operands"])
_MAP = PlainLax("map", _map, 1, ["xs"], ["batch_size"])


@functools.cache
def _switch_among(count: int) -> PlainLax:
    return PlainLax("switch", _switch, count, ["index", "operands"])


def _run(transform: PlainLax, functions: tuple, *args: object) -> Any:
    plain = functools.partial(transform.run, functions)
    if not functions or not all(map(callable, functions)):
        return plain(*args)  # for JAX's error
    # JAX wraps the function of `map` anew on each call, and so never reuses a trace of it.
    calls = Calls(functions, transform) if transform is _MAP else Calls.of(functions, transform)
    return calls.run(functions, plain, args, {})


def _has_numbers(xs: object) -> bool:
    """JAX's error for a number that is scanned over is not the one for a traced number."""
    return not hasattr(xs, "shape") and any(map(values.is_python_scalar, jax.tree.leaves(xs)))


def scan(
    f: Callable,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *args: Any,
    **options: Any,
) -> Any:
    if args or options or not _runs_a_lax_call() or _has_numbers(xs):
        return originals.scan(f, init, xs, length, reverse, unroll, *args, **options)
    return _run(_SCAN, (f,), init, xs, length, reverse, unroll)


def while_loop(cond_fun: Callable, body_fun: Callable, init_val: Any) -> Any:
    if not _runs_a_lax_call():
        return originals.while_loop(cond_fun, body_fun, init_val)
    return _run(_WHILE, (cond_fun, body_fun), init_val)


def fori_loop(lower: Any, upper: Any, body_fun: Callable, init_val: Any, *, unroll: int | bool | None = None) -> Any:
    if not _runs_a_lax_call():
        return originals.fori_loop(lower, upper, body_fun, init_val, unroll=unroll)
    return _run(_FORI, (body_fun,), init_val, on_host(lower), on_host(upper), unroll)


def cond(pred: Any, true_fun: Callable, false_fun: Callable, *operands: Any, **options: Any) -> Any:
    operands, options = _with_keyword_operand(operands, options)
    if options or not _is_scalar(pred) or not _runs_a_lax_call():
        return originals.cond(pred, true_fun, false_fun, *operands, **options)
    return _run(_COND, (true_fun, false_fun), as_predicate(pred), operands)


def switch(index: Any, branches: Sequence[Callable], *operands: Any, **options: Any) -> Any:
    operands, options = _with_keyword_operand(operands, options)
    branches = tuple(branches)
    # JAX calls an only branch as plain Python.
    if options or len(branches) < 2 or not _is_scalar(index) or not _runs_a_lax_call():
        return originals.switch(index, branches, *operands, **options)
    return _run(_switch_among(len(branches)), branches, index, operands)


def _is_scalar(value: Any) -> bool:
    return values.is_jax_value(value) and not getattr(value, "shape", ())


def _with_keyword_operand(operands: tuple, options: dict) -> tuple[tuple, dict]:
    return ((options["operand"],), {}) if not operands and list(options) == ["operand"] else (operands, options)


def lax_map(f: Callable, xs: Any, *, batch_size: int | None = None) -> Any:
    if not _runs_a_lax_call() or _has_numbers(xs):
        return originals.map(f, xs, batch_size=batch_size)
    return _run(_MAP, (f,), xs, batch_size)


BY_ORIGINAL: dict[Callable, Callable] = {
    originals.jit: jit,
    originals.scan: scan,
    originals.while_loop: while_loop,
    originals.fori_loop: fori_loop,
    originals.cond: cond,
    originals.switch: switch,
    originals.map: lax_map,
}
for _original, _replacement in BY_ORIGINAL.items():
    _replacement.__doc__ = _original.__doc__
    vars(_replacement)["__signature__"] = inspect.signature(_original)
