"""A program: a jitted jaxpr whose arrays, and whose scalars that have been seen to vary, are inputs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Sharding
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from jaxstable.compat import config, devices, equations, error_kinds, jits, originals, traces, wide
from jaxstable.compat.classes import AnyJaxpr, Aval, ClosedJaxpr, Equation, JitFunction
from jaxstable.programs import callbacks, fingerprint, jaxprs, lookups
from jaxstable.programs.fingerprint import CapturedInput, Fingerprint
from jaxstable.programs.interpreter import Arrays, Interpreter
from jaxstable.programs.invalid_values import StepByStep
from jaxstable.programs.placement import Placement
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
    embedded: frozenset[int] = frozenset()  # see `Placement`
    hides_unused_donations: bool = False
    inlines_when_staged: bool = False

    @property
    def checked_argument_count(self) -> int:
        """How many arguments the program checks by itself. `in_shardings` changes the types that it sees."""
        return self.argument_count if self.in_shardings is None else 0

    def compiler_options(self) -> dict:
        """As a keyword for `jax.jit`, if there are any."""
        return {name: dict(value) for name, value in self.options if name == "compiler_options"}

    def device(self) -> jax.Device | None:
        """The one that the options `device` and `backend` choose."""
        options = dict(self.options)
        return jax.local_devices(backend=options["backend"])[0] if "backend" in options else options.get("device")


class Observer(Protocol):
    """Is told of each call of a program that may compile."""

    def running_whole(self, operands: tuple) -> contextlib.AbstractContextManager: ...
    def running_part(self, operands: tuple) -> contextlib.AbstractContextManager: ...


class Shelf(Protocol):
    """Keeps the executables of one program for other processes. A part is known by its name, and the whole by None."""

    def fetch(
        self, part: Hashable, operands: Sequence[object], out_tree: PyTreeDef, compile_now: Callable[[], Compiled]
    ) -> Compiled | None:
        """The stored executable for such operands. Failing that it stores what `compile_now` gives, and gives None."""


class Part(NamedTuple):
    """A jitted function that runs a program, or some of it."""

    run: JitFunction
    compile: Callable[[Sequence[object]], Compiled]  # ahead of time, for such operands


class Draft(NamedTuple):
    """A trace from which a program can be made."""

    closed: ClosedJaxpr
    fingerprint: Fingerprint
    signature: Signature
    operands: Sequence[object]  # examples of the arguments and the extra inputs
    ignore_rules: bool  # the program will never be transformed, so the user's derivative rules can go
    aliases_scalars: bool  # the trace read a 0-d NumPy array, whose literal shares the user's buffer
    labels: Sequence[str | None] = ()  # the user's names for the operands
    varying: Collection[int] = ()  # the ids of literals that are inputs from the first program on


class Program:
    """Takes the caller's arguments, then the extra inputs of its fingerprint, then one scalar for each hole.

    It holds none of the caller's arrays, and serves one trace context and one set of argument types.
    """

    is_loaded = False  # from disk, and so without a jaxpr
    shelf: Shelf | None = None

    def __init__(self, name: str, draft: Draft, holes: Holes, observer: Observer) -> None:
        found = draft.fingerprint
        self.key = found.key
        self.holes = holes
        self.literal_values = found.literal_values()
        self.callbacks = found.callbacks
        self.rules = [] if draft.ignore_rules else found.rules
        self.has_dropped_rules = draft.ignore_rules and bool(found.rules)
        self.signature = draft.signature
        self.observer = observer
        self.name = name
        self.variants: dict[Hashable, Callable] = {}  # other ways to run it, each made by the first entry that needs it
        self.schedule: object = None  # of its parts, as data, if the host runs them and they are stored

        body = _Body(draft, holes)
        operands = [*draft.operands, *self.scalar_inputs(found)]
        self.labels: Sequence[str | None] = [*draft.labels, *[None] * (len(operands) - len(draft.labels))]
        function = body.function(name)
        jits.hide_own_frames()
        jits.name_inputs(function, jits.definition_of(draft.closed), operand_names(self.labels))
        options = _jit_options(draft.signature, len(operands))
        jitted = direct = originals.jit(function, **options)
        if "compiler_options" not in options and lookups.wants_one_thread(draft.closed):
            direct = originals.jit(function, **options, compiler_options=lookups.ONE_THREAD)
        self._use(jitted, direct)
        with same_on_every_process():
            self.jaxpr: ClosedJaxpr = self.jitted.trace(*operands).jaxpr
        body.finish(self.jaxpr)
        self.accepts = body.accepts
        self.has_effects = bool(self.jaxpr.effects)
        count = self.signature.argument_count
        keeps_unused = dict(self.signature.options).get("keep_unused")
        find_used = (
            functools.partial(range, count) if keeps_unused else functools.partial(devices.used_inputs, self.jaxpr)
        )
        self.placement = Placement(count, self.signature.embedded, self._fixed_devices(), find_used)
        self._body = body
        self._function = function

    def _use(self, jitted: JitFunction, direct: JitFunction) -> None:
        out_tree = self.signature.out_tree
        self.jitted, self._compile = self._part(jitted, direct, None, out_tree, self._running, self._detour)
        self._inlining_threads: set[int] = set()

    def _fixed_devices(self) -> devices.Devices | None:
        signature = self.signature
        if (device := signature.device()) is not None:
            return (device,)
        shardings = [*(signature.in_shardings or ()), *(signature.out_shardings or ())]
        return devices.of_first(shardings) or devices.named_in(self.jaxpr)

    def executor_for(self, operands: Sequence[object]) -> Callable:
        """Either takes any call. The second is the quicker where captured arrays are on the wrong devices."""
        return self.run_placed if self.placement.place(operands).has_moved else self.jitted

    def run_placed(self, *operands: object) -> object:
        return self.jitted(*self.placement.place_again(operands))

    def precompile(self, *operands: object) -> None:
        self._compile(self.placement.place(operands).operands)

    # What happens to a call that leaves JAX's C++ dispatch

    def _detour(self, operands: tuple) -> jits.Detour | None:
        if self._inlining_threads and threading.get_ident() in self._inlining_threads:
            return jits.Detour(operands, self._body.evaluate)
        if self.signature.inlines_when_staged and not traces.executes():
            return jits.Detour(operands, self._inline_jitted)
        placed, has_moved = self.placement.place(operands)
        return None if placed is operands else jits.Detour(placed, self.jitted if has_moved else None)

    @functools.cached_property
    def _inline_jitted(self) -> JitFunction:
        """Not for eager `grad`: its backward pass would run step by step, and on JAX 0.10 compile on every call."""
        return originals.jit(self._function, inline=jits.INLINE_WHEN_TRACED)

    @contextlib.contextmanager
    def _running(self, operands: tuple) -> Iterator[None]:
        is_quiet = self.signature.hides_unused_donations
        with (
            self.observer.running_whole(operands),
            error_kinds.ignoring_unused_donations() if is_quiet else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def inlined(self) -> Iterator[None]:
        """Inside the block, which is part of a trace, a call adds the program's equations and ignores its options."""
        self._inlining_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._inlining_threads.discard(threading.get_ident())

    def fits(self, literal_values: Sequence[bytes], other_callbacks: Sequence[object]) -> bool:
        """Whether it can stand for another trace with the same key."""
        filled: dict[int, bytes] = {}
        for hole, own, literal in zip(self.holes, self.literal_values, literal_values):
            if literal != (own if hole is None else filled.setdefault(hole, literal)):
                return False
        return self.has_callbacks_like(other_callbacks)

    def is_like(self, other: "Program") -> bool:
        """Whether the two compute the same from the same operands."""
        is_same = (self.key, self.literal_values, self.holes) == (other.key, other.literal_values, other.holes)
        return is_same and self.has_callbacks_like(other.callbacks)

    def has_callbacks_like(self, others: Sequence[object]) -> bool:
        return callbacks.are_interchangeable(self.callbacks, others)

    def scalar_inputs(self, found: Fingerprint) -> list[np.ndarray]:
        by_hole = {hole: literal for hole, literal in zip(self.holes, found.literals) if hole is not None}
        return [fingerprint.literal_array(by_hole[hole]) for hole in range(len(by_hole))]

    def jit_part(self, function: Callable, name: Hashable, out_tree: PyTreeDef) -> Part:
        """Jit a function that runs a part of this program. The name must mean that part in every process."""
        function.__name__ = function.__qualname__ = self.name
        jitted = originals.jit(function, **self.signature.compiler_options())
        return self._part(jitted, jitted, name, out_tree, self.observer.running_part, lambda _: None)

    def _part(
        self,
        jitted: JitFunction,
        direct: JitFunction,
        name: Hashable,
        out_tree: PyTreeDef,
        around: Callable,
        detour: Callable,
    ) -> Part:
        """`direct` serves calls outside any transformation, where alone JAX accepts options for the compiler."""

        def compile_now(operands: Sequence[object]) -> Compiled:
            return direct.trace(*operands).lower().compile()

        def stored(operands: Sequence[object]) -> Compiled | None:
            if self.shelf is None or not traces.is_top_level():
                return None
            return self.shelf.fetch(name, operands, out_tree, lambda: compile_now(operands))

        def other_slow_path(operands: tuple) -> Callable | None:
            if (found := stored(operands)) is not None:
                return jits.slow_path_of(found)
            return jits.slow_path_of_jit(direct) if traces.is_top_level() else None

        hooked = jits.with_slow_path_hook(jitted, around, detour, other_slow_path)
        return Part(hooked, lambda operands: stored(operands) or compile_now(operands))


def operand_names(labels: Sequence[str | None]) -> list[str]:
    """With JAX's own quotes around a key."""
    return [label.replace('"', "'") if label else "constant" for label in labels]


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
        traced, step_by_step = equations.jaxpr_as_function(jaxpr), functools.partial(StepByStep().run, jaxpr)
        # JAX calls a jitted function with concrete values only to find where a NaN comes from.
        self._evaluate = lambda *inputs: (step_by_step if traces.is_top_level() else traced)(*inputs)

    def evaluate(self, *inputs: jax.Array) -> object:
        return jax.tree.unflatten(self._signature.out_tree, self._evaluate(*inputs))

    def function(self, name: str) -> Callable:
        def program(*inputs: jax.Array) -> object:
            called_with = config.trace_context(), *map(jax.typeof, inputs[: self._signature.checked_argument_count])
            if self.accepts is not None and self.accepts != called_with:
                raise WrongProgram
            self.accepts = called_with
            return self.evaluate(*inputs)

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
        self._inner_jits: dict[tuple[int, int], Callable] = {}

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

    def _enter_jit(self, eqn: Equation, operands: Arrays) -> Sequence[jax.Array]:
        """One of the user's stays a function of its own in the module, however often it is called."""
        if equations.is_jaxs_own_jit(eqn) or jax.distributed.is_initialized():
            return super()._enter_jit(eqn, operands)
        body = equations.body_of(eqn)
        key = id(body), id(self.carried)
        if key not in self._inner_jits:
            self._inner_jits[key] = equations.jit_like(eqn, lambda *inputs: self.run(body, *inputs))
        return self._inner_jits[key](*operands)

    def _must_copy(self, value: object) -> bool:
        return self._aliases_scalars and isinstance(value, np.ndarray) and value.dtype != jax.dtypes.float0

    def _changes(self, jaxpr: AnyJaxpr) -> bool:
        inner = fingerprint.of_inner(jaxpr, self._ignore_rules)
        if inner.extra_inputs or (self._ignore_rules and inner.rules):
            return True
        return any(id(literal) in self._positions or self._must_copy(literal.val) for literal in inner.literals)
