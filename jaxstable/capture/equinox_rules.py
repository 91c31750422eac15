"""What the cache must know about Equinox, which is looked up in `sys.modules`, never imported."""

import sys
from typing import Any

from jaxstable.capture import sorts
from jaxstable.capture.graph import Kind, Node, Snapshot

_FILTERING = ("equinox._ad", "equinox._filters", "equinox._jit", "equinox._vmap_pmap")


def is_module(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("equinox"), "Module", ()))


def is_own_layer(value: Any) -> bool:
    return type(value).__module__.startswith("equinox.nn.")


def filtered_scalars(snapshot: Snapshot) -> set[Node]:
    """Python scalars in modules that the code filters. As tracers they would count as parameters, and be trained."""
    scalars = {node for node in snapshot.of_kind(Kind.SCALAR) if node.parent and is_module(node.parent.value)}
    code = snapshot.of_kind(Kind.TRUSTED, Kind.IDENTITY) if scalars else []
    return scalars if any(sorts.module_name(node.value) in _FILTERING for node in code) else set()
