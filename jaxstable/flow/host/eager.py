"""The last resort on a mesh, for a function that can be neither traced whole nor split: JAX's eager `shard_map`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxstable import origins, settings
from jaxstable.capture import values, walk
from jaxstable.capture.calls import Call
from jaxstable.capture.copies import copy_call
from jaxstable.capture.journal import Change, Journal
from jaxstable.capture.snapshot import Kind, Snapshot
from jaxstable.capture.usage import CALLED, WHOLE, Usage
from jaxstable.compat import originals
from jaxstable.compat.classes import ArrayImpl
from jaxstable.errors import ControlFlowError
from jaxstable.flow import mapping
from jaxstable.flow.host import blocks
from jaxstable.flow.host.blocks import Block, Layout
from jaxstable.programs import jaxprs

if TYPE_CHECKING:
    from jaxstable.flow.host.mesh import MeshHost


def call(host: "MeshHost", function: Callable[[], object]) -> Any:
    """The blocks that the function can reach go in, and blocks come out."""
    run = _Run(host, function)
    subsets = host.subsets_of_axes()

    def body(*arrays: jax.Array) -> list[dict[int, jax.Array]]:
        run.start(list(map(blocks.local, run.blocks, arrays)))
        # The out_specs are due before the body has run, so each output joins those that vary as it does.
        groups: list[dict[int, jax.Array]] = [{} for _ in subsets]
        for position, leaf in enumerate(run.outputs):
            if values.is_tracer(leaf):
                axes = jaxprs.ordered(host.axes_of(leaf))
                groups[subsets.index(axes)][position] = leaf[None] if axes else leaf
        return groups

    specs = [PartitionSpec(axes) if axes else PartitionSpec() for axes in subsets]
    in_specs = tuple(block.layout.spec for block in run.blocks)
    mapped = originals.shard_map(body, in_specs=in_specs, out_specs=specs, **host.wrapper.map_options)
    groups = mapped(*(block.array for block in run.blocks))
    for axes, spec, group in zip(subsets, specs, groups):
        for position, array in group.items():
            run.outputs[position] = Block(host, Layout(spec, is_stacked=True), array) if axes else array
    return run.finish()


def out_of_reach() -> ControlFlowError:
    return ControlFlowError(
        f"{origins.user_site()}: this uses a per-device array that it reaches through a class, or through "
        "an object that cannot be copied. Pass the array in as an argument."
    )


class _Run:
    """One call, on copies of what holds a block or is stateful. Their changes are then made in the originals."""

    def __init__(self, host: "MeshHost", function: Callable[[], object]) -> None:
        self._snapshot = _snapshot_of(function, CALLED)
        self._pinned = self._snapshot.pinned()
        per_device = [node for node in self._snapshot.of_kind(Kind.OBJECT) if type(node.value) is Block]
        # Many operations refuse an array on the mesh that a `shard_map` closes over, so these go in as well.
        arrays = self._snapshot.of_kind(Kind.ARRAY, Kind.INPUT)
        shared = [node for node in arrays if node not in self._pinned and _is_shared(node.value, host)]
        self._held = per_device + shared
        self.blocks = [node.value for node in per_device]
        self.blocks += [Block(host, Layout(mapping.WHOLE), node.value) for node in shared]
        self.outputs: list[Any] = []  # the values that it has written, and then the leaves of its result
        self._changes: list[Change] = []
        self._structure = jax.tree.structure(None)
        self._error: BaseException | None = None

    def start(self, tracers: Sequence[jax.Array]) -> None:
        copied = copy_call(self._snapshot, self._held, tracers, self._pinned)
        stood_for = {id(copy): node.value for node, copy in (*copied.copies.items(), *zip(self._held, tracers))}
        journal = Journal(self._snapshot, copied.copies)
        leaves: list[Any] = []
        try:
            leaves, self._structure = jax.tree.flatten(copied.call.run())
        except Exception as error:  # the writes before it must still leave the `shard_map`
            self._error = error
        of_copies = (change for change in journal.changes() if change.record.target is not change.record.node.value)
        self._changes = [change.divided(change.steps)[0] if change.is_piecewise else change for change in of_copies]
        written = [value for change in self._changes for value in change.after.values()]
        self.outputs = [_without_stand_ins(value, stood_for) for value in (*written, *leaves)]

    def finish(self) -> object:
        outputs = iter(self.outputs)
        for change in self._changes:
            parts = {step: next(outputs) for step in change.after}
            change.record._replace(target=change.record.node.value).write(parts)
        if isinstance(self._error, TypeError) and repr(Block) in str(self._error):
            raise out_of_reach() from self._error
        if self._error is not None:
            raise self._error
        return jax.tree.unflatten(self._structure, outputs)


def _is_shared(array: Any, host: "MeshHost") -> bool:
    if type(array) is not ArrayImpl or not isinstance(sharding := array.sharding, NamedSharding):
        return False
    return sharding.mesh.abstract_mesh == host.mesh().abstract_mesh and not any(sharding.spec)


def _snapshot_of(value: Any, usage: Usage) -> Snapshot:
    return walk.snapshot_of_call(Call(value, (), {}), usage, "", (), (), settings.max_walk())


def _without_stand_ins(value: object, stood_for: Mapping[int, object]) -> object:
    """What outlives the call must not hold its copies, as the result of `jax.grad(loss)` would."""
    if id(value) in stood_for or values.is_array(value) or not stood_for:
        return stood_for.get(id(value), value)
    snapshot = _snapshot_of(value, WHOLE)
    found = [node for node in snapshot.nodes if id(node.value) in stood_for and node.target is node]
    if not snapshot.pinned().isdisjoint(found):
        raise out_of_reach()
    # With all nodes pinned, only what leads to a stand-in is copied.
    return copy_call(snapshot, found, [stood_for[id(node.value)] for node in found], set(snapshot.nodes)).call.fun
