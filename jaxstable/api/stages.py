"""Ahead-of-time use of a wrapper: `trace`, `lower`, `eval_shape` and `precompile`."""

import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import wrapt

from jaxstable.api.options import SHARDING_OPTIONS, Jit
from jaxstable.cache.entry import Invocation
from jaxstable.cache.runner import Runner
from jaxstable.capture import kinds, values
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call, Keywords
from jaxstable.capture.templates import Template
from jaxstable.compat import jits, originals, traces
from jaxstable.compat.classes import AbstractValue, Aval
from jaxstable.errors import ControlFlowError
from jaxstable.programs.running import NotStored, same_on_every_process
from jaxstable.tracing import shardings
from jaxstable.tracing.transform import Transform

# Calls a compiled stage with the arguments that the user gave it.
_RunCompiled: TypeAlias = Callable[[Callable, tuple, Keywords], object]


def precompile(runner: Runner, call: Call) -> None:
    try:
        _compile(_prepare(runner, call, needs_jaxpr=False)[1])
    except NotStored:
        _compile(_prepare(runner, call)[1])


def _compile(invocation: Invocation | None) -> None:
    if invocation is not None:
        entry = invocation.entry
        with same_on_every_process():
            getattr(entry.executor, "precompile", entry.program.precompile)(*invocation.operands)


def _prepare(runner: Runner, call: Call, needs_jaxpr: bool = True) -> tuple[Call, Invocation | None]:
    """Also gives the call in which whatever describes an array has become a `jax.ShapeDtypeStruct`."""
    call = _with_descriptions(runner, call, lambda leaf: isinstance(leaf, Aval))
    if any(map(_is_abstract, kinds.leaves(_DeclaredStatics(call, runner.transform).others))):
        return call, None  # such as the type of a Ref, which only JAX's own stages can make a tracer of
    try:
        return call, runner.prepare(call, needs_jaxpr)
    except (TypeError, AttributeError):
        # JAX takes any object with a shape and a dtype for an array. We have tried it as a static one first.
        described = _with_descriptions(runner, call, _looks_like_an_array)
        if described is call:
            raise
    return described, runner.prepare(described, needs_jaxpr)


def _is_abstract(leaf: object) -> bool:
    return isinstance(leaf, AbstractValue)


def _looks_like_an_array(leaf: object) -> bool:
    return not values.is_traceable(leaf) and hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _with_descriptions(runner: Runner, call: Call, describes: Callable[[object], bool]) -> Call:
    """The call itself if no leaf `describes` an array."""

    def replaced(key: int | str, argument: object) -> object:
        if key in static:
            return argument
        return shardings.map_leaves(lambda x, _: traces.shape_struct(x) if describes(x) else x, None, argument, "")

    static = runner.transform.static.keys_in(call)
    args = tuple(itertools.starmap(replaced, enumerate(call.args)))
    kwargs = {name: replaced(name, value) for name, value in call.kwargs.items()}
    is_same = all(map(operator.is_, (*args, *kwargs.values()), (*call.args, *call.kwargs.values())))
    return call if is_same else Call(call.fun, args, kwargs)


def _trace_program(invocation: Invocation) -> jax.stages.Traced:
    program, operands = invocation.entry.program, invocation.operands
    return program.jitted.trace(*program.placement.place(operands).operands)


def eval_shape(runner: Runner, call: Call) -> Any:
    def inline(*args: object, **kwargs: object) -> object:
        return runner.transform.call_inline(Call(call.fun, args, kwargs))

    call, invocation = _prepare(runner, call)
    if invocation is None:
        return originals.eval_shape(inline, *call.args, **call.kwargs)
    return _shapes(invocation)


def _shapes(invocation: Invocation) -> object:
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
    call, invocation = _prepare(runner, call)
    declared = _DeclaredStatics(call, transform)
    if invocation is not None and not _suits_jaxs_stages(invocation, transform):
        # The wrapper's call finds the same executable.
        return _Stage(
            _trace_program(invocation), lambda _, args, kwargs: _call(runner, declared.put_back(args, kwargs))
        )
    undeclared = _StaticLeaves(declared.others, invocation.entry.concrete_leaves if invocation else ())

    def call_wrapper(*args: object, **kwargs: object) -> object:
        return _call_without_jit(runner, declared.put_back(*undeclared.restore((args, kwargs))))

    def run_compiled(compiled: Callable, args: tuple, kwargs: Keywords) -> object:
        args, kwargs = undeclared.remove((args, kwargs))
        return compiled(*args, **kwargs)

    call_wrapper.__name__ = call_wrapper.__qualname__ = runner.function.name_of(call.fun)
    jitted = originals.jit(call_wrapper, **_outer_options(call, transform, declared))
    args, kwargs = undeclared.remove(declared.others) if undeclared.exist else declared.others
    jits.name_inputs(call_wrapper, runner.function.definition_of(call.fun), declared.leaf_names(args, kwargs))
    traced = jitted.trace(*args, **kwargs)
    return _Stage(traced, run_compiled) if undeclared.exist else traced


def _suits_jaxs_stages(invocation: Invocation, transform: Transform) -> bool:
    """JAX's compiled form would drop updates. It knows no library's shardings, and returns only arrays."""
    entry = invocation.entry
    if entry.changes_objects or shardings.has_library_prefix((transform.in_shardings, transform.out_shardings)):
        return False
    return len(entry.templates) != 1 or all(map(values.is_traceable, jax.tree.leaves(_shapes(invocation))))


def _call(runner: Runner, call: Call) -> object:
    return runner.call(call.fun, *call.args, **call.kwargs)


def _call_without_jit(runner: Runner, call: Call) -> object:
    """Under a `jax.jit` that has the same name and options as the program."""
    if (invocation := runner.prepare(call)) is None:
        return runner.transform.call_inline(call)
    with invocation.entry.program.inlined():
        return invocation.run()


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

    def leaf_names(self, args: tuple, kwargs: Keywords) -> list[str]:
        """JAX's names for the leaves of the other arguments."""
        whole = self.put_back(args, kwargs)
        return jits.leaf_names(self._fun, whole.args, whole.kwargs, list(self._positional), list(self._named))

    def put_back(self, args: tuple, kwargs: Keywords) -> Call:
        all_args = list(args)
        for position, value in self._positional.items():
            all_args.insert(position, value)
        return Call(self._fun, tuple(all_args), {**kwargs, **self._named})


class _StaticLeaves:
    """The leaves of some arguments that are static without being declared. JAX sees None in their place."""

    def __init__(self, arguments: tuple[tuple, Keywords], concrete: Collection[int]) -> None:
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(arguments)
        self._is_static = [
            not (values.is_traceable(leaf) or _is_abstract(leaf)) or position in concrete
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
    options = {name: value for name, value in given.items() if name in (*transform.jit_options, *SHARDING_OPTIONS)}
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
