"""Programs: jitted jaxprs whose arrays, and whose scalars that have been seen to vary, are inputs."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import compat, jaxprs
from jaxstable.cache import fingerprint, late
from jaxstable.cache.fingerprint import Fingerprint


class Signature(NamedTuple):
    """How a program is jitted."""

    arguments: int
    in_shardings: tuple | None
    out_shardings: tuple | None
    donated: tuple[int, ...]
    out_tree: Any
    options: tuple[tuple[str, Any], ...]
    context: tuple

    @property
    def checked_arguments(self) -> int:
        """How many arguments the program checks by itself. `in_shardings` changes the types that it sees."""
        return self.arguments if self.in_shardings is None else 0


class WrongProgram(ValueError):
    """A program was called in another trace context, or with arguments of other types.

    JAX's C++ dispatch compares both anyway and traces again if they differ, so a guard may leave them to it.
    """


class _Substitute(jaxprs.Interpreter):
    """Reads the chosen constants from `carried`, and drops derivative rules that will never run."""

    def __init__(self, positions: dict[int, int], carried: Sequence[Any], ignore_rules: bool, copies: bool) -> None:
        self.positions, self.carried, self.ignore_rules, self.copies = positions, carried, ignore_rules, copies

    def _must_copy(self, literal: Any) -> bool:
        return self.copies and isinstance(literal, np.ndarray) and literal.dtype != jax.dtypes.float0

    def constant(self, source: Any, value: Any, aval: Any) -> Any:
        position = self.positions.get(id(source))
        if position is None:
            return jaxprs.conform(np.array(value), aval) if self._must_copy(value) else value
        carried = self.carried[position]
        return jaxprs.conform(carried, aval) if isinstance(aval, jax.core.ShapedArray) else carried

    def apply(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if self.ignore_rules and fingerprint.has_users_rule(eqn):
            return self.run(eqn.params["call_jaxpr"], *operands)
        # Which nested jaxprs are shared depends on JAX's caches, and shows in the module unless they are inlined.
        must_inline = jax.distributed.is_initialized()
        if jaxprs.can_enter(eqn) and (must_inline or any(map(self._changes, jaxprs.subjaxprs(eqn)))):
            return self.enter(eqn, operands)
        return compat.bind(eqn, operands)

    def _changes(self, jaxpr: Any) -> bool:
        inner = fingerprint.of_inner(jaxpr, self.ignore_rules)
        has_holes = any(id(each) in self.positions or self._must_copy(each.val) for each in inner.literals)
        return has_holes or bool(inner.slots) or (self.ignore_rules and bool(inner.rules))


class Program:
    """Takes the caller's arguments, then one array for each slot, then one scalar for each hole."""

    def __init__(self, name: str, found: Fingerprint, holes: list[int | None], signature: Signature) -> None:
        self.holes = holes  # for each literal, which scalar input replaces it
        self.literals = [fingerprint.literal_bytes(literal) for literal in found.literals]
        self.callbacks, self.rules = found.callbacks, found.rules
        self.signature = signature
        self.accepts: list[tuple] = []  # the trace context and argument types that it was staged for
        self.jaxpr: Any = None
        self.placement: dict[Any, Any] | None = None  # of the inputs at the latest XLA compile
        self.executors: dict[Hashable, Callable] = {}
        self._name = name

    def stage(self, closed: Any, found: Fingerprint, operands: Sequence[Any], ignore_rules: bool, copies: bool) -> None:
        """Trace the jaxpr into this program's own, which holds none of the caller's arrays.

        `copies` is for a trace that read a 0-d NumPy array: its literal aliases the user's buffer.
        """
        signature, count = self.signature, self.signature.arguments
        positions = {id(slot.source): n for n, slot in enumerate(found.slots) if type(slot.source) is not int}
        for literal, hole in zip(found.literals, self.holes):
            if hole is not None:
                positions[id(literal)] = len(found.slots) + hole

        def evaluate_original(*inputs: Any) -> list[Any]:
            args = [*inputs[:count], *[None] * (len(closed.in_avals) - count)]
            for slot, value in zip(found.slots, inputs[count:]):
                if type(slot.source) is int:
                    args[slot.source] = value
            return _Substitute(positions, inputs[count:], ignore_rules, copies).run(closed, *args)

        evaluate: list[Callable] = [evaluate_original]
        accepts = self.accepts

        def program(*inputs: Any) -> Any:
            called_for = compat.trace_context(), *map(jax.typeof, inputs[: signature.checked_arguments])
            if accepts and accepts != [called_for]:
                raise WrongProgram
            accepts[:] = [called_for]
            return jax.tree.unflatten(signature.out_tree, evaluate[0](*inputs))

        program.__name__ = program.__qualname__ = self._name
        options = dict(signature.options)
        if "compiler_options" in options:
            options["compiler_options"] = dict(options["compiler_options"])
        if signature.in_shardings is not None:
            options["in_shardings"] = signature.in_shardings + (None,) * (len(operands) - count)
        if signature.out_shardings is not None:
            options["out_shardings"] = jax.tree.unflatten(signature.out_tree, signature.out_shardings)
        self.jitted = jax.jit(program, donate_argnums=signature.donated, **options)
        with same_on_every_process():
            self.jaxpr = self.jitted.trace(*operands).jaxpr
        evaluate[0] = compat.jaxpr_as_fun(self.jaxpr)
        if ignore_rules:
            self.rules = []

    def fits(self, literals: Sequence[bytes], callbacks: Sequence[Any]) -> bool:
        filled: dict[int, bytes] = {}
        for hole, own, literal in zip(self.holes, self.literals, literals):
            if literal != (own if hole is None else filled.setdefault(hole, literal)):
                return False
        return late.interchangeable(self.callbacks, callbacks)

    def scalars(self, found: Fingerprint) -> list[np.ndarray]:
        by_hole = {hole: literal for hole, literal in zip(self.holes, found.literals) if hole is not None}
        return [np.array(by_hole[hole].val, by_hole[hole].aval.dtype) for hole in range(len(by_hole))]


def same_on_every_process() -> contextlib.AbstractContextManager:
    """Collectives hang unless all processes compile the very same module, source locations included."""
    return compat.without_source_locations() if jax.distributed.is_initialized() else contextlib.nullcontext()


def _choose_holes(found: Fingerprint, literals: list[bytes], earlier: list[Program]) -> list[int | None]:
    """Make inputs of the literals that have varied. Those that have varied in step share one."""
    if jax.distributed.is_initialized():
        return [None] * len(literals)  # what has varied differs between processes, and their programs must not
    # A third program means that coincidence hid a variation, so every float goes.
    all_floats = len(earlier) > 1
    groups: dict[Hashable, int] = {}
    by_object: dict[int, int] = {}
    for n, (literal, value) in enumerate(zip(found.literals, literals)):
        history = tuple((program.literals[n], program.holes[n]) for program in earlier)
        varied = any(old != value or hole is not None for old, hole in history)
        if id(literal) not in by_object and (
            varied or (all_floats and jnp.issubdtype(literal.aval.dtype, jnp.inexact))
        ):
            by_object[id(literal)] = groups.setdefault((literal.aval.dtype, value, history), len(groups))
    return [by_object.get(id(literal)) for literal in found.literals]


class Programs:
    """The programs of one function, least recently used first."""

    def __init__(self) -> None:
        self._by_key: collections.OrderedDict[Hashable, list[Program]] = collections.OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._by_key.values()))

    def find(self, found: Fingerprint, signature: Signature) -> Program | None:
        key = (found.key, signature)
        known = self._by_key.get(key)
        if not known:
            return None
        self._by_key.move_to_end(key)
        literals = [fingerprint.literal_bytes(literal) for literal in found.literals]
        return next((program for program in known if program.fits(literals, found.callbacks)), None)

    def plan(self, name: str, found: Fingerprint, signature: Signature) -> Program:
        known = self._by_key.get((found.key, signature), [])
        earlier = [program for program in known if late.interchangeable(program.callbacks, found.callbacks)]
        literals = [fingerprint.literal_bytes(literal) for literal in found.literals]
        return Program(name, found, _choose_holes(found, literals, earlier), signature)

    def add(self, found: Fingerprint, program: Program, limit: int) -> None:
        self._by_key.setdefault((found.key, program.signature), []).append(program)
        while len(self) > limit:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        key, oldest = next(iter(self._by_key.items()))
        del oldest[0]
        if not oldest:
            del self._by_key[key]

    def clear(self) -> None:
        self._by_key.clear()
