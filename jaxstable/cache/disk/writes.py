"""A write that only a trace makes would be missing from a warm process, unless all that it does is count traces."""

from collections.abc import Iterable

from jaxstable.capture import members, objects
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ALL_ITEMS, Step


def problem_with(snapshot: Snapshot, written: Iterable[tuple[Node, Step]]) -> str | None:
    for node, step in written:
        if not _is_a_count_of_traces(snapshot, node, step):
            return f"its trace writes to `{node.label or step.key}`, which a warm start would leave out"
    return None


def _is_a_count_of_traces(snapshot: Snapshot, node: Node, step: Step) -> bool:
    """As `count += 1` and `traces.append(1)` are. Python's own notes in a class mean as little."""
    if node.kind is Kind.KNOWN and step.key in members.DESCRIPTIVE:
        return True
    if node.whole or step in node.children:  # the function reads it too
        return False
    added = objects.read_stored(node.value, step)
    is_mark = added is None or (isinstance(added, int) and added == 1)
    return (node, step) in snapshot.counted or (is_mark and type(node.value) is list and ALL_ITEMS in node.written)
