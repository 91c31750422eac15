"""Traces a call just as JAX would, and finds a program for it that other functions can share.

Nothing stands in for the user's values. So there is one attempt, with all the effects and errors of JAX's own.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from jaxstable.cache import operands
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.operands import Supplier
from jaxstable.cache.programs import find_or_make_program
from jaxstable.cache.runner import Runner
from jaxstable.capture import generators, kinds, values
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import config, jits, pytrees, trace_caches, traces
from jaxstable.compat.classes import ClosedJaxpr, JitFunction
from jaxstable.programs import fingerprint, fresh, jaxprs
from jaxstable.programs.fingerprint import Fingerprint
from jaxstable.programs.program import Draft, Signature
from jaxstable.switch import reading
from jaxstable.switch.prepared import Prepared, Shareable
from jaxstable.switch.reading import Reading
from jaxstable.tracing.transform import Transform


class Plain(Transform):
    """One of JAX's own transforms."""

    static_argnums: tuple[int, ...] = ()
    static_argnames: tuple[str, ...] = ()
    program_name: str | None = None  # if it is not the function's
    # Whether JAX runs it as one operation, whose captured arrays and numbers are operands and no constants.
    is_eager = False

    def jitted(self, plain: Callable) -> JitFunction:
        """What traces a call as JAX's own function `plain` would."""
        raise NotImplementedError

    def forwarded(self, closed: ClosedJaxpr, call: Call) -> Collection[int]:
        """The positions at which JAX's result has the very leaf that the arguments have there."""
        return ()

    def stable_runner(self, fun: Any) -> Runner | None:
        """That of the wrapper of ours which takes the same calls, if there is one."""
        return None


class Trace(NamedTuple):
    """JAX's own trace of a call, with what follows from its jaxpr."""

    found: jits.JaxsTrace
    fingerprint: Fingerprint
    suppliers: Sequence[Supplier]  # of the extra inputs
    untraced: Sequence[Node]  # the arrays that the function can reach, other than its arguments
    must_be_the_same: Sequence[Node] | None  # in any call that reuses it. None if it has come from JAX's cache
    has_drawn: bool  # from a global generator


def trace_call(
    transform: Plain, call: Call, plain: Callable, argument_count: int, read: Reading | None, is_fresh: bool
) -> Trace | None:
    """With `is_fresh`, JAX reuses no trace of the user's functions. None if only JAX can run the call."""
    perhaps_stale = reading.perhaps_traced_before(read.snapshot) if read and not is_fresh else []
    # Library code may draw from a global generator without naming it.
    traces_before, generators_before = trace_caches.listed_traces(), generators.global_states()
    with fresh.traces() if is_fresh else contextlib.nullcontext():
        found = jits.trace_as_jax(transform.jitted(plain), call.args, call.kwargs)
    has_run = trace_caches.listed_traces() != traces_before
    if found is None:
        return None
    prints = fingerprint.of(found.closed, argument_count, ignore_rules=traces.is_top_level())
    untraced = read.untraced_arrays() if read else []
    suppliers = operands.suppliers_of_extras(prints, (), untraced)
    has_drawn = generators.global_states() != generators_before
    return Trace(found, prints, suppliers, untraced, perhaps_stale if has_run else None, has_drawn)


def prepare(
    function: FunctionCache, transform: Plain, trace: Trace, call: Call, leaves: Sequence[object], read: Reading | None
) -> Prepared:
    """Finds or makes the program. Nothing is watched yet."""
    found, count = trace.found, len(leaves)
    captured = [each.value if isinstance(each, Node) else operands.on_device(each) for each in trace.suppliers]
    forwarded = transform.forwarded(found.closed, call)
    is_built_by_jax = has_fixed_metadata(found.out_tree) and not forwarded
    signature = Signature(
        argument_count=count,
        in_shardings=found.in_shardings,
        out_shardings=found.out_shardings,
        donated=found.donated,
        out_tree=found.out_tree if is_built_by_jax else jax.tree.structure([0] * found.out_tree.num_leaves),
        options=tuple(transform.jit_options.items()),
        context=config.trace_context(),
        embedded=frozenset(() if transform.is_eager else range(count, count + len(captured))),
    )
    draft = Draft(
        found.closed,
        trace.fingerprint,
        signature,
        [*leaves, *captured],
        ignore_rules=traces.is_top_level(),
        aliases_scalars=True,
        labels=[*found.argument_names, *map(operands.label_of, trace.suppliers)],
        varying=jaxprs.outermost_literals(found.closed) if transform.is_eager else (),
    )
    program, is_new = find_or_make_program(function, transform.program_name or found.name, draft)
    function.note_trace(is_new, read.state.facts if read else {}, obstacle=None, may_warn=False)
    borrowed = {n for n, each in enumerate(trace.suppliers) if isinstance(each, Node) or values.is_array(each)}
    shareable = Shareable(
        program, None if is_built_by_jax else found.out_tree, forwarded, () if transform.is_eager else borrowed
    )
    return Prepared(shareable, [*captured, *map(operands.on_device, program.scalar_inputs(trace.fingerprint))])


def has_fixed_metadata(tree: PyTreeDef) -> bool:
    """Any other belongs to one call, like the optimiser in a training state that it returns."""
    return all(_is_fixed(metadata) for _, _, metadata, _ in pytrees.nodes_of(tree))


def _is_fixed(metadata: object) -> bool:
    if type(metadata) is tuple or type(metadata) is list:
        return all(map(_is_fixed, metadata))
    return kinds.kind_of(metadata) in (Kind.CONSTANT, Kind.IDENTITY)
