"""Simplifies statements before they are rewritten, and says how a block can be left."""

import ast
import itertools
from collections.abc import Iterable, Iterator

from jaxstable.flow.rewrite import liveness
from jaxstable.flow.rewrite.syntax import Statements, load, store, tuple_of
from jaxstable.flow.session import RUNTIME

# These stay as they are around their rewritten blocks, so a branch inside one is settled on the spot.
Enclosing = ast.Try | ast.TryStar | ast.With | ast.Match
BLOCK_FIELDS = ("body", "orelse", "finalbody")
_MAX_NESTED_EXITS = 20  # more early exits than this follow one another instead, as each level costs more


def _exits(nodes: Iterable[ast.AST], in_loop: bool = False) -> Iterator[bool]:
    """For each statement that leaves these, whether it stands in a `try`, `with` or `match`."""
    for node in nodes:
        if isinstance(node, ast.Return) or (not in_loop and isinstance(node, ast.Break | ast.Continue)):
            yield False
        elif isinstance(node, ast.While | ast.For):
            yield from _exits(node.body, in_loop=True)
            yield from _exits(node.orelse, in_loop)
        elif isinstance(node, ast.If | ast.ExceptHandler | ast.match_case | Enclosing):
            for is_enclosed in _exits(ast.iter_child_nodes(node), in_loop):
                yield is_enclosed or isinstance(node, Enclosing)


def can_exit(node: ast.stmt) -> bool:
    return next(_exits([node]), None) is not None


def exit_count(node: ast.stmt) -> int:
    return len(list(_exits([node])))


def has_enclosed_exit(block: Statements) -> bool:
    return any(_exits(block))


def _always_exits(block: Statements) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def elif_of(node: ast.If) -> ast.If | None:
    return node.orelse[0] if len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If) else None


def _open_ends(node: ast.If) -> list[Statements]:
    """The arms of an `elif` chain that can reach the statement after it."""
    arms = [node.body]
    while (following := elif_of(node)) is not None:
        node = following
        arms.append(node.body)
    return [arm for arm in (*arms, node.orelse) if not _always_exits(arm)]


def clauses_of(node: ast.AST) -> list[ast.ExceptHandler | ast.match_case]:
    return [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]


class Normalizer:
    """Turns simple `match` statements into `if`, and moves what follows an early exit into the other arm."""

    def __init__(self) -> None:
        self._serial = itertools.count()

    def block(self, statements: Statements, depth: int = 0) -> Statements:
        statements = [each for statement in statements for each in self._without_match(statement)]
        exits = itertools.islice(filter(can_exit, statements[:-1]), _MAX_NESTED_EXITS + 1)
        may_nest = depth + len(list(exits)) <= _MAX_NESTED_EXITS
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            ends = _open_ends(statement) if rest and isinstance(statement, ast.If) and can_exit(statement) else []
            if len(ends) == 1:
                becomes_elif = not ends[0] and isinstance(rest[0], ast.If)
                if becomes_elif or may_nest:
                    ends[0].extend(rest)
                    self._blocks_inside(statement, depth if becomes_elif else depth + 1)
                    return statements[: position + 1]
            self._blocks_inside(statement, depth)
        return statements

    def _blocks_inside(self, node: ast.AST, depth: int) -> None:
        if isinstance(node, liveness.SCOPES):
            return
        for field in BLOCK_FIELDS:
            if hasattr(node, field):
                setattr(node, field, self.block(getattr(node, field), depth))
        for clause in clauses_of(node):
            self._blocks_inside(clause, depth)

    def _without_match(self, node: ast.stmt) -> Statements:
        if not isinstance(node, ast.Match):
            return [node]
        subject = f"{RUNTIME}subject{next(self._serial)}"
        tests = _pattern_tests([case.pattern for case in node.cases], subject)
        if tests is None:
            return [node]
        chain: Statements = []
        for case, test in zip(reversed(node.cases), reversed(tests)):
            if case.guard:
                test = ast.BoolOp(ast.And(), [test, case.guard])
            for part in ast.walk(test):
                if not hasattr(part, "lineno"):
                    ast.copy_location(part, case.pattern)
            is_default = isinstance(test, ast.Constant)
            chain = case.body if is_default else [ast.copy_location(ast.If(test, case.body, chain), case.pattern)]
        return [ast.copy_location(ast.Assign([store(subject)], node.subject), node), *chain]


def _pattern_tests(patterns: list[ast.pattern], subject: str) -> list[ast.expr] | None:
    """None unless every one of them can be written as an expression."""
    tests = [test for pattern in patterns if (test := _pattern_test(pattern, subject)) is not None]
    return tests if len(tests) == len(patterns) else None


def _pattern_test(pattern: ast.pattern, subject: str) -> ast.expr | None:
    value = load(subject)
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(value, [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(value, [ast.Is()], [ast.Constant(pattern.value)])
    if isinstance(pattern, ast.MatchOr):
        tests = _pattern_tests(pattern.patterns, subject)
        return None if tests is None else ast.BoolOp(ast.Or(), tests)
    if not isinstance(pattern, ast.MatchAs):
        return None
    test = ast.Constant(True) if pattern.pattern is None else _pattern_test(pattern.pattern, subject)
    if test is None or pattern.name is None:
        return test
    # A tuple of one item is true, whatever the item.
    return ast.BoolOp(ast.And(), [test, tuple_of([ast.NamedExpr(store(pattern.name), value)])])
