"""The `execute` of an entry whose result is more than JAX's own dispatch can build."""

from collections.abc import Callable

from jaxstable.cache import outer_traces
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call, Keywords
from jaxstable.compat import traces
from jaxstable.programs.program import Program
from jaxstable.tracing.call import TracedCall


def make_execute(traced: TracedCall, program: Program, executor: Callable) -> Callable:
    """What is returned holds no node, and so none of the traced call's objects."""
    results, transform = traced.recording.results, traced.request.transform
    policy, is_single = results.policy, results.is_single
    writes = outer_traces.Writes(results) if results.updated else None
    stores_arrays = writes is not None and writes.are_plain
    builders = [Builder(template) for template in results.templates]
    has_effects = bool(program.jaxpr.effects) or traced.recording.effects.has_standing_writes
    can_rerun = not (has_effects or program.signature.donated or transform.is_mapped)

    def execute(fun: object, args: tuple, kwargs: Keywords, given: tuple, *operands: object) -> object:
        if policy is not None and not stores_arrays and policy.runs_eagerly(operands):
            return transform.call(Call(fun, args, kwargs))
        outputs = (executor(*operands),) if is_single else executor(*operands)
        if writes is not None and not traces.is_top_level():
            writes.require_allowed(outputs, given)
        chosen = 0
        if policy is not None:
            rerun = (lambda: transform.call(Call(fun, args, kwargs))) if can_rerun else None
            chosen = policy.select(outputs[0], rerun, has_writes=writes is not None)
        return builders[chosen].build(outputs, given)

    return execute
