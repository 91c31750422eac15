"""Traces a whole function with Python control flow, correcting the plan until the trace is right."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable import jaxprs, origins
from jaxstable.capture import flax_rules, values
from jaxstable.errors import ControlFlowError
from jaxstable.flow import devices, emit, failures, merge, paths, regions, runtime, session
from jaxstable.flow.failures import Failure
from jaxstable.flow.merge import Merge, Mismatch
from jaxstable.flow.paths import Exit, Exploration, Scope
from jaxstable.flow.session import Limits, NeedsValue, Plan, Refusal, Restart, Session, Site

_MAX_SITES_TRIED_ALONE = 6
# Each is still JAX's own error too, for code that catches that.
_CONVERSION_ERRORS: dict[type, type] = {
    cls: type("ControlFlowError", (ControlFlowError, cls), {"__module__": "jaxstable"})
    for cls in (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    )
}


@dataclasses.dataclass
class Traced:
    results: list[Any]  # several if the paths return different shapes or structures
    index: Any  # chooses among several results
    code: Any  # nonzero if a path raised
    failures: list[Failure]
    difference: str  # between the results
    has_unbounded_loop: bool


def _convert_linen_method(call: Any, args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
    is_innermost = type(call) is functools.partial and call.func is getattr(
        context.orig_method, "func", context.orig_method
    )
    return (runtime.converted_form(call) if is_innermost and session.is_active() else call)(*args, **kwargs)


@contextlib.contextmanager
def _session(plan: Plan, limits: Limits, python_scalars: Sequence[Any], root_frame: Any) -> Iterator[Session]:
    outer, linen = session.local.session, sys.modules.get("flax.linen.module")
    current = session.local.session = Session(plan, *limits, root_frame)
    current.python_numbers.update((id(scalar), scalar) for scalar in python_scalars)
    # Flax calls a module's methods from its own frames, where the rewriter cannot reach them.
    methods = linen.intercept_methods(_convert_linen_method) if linen and outer is None else contextlib.nullcontext()
    try:
        # Tracers of finished arms are kept on purpose, as names for those arms' outputs.
        with paths.answering_bool, methods, jax.check_tracer_leaks(False):
            yield current
    finally:
        session.local.session = outer
        vars(current).update(python_numbers={}, stand_ins={}, path_dependent={}, root_frame=None)


def trace(
    fun: Any,
    args: tuple,
    kwargs: dict[str, Any],
    limits: Limits,
    python_scalars: Sequence[Any] = (),
    traced_arguments: Collection[int | str] | None = None,
) -> Traced:
    """Stage `fun` into the current trace.

    `traced_arguments` are the call's own copies, as under `jax.jit`. Without them, the call is part of the
    caller's Python, and its writes may depend on the path.
    """
    plan, alternatives, first_error = Plan(), None, None
    while True:
        try:
            with _session(plan, limits, python_scalars, sys._getframe()) as current:
                return _trace_once(fun, args, kwargs, traced_arguments)
        except Restart:
            continue
        except RecursionError as error:
            raise ControlFlowError(paths.too_deep(str(_definition_site(fun, error)))) from None
        except (Refusal, Exception) as error:
            needs_values = isinstance(error, NeedsValue) or (
                isinstance(error, Exception) and (failures.is_tracing_mistake(error) or failures.is_from_jax(error))
            )
            if first_error is None and not (needs_values and current.number_sites):
                raise _for_the_user(error) from error.__cause__
            if first_error is None:
                first_error = error
                _note_loops(error, current.number_sites)
            alternatives = alternatives or _plans_without_merged_numbers(plan, lambda: current.number_sites)
            if not next(alternatives, False):
                raise _for_the_user(first_error) from first_error.__cause__


def _plans_without_merged_numbers(plan: Plan, latest_sites: Callable[[], dict[Site, bool]]) -> Iterator[bool]:
    """Python may have needed a number that a merge turned into a tracer. Try keeping each, then all."""
    sites = dict(latest_sites())
    for site in reversed(list(sites)[-_MAX_SITES_TRIED_ALONE:]):
        plan.keeps_numbers = {site}
        yield True
        sites.update(latest_sites())
    for with_loops in (False, True):  # a loop of traced length cannot do without its numbers
        while (
            not (wanted := {site for site, is_loop in sites.items() if with_loops or not is_loop}) <= plan.keeps_numbers
        ):
            plan.keeps_numbers = wanted
            yield True
            sites.update(latest_sites())


def _note_loops(error: BaseException, number_sites: dict[Site, bool]) -> None:
    loops = [site.where for site, is_loop in number_sites.items() if is_loop]
    if loops and isinstance(error, Exception) and failures.is_tracing_mistake(error):
        error.add_note(
            f"A traced value decides how long the loop at {loops[-1]} runs, so the Python numbers that change in "
            "it are traced too. Pass them only to JAX functions, such as jnp.sqrt in place of math.sqrt."
        )


def _for_the_user(error: BaseException) -> BaseException:
    if isinstance(error, Refusal):
        return ControlFlowError(*error.args).with_traceback(error.__traceback__)
    if type(error) not in _CONVERSION_ERRORS:
        return error
    message = (
        f"{_definition_site(origins.user_site(), error)}: Python needs the value of a traced array here, as float(), "
        ".item(), math, NumPy and assignment to a list item do. Use jax.numpy on it, and arrays in place of lists.\n"
        + str(error).partition("\n")[0]
    )
    return failures.new_exception(_CONVERSION_ERRORS[type(error)], (message,), vars(error)).with_traceback(
        error.__traceback__
    )


def _definition_site(fun: Any, error: BaseException) -> Any:
    sites = [site for site in failures.sites_of(error) if not origins.is_library_file(site.filename)]
    return sites[-1] if sites else fun


def _trace_once(
    fun: Any, args: tuple, kwargs: dict[str, Any], traced_arguments: Collection[int | str] | None
) -> Traced:
    current, converted = session.current(), runtime.converted_form(fun)

    def own_copy(key: int | str, value: Any) -> Any:
        is_traced = traced_arguments is not None and key in traced_arguments
        return jax.tree.map(lambda leaf: leaf, value, is_leaf=flax_rules.is_nnx_node) if is_traced else value

    def run() -> Exit:
        return Exit(
            "return",
            converted(*map(own_copy, range(len(args)), args), **{k: own_copy(k, v) for k, v in kwargs.items()}),
        )

    scope = Scope([fun], (args, kwargs))
    if scope.snapshot.consumable and current.plan != Plan():
        raise Refusal(
            f"{origins.user_site()}: this function must be traced more than once, and that would use up "
            f"`{scope.snapshot.consumable.label}`. Read from it outside the function, and pass the value in."
        )
    exploration = Exploration(Site(str(origins.user_site())), scope, run)
    outcomes = [outcome for path in exploration.paths for outcome in path.outcomes]
    merger = regions.merger(exploration)
    merges, difference = merge.group(outcomes, merger)
    where = _where_paths_part(exploration, merges)
    state: Merge | None = None
    if len(merges) > 1:
        try:
            state = merger([outcome._replace(value=None) for outcome in outcomes])
        except Mismatch as mismatch:
            raise Refusal(_outliving_write(where, str(mismatch))) from None
        for outcome in outcomes:
            outcome.writes.clear()
        merges, difference = merge.group(outcomes, merger)
    columns = [emit.column_of(slot, outcomes) for slot in state.slots] if state else []
    writer = state or (merges[0] if merges else None)
    if writer is not None and traced_arguments is not None:
        _refuse_outliving_writes(writer, where)
    outputs, code = emit.Emitter(exploration.paths, columns + emit.columns_of(merges)).emit()
    if state is not None:
        state.realize(outputs[: len(columns)])
    index, filled = emit.split_outputs(merges, outputs[len(columns) :])
    results = [each.realize(slots) for each, slots in zip(merges, filled)]
    if index is not None:
        difference = f"{where}: the arms of this branch cannot be merged: {difference}."
        index, code = _agree_on_result(index, code, difference)
    if code is not None:
        code = devices.earliest_failure(code, devices.untyped_axes() | jaxprs.varying_axes(code))
    return Traced(results, index, code, current.failures, difference, current.has_unbounded_loop)


def _where_paths_part(exploration: Exploration, merges: Sequence[Merge]) -> str:
    """The first decision at which two paths with different results go different ways."""
    firsts = [each.outcomes[0] for each in merges[:2]]
    chosen = [
        path for path in exploration.paths if any(outcome is first for outcome in path.outcomes for first in firsts)
    ]
    if len(chosen) < 2:
        chosen = exploration.paths[:2]
    parting = [a.where for a, b in zip(chosen[0].decisions, chosen[-1].decisions) if a.answer != b.answer]
    return parting[0] if parting else exploration.site.where


def _outliving_write(where: str, what: str) -> str:
    return (
        f"{where}: {what}, and it outlives the call. A compiled program cannot change Python objects on only "
        "some paths. Return the value instead, or keep it in an NNX Variable or a jax.Ref."
    )


def _refuse_outliving_writes(writer: Merge, where: str) -> None:
    dependent = session.current().path_dependent
    for record, _ in writer.writes:
        is_merged_here = any(record.target is target for target in writer.varying_writes)
        if not record.node.stateful and (is_merged_here or id(record.target) in dependent):
            where = where if is_merged_here else dependent[id(record.target)][1].where
            name = f"`{record.node.label.strip()}`" if record.node.label.strip() else "a global variable"
            raise Refusal(_outliving_write(where, f"what is written to {name} depends on this branch"))


def _agree_on_result(index: Any, code: Any, difference: str) -> tuple[Any, Any]:
    problem = f"{difference} Devices can disagree on it, but their results must have one shape."
    if values.is_tracer(index) and jax.typeof(index).mat.varying:
        raise Refusal(problem)
    if devices.untyped_axes():
        highest = devices.highest(index)
        disagreement = jnp.where(highest != -devices.highest(-index), failures.code_of(ControlFlowError(problem)), 0)
        return highest, disagreement if code is None else jnp.where(code != 0, code, disagreement)
    return index, code
