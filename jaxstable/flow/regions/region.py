"""Runs a piece of Python once for each way through its traced decisions, and joins the runs."""

import functools
from collections.abc import Callable, Sequence

import jax

from jaxstable import origins
from jaxstable.capture import journal, values
from jaxstable.compat import error_kinds, traces
from jaxstable.compat.classes import DeferredTracer
from jaxstable.flow import failures, markers, session
from jaxstable.flow.lowering import devices, emit
from jaxstable.flow.paths import Decision, Exit, Outcome, Path
from jaxstable.flow.precautions import IsolateCalls, ReplayArms
from jaxstable.flow.regions import choices, grouping, sketches
from jaxstable.flow.regions.choices import Choice, Ending
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import Abandon, Construct, DeadEnd, NeedsHost, Refusal
from jaxstable.programs import fresh, jaxprs

_PATHS_BEFORE_ISOLATING = 4
_MAX_NESTING = 40


class Region:
    """A piece of code whose paths are traced one by one, and then joined where it ends.

    Each path starts from the same state, and `explore` leaves the user's objects as it found them. A branch is a
    region with one decision of its own. If its outcomes fall into several groups, which group applies becomes a
    decision of the region around it, which then runs once for each. That is replay.
    """

    def __init__(self, construct: Construct, scope: Scope, run: Callable[[], Ending], arm_count: int = 1) -> None:
        """`arm_count` is the number of arms of the region's own decision, which do not count as extra paths."""
        self.construct = construct
        self.scope = scope
        self.paths: list[Path] = []
        self._run = run
        self._session = session.current()
        self._own_decisions = 1 if arm_count > 1 else 0
        self._max_paths = self._session.max_paths + arm_count - 1
        # Replay copies what follows a call into both arms. On a mesh that could be a collective, so join at once.
        self._paths_before_isolating = (
            0 if devices.manual_axes() else min(self._max_paths, _PATHS_BEFORE_ISOLATING + arm_count - 1)
        )
        self._scripts: list[tuple[int, ...]] = [()]  # of the paths that are yet to be traced
        self._branching_calls: set[str] = set()  # lines of rewritten code whose callees took decisions

    def explore(self) -> list[Outcome]:
        """Trace every path."""
        current = self._session
        if current.depth > _MAX_NESTING:
            raise NeedsHost(too_deep(self.construct.where))
        current.depth += 1
        # Each path must trace its loops as the first did, and so cannot use what that has learned.
        guesses, learned = current.guesses, dict(current.guesses)
        try:
            while self._scripts:
                current.guesses = dict(guesses)
                self._trace(Path(self._scripts.pop(), current.path, self._on_new_decision))
                learned |= current.guesses
        finally:
            current.depth -= 1
            current.guesses = learned
        return [outcome for path in self.paths for outcome in path.outcomes]

    def merger(
        self, carried: Sequence[jax.Array] = (), is_owned: Callable[[object], bool] = lambda _: False
    ) -> Callable[..., Merge]:
        """Merges outcomes of this region. Its own tracers, and those `carried` into it, can leave only as leaves."""
        own_traces = {id(path.trace) for path in self.paths} | {id(traces.trace_of(tracer)) for tracer in carried}

        def is_local(value: object) -> bool:
            if self.scope.is_whole_function and issubclass(type(value), DeferredTracer):
                return getattr(value, "input", None) is None  # as nothing else could make sense of it
            return any(id(traces.trace_of(tracer)) in own_traces for tracer in sketches.plain_tracers(value))

        return functools.partial(Merge, self.construct, is_local=is_local, is_owned=is_owned)

    def join(self) -> Ending:
        """Explore, merge, and stage the joined paths into the current trace."""
        outcomes, current = self.explore(), self._session
        for outcome in outcomes:
            if outcome.hidden_type is not None:
                reason = f"one of them makes a {outcome.hidden_type}, whose state is hidden from Python"
                raise Abandon(ReplayArms(reason, self.construct))
        groups = grouping.group(outcomes, self.merger())
        if groups.difference and len(groups.merges) > max(current.max_paths, len(self.paths)):
            raise Refusal(
                f"{self.construct.where}: this branch takes the function past max_paths={current.max_paths}, because "
                f"{groups.difference}. Give the arms results of the same shape and type, or raise max_paths."
            )
        current.budget.charge_join(self.construct, current.depth)
        outputs, code = emit.join(self.paths, groups.columns())
        if code is not None:
            markers.abort_p.bind(code)
            current.raising_branches += 1
        if not groups.has_index:
            outputs = list(map(jaxprs.as_array, outputs))
        return choices.conclude(self.construct, self.scope, groups, outputs)

    # One path

    def _trace(self, path: Path) -> None:
        def traced() -> list[jax.Array]:
            path.trace = traces.current_trace()
            self._session.path = path
            with self.scope.trial(), traces.releasing_on_error():
                self._record(path)
            return path.exported

        self._session.has_branched |= bool(self.paths) or path.parent is not None
        self.paths.append(path)
        try:
            with fresh.traces():
                path.jaxpr = jaxprs.trace(traced)
        finally:
            self._session.path = path.parent
            del path.on_new_decision  # a cycle, which would keep the call's arrays until the next collection
        # The walk is shared by the arms of a long chain, and each then reads only what the journal watches.
        watched = self.scope.snapshot.nodes if len(self.paths) <= 2 else self.scope.journal.records
        self._session.budget.charge_path(self.construct, len(path.jaxpr.eqns), len(watched))

    def _record(self, path: Path) -> None:
        questions = self._session.questions
        unanswered = [] if questions is None else questions.unanswered
        count_before = len(unanswered)
        try:
            ending = self._run()
        except DeadEnd:
            return
        except Exception as caught:
            error = failures.as_unbound_local(caught)
            if self._is_unconditional(path) and not failures.may_be_retried(error):
                self.scope.keep_plain_values()
            if self._must_surface_now(error, path):
                raise error from error.__cause__
            ending = Exit("raise", error)
        if self._session.stopped is not None:  # and some code has swallowed that
            raise self._session.stopped
        if isinstance(ending, Choice):
            self._record_each_option(ending, path)
        elif ending.kind == "raise" and not self.scope.may_be_caught:
            path.failure = failures.code_of(ending.value)
            if self._session.journal is not None:
                self._session.written_before_raising |= journal.places(self._session.journal.changes())
            del unanswered[count_before:]  # as for its message, which a direct call makes again
        else:
            path.outcomes.append(self.scope.outcome(ending, self.construct, path))

    def _record_each_option(self, choice: Choice, path: Path) -> None:
        """No code follows, so the path can end in all of them at once, and needs no replay."""
        path.selector = choice.which
        if values.is_tracer(choice.which):
            path.export(choice.which)
        for option in choice.options:
            before = [(record, record.read()) for record in option.merge.records]
            stand_in_count = len(path.stand_ins)
            path.outcomes.append(self.scope.outcome(choices.take(option), self.construct, path))
            del path.stand_ins[stand_in_count:]
            for record, parts in before:
                record.write(parts)

    def _is_unconditional(self, path: Path) -> bool:
        return path.parent is None and not path.decisions and not self._session.failures

    def _must_surface_now(self, error: Exception, path: Path) -> bool:
        """Whether to raise this at trace time, and not when the path is taken."""
        if self._is_unconditional(path) or failures.is_tracing_mistake(error):
            return True
        # After a decision between unmergeable arms, this combination of arms may be one that never runs.
        may_be_unreachable = any(decision.difference for each in path.lineage() for decision in each.decisions)
        return error_kinds.is_from_jax(error) and not self.scope.may_be_caught and not may_be_unreachable

    # More paths

    def _on_new_decision(self, path: Path) -> None:
        *earlier, decision = path.decisions
        prefix = tuple(each.answer for each in earlier)
        others = [answer for answer in range(decision.arm_count) if answer != decision.answer]
        self._scripts += [(*prefix, answer) for answer in reversed(others)]
        if len(path.decisions) > self._own_decisions:
            self._limit_replay(path, decision)

    def _limit_replay(self, path: Path, decision: Decision) -> None:
        if path.parent is None and (consumable := self.scope.snapshot.consumable):
            raise Refusal(
                f"{decision.where}: this branch can only be compiled by running the function once for each path, "
                f"and that would use up `{consumable.label}`. Read from it outside the function, and pass the value in."
            )
        self._note_running_calls()
        path_count = len(self.paths) + len(self._scripts)
        not_yet_isolated = self._branching_calls - self._session.precautions.isolated_calls
        if path_count > self._paths_before_isolating and not_yet_isolated:
            reason = f"the call at {min(not_yet_isolated)} multiplies the paths"
            raise Abandon(IsolateCalls(reason, frozenset(not_yet_isolated)))
        if path_count > self._max_paths:
            cause = f" Its arms could not be merged: {decision.difference}." if decision.difference else ""
            raise Refusal(
                f"{decision.where}: this branch takes the function past max_paths={self._session.max_paths}.{cause} "
                "Give the arms results of the same shape and type, put the code in a function whose source is "
                "available, or raise max_paths."
            )

    def _note_running_calls(self) -> None:
        """Each line of rewritten code between the start of this region and the decision."""
        for frame in origins.frames():
            if frame.f_code is Region._trace.__code__:
                break
            if session.RUNTIME in frame.f_code.co_freevars:
                self._branching_calls.add(str(origins.site_of(frame)))


def too_deep(where: str) -> str:
    return (
        f"{where}: branches on traced values are nested too deeply here. Recursion that ends on a traced "
        "condition cannot be compiled. Write it as a loop."
    )
