"""A write that only a trace makes would be missing from a warm process, unless all that it does is count traces."""

import dis
import itertools
from collections.abc import Collection, Iterable, Iterator

from jaxstable import origins
from jaxstable.capture import bytecode, kinds, members, objects, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ALL_ITEMS, ATTR, Step
from jaxstable.guards.plan import Identity

Place = tuple[Node, Step]


def problem_with(snapshot: Snapshot, written: Iterable[Place]) -> str | None:
    for node, step in written:
        if not _is_a_count_of_traces(snapshot, node, step):
            label = f"{node.label}.{step.key}" if node.label and step.how == ATTR else node.label or step.key
            return f"its trace writes to `{label}`, which a warm start would leave out"
    return None


def _is_a_count_of_traces(snapshot: Snapshot, node: Node, step: Step) -> bool:
    """As `count += 1` and `traces.append("step")` are. Python's own notes in a class mean as little."""
    if node.kind is Kind.KNOWN and step.key in members.DESCRIPTIVE:
        return True
    if node.whole or step in node.children:  # the function reads it too
        return False
    if type(node.value) is list and ALL_ITEMS in node.written:
        return any(values.is_same(objects.read(node.value, step), each) for each in _appended_literals(snapshot))
    return (node, step) in snapshot.counted


def _appended_literals(snapshot: Snapshot) -> Iterator[object]:
    codes = (code for node in snapshot.of_kind(Kind.FUNCTION) for code in bytecode.nested_code(node.value.__code__))
    for code in (code for code in codes if "append" in code.co_names):
        instructions = list(dis.get_instructions(code))
        for (method, argument), call in zip(itertools.pairwise(instructions), instructions[2:]):
            is_literal = argument.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            if method.argval == "append" and is_literal and call.opname in ("PRECALL", "CALL"):
                yield argument.argval


def left_unchanged(snapshot: Snapshot, changed: Collection[Place]) -> list[tuple[int, Step]]:
    """The places that the code may write, and that the trace left as they were. Each is at the position of its node.

    The trace may have assigned what was there already, and would then change any other value.
    """
    return [
        (position, step)
        for position, node in enumerate(snapshot.nodes)
        for step in node.written
        if (node, step) not in changed and (step != ALL_ITEMS or type(node.value) is set)
    ]


def found_at(snapshot: Snapshot, node: Node, step: Step) -> object:
    """For the key of such a place. An object that the trace could assign is a library's, or one that the walk found."""
    value = node.value if step == ALL_ITEMS else objects.read_stored(node.value, step)
    if values.is_constant(value) or (step == ALL_ITEMS and all(map(values.is_constant, value))):
        return value
    if kinds.kind_of(value) is Kind.IDENTITY or origins.is_library_export(value):
        return Identity(value)
    held = {id(each) for each in (value if step == ALL_ITEMS else [value])}
    also_at = [position for position, each in enumerate(snapshot.nodes) if id(each.value) in held]
    return type(value).__qualname__, also_at
