"""Finds what a call can read before JAX traces it, and whether another call could do without that trace."""

import weakref
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax

from jaxstable import origins, settings
from jaxstable.cache.walker import parameter_names_of
from jaxstable.capture import kinds, rules, walk, world
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.switch.state import State
from jaxstable.tracing.transform import Transform

_DRAWS_AND_CLOCKS = ("random", "secrets", "time", "uuid")


class OwnReference(weakref.ref):
    """Tells the switch's own references to a function from those of JAX's caches."""

    __slots__ = ()


class Reading(NamedTuple):
    """What the walk has found."""

    snapshot: Snapshot
    state: State
    # Whether a trace does nothing but compute from that state. JAX's would draw, print or write again.
    is_pure: bool
    has_all_arguments: bool  # or else the walk has left out the stateful ones

    def untraced_arrays(self) -> list[Node]:
        """Those that the function can reach, other than its arguments."""
        return [node for node in self.snapshot.of_kind(Kind.ARRAY, Kind.INPUT) if node.source not in self.state.keyed]


class Unreadable(NamedTuple):
    """A call whose state cannot be guarded."""

    reason: str


def read(call: Call, transform: Transform, name: str) -> Reading | Unreadable:
    names, static = transform.parameter_names or parameter_names_of(call.fun), transform.static.keys_in(call)
    try:
        walked = _replace_stateful(call, static, lambda _: None)
        hints = walk.Hints(may_overdraw=False)
        snapshot = walk.snapshot_of_call(walked, transform.usage, name, names, static, settings.max_walk(), hints)
    except Exception as error:  # which JAX would never have met
        return Unreadable(f"looking at what it reads raised {error!r:.80}")
    if snapshot.must_inline or snapshot.obstacle:
        return Unreadable(snapshot.obstacle or "it is part of a library's running method")
    if drawing := sorted(filter(_gives_other_values, snapshot.library_modules)):
        return Unreadable(f"it uses `{drawing[0]}`, so that a new trace could give other values")
    has_effects = _may_reach_outside(snapshot) or any(node.written for node in snapshot.nodes)

    return Reading(snapshot, State.of(snapshot, static), walked is call and not has_effects, walked is call)


def _gives_other_values(module: str) -> bool:
    return module.startswith("numpy.random") or origins.package_of(module).lstrip("_") in _DRAWS_AND_CLOCKS


def _may_reach_outside(snapshot: Snapshot) -> bool:
    """SciPy draws from generators of its own."""
    uses_scipy = "scipy" in map(origins.package_of, snapshot.library_modules)
    return uses_scipy or world.may_be_reached_by(snapshot) or world.holds_a_path(snapshot)


def read_flattened(call: Call, transform: Transform, name: str) -> Reading | Unreadable:
    """With the leaves and the tree of each stateful argument in its place, which is all that JAX's trace gets of it."""
    return read(_replace_stateful(call, transform.static.keys_in(call), jax.tree.flatten), transform, name)


def _replace_stateful(call: Call, static: Collection[int | str], replace: Callable[[object], object]) -> Call:
    """To JAX they are pytrees like any other, and to the walk they are not. The call itself if it has none."""
    keyed = (*enumerate(call.args), *call.kwargs.items())
    left_out = {key for key, value in keyed if key not in static and any(map(rules.is_stateful, kinds.leaves(value)))}
    if not left_out:
        return call
    args = tuple(replace(value) if position in left_out else value for position, value in enumerate(call.args))
    return Call(
        call.fun, args, {name: replace(value) if name in left_out else value for name, value in call.kwargs.items()}
    )


def perhaps_traced_before(snapshot: Snapshot) -> list[Node]:
    """The functions for which JAX may reuse a trace of some earlier state. Its caches refer to them weakly."""
    return [
        node
        for node in snapshot.of_kind(Kind.FUNCTION, Kind.OBJECT)
        if node.parent is not None and callable(node.value)
        if any(type(reference) is not OwnReference for reference in weakref.getweakrefs(node.value))
    ]
