"""Ahead-of-time use of a wrapper: `trace`, `lower`, `eval_shape` and `precompile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import wrapt

from jaxstable import fresh
from jaxstable.cache import placement, programs, results
from jaxstable.cache.entry import HEADER, Entry
from jaxstable.cache.table import Table, table_of
from jaxstable.capture import values
from jaxstable.errors import ControlFlowError


def _prepare(table: Table, fun: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Entry, Sequence[Any], Any] | None:
    with fresh.suspended():
        found = table.prepare(fun, args, kwargs)
    if found is None:
        return None
    entry, operands = found
    return (entry, operands, ()) if entry.is_plain else (entry, operands[HEADER:], operands[HEADER - 1])


def precompile(table: Table, fun: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if (found := _prepare(table, fun, args, kwargs)) is not None:
        entry, operands, _ = found
        with programs.same_on_every_process():
            if entry.run is entry.program.jitted:
                _lower(entry.program, operands).compile()
            else:
                entry.run.precompile(*operands)  # type: ignore[attr-defined]


def _lower(program: programs.Program, operands: Sequence[Any]) -> Any:
    try:
        return program.jitted.lower(*operands)
    except ValueError as error:
        return program.jitted.lower(*placement.with_host_copies(error, operands, program.signature.arguments))


def eval_shape(table: Table, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    found = _prepare(table, fun, args, kwargs)
    if found is None:
        return jax.eval_shape(lambda *args, **kwargs: table.transform.call_inline(fun, args, kwargs), *args, **kwargs)
    entry, operands, references = found
    if len(entry.recipes) > 1:
        raise ControlFlowError(f"{entry.policy}\nSo the result has no one shape for eval_shape to give.")
    shapes = entry.program.jitted.eval_shape(*operands)
    return shapes if entry.is_plain else entry.recipes[0](results.Call(shapes, references))


def trace(table: Table, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Wrap the call in a `jax.jit` of its own, so that JAX's stages see the user's own arguments."""
    transform = table.transform
    found = _prepare(table, fun, args, kwargs)
    declared = [
        key
        for key in (*range(len(args)), *kwargs)
        if key in transform.static or key in _from_end(transform.static, args)
    ]
    if found is not None and found[0].changes_objects:
        statics = {key: args[key] if type(key) is int else kwargs[key] for key in declared}  # type: ignore[index]
        # JAX's own compiled form would drop the updates. The wrapper's call finds the same executable.
        return _Stage(found[0].program.jitted.trace(*found[1]), functools.partial(_call_in_place, table, fun, statics))
    if "compiler_options" in transform.jit_options:  # JAX allows them only on the outermost jit
        table = table_of(fun, transform.without_option("compiler_options"))
    constant = found[0].constant_leaves if found else set()
    dynamic_args = tuple(arg for n, arg in enumerate(args) if n not in declared)
    dynamic = dynamic_args, {key: value for key, value in kwargs.items() if key not in declared}
    tree: Any
    leaves, tree = jax.tree.flatten(dynamic)
    is_static = [not _is_traceable(leaf) or n in constant for n, leaf in enumerate(leaves)]

    def call(*traced_args: Any, **traced_kwargs: Any) -> Any:
        traced = iter(jax.tree.leaves((traced_args, traced_kwargs)))
        filled = [leaf if static else next(traced) for leaf, static in zip(leaves, is_static)]
        some_args, some_kwargs = jax.tree.unflatten(tree, filled)
        rest = iter(some_args)
        all_args = tuple(arg if n in declared else next(rest) for n, arg in enumerate(args))
        return table.call(fun, *all_args, **{**kwargs, **some_kwargs})

    def without_statics(*given_args: Any, **given_kwargs: Any) -> tuple[tuple, dict[str, Any]]:
        given = tree.flatten_up_to((given_args, given_kwargs))
        for leaf, value, static in zip(leaves, given, is_static):
            if static and value is not leaf and (not values.is_constant(leaf) or values.differs(value, leaf)):
                raise TypeError(f"This program was lowered for the static value {leaf!r}, but called with {value!r}.")
        return jax.tree.unflatten(tree, [None if static else value for value, static in zip(given, is_static)])

    call.__name__ = call.__qualname__ = table.function.name
    options = dict(getattr(transform, "options", {}))
    for name in ("static_argnums", "static_argnames", "donate_argnames"):
        options.pop(name, None)
    positions = [n for n in range(len(args)) if n not in declared]
    options["donate_argnums"] = tuple(new for new, n in enumerate(positions) if n in transform.donated)
    options["donate_argnames"] = tuple(key for key in kwargs if key in transform.donated)
    kept_args, kept_kwargs = without_statics(*dynamic[0], **dynamic[1]) if any(is_static) else dynamic
    traced = jax.jit(call, **options).trace(*kept_args, **kept_kwargs)

    def run(compiled: Any, given_args: tuple, given_kwargs: dict[str, Any]) -> Any:
        given_args, given_kwargs = without_statics(*given_args, **given_kwargs)
        return compiled(*given_args, **given_kwargs)

    return _Stage(traced, run) if any(is_static) else traced


def _call_in_place(table: Table, fun: Any, statics: dict, _compiled: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    all_args, all_kwargs = list(args), dict(kwargs)
    for key, value in statics.items():
        if type(key) is int:
            all_args.insert(key, value)
        else:
            all_kwargs[key] = value
    return table.call(fun, *all_args, **all_kwargs)


def _from_end(selection: Any, args: tuple) -> list[int]:
    return [key + len(args) for key in selection if type(key) is int and key < 0]


def _is_traceable(leaf: Any) -> bool:
    return values.is_jax_value(leaf) or type(leaf) is jax.ShapeDtypeStruct


class _Stage(wrapt.BaseObjectProxy):
    """One of JAX's stages, whose compiled form is called through `run(compiled, args, kwargs)`."""

    def __init__(self, stage: Any, run: Callable) -> None:
        super().__init__(stage)
        self._self_run = run

    def lower(self, **options: Any) -> "_Stage":
        return _Stage(self.__wrapped__.lower(**options), self._self_run)

    def compile(self, *args: Any, **options: Any) -> "_Stage":
        return _Stage(self.__wrapped__.compile(*args, **options), self._self_run)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_run(self.__wrapped__, args, kwargs)
