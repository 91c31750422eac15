"""Ahead-of-time use of a wrapper: `trace`, `lower`, `eval_shape` and `precompile`."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import wrapt

from jaxstable.api.options import Jit
from jaxstable.cache import relocation
from jaxstable.cache.entry import Invocation
from jaxstable.cache.runner import Runner, runner_of
from jaxstable.capture import kinds, values
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call, Keywords
from jaxstable.capture.templates import Template
from jaxstable.compat import jits, originals
from jaxstable.errors import ControlFlowError
from jaxstable.programs.running import same_on_every_process
from jaxstable.tracing.transform import Transform

# Calls a compiled stage with the arguments that the user gave it.
_RunCompiled: TypeAlias = Callable[[Callable, tuple, Keywords], object]


def precompile(runner: Runner, call: Call) -> None:
    invocation = runner.prepare(call)
    if invocation is None:
        return
    entry = invocation.entry
    with same_on_every_process():
        if entry.executor is entry.program.jitted:
            _lower(invocation).compile()
        else:
            entry.executor.precompile(*invocation.operands)  # type: ignore[attr-defined]


def _lower(invocation: Invocation) -> jax.stages.Lowered:
    jitted = invocation.entry.program.jitted
    try:
        return jitted.lower(*invocation.operands)
    except ValueError as error:
        return jitted.lower(*relocation.with_host_copies(error, invocation).operands)


def eval_shape(runner: Runner, call: Call) -> Any:
    def inline(*args: object, **kwargs: object) -> object:
        return runner.transform.call_inline(Call(call.fun, args, kwargs))

    invocation = runner.prepare(call)
    if invocation is None:
        return originals.eval_shape(inline, *call.args, **call.kwargs)
    entry = invocation.entry
    if entry.policy is not None and len(entry.templates) > 1:
        raise ControlFlowError(f"{entry.policy.difference()}\nSo the result has no one shape for eval_shape to give.")
    shapes = entry.program.jitted.eval_shape(*invocation.operands)
    if entry.is_plain:
        return shapes
    without_writes = Template(entry.templates[0].result)
    return Builder(without_writes).build((shapes,) if entry.is_single else shapes, invocation.given)


def trace(runner: Runner, call: Call) -> Any:
    """Wrap the call in a `jax.jit` of its own, so that JAX's stages see the user's own arguments."""
    transform = runner.transform
    invocation = runner.prepare(call)
    declared = _DeclaredStatics(call, transform)
    if invocation is not None and invocation.entry.changes_objects:
        # JAX's own compiled form would drop the updates. The wrapper's call finds the same executable.
        traced = invocation.entry.program.jitted.trace(*invocation.operands)
        return _Stage(traced, lambda _, args, kwargs: declared.call(runner, args, kwargs))
    if "compiler_options" in transform.jit_options:  # JAX allows them only on the outermost jit
        runner = runner_of(call.fun, transform.without_option("compiler_options"))
    undeclared = _StaticLeaves(declared.others, invocation.entry.concrete_leaves if invocation else ())

    def call_wrapper(*args: object, **kwargs: object) -> object:
        return declared.call(runner, *undeclared.restore((args, kwargs)))

    def run_compiled(compiled: Callable, args: tuple, kwargs: Keywords) -> object:
        args, kwargs = undeclared.remove((args, kwargs))
        return compiled(*args, **kwargs)

    call_wrapper.__name__ = call_wrapper.__qualname__ = runner.function.name
    jitted = originals.jit(call_wrapper, **_outer_options(call, transform, declared))
    args, kwargs = undeclared.remove(declared.others) if undeclared.exist else declared.others
    traced = jitted.trace(*args, **kwargs)
    return _Stage(traced, run_compiled) if undeclared.exist else traced


class _DeclaredStatics:
    """The arguments of a call that are declared static. As in JAX, a compiled stage is called without them."""

    def __init__(self, call: Call, transform: Transform) -> None:
        keys = transform.static.keys_in(call)
        self._fun = call.fun
        self._positional = {key: call.args[key] for key in keys if isinstance(key, int)}
        self._named = {key: call.kwargs[key] for key in keys if isinstance(key, str)}
        self.other_positions = [position for position in range(len(call.args)) if position not in keys]
        other_args = tuple(call.args[position] for position in self.other_positions)
        self.others = other_args, {name: value for name, value in call.kwargs.items() if name not in keys}

    def call(self, runner: Runner, args: tuple, kwargs: Keywords) -> object:
        all_args = list(args)
        for position, value in self._positional.items():
            all_args.insert(position, value)
        return runner.call(self._fun, *all_args, **{**kwargs, **self._named})


class _StaticLeaves:
    """The leaves of some arguments that are static without being declared. JAX sees None in their place."""

    def __init__(self, arguments: tuple[tuple, Keywords], concrete: Collection[int]) -> None:
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(arguments)
        self._is_static = [
            not values.is_traceable(leaf) or position in concrete
            for position, outer_leaf in enumerate(kinds.leaves(arguments))
            for leaf in jax.tree.leaves(outer_leaf)
        ]
        self.exist = any(self._is_static)

    def remove(self, arguments: tuple[tuple, Keywords]) -> tuple[tuple, Keywords]:
        given = self._tree.flatten_up_to(arguments)
        for own, value, is_static in zip(self._leaves, given, self._is_static):
            if is_static and not values.is_same(value, own):
                raise TypeError(f"This program was lowered for the static value {own!r}, but called with {value!r}.")
        return self._tree.unflatten([None if is_static else leaf for leaf, is_static in zip(given, self._is_static)])

    def restore(self, arguments: tuple[tuple, Keywords]) -> tuple[tuple, Keywords]:
        traced = iter(jax.tree.leaves(arguments))
        leaves = [own if is_static else next(traced) for own, is_static in zip(self._leaves, self._is_static)]
        return self._tree.unflatten(leaves)


def _outer_options(call: Call, transform: Transform, declared: _DeclaredStatics) -> Keywords:
    """The user's options, for a function that takes only the arguments that are not declared static."""
    given = transform.options if isinstance(transform, Jit) else {}
    options = {name: value for name, value in given.items() if name not in jits.ResolvedArgnums._fields}
    donated = transform.donated.keys_in(call)
    options["donate_argnums"] = tuple(new for new, old in enumerate(declared.other_positions) if old in donated)
    options["donate_argnames"] = tuple(key for key in donated if isinstance(key, str))
    return options


class _Stage(wrapt.BaseObjectProxy):
    """One of JAX's stages, whose compiled form is called through `run`."""

    def __init__(self, stage: object, run: _RunCompiled) -> None:
        super().__init__(stage)
        self._self_run = run

    def lower(self, **options: object) -> "_Stage":
        return _Stage(self.__wrapped__.lower(**options), self._self_run)

    def compile(self, *args: object, **options: object) -> "_Stage":
        return _Stage(self.__wrapped__.compile(*args, **options), self._self_run)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._self_run(self.__wrapped__, args, kwargs)
