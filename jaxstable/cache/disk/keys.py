"""The two digests of a call, both made from the checks of its guard.

Only a trace shows which numbers and arrays become inputs. So the *outline* leaves the values of all of them out, and
leads to the *recipes* of earlier traces. Each says which values matter, and with those gives the key of an entry.
"""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxstable.cache.disk import sets, trusted
from jaxstable.cache.disk.encoding import Encoder
from jaxstable.cache.disk.folder import digest
from jaxstable.capture import generators, keys, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import LITERAL, Source, Step
from jaxstable.capture.walk import Hints
from jaxstable.guards import build, plan
from jaxstable.guards.build import Requirements
from jaxstable.tracing.history import is_number


class Recipe(NamedTuple):
    """What one trace has shown about how to key the calls of an outline."""

    hints: Hints  # for the walk
    imports: tuple[str, ...]  # that the function makes, and that the walk must follow
    inputs: frozenset[int]  # positions among the nodes, which the formulas follow
    formulas: tuple[Source, ...]
    unchanged: tuple[tuple[int, Step], ...]  # see `writes.left_unchanged`
    variables: tuple[str, ...]  # of the environment, which it reads


class Outline(NamedTuple):
    """The digest of a snapshot but for the values of its `loose` nodes."""

    digest: str
    loose: Sequence[Node]
    problem: str | None  # why the digest does not cover all that a trace can depend on


def outline_of(snapshot: Snapshot, encoder: Encoder) -> Outline:
    loose = list(filter(_is_loose, snapshot.nodes))
    guard_plan = build.build_plan(snapshot, Requirements(inputs=set(loose)))
    nodes = {node.source: node for node in snapshot.nodes}
    problem, texts = _problem_with(snapshot), []
    unordered = sets.whose_order_may_show(snapshot)
    if unordered is not None and not _has_fixed_hashes():
        problem = problem or f"it may go through {unordered}, whose order varies. Sort it, or set PYTHONHASHSEED"
    # The places of the items in these sets mean nothing.
    blind = {} if unordered else {node.source: node for node in sets.held_by(snapshot) if _holds_only_constants(node)}
    for source, parts in _parts(guard_plan, snapshot, nodes, blind):
        encoder.problem = None
        texts.append(encoder.text(parts))
        if encoder.problem is not None:
            label = nodes[source].label if source in nodes else ""
            problem = problem or (f"`{label}` is {encoder.problem}" if label else f"it uses {encoder.problem}")
    if unordered is not None:
        texts.append(encoder.text((hash("seed"), [list(node.value) for node in sets.held_by(snapshot)])))
    return Outline(digest("\n".join(texts)), loose, problem)


def _is_loose(node: Node) -> bool:
    if node.kind is Kind.NUMPY:
        return values.is_numeric_numpy(node.value)
    return node.kind in (Kind.ARRAY, Kind.INPUT, Kind.SCALAR) or is_number(node)


def _holds_only_constants(node: Node) -> bool:
    return all(map(values.is_constant, node.value))


def _has_fixed_hashes() -> bool:
    return not sys.flags.ignore_environment and os.environ.get("PYTHONHASHSEED", "").isdecimal()


def _problem_with(snapshot: Snapshot) -> str | None:
    if snapshot.obstacle is not None:
        return "it is traced on every call"
    return "it uses `id` or `hash`, whose values differ between processes" if snapshot.sees_addresses else None


def _parts(
    guard_plan: plan.Plan, snapshot: Snapshot, nodes: dict[Source, Node], blind: dict[Source, Node]
) -> Iterator[tuple[Source | None, object]]:
    """What the plan requires, each with the source that it is about."""
    for check in guard_plan.checks:
        if isinstance(check, plan.SurroundingsCheck):
            yield None, _parts_of_check(check, None)
        elif check.source in blind:
            yield check.source, (check.source, blind[check.source].value)
        elif check.source.parent not in blind:
            yield check.source, _parts_of_check(check, nodes.get(check.source))
    for source, known in guard_plan.known.items():
        yield source, (source, known)
    yield from trusted.parts_of(snapshot)


def _parts_of_check(check: plan.Check, node: Node | None) -> tuple:
    """Its fields, without those that only make it quick, or that two calls which pass it may differ in."""
    match check:
        case plan.SameContext(context, prng_impl):
            return context, prng_impl
        case plan.SameFlags(_, expected, _):
            return tuple(sorted(expected.items()))
        case plan.ThreadStateIsDefault(read, _):
            return (read,)
        case plan.HasMembers(source, _):  # those that matter have checks, and Python adds others as it goes
            return "members", source
        case plan.SameOptions(source, _, expected):
            return "options", source, expected
        case plan.Flattens(source, _, size):
            return "flattens", source, size
        case plan.SameObject(source, _) if node is not None and node.kind is Kind.KEYED and _is_librarys_code(node):
            return "library's", source, type(node.value), getattr(node.value, "__qualname__", None)
        case plan.ArrayOfType(source, aval) | plan.NumpyOfType(source, aval, _, True):
            return "array", source, aval
        case plan.SameBuffer(source, saved, _):
            return "buffer", source, saved
        case plan.SameArray(source, reference):
            return "contents", source, reference()
    return type(check).__name__, *check


def _is_librarys_code(node: Node) -> bool:
    """Such as a memoised function, or a random generator that the trace leaves alone."""
    is_code = callable(node.value) or type(node.value) in generators.CLASSES
    return node.is_remote and is_code and not keys.is_keyed(type(node.value))


def evaluate(formulas: Sequence[Source], snapshot: Snapshot) -> list[Node]:
    """Do the host's arithmetic with this call's numbers."""
    known = {node.source: node.value for node in snapshot.nodes} if formulas else {}
    nodes = []
    for source in formulas:
        function, *operands = source.step.key
        known[source] = function(*(each.step.key[0] if each.step.how == LITERAL else known[each] for each in operands))
        nodes.append(Node.of_formula(source, known[source]))
    return nodes


def values_text(nodes: Sequence[Node], inputs: Collection[Node], sees_wide_numpy: bool, encoder: Encoder) -> str:
    """For the loose nodes and the formulas: the types of the inputs, and the values of the others."""
    checks = build.checks_of(nodes, Requirements(inputs=inputs, sees_wide_numpy=sees_wide_numpy))
    return encoder.text([_parts_of_check(check, None) for check in checks])
