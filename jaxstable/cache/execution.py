"""The `execute` of an entry whose result is more than JAX's own dispatch can build."""

from collections.abc import Callable

from jaxstable.capture import rules
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call, Keywords
from jaxstable.compat import traces
from jaxstable.programs.program import Program
from jaxstable.tracing.call import TracedCall


def make_execute(traced: TracedCall, program: Program, executor: Callable) -> Callable:
    """What is returned holds no node, and so none of the traced call's objects."""
    results, transform = traced.recording.results, traced.request.transform
    policy, changed = results.policy, set(results.updated)
    updated_positions = [position for position, node in enumerate(results.given) if node in changed]
    builders = [Builder(template) for template in results.templates]
    has_effects = bool(program.jaxpr.effects) or traced.recording.effects.has_writes
    can_rerun = not (has_effects or program.signature.donated or transform.is_mapped)

    def execute(fun: object, args: tuple, kwargs: Keywords, given: tuple, *operands: object) -> object:
        if policy is not None and policy.runs_eagerly(operands):
            return transform.call(Call(fun, args, kwargs))
        if updated_positions and not traces.is_top_level():
            for position in updated_positions:
                rules.for_value(given[position]).require_can_update(given[position])
        outputs = executor(*operands)
        chosen = 0
        if policy is not None:
            chosen = policy.select(outputs[0], (lambda: transform.call(Call(fun, args, kwargs))) if can_rerun else None)
        return builders[chosen].build(outputs, given)

    return execute
