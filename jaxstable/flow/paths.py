"""Runs a piece of Python once for each way through its traced decisions, undoing its writes in between."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxstable import compat, fresh, jaxprs, origins, settings
from jaxstable.capture import flax_rules, journal, values
from jaxstable.capture.bytecode import CALLED
from jaxstable.capture.graph import Kind
from jaxstable.capture.journal import Journal, Record
from jaxstable.capture.walk import Walk
from jaxstable.errors import ControlFlowError
from jaxstable.flow import devices, failures, linen, session
from jaxstable.flow.merge import TRACE_STATE, Merge, Outcome, Sketcher, StandIn
from jaxstable.flow.session import DeadEnd, Refusal, Restart, Site

_PATHS_BEFORE_ISOLATING = 4
_MAX_NESTING = 40

# Marks the point in a path's jaxpr at which Python was given an answer.
decision_p = compat.Primitive("jaxstable_decision")
decision_p.multiple_results = True
decision_p.def_abstract_eval(lambda index: [])


class Exit(NamedTuple):
    """How a block ended: "next", "break", "continue", "return" or "raise"."""

    kind: str
    value: Any = None


NEXT = Exit("next")


class Option(NamedTuple):
    merge: Merge
    filled: Sequence[Any]

    def take(self) -> Exit:
        return Exit(self.merge.kind, self.merge.realize(self.filled))


class Choice(NamedTuple):
    """A block that ended in one of several ways, none of whose writes has been made yet."""

    index: Any
    options: Sequence[Option]
    scope: "Scope"
    site: Site
    difference: str


class Decision(NamedTuple):
    answer: int
    arms: int
    where: str
    difference: str  # what kept the arms from being merged, if that is why this is a decision


@dataclasses.dataclass(eq=False)
class Path:
    script: tuple[int, ...]
    parent: "Path | None"
    on_decision: Callable[["Path"], None]
    trace: Any = None
    jaxpr: Any = None
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    answered: dict[int, tuple[Any, int]] = dataclasses.field(default_factory=dict)
    stand_ins: list[StandIn] = dataclasses.field(default_factory=list)
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    selector: Any = None  # chooses among several outcomes
    failure: int = 0
    outputs: dict[int, int] = dataclasses.field(default_factory=dict)  # positions in the jaxpr, by tracer id
    tracers: list[Any] = dataclasses.field(default_factory=list)

    def lineage(self) -> Iterator["Path"]:
        path: Path | None = self
        while path is not None:
            yield path
            path = path.parent


class _Walk(Walk):
    """Leaves out what linen remembers for its own use."""

    def demand(self, node: Any, usage: Any, owner: Any = None) -> None:
        if type(node.value) is not TRACE_STATE and not linen.is_list_of_children(node):
            super().demand(node, usage, owner)


class Scope:
    """The objects that some code can reach, and so could change."""

    def __init__(self, functions: Iterable[Any], data: Any = None, inherits: "Scope | None" = None) -> None:
        walk, functions = _Walk(settings.max_walk(), into_modules=True), list(functions)
        for n, function in enumerate(functions):
            walk.root(f"code {n}", function, CALLED, label=" ")
        walk.root("data", data, label="an argument")
        walk.root("modules", flax_rules.running_modules(), label="the running Flax module")
        self.snapshot = walk.finish()
        self.journal = Journal(self.snapshot)
        self.known = {id(node.value): node.value for node in self.snapshot.nodes if node.kind is not Kind.CONSTANT}
        self.cells: dict[int, str] = {}  # the variables of the function in which the code stands
        for function in functions:
            if type(function) is types.FunctionType and session.RUNTIME in function.__code__.co_freevars:
                self.cells.update(zip(map(id, function.__closure__ or ()), function.__code__.co_freevars))
        if inherits is not None:
            self.known.update(inherits.known)
            self.cells.update(inherits.cells)
            self.journal.extend(inherits.journal.records)
        self.nnx_objects = [node for node in self.journal.nnx_objects() if flax_rules.can_update(node)]
        self.may_be_caught = failures.may_be_caught()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        markers = [(node, *flax_rules.trace_marker(node)) for node in self.nnx_objects]
        for node in self.nnx_objects:
            flax_rules.adopt(node)
        try:
            yield
        finally:
            journal.undo(self.journal.changes())
            for node, name, marker in markers:
                object.__setattr__(node, name, marker)

    def outcome(self, exit: Exit, site: Site, path: Path) -> Outcome:
        if flax_rules.running_modules():
            linen.rewind_in_place(self.journal.changes())
        for stand_in in path.stand_ins:
            stand_in.check()
        sketcher, dead = Sketcher(self.known), dict(site.dead).get(exit.kind, ())
        writes: dict[int, tuple[Record, Any]] = {
            id(change.record.target): (change.record, sketcher.parts(change.after))
            for change in self.journal.changes()
            if self.cells.get(id(change.record.target)) not in dead
        }
        outcome = Outcome(exit.kind, sketcher.sketch(exit.value), writes, sketcher.hidden)
        for tracer in sketcher.tracers.values():
            _export(tracer, path)
        return outcome


def _export(tracer: Any, path: Path) -> None:
    if compat.trace_of(tracer) is path.trace and id(tracer) not in path.outputs:
        path.outputs[id(tracer)] = len(path.tracers)
        path.tracers.append(tracer)


def require_own_trace() -> None:
    if session.is_active():
        return
    site = origins.user_site()
    raise ControlFlowError(
        f"{site}: `{site.function}` branches on a traced value inside a nested jit, scan, vmap or checkpoint, "
        f"which cond_dispatch cannot see into. Decorate `{site.function}` itself with cond_dispatch."
    )


def known_answer(value: Any) -> int | None:
    for path in session.current().path.lineage():
        if id(value) in path.answered:
            return path.answered[id(value)][1]
    return None


def decide(index: Any, count: int, where: str, difference: str = "", subject: Any = None) -> int:
    """Give Python a value for a traced index. The current region will also try each of the others."""
    require_own_trace()
    subject = index if subject is None else subject
    if (answer := known_answer(subject)) is not None:
        return answer
    path = session.current().path
    position = len(path.decisions)
    answer = path.script[position] if position < len(path.script) else count - 1 if index.dtype == bool else 0
    decision_p.bind(index)
    path.decisions.append(Decision(answer, count, where, difference))
    path.answered[id(subject)] = subject, answer
    if position >= len(path.script):
        path.on_decision(path)
    return answer


def as_condition(value: Any) -> Any:
    return value if value.dtype == bool and not value.shape else jnp.reshape(value != 0, ())


def _answer_bool(tracer: Any) -> bool | None:
    if session.local.session is None or session.local.session.path is None:
        return None
    require_own_trace()
    return bool(decide(as_condition(tracer), 2, str(origins.user_site()), subject=tracer))


answering_bool = compat.BoolHook(_answer_bool)


class Exploration:
    """Traces every path of `run`, which returns an `Exit` or a `Choice`."""

    def __init__(self, site: Site, scope: Scope, run: Callable[[], Any], arms: int = 1) -> None:
        self.site, self.scope, self._run = site, scope, run
        self._session = current = session.current()
        self._free_decisions, self._limit = int(arms > 1), current.max_paths + arms - 1
        # Replay copies what follows a call into both arms. On a mesh that could be a collective, so join at once.
        self._isolating_limit = 0 if devices.manual_axes() else min(self._limit, _PATHS_BEFORE_ISOLATING + arms - 1)
        self.paths: list[Path] = []
        self.calls: set[str] = set()  # lines of rewritten code whose callees took decisions
        self._scripts: list[tuple[int, ...]] = [()]
        if current.depth > _MAX_NESTING:
            raise Refusal(too_deep(site.where))
        current.depth += 1
        try:
            while self._scripts:
                self._trace(Path(self._scripts.pop(), current.path, self._on_decision))
        finally:
            current.depth -= 1

    def _on_decision(self, path: Path) -> None:
        *earlier, decision = path.decisions
        prefix = tuple(each.answer for each in earlier)
        self._scripts += [(*prefix, n) for n in reversed(range(decision.arms)) if n != decision.answer]
        if len(path.decisions) <= self._free_decisions:
            return
        if path.parent is None and (consumable := self.scope.snapshot.consumable):
            raise Refusal(
                f"{decision.where}: this branch can only be compiled by running the function once for each path, "
                f"and that would use up `{consumable.label}`. Read from it outside the function, and pass the value in."
            )
        for frame in origins.frames():
            if frame.f_code is Exploration._trace.__code__:
                break
            if session.RUNTIME in frame.f_code.co_freevars:
                self.calls.add(str(origins.site_of(frame)))
        count = len(self.paths) + len(self._scripts)
        if count > self._isolating_limit:
            self._isolate_calls()
        if count > self._limit:
            reason = f" Its arms could not be merged: {decision.difference}." if decision.difference else ""
            raise Refusal(
                f"{decision.where}: this branch takes the function past max_paths={self._session.max_paths}.{reason} "
                "Give the arms results of the same shape and type, put the code in a function whose source is "
                "available, or raise max_paths."
            )

    def _isolate_calls(self) -> None:
        """Start again, joining the paths of each branching callee where it returns, if that is yet to be tried."""
        isolated = self._session.plan.isolated_calls
        if not self.calls <= isolated:
            isolated.update(self.calls)
            raise Restart

    def _trace(self, path: Path) -> None:
        current = self._session
        self.paths.append(path)

        def traced() -> list[Any]:
            path.trace, current.path = compat.current_trace(), path
            with self.scope.trial():
                self._record(path)
            return path.tracers

        try:
            with fresh.traces():
                path.jaxpr = jaxprs.trace(traced)
        finally:
            current.path = path.parent

    def _record(self, path: Path) -> None:
        try:
            result = self._run()
        except DeadEnd:
            return
        except Exception as caught:
            error = failures.as_unbound_local(caught)
            if self._surfaces_now(error, path):
                raise error from error.__cause__
            result = Exit("raise", error)
        if type(result) is Exit:
            if result.kind == "raise" and not self.scope.may_be_caught:
                path.failure = failures.code_of(result.value)
            else:
                path.outcomes.append(self.scope.outcome(result, self.site, path))
            return
        path.selector = result.index
        if values.is_tracer(result.index):
            _export(result.index, path)
        for option in result.options:
            before, watched = [(record, record.read()) for record, _ in option.merge.writes], len(path.stand_ins)
            path.outcomes.append(self.scope.outcome(option.take(), self.site, path))
            del path.stand_ins[watched:]
            for record, parts in before:
                record.write(parts)

    def _surfaces_now(self, error: BaseException, path: Path) -> bool:
        if failures.is_tracing_mistake(error):
            return True
        if path.parent is None and not path.decisions and not self._session.failures:
            return True
        # After a decision between unmergeable arms, this combination of arms may be one that never runs.
        may_be_unreachable = any(decision.difference for each in path.lineage() for decision in each.decisions)
        return failures.is_from_jax(error) and not self.scope.may_be_caught and not may_be_unreachable


def too_deep(where: str) -> str:
    return (
        f"{where}: branches on traced values are nested too deeply here. Recursion that ends on a traced "
        "condition cannot be compiled. Write it as a loop."
    )
