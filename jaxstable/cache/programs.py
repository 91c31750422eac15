"""Finds the program for a trace among its function's, or makes it."""

from collections.abc import Sequence

from jaxstable import settings
from jaxstable.cache import operands, store
from jaxstable.cache.attribution import ProgramObserver
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.operands import Supplier
from jaxstable.capture.snapshot import Kind
from jaxstable.compat import config
from jaxstable.programs import collection
from jaxstable.programs.program import Draft, Program, Signature
from jaxstable.tracing.call import TracedCall


def program_for(
    function: FunctionCache, traced: TracedCall, suppliers: Sequence[Supplier], values: list[object]
) -> tuple[Program, bool]:
    """Also says whether it is new."""
    request = traced.request
    aliases_scalars = any(not node.value.ndim for node in request.snapshot.of_kind(Kind.NUMPY))
    signature = _signature(traced, suppliers)
    draft = Draft(traced.recording.jaxpr, traced.fingerprint, signature, values, request.top_level, aliases_scalars)
    labels = list(map(operands.label_of, suppliers))
    name = function.name if request.transform.is_piece else function.name_of(request.call.fun)
    return find_or_make_program(function, name, draft._replace(labels=labels))


def find_or_make_program(function: FunctionCache, name: str, draft: Draft) -> tuple[Program, bool]:
    """Also says whether it is new."""
    with store.lock:
        if (known := function.programs.find(draft)) is not None:
            return known, False
        holes = function.programs.holes_for(draft)
    program = Program(name, draft, holes, ProgramObserver(function, draft.labels))
    if collection.is_shareable(draft):
        with store.lock:
            if (other_threads := function.programs.find(draft)) is not None:
                return other_threads, False
            function.programs.add(draft, program, settings.max_per_function())
            store.note_programs(function)
    return program, True


def _signature(traced: TracedCall, suppliers: Sequence[Supplier]) -> Signature:
    request, arguments, results = traced.request, traced.recording.arguments, traced.recording.results
    transform = request.transform
    in_shardings = out_shardings = None
    if not transform.is_mapped:  # or else they are the specs of a `shard_map` inside the program
        if transform.in_shardings is not None:
            in_shardings = tuple(request.shardings.get(node) for node in arguments)
        if any(sharding is not None for sharding in results.out_shardings):
            out_shardings = tuple(results.out_shardings)
    return Signature(
        argument_count=len(arguments),
        in_shardings=in_shardings,
        out_shardings=out_shardings,
        donated=tuple(position for position, node in enumerate(arguments) if node in request.donated),
        out_tree=results.out_tree,
        options=tuple(transform.jit_options.items()),
        context=config.trace_context(),
        embedded=operands.embedded(traced, suppliers),
        hides_unused_donations=transform.hides_unused_donations,
        inlines_when_staged=transform.inlines_when_staged,
    )
