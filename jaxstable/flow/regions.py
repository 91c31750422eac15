"""Branches: run each arm as a region, and join the arms again where they end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxstable import compat
from jaxstable.capture import values
from jaxstable.flow import emit, failures, merge, paths, session
from jaxstable.flow.merge import Merge
from jaxstable.flow.paths import Choice, Exit, Exploration, Option, Scope
from jaxstable.flow.session import DeadEnd, Refusal, Restart, Site

Result = Exit | Choice


def merger(
    exploration: Exploration, carried: Sequence[Any] = (), **options: Any
) -> Callable[[Sequence[merge.Outcome]], Merge]:
    """Tracers of the paths, and those `carried` into an iteration, can leave the region only through a slot."""
    traces = {id(path.trace) for path in exploration.paths} | {id(compat.trace_of(each)) for each in carried}

    def is_local(value: Any) -> bool:
        return values.is_tracer(value) and id(compat.trace_of(value)) in traces

    return functools.partial(Merge, exploration.site, is_local=is_local, **options)


def note_writes(merges: Sequence[Merge], site: Site) -> None:
    """Remember which objects now hold something that depends on the path."""
    for each in merges:
        targets = each.varying_writes if len(merges) == 1 else [record.target for record, _ in each.writes]
        for target in targets:
            session.current().path_dependent.setdefault(id(target), (target, site))


def conclude(site: Site, scope: Scope, merges: Sequence[Merge], outputs: Sequence[Any], difference: str) -> Result:
    note_writes(merges, site)
    if not merges:
        raise DeadEnd
    index, filled = emit.split_outputs(merges, outputs)
    options = [Option(*pair) for pair in zip(merges, filled)]
    return options[0].take() if index is None else Choice(index, options, scope, site, difference)


def join(exploration: Exploration) -> Result:
    site, limit = exploration.site, session.current().max_paths
    outcomes = [outcome for path in exploration.paths for outcome in path.outcomes]
    if hidden := next((outcome.hidden for outcome in outcomes if outcome.hidden), None):
        session.current().plan.replayed[site] = f"one of them makes a {hidden}, whose state is hidden from Python"
        raise Restart
    merges, difference = merge.group(outcomes, merger(exploration))
    if difference and len(merges) > max(limit, len(exploration.paths)):
        raise Refusal(
            f"{site.where}: this branch takes the function past max_paths={limit}, because {difference}. "
            "Give the arms results of the same shape and type, or raise max_paths."
        )
    outputs, code = emit.Emitter(exploration.paths, emit.columns_of(merges)).emit()
    if code is not None:
        failures.abort_p.bind(code)
        session.current().aborts += 1
    return conclude(site, exploration.scope, merges, outputs, difference)


def _obstacle(site: Site, scope: Scope) -> str | None:
    return scope.snapshot.obstacle or session.current().plan.replayed.get(site)


def branch(site: Site, index: Any, arms: Sequence[Callable[[], Result]], scope: Scope | None = None) -> Result:
    """Run `arms[index]`, for a traced index that is in range."""
    paths.require_own_trace()
    if (answer := paths.known_answer(index)) is not None:
        return arms[answer]()
    scope = scope or Scope(arms)
    obstacle = _obstacle(site, scope)

    def run() -> Result:
        return arms[paths.decide(index, len(arms), site.where, obstacle or "")]()

    # What the walk cannot read counts as changed, so an enclosing region must replay this one.
    return run() if obstacle else join(Exploration(site, scope, run, len(arms)))


def isolate(site: Site, run: Callable[[], Result], scope: Scope) -> Result:
    """Run code in a region of its own, so that its decisions do not multiply those around it."""
    return run() if _obstacle(site, scope) else join(Exploration(site, scope, run))


def then(
    site: Site, result: Result, handlers: Mapping[str, Callable[[Any], Result]], reaches: Sequence[Any] = ()
) -> Result:
    """Go on from each way that a block ended, where there is a handler for it. Handlers call only `reaches`."""

    def go_on(exit: Exit) -> Result:
        return handlers[exit.kind](exit.value) if exit.kind in handlers else exit

    if type(result) is Exit:
        return go_on(result)
    assert type(result) is Choice
    if not any(option.merge.kind in handlers for option in result.options):
        return result
    arms = [lambda option=option: go_on(option.take()) for option in result.options]
    return branch(site, result.index, arms, Scope(reaches, inherits=result.scope))  # type: ignore[arg-type]


def resolve(result: Result) -> Exit:
    """Settle how a block ended. If its arms could not be merged, the enclosing region replays."""
    if type(result) is Choice:
        difference = result.difference or "one path leaves the block and another does not"
        result = result.options[paths.decide(result.index, len(result.options), result.site.where, difference)].take()
    assert type(result) is Exit
    if result.kind == "raise":
        raise result.value
    return result
