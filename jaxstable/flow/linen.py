"""Flax linen's bookkeeping, which would otherwise make every call of a submodule look like a change of state."""

from collections.abc import Iterable

from jaxstable.capture import flax_rules
from jaxstable.capture.graph import Node
from jaxstable.capture.journal import Change
from jaxstable.capture.objects import ATTR

_SCOPE, _NAME_COUNTERS = (ATTR, "scope"), (ATTR, "autoname_cursor")


def is_list_of_children(node: Node) -> bool:
    """A compact method makes its submodules anew on each call, so nothing reads those of the last one."""
    return node.step == (ATTR, "children") and node.parent is not None and _is_linens(node.parent.value)


def _is_linens(value: object) -> bool:
    return type(value).__module__ == "flax.linen.module"


def rewind_in_place(changes: Iterable[Change]) -> None:
    """After a compact method, linen swaps in an emptied scope and name counters. Empty the old ones instead."""
    for record, before, after, steps in changes:
        if _SCOPE in steps and flax_rules.is_linen_module(record.target):
            old, new = before.get(_SCOPE), after.get(_SCOPE)
            if old is not None and new is not None and new.rng_counters is old.rng_counters and not new.reservations:
                old.reservations.clear()
                record.write_one(_SCOPE, old)
        if (
            _NAME_COUNTERS in steps
            and _is_linens(record.target)
            and _NAME_COUNTERS in before
            and not after.get(_NAME_COUNTERS)
        ):
            before[_NAME_COUNTERS].clear()
            record.write_one(_NAME_COUNTERS, before[_NAME_COUNTERS])
