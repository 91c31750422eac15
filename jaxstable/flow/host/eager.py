"""The last resort on a mesh, for a function that can be neither traced whole nor split: JAX's eager `shard_map`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import PartitionSpec

from jaxstable.capture import values
from jaxstable.capture.calls import Keywords
from jaxstable.compat import originals
from jaxstable.flow.host import blocks
from jaxstable.flow.host.blocks import Block, Layout
from jaxstable.programs import jaxprs

if TYPE_CHECKING:
    from jaxstable.flow.host.mesh import MeshHost


def call(host: "MeshHost", function: Callable, args: tuple, kwargs: Keywords) -> Any:
    """Blocks go in, and blocks come out."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    given = [leaf for leaf in leaves if type(leaf) is Block]
    results: list[Any] = []
    subsets = host.subsets_of_axes()

    def body(*arrays: jax.Array) -> list[dict[int, jax.Array]]:
        local = map(blocks.local, given, arrays)
        own_leaves = [next(local) if type(leaf) is Block else leaf for leaf in leaves]
        own_args, own_kwargs = jax.tree.unflatten(structure, own_leaves)
        results.extend(jax.tree.flatten(function(*own_args, **own_kwargs)))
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
    groups = mapped(*(block.array for block in given))
    outputs, out_structure = results
    for axes, spec, group in zip(subsets, specs, groups):
        for position, array in group.items():
            outputs[position] = Block(host, Layout(spec, is_stacked=True), array) if axes else array
    return jax.tree.unflatten(out_structure, outputs)
