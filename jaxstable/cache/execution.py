"""The `execute` of an entry whose result is more than JAX's own dispatch can build."""

from collections.abc import Callable

from jaxstable.cache import outer_traces
from jaxstable.cache.outcome import Outcome
from jaxstable.capture import kinds
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call, Keywords
from jaxstable.capture.snapshot import Kind
from jaxstable.capture.sources import ATTR
from jaxstable.capture.templates import Const, Given, Leaf, Write
from jaxstable.compat import traces
from jaxstable.guards.plan import AttributeWrites, Store
from jaxstable.programs.program import Program
from jaxstable.tracing.results import Results
from jaxstable.tracing.transform import Transform


def make_execute(outcome: Outcome, transform: Transform, program: Program, executor: Callable) -> Callable:
    """What is returned holds no node, and so none of the traced call's objects."""
    results = outcome.results
    policy, is_single = results.policy, results.is_single
    writes = outer_traces.Writes(results, transform) if results.updated else None
    may_leave_tracers = transform.is_piece or transform.follows_python
    may_run_eagerly = may_leave_tracers or not results.stores_differentiable
    builders = [Builder(template) for template in results.templates]
    leaves_mark = program.has_effects or bool(program.signature.donated)
    can_rerun = not (leaves_mark or outcome.has_standing_writes)

    make = builders[0].only_step

    def only_make(fun: object, args: tuple, kwargs: Keywords, given: tuple, *operands: object) -> object:
        return make(executor(*operands))  # type: ignore[misc]

    def execute(fun: object, args: tuple, kwargs: Keywords, given: tuple, *operands: object) -> object:
        is_top_level = (policy is None and writes is None) or traces.is_top_level()
        if not is_top_level and policy is not None and may_run_eagerly and policy.runs_eagerly(operands):
            return transform.call(Call(fun, args, kwargs))
        outputs = (executor(*operands),) if is_single else executor(*operands)
        is_transformed = writes is not None and not is_top_level
        chosen = 0
        if policy is not None and outputs[0] is not None:
            may_rerun = can_rerun and (
                not is_transformed or (transform.follows_python and traces.has_concrete_values())
            )
            rerun = (lambda: transform.rerun(Call(fun, args, kwargs))) if may_rerun else None
            selected = policy.select(outputs[0], rerun, writes is not None, leaves_mark)
            if selected is None:
                return transform.call_on_host(Call(fun, args, kwargs))
            chosen = selected
        if writes is not None and is_transformed:
            writes.require_allowed(outputs, given)
        return builders[chosen].build(outputs, given)

    return only_make if make and is_single and policy is None else execute


def attribute_writes(results: Results, transform: Transform) -> AttributeWrites | None:
    """For the usual method, whose writes only put arrays into attributes, and whose result needs no building."""
    if results.policy is not None or not results.updated:
        return None
    (template,) = results.templates
    stores = []
    for write in template.writes:
        if not isinstance(write, Write) or not isinstance(write.target, Given) or write.steps != tuple(write.parts):
            return None
        node = results.given[write.target.position]
        if node.kind is not Kind.OBJECT or node.stateful or not kinds.has_plain_attributes(node.value):
            return None
        for step, part in write.parts.items():
            if step.how != ATTR or not isinstance(part, Leaf):
                return None
            stores.append(Store(node.source, step.key, part.position))
    result = template.result
    if not isinstance(result, Leaf) and not (isinstance(result, Const) and result.value is None):
        return None
    position = result.position if isinstance(result, Leaf) else None
    require_allowed = outer_traces.Writes(results, transform).require_allowed
    return AttributeWrites(stores, position, results.is_single, require_allowed)
