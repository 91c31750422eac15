"""Runs the checks of a large tree of arrays from a table, one level at a time, if the program takes few of them.

Lines of code for thousands of leaves would take longer to write and compile than such a program does. They run a little
faster, though, so a tree that the program takes keeps its lines.
"""

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jaxstable.capture.building import picker
from jaxstable.capture.sources import ITEM, Source
from jaxstable.compat import traces
from jaxstable.compat.classes import ArrayImpl
from jaxstable.guards import comparisons, plan
from jaxstable.guards.plan import Check, Operand

MIN_CHECKS = 1024  # of one tree
_get_aval = operator.attrgetter(traces.AVAL_ATTRIBUTE)


class Tree:
    """The checks of a list, tuple or dict, and of the arrays and other such containers in it, at any depth."""

    def __init__(self, root: plan.HasType) -> None:
        self.source = root.source
        self.checks: list[Check] = [root]
        self.members: dict[Source, plan.HasType | plan.ArrayOfType] = {root.source: root}
        self.lengths: dict[Source, int] = {}


def gather(checks: Sequence[Check], operands: Collection[Operand]) -> Sequence[Check | Tree]:
    """Each such tree takes the place of its first check. All others stay as they are, and in their order."""
    if len(checks) < MIN_CHECKS:
        return checks
    trees: dict[Source, Tree] = {}  # by each container in them
    owners = [_join_tree(check, trees) for check in checks]
    taken = {operand for operand in operands if isinstance(operand, Source)}
    large = {tree for tree in trees.values() if len(tree.checks) >= MIN_CHECKS}
    chosen = {tree for tree in large if 4 * len(taken.intersection(tree.members)) < len(tree.members)}
    gathered: list[Check | Tree] = []
    for check, tree in zip(checks, owners):
        if tree is None or tree not in chosen:
            gathered.append(check)
        elif check is tree.checks[0]:
            gathered.append(tree)
    return gathered


def _join_tree(check: Check, trees: dict[Source, Tree]) -> Tree | None:
    tree = None
    if type(check) is plan.ArrayOfType and check.cls is ArrayImpl:
        if (tree := _tree_around(check.source, trees)) is not None:
            tree.members[check.source] = check
    elif type(check) is plan.HasType and _is_plain_container(check.expected.holder) and not check.source.is_start:
        if (tree := _tree_around(check.source, trees)) is None:
            return trees.setdefault(check.source, Tree(check))
        trees[check.source], tree.members[check.source] = tree, check
    elif type(check) is plan.HasKeySet and (tree := trees.get(check.source)) is not None:
        tree.lengths[check.source] = len(check.keys)  # the check of each value looks up its key
    elif type(check) is plan.HasLength and (tree := trees.get(check.source)) is not None:
        tree.lengths[check.source] = check.length
    if tree is not None:
        tree.checks.append(check)
    return tree


def _is_plain_container(cls: object) -> bool:
    return cls is dict or cls is list or cls is tuple


def _tree_around(source: Source, trees: dict[Source, Tree]) -> Tree | None:
    how, key = source.step
    return trees.get(source.parent) if how == ITEM and type(key) in (str, int) else None


class Mismatch(NamedTuple):
    """The value that has failed a check, or its length."""

    found: object


class Reader:
    """Checks one tree. `read` gives its members in the order of `sources`, or a `Mismatch`."""

    def __init__(self, tree: Tree) -> None:
        by_depth: dict[int, list[Source]] = {}
        for source in tree.members:
            by_depth.setdefault(len(source), []).append(source)
        levels = list(by_depth.values())
        self.sources = [source for level in levels for source in level]
        self._levels = [_Level(tree, level, below) for level, below in zip(levels, [*levels[1:], []])]

    def read(self, root: object) -> list | Mismatch:
        members, level_values = [], [root]
        for level in self._levels:
            if (mismatch := level.mismatch(level_values)) is not None:
                return mismatch
            members += level_values
            level_values = list(map(operator.getitem, level.pick_parents(level_values), level.keys_below))
        return members


class _Level:
    """The members at one depth. For the usual values, each loop over them runs in C."""

    def __init__(self, tree: Tree, sources: Sequence[Source], below: Sequence[Source]) -> None:
        positions = {source: position for position, source in enumerate(sources)}
        self.pick_parents = picker([positions[source.parent] for source in below])
        self.keys_below = [source.step.key for source in below]
        self._checks = checks = [tree.members[source] for source in sources]
        self._types = [check.expected.holder if type(check) is plan.HasType else ArrayImpl for check in checks]
        avals = {position: check.aval for position, check in enumerate(checks) if type(check) is plan.ArrayOfType}
        self._pick_arrays, self._avals = picker(list(avals)), list(avals.values())
        lengths = {position: tree.lengths[source] for position, source in enumerate(sources) if source in tree.lengths}
        self._pick_sized, self._lengths = picker(list(lengths)), list(lengths.values())

    def mismatch(self, found: list) -> Mismatch | None:
        is_usual = (
            list(map(type, found)) == self._types and list(map(_get_aval, self._pick_arrays(found))) == self._avals
        )
        if not is_usual:
            for check, value in zip(self._checks, found):
                if _fails(check, value):
                    return Mismatch(value)
        lengths = list(map(len, self._pick_sized(found)))
        return None if lengths == self._lengths else Mismatch(sum(lengths))


def _fails(check: plan.HasType | plan.ArrayOfType, value: Any) -> bool:
    if isinstance(check, plan.HasType):
        return type(value) is not check.expected.holder
    if check.is_argument:
        return comparisons.argument_differs(value, check.aval, check.refuses_wide)
    return comparisons.array_differs(value, check.aval)
