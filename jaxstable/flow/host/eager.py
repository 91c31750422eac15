"""The last resort on a mesh, for a function that can be neither traced whole nor split: JAX's eager `shard_map`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import PartitionSpec

from jaxstable import origins, settings
from jaxstable.capture import values, walk
from jaxstable.capture.calls import Call
from jaxstable.capture.copies import CopiedCall, copy_call
from jaxstable.capture.journal import Journal
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.usage import CALLED, WHOLE, Usage
from jaxstable.compat import originals
from jaxstable.errors import ControlFlowError
from jaxstable.flow.host import blocks
from jaxstable.flow.host.blocks import Block, Layout
from jaxstable.programs import jaxprs

if TYPE_CHECKING:
    from jaxstable.flow.host.mesh import MeshHost


def call(host: "MeshHost", function: Callable[[], object]) -> Any:
    """The blocks that the function can reach go in, and blocks come out."""
    snapshot = _snapshot_of(function, CALLED)
    held = [node for node in snapshot.of_kind(Kind.OBJECT) if type(node.value) is Block]
    given = [node.value for node in held]
    results: list[Any] = []
    subsets = host.subsets_of_axes()

    def body(*arrays: jax.Array) -> list[dict[int, jax.Array]]:
        results.extend(_run_with(snapshot, held, list(map(blocks.local, given, arrays))))
        # The out_specs are due before the body has run, so each output joins those that vary as it does.
        groups: list[dict[int, jax.Array]] = [{} for _ in subsets]
        for position, leaf in enumerate(results[0]):
            if values.is_tracer(leaf):
                axes = jaxprs.ordered(host.axes_of(leaf))
                groups[subsets.index(axes)][position] = leaf[None] if axes else leaf
        return groups

    specs = [PartitionSpec(axes) if axes else PartitionSpec() for axes in subsets]
    in_specs = tuple(block.layout.spec for block in given)
    mapped = originals.shard_map(body, in_specs=in_specs, out_specs=specs, **host.wrapper.map_options)
    try:
        groups = mapped(*(block.array for block in given))
    except TypeError as error:
        if repr(Block) not in str(error):
            raise
        raise out_of_reach() from error
    outputs, out_structure = results
    for axes, spec, group in zip(subsets, specs, groups):
        for position, array in group.items():
            outputs[position] = Block(host, Layout(spec, is_stacked=True), array) if axes else array
    return jax.tree.unflatten(out_structure, outputs)


def out_of_reach() -> ControlFlowError:
    return ControlFlowError(
        f"{origins.user_site()}: this uses a per-device array that it reaches through a class, or through "
        "an object that cannot be copied. Pass the array in as an argument."
    )


def _snapshot_of(value: Any, usage: Usage) -> Snapshot:
    return walk.snapshot_of_call(Call(value, (), {}), usage, "", (), (), settings.max_walk())


def _with_replaced(snapshot: Snapshot, nodes: Sequence[Node], replacements: Sequence[object]) -> CopiedCall:
    """With all nodes pinned, only what leads to a replaced one is copied."""
    return copy_call(snapshot, nodes, replacements, pinned=set(snapshot.nodes))


def _run_with(snapshot: Snapshot, held: Sequence[Node], tracers: Sequence[jax.Array]) -> tuple[list[object], object]:
    """Gives the flattened result. What the function changes in a copy is then changed in the original."""
    copied = _with_replaced(snapshot, held, tracers)
    stood_for = {id(stand_in): node.value for node, stand_in in (*copied.copies.items(), *zip(held, tracers))}
    journal = Journal(snapshot, copied.copies)
    try:
        leaves, structure = jax.tree.flatten(copied.call.run())
    finally:
        for change in journal.changes():
            original = change.record.node.value
            if change.record.target is not original:
                made = change.divided(change.steps)[0] if change.is_piecewise else change
                parts = {step: _without_stand_ins(value, stood_for) for step, value in made.after.items()}
                made.record._replace(target=original).write(parts)
    return [_without_stand_ins(leaf, stood_for) for leaf in leaves], structure


def _without_stand_ins(value: object, stood_for: Mapping[int, object]) -> object:
    """What outlives the call must not hold its copies, as the result of `jax.grad(loss)` would."""
    if id(value) in stood_for or values.is_array(value) or not stood_for:
        return stood_for.get(id(value), value)
    snapshot = _snapshot_of(value, WHOLE)
    found = [node for node in snapshot.nodes if id(node.value) in stood_for and node.target is node]
    if not snapshot.pinned().isdisjoint(found):
        raise out_of_reach()
    return _with_replaced(snapshot, found, [stood_for[id(node.value)] for node in found]).call.fun
