"""A program: a jitted jaxpr whose arrays, and whose scalars that have been seen to vary, are inputs."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from jaxstable.compat import config, equations, jits, originals, wide
from jaxstable.compat.classes import AnyJaxpr, Aval, ClosedJaxpr, Equation, JitFunction
from jaxstable.programs import callbacks, fingerprint, jaxprs
from jaxstable.programs.fingerprint import CapturedInput, Fingerprint
from jaxstable.programs.interpreter import Arrays, Interpreter
from jaxstable.programs.running import WrongProgram, same_on_every_process

# For each scalar literal of a jaxpr, the position among the program's scalar inputs of the one that replaces it.
Holes = Sequence[int | None]


class Signature(NamedTuple):
    """How a program is jitted."""

    argument_count: int
    in_shardings: tuple[Sharding | None, ...] | None
    out_shardings: tuple[Sharding | None, ...] | None
    donated: tuple[int, ...]
    out_tree: PyTreeDef
    options: tuple[tuple[str, Any], ...]  # the other options of `jax.jit`, with a dict as its items
    context: tuple

    @property
    def checked_argument_count(self) -> int:
        """How many arguments the program checks by itself. `in_shardings` changes the types that it sees."""
        return self.argument_count if self.in_shardings is None else 0

    def compiler_options(self) -> dict:
        """As a keyword for `jax.jit`, if there are any."""
        return {name: dict(value) for name, value in self.options if name == "compiler_options"}


class Observer(Protocol):
    """Is told of each call of a program that may compile."""

    def running_whole(self, operands: tuple) -> contextlib.AbstractContextManager: ...
    def running_part(self, operands: tuple) -> contextlib.AbstractContextManager: ...


class Draft(NamedTuple):
    """A trace from which a program can be made."""

    closed: ClosedJaxpr
    fingerprint: Fingerprint
    signature: Signature
    operands: Sequence[object]  # examples of the arguments and the extra inputs
    ignore_rules: bool  # the program will never be transformed, so the user's derivative rules can go
    aliases_scalars: bool  # the trace read a 0-d NumPy array, whose literal shares the user's buffer


class Program:
    """Takes the caller's arguments, then the extra inputs of its fingerprint, then one scalar for each hole.

    It holds none of the caller's arrays, and serves one trace context and one set of argument types.
    """

    def __init__(self, name: str, draft: Draft, holes: Holes, observer: Observer) -> None:
        found = draft.fingerprint
        self.holes = holes
        self.literal_values = found.literal_values()
        self.callbacks = found.callbacks
        self.rules = [] if draft.ignore_rules else found.rules
        self.signature = draft.signature
        self.observer = observer
        self.name = name
        self.variants: dict[Hashable, Callable] = {}  # other ways to run it, each made by the first entry that needs it

        body = _Body(draft, holes)
        operands = [*draft.operands, *self.scalar_inputs(found)]
        jitted = originals.jit(body.function(name), **_jit_options(draft.signature, len(operands)))
        self.jitted: JitFunction = jits.with_slow_path_hook(jitted, observer.running_whole)
        with same_on_every_process():
            self.jaxpr: ClosedJaxpr = self.jitted.trace(*operands).jaxpr
        body.finish(self.jaxpr)
        self.accepts = body.accepts

    def fits(self, literal_values: Sequence[bytes], other_callbacks: Sequence[object]) -> bool:
        """Whether it can stand for another trace with the same key."""
        filled: dict[int, bytes] = {}
        for hole, own, literal in zip(self.holes, self.literal_values, literal_values):
            if literal != (own if hole is None else filled.setdefault(hole, literal)):
                return False
        return self.has_callbacks_like(other_callbacks)

    def has_callbacks_like(self, others: Sequence[object]) -> bool:
        return callbacks.are_interchangeable(self.callbacks, others)

    def scalar_inputs(self, found: Fingerprint) -> list[np.ndarray]:
        by_hole = {hole: literal for hole, literal in zip(self.holes, found.literals) if hole is not None}
        return [fingerprint.literal_array(by_hole[hole]) for hole in range(len(by_hole))]

    def jit_part(self, function: Callable) -> JitFunction:
        """Jit a function that runs a part of this program."""
        jitted = originals.jit(function, **self.signature.compiler_options())
        return jits.with_slow_path_hook(jitted, self.observer.running_part)


def _jit_options(signature: Signature, operand_count: int) -> dict:
    options = {**dict(signature.options), **signature.compiler_options(), "donate_argnums": signature.donated}
    if signature.in_shardings is not None:
        options["in_shardings"] = signature.in_shardings + (None,) * (operand_count - signature.argument_count)
    if signature.out_shardings is not None:
        options["out_shardings"] = jax.tree.unflatten(signature.out_tree, signature.out_shardings)
    return options


class _Body:
    """What a program's `jax.jit` traces: first the draft, and after `finish` the program's own jaxpr."""

    def __init__(self, draft: Draft, holes: Holes) -> None:
        self._signature = draft.signature
        self._evaluate: Callable[..., Arrays] = lambda *inputs: _evaluate_draft(draft, holes, inputs)
        self.accepts: tuple | None = None  # the trace context and argument types of the first trace

    def finish(self, jaxpr: ClosedJaxpr) -> None:
        """Lets go of the draft, and with it of the caller's arrays."""
        self._evaluate = equations.jaxpr_as_function(jaxpr)

    def function(self, name: str) -> Callable:
        def program(*inputs: jax.Array) -> object:
            called_with = config.trace_context(), *map(jax.typeof, inputs[: self._signature.checked_argument_count])
            if self.accepts is not None and self.accepts != called_with:
                raise WrongProgram
            self.accepts = called_with
            return jax.tree.unflatten(self._signature.out_tree, self._evaluate(*inputs))

        program.__name__ = program.__qualname__ = name
        return program


def _evaluate_draft(draft: Draft, holes: Holes, inputs: Sequence[jax.Array]) -> Arrays:
    found, count = draft.fingerprint, draft.signature.argument_count
    added = inputs[count:]
    args: list = [*inputs[:count], *(None for _ in draft.closed.in_avals[count:])]  # an unused input stays None
    positions = {}
    for position, extra in enumerate(found.extra_inputs):
        if isinstance(extra, CapturedInput):
            args[extra.position] = added[position]
        else:
            positions[id(extra.holder)] = position
    for literal, hole in zip(found.literals, holes):
        if hole is not None:
            positions[id(literal)] = len(found.extra_inputs) + hole
    return _Substitution(positions, added, draft).run(draft.closed, *args)


class _Substitution(Interpreter):
    """Reads the chosen constants from `carried`, and drops derivative rules that will never run."""

    def __init__(self, positions: dict[int, int], carried: Sequence[jax.Array], draft: Draft) -> None:
        self.carried = carried
        self._positions = positions  # in `carried`, by the id of a const or literal
        self._ignore_rules = draft.ignore_rules
        self._aliases_scalars = draft.aliases_scalars

    def constant(self, holder: object, value: jax.Array, aval: Aval) -> jax.Array:
        position = self._positions.get(id(holder))
        if position is None:
            return jaxprs.conform(wide.constant(value, aval.dtype), aval) if self._must_copy(value) else value
        carried = self.carried[position]
        return jaxprs.conform(carried, aval) if isinstance(aval, Aval) else carried  # a Ref needs nothing

    def apply(self, eqn: Equation, operands: Arrays) -> Arrays:
        if self._ignore_rules and equations.has_users_derivative(eqn):
            return self.run(equations.body_of(eqn), *operands)
        # Which nested jaxprs are shared depends on JAX's caches, and shows in the module unless they are inlined.
        must_inline = jax.distributed.is_initialized()
        if equations.can_enter(eqn) and (must_inline or any(map(self._changes, equations.subjaxprs(eqn)))):
            return self.enter(eqn, operands)
        return equations.bind(eqn, operands)

    def _must_copy(self, value: object) -> bool:
        return self._aliases_scalars and isinstance(value, np.ndarray) and value.dtype != jax.dtypes.float0

    def _changes(self, jaxpr: AnyJaxpr) -> bool:
        inner = fingerprint.of_inner(jaxpr, self._ignore_rules)
        if inner.extra_inputs or (self._ignore_rules and inner.rules):
            return True
        return any(id(literal) in self._positions or self._must_copy(literal.val) for literal in inner.literals)
