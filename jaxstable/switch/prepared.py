"""A traced call of the switch, ready to run."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.tree_util import PyTreeDef

from jaxstable.capture import values
from jaxstable.programs import fingerprint
from jaxstable.programs.program import Program
from jaxstable.switch.state import Watch


class Shareable(NamedTuple):
    """The part of a prepared call that other functions can share. It holds none of the caller's arrays."""

    program: Program
    out_tree: PyTreeDef | None  # if the program returns only the leaves
    forwarded: Collection[int]  # see `Plain.forwarded`
    borrowed: Collection[int]  # among the captured operands, those that are the user's own arrays
    watch: Watch | None = None
    is_pure: bool = False  # see `Reading`
    loaded_from: str | None = None  # see `Entry`


class Prepared(NamedTuple):
    """How to run one call, and the others that JAX takes for the same."""

    shareable: Shareable
    captured: Sequence[Any]  # the operands that follow the arguments
    arrays: Sequence[object] = ()  # those that the watch hands on

    def computes_as(self, program: Program, captured: Sequence[Any]) -> bool:
        """Whether that program, with those operands after its arguments, gives what this does."""
        if not _are_alike(program, self.shareable.program) or len(captured) != len(self.captured):
            return False
        return all(map(_is_same_array, captured, self.captured))


def _are_alike(first: Program, second: Program) -> bool:
    if not first.is_loaded and not second.is_loaded:
        return first.is_like(second)
    from jaxstable.cache.disk import shelf

    return shelf.digest_of(first) == shelf.digest_of(second)


def _is_same_array(new: Any, old: Any) -> bool:
    if new is old:
        return True
    is_readable = values.is_array(new) and not values.is_tracer(old) and not old.is_deleted()
    return is_readable and fingerprint.digest(new) == fingerprint.digest(old)
