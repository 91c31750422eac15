"""Which local variables may still be read. Arms need not agree on the others."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, except the bodies of functions and classes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        for name, value in ast.iter_fields(node):
            is_inner_body = name == "body" and isinstance(node, SCOPES)
            is_own_variable = name == "target" and isinstance(node, ast.comprehension)
            if not is_inner_body and not is_own_variable:
                children = value if isinstance(value, list) else [value]
                pending += [child for child in children if isinstance(child, ast.AST)]


def assigned(nodes: Iterable[ast.AST]) -> Names:
    names: set[str | None] = set()
    for node in walk_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
        elif isinstance(
            node,
            ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar,
        ):
            names.add(node.name)
    return frozenset(filter(None, names))


def read(*nodes: ast.AST | None) -> Names:
    names: set[str] = set()
    for node in (each for root in nodes if root for each in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Nonlocal | ast.Global):
            names.update(node.names)
    return frozenset(names)


def _bound(target: ast.AST) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return frozenset().union(*map(_bound, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


class Live(NamedTuple):
    """What may be read after each way of leaving a statement."""

    next: Names
    breaking: Names
    continuing: Names
    always: Names  # by a closure, a handler or the caller, so after a return too


class Liveness:
    """For each statement of one function, a superset of the variables that may be read after it."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Live] = {}
        self.in_loop: dict[ast.stmt, Live] = {}  # after an iteration of each loop
        # These may read a variable at any later time.
        lazy = (*SCOPES, ast.GeneratorExp, ast.Nonlocal, ast.Global)
        always = read(*(node for node in walk_scope(body) if isinstance(node, lazy)))
        self.at_start = self._block(body, Live(always, always, always, always))

    def _block(self, statements: Sequence[ast.stmt], live: Live) -> Names:
        """The variables that may be read from the start of these statements on."""
        names = live.next
        for statement in reversed(statements):
            self.after[statement] = here = live._replace(next=names | live.always)
            names = self._statement(statement, here)
        return names | live.always

    def _statement(self, node: ast.stmt, live: Live) -> Names:
        if isinstance(node, ast.If):
            return read(node.test) | self._block(node.body, live) | self._block(node.orelse, live)
        if isinstance(node, ast.While | ast.For):
            return self._loop(node, live)
        if isinstance(node, ast.Match):
            arms = [read(case.pattern, case.guard) | self._block(case.body, live) for case in node.cases]
            return read(node.subject).union(live.next, *arms)
        if isinstance(node, ast.Try | ast.TryStar | ast.With):
            # An exception can leave at any point, and the code after the block may then run.
            handlers = getattr(node, "handlers", [])
            cleanup = read(*handlers, *getattr(node, "finalbody", []))
            inside = live._replace(always=cleanup.union(*live))
            blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
            for block in (*blocks, *(handler.body for handler in handlers)):
                self._block(block, inside._replace(next=inside.always | read(*getattr(node, "orelse", []))))
            return inside.always | read(node)
        if isinstance(node, ast.Break | ast.Continue):
            return live.breaking if isinstance(node, ast.Break) else live.continuing
        if isinstance(node, ast.Return | ast.Raise):
            return read(node)
        targets = node.targets if isinstance(node, ast.Assign) else []
        if isinstance(node, ast.AnnAssign) and node.value:
            targets = [node.target]
        return live.next.difference(*map(_bound, targets)) | read(node)

    def _loop(self, node: ast.While | ast.For, live: Live) -> Names:
        head = self._block(node.orelse, live) | read(node.test if isinstance(node, ast.While) else node.target)
        bound = _bound(node.target) if isinstance(node, ast.For) else frozenset()
        while True:  # until a further iteration reads nothing new
            inside = self.in_loop[node] = Live(head, live.next, head, live.always)
            wider = head | (self._block(node.body, inside) - bound)
            if wider == head:
                return head | read(getattr(node, "iter", None))
            head = wider
