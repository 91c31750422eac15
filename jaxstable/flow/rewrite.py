"""Rewrites the statements of a function, so that each arm and loop body is a function that the runtime can call.

    if x > 0:                   def arm():
        y = x                       nonlocal y
                        ->          y = x
                                    return NEXT
                                resolve(branch(site, truth(x > 0), arm, nothing))

A block reports how it ended by returning an `Exit`. Lines and columns stay those of the user's file.
"""

import ast
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxstable.flow import liveness
from jaxstable.flow.expressions import Expressions, call, delayed, is_negation, parameters, runtime, tuple_of
from jaxstable.flow.liveness import Live, Liveness
from jaxstable.flow.session import RUNTIME

Block = list[ast.stmt]
_MAX_NESTED_EXITS = 20  # more early exits than this follow one another instead, to spare the stack
_GUARDED = (ast.Try, ast.TryStar, ast.With, ast.Match)
_NUMBER_TYPES = ("bool", "int", "float", "complex", "Number", "Real", "Integral", "Array", "ndarray")


class Unsupported(Exception):
    """The function is left as it is, and its branches are replayed."""


def _exits(nodes: Sequence[ast.AST], in_loop: bool = False) -> Iterator[tuple[ast.stmt, bool]]:
    """Each statement that leaves these, and whether it stands in a `try`, `with` or `match`."""
    for node in nodes:
        if isinstance(node, ast.Return) or (not in_loop and isinstance(node, ast.Break | ast.Continue)):
            yield node, False
        elif isinstance(node, ast.While | ast.For):
            yield from (*_exits(node.body, True), *_exits(node.orelse, in_loop))
        elif isinstance(node, (ast.If, ast.ExceptHandler, ast.match_case, *_GUARDED)):
            for statement, is_guarded in _exits(list(ast.iter_child_nodes(node)), in_loop):
                yield statement, is_guarded or isinstance(node, _GUARDED)


def _can_exit(node: ast.stmt) -> bool:
    return next(_exits([node]), None) is not None


def _always_exits(block: Block) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def _builds_message(node: ast.Assign, rest: Block) -> bool:
    """Whether this sets a variable just before a `raise`."""
    return bool(rest) and isinstance(rest[0], ast.Raise) and all(isinstance(each, ast.Name) for each in node.targets)


def _open_ends(node: ast.If) -> list[Block]:
    """The arms of an `elif` chain that can reach the statement after it."""
    is_chain = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
    rest = _open_ends(node.orelse[0]) if is_chain else [node.orelse] * (not _always_exits(node.orelse))  # type: ignore[arg-type]
    return [node.body] * (not _always_exits(node.body)) + rest


class _Normalize:
    """Turns simple `match` statements into `if`, and moves what follows an early exit into the other arm."""

    def __init__(self) -> None:
        self._serial = itertools.count()

    def block(self, statements: Block, depth: int = 0) -> Block:
        statements = [each for statement in statements for each in self._without_match(statement)]
        for n, statement in enumerate(statements):
            rest = statements[n + 1 :]
            if rest and isinstance(statement, ast.If) and _can_exit(statement):
                ends = _open_ends(statement)
                is_elif = len(ends) == 1 and not ends[0] and isinstance(rest[0], ast.If)
                if len(ends) == 1 and (depth < _MAX_NESTED_EXITS or is_elif):
                    ends[0].extend(rest)
                    self._children(statement, depth + (not is_elif))
                    return statements[: n + 1]
            self._children(statement, depth)
        return statements

    def _children(self, node: Any, depth: int) -> None:
        if isinstance(node, liveness.SCOPES):
            return
        for name in ("body", "orelse", "finalbody"):
            if hasattr(node, name):
                setattr(node, name, self.block(getattr(node, name), depth))
        for child in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            self._children(child, depth)

    def _without_match(self, node: ast.stmt) -> Block:
        if not isinstance(node, ast.Match):
            return [node]
        subject = f"{RUNTIME}subject{next(self._serial)}"
        tests = [_pattern_test(case.pattern, subject) for case in node.cases]
        if None in tests:
            return [node]
        chain: Block = []
        for case, test in zip(reversed(node.cases), reversed(tests)):
            assert test is not None
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            for part in ast.walk(test):
                if not hasattr(part, "lineno"):
                    ast.copy_location(part, case.pattern)
            is_default = isinstance(test, ast.Constant)
            chain = case.body if is_default else [ast.copy_location(ast.If(test, case.body, chain), case.pattern)]
        return [ast.copy_location(ast.Assign([ast.Name(subject, ast.Store())], node.subject), node), *chain]


def _pattern_test(pattern: ast.pattern, subject: str) -> ast.expr | None:
    value = ast.Name(subject, ast.Load())
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(value, [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(value, [ast.Is()], [ast.Constant(pattern.value)])
    if isinstance(pattern, ast.MatchOr):
        tests = [_pattern_test(each, subject) for each in pattern.patterns]
        return None if None in tests else ast.BoolOp(ast.Or(), tests)  # type: ignore[arg-type]
    if not isinstance(pattern, ast.MatchAs):
        return None
    test = ast.Constant(True) if pattern.pattern is None else _pattern_test(pattern.pattern, subject)
    if test is None or pattern.name is None:
        return test
    # A tuple of one item is true, whatever the item.
    return ast.BoolOp(ast.And(), [test, tuple_of([ast.NamedExpr(ast.Name(pattern.name, ast.Store()), value)])])


def _is_dotted_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_dotted_name(node.value))


def _tests_type(pattern: ast.pattern) -> bool:
    """Whether a Python number and a tracer that stands for it could match differently."""
    return any(
        (isinstance(part, ast.MatchSingleton) and part.value is not None)
        or (
            isinstance(part, ast.MatchClass) and getattr(part.cls, "id", getattr(part.cls, "attr", "")) in _NUMBER_TYPES
        )
        for part in ast.walk(pattern)
    )


class Rewriter:
    def __init__(self, node: ast.FunctionDef | ast.Lambda, filename: str) -> None:
        self._node = node
        arguments = node.args
        positional = [*arguments.posonlyargs, *arguments.args]
        self._parameters = [*positional, *arguments.kwonlyargs, *filter(None, (arguments.vararg, arguments.kwarg))]
        body: Any = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
        self._body = _Normalize().block(body)
        inside = list(liveness.walk_scope(self._body))
        self._globals = {name for each in inside if isinstance(each, ast.Global) for name in each.names}
        self._nonlocals = {name for each in inside if isinstance(each, ast.Nonlocal) for name in each.names}
        if any(isinstance(each, ast.NamedExpr) and each.target.id in self._globals for each in inside):
            raise Unsupported
        self._locals = liveness.assigned(self._body) - self._globals - self._nonlocals
        self._liveness = Liveness(self._body)
        self._expressions = Expressions(filename, positional[0].arg if positional else None)
        self._serial = itertools.count()

    def function(self, name: str) -> ast.FunctionDef:
        arguments = self._node.args
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        for parameter in self._parameters:
            parameter.annotation = None
        # An annotation makes a name local without giving it a value, so that arms can call it nonlocal.
        body: Block = [
            ast.AnnAssign(ast.Name(each, ast.Store()), ast.Constant(0), None, 1) for each in sorted(self._locals)
        ]
        body = self._declarations(self._nonlocals) + body + self._block(self._body, "function", True)
        return ast.fix_missing_locations(ast.copy_location(definition(name, arguments, body), self._node))

    def _declarations(self, nonlocals: Any) -> Block:
        declared: Block = [ast.Global(sorted(self._globals))] * bool(self._globals)  # type: ignore[assignment]
        return declared + [ast.Nonlocal(sorted(nonlocals))] * bool(nonlocals)

    def _site(self, node: ast.stmt, live: Live, **more: liveness.Names) -> ast.expr:
        ways = {"next": live.next, "break": live.breaking, "continue": live.continuing, "return": live.always, **more}
        dead = tuple((kind, tuple(sorted(self._locals - names - live.always))) for kind, names in ways.items())
        return self._expressions.site(node, dead)

    def _thunk(self, into: Block, statements: Block, level: str = "arm", *names: str) -> ast.expr:
        """Define a function that runs these statements. `level` is "loop" where its end starts a new iteration."""
        if not statements:
            return runtime("nothing")
        name, declared = (
            f"{RUNTIME}{next(self._serial)}",
            self._declarations(liveness.assigned(statements) - self._globals),
        )
        body = [*declared, *self._block(statements, level, True), ast.Return(runtime("NEXT"))]
        into.append(ast.copy_location(definition(name, parameters(*names), body), statements[0]))
        return ast.Name(name, ast.Load())

    def _leave(self, result: ast.expr, level: str, node: ast.stmt) -> ast.stmt:
        if level == "function":
            everything = tuple(sorted(self._locals - self._liveness.after[self._body[-1]].always))
            result = call("finish", self._expressions.site(node, (("return", everything),)), result)
        return ast.Return(result)

    def _block(self, statements: Block, level: str, is_tail: bool) -> Block:
        """With `is_tail`, nothing follows these statements in the function that is being written."""
        out: Block = []
        for n, node in enumerate(statements):
            start, rest = len(out), statements[n + 1 :]
            is_last = is_tail and not rest
            if isinstance(node, ast.Assign) and _builds_message(node, rest):
                out.append(self._expressions.exception(node))
            elif not isinstance(node, ast.If | ast.While | ast.For):
                out += self._simple(node, level, is_last)
            else:
                result = self._compound(out, node, "loop" if level == "loop" and is_last else "arm")
                if is_last:
                    out.append(self._leave(result, level, node))
                elif not _can_exit(node):
                    out.append(ast.Expr(call("resolve", result)))
                elif is_tail:
                    out.append(self._leave(self._sequence(out, result, rest, level), level, node))
                    rest = []
                else:
                    ended = ast.NamedExpr(ast.Name(f"{RUNTIME}exit", ast.Store()), call("resolve", result))
                    left = ast.Compare(ast.Attribute(ended, "kind", ast.Load()), [ast.NotEq()], [ast.Constant("next")])
                    out.append(ast.If(left, [self._leave(ast.Name(f"{RUNTIME}exit", ast.Load()), level, node)], []))
            for statement in out[start:]:
                if not hasattr(statement, "lineno"):
                    _place_on_first_line(statement, node)
            if not rest:
                break
        return out or [ast.Pass()]

    def _sequence(self, into: Block, first: ast.expr, rest: Block, level: str) -> ast.expr:
        steps, chunk = [], []
        for node in rest:
            chunk.append(node)
            if node is rest[-1] or _can_exit(node):
                thunk = self._thunk(into, chunk, "loop" if level == "loop" and node is rest[-1] else "arm")
                steps.append(tuple_of([self._site(node, self._liveness.after[node]), thunk]))
                chunk = []
        return call("sequence", first, *steps)

    def _compound(self, into: Block, node: ast.If | ast.While | ast.For, level: str) -> ast.expr:
        expressions, site = self._expressions, self._site(node, self._liveness.after[node])
        if isinstance(node, ast.If):
            tests, arms, orelse = [node.test], [node.body], node.orelse
            while len(orelse) == 1 and isinstance(orelse[0], ast.If) and not liveness.assigned([orelse[0].test]):
                tests, arms, orelse = [*tests, orelse[0].test], [*arms, orelse[0].body], orelse[0].orelse
            thunks = [self._thunk(into, block, level) for block in (*arms, orelse)]
            if len(tests) == 1:
                return call("branch", site, expressions.test(node.test), *thunks)
            return call("chain", site, tuple_of(delayed(expressions.test(test)) for test in tests), tuple_of(thunks))
        inside = self._liveness.in_loop[node]
        loop_site = self._site(node, inside, step=inside.next | inside.breaking, done=inside.next)
        is_guarded = any(guarded for _, guarded in _exits(node.body))
        orelse_thunk = self._thunk(into, node.orelse) if node.orelse else None
        if isinstance(node, ast.While):
            head, body = delayed(expressions.test(node.test)), self._thunk(into, node.body, "loop")
            is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
            return call("while_loop", site, loop_site, head, body, orelse_thunk, is_guarded, is_endless)
        item = f"{RUNTIME}item"
        bind = ast.copy_location(ast.Assign([node.target], ast.Name(item, ast.Load())), node.target)
        body = self._thunk(into, [bind, *node.body], "loop", item)
        return call("for_loop", site, loop_site, expressions.iterable(node.iter), body, orelse_thunk, is_guarded)

    def _simple(self, node: Any, level: str, is_last: bool) -> Block:
        expressions = self._expressions
        if isinstance(node, ast.Global | ast.Nonlocal) or (isinstance(node, ast.AnnAssign) and not node.value):
            return []
        if isinstance(node, ast.AnnAssign):
            node = ast.copy_location(ast.Assign([node.target], node.value), node)  # type: ignore[arg-type]
        if isinstance(node, ast.Return) and level != "function":
            return [ast.Return(call("Exit", "return", expressions.visit(node.value) if node.value else None))]
        if isinstance(node, ast.Break | ast.Continue):
            name = "BREAK" if isinstance(node, ast.Break) else "NEXT" if is_last and level == "loop" else "CONTINUE"
            return [ast.Return(runtime(name))]
        if isinstance(node, ast.Assert):
            message = [delayed(call("shown", delayed(expressions.exception(node.msg)), False))] if node.msg else []
            return [
                ast.Expr(call("assert_", expressions.site(node), expressions.test(node.test), *message))
            ] * __debug__
        if isinstance(node, ast.AugAssign):
            return self._update(expressions.visit(node))
        if isinstance(node, ast.Raise):
            made = node.exc.func if isinstance(node.exc, ast.Call) and _is_dotted_name(node.exc.func) else None
            node = expressions.exception(node)
            if made is not None:
                node.exc = ast.copy_location(call("exception", made, delayed(node.exc)), node.exc)
            return [node]
        if isinstance(node, _GUARDED):
            return [self._guarded(node, level)]
        return [expressions.visit(node)]

    def _update(self, node: ast.AugAssign) -> Block:
        if isinstance(node.op, ast.Add | ast.Sub):
            node.value = call("as_number", node.value)
        if not isinstance(node.target, ast.Name):
            return self._update_through_name(node) if isinstance(node.op, ast.Pow) else [node]
        if isinstance(node.op, ast.Pow):
            node.value = call("exponent", ast.Name(node.target.id, ast.Load()), node.value, is_negation(node.value))
        return [ast.Expr(call("check_update", ast.Name(node.target.id, ast.Load()))), node]

    def _update_through_name(self, node: Any) -> Block:
        """`a[k] **= v` in the steps that Python takes, so that the old value can be seen and each part runs once."""
        place, steps = node.target, []

        def held(name: str, value: ast.expr) -> ast.expr:
            steps.append(ast.Assign([ast.Name(RUNTIME + name, ast.Store())], value))
            return ast.Name(RUNTIME + name, ast.Load())

        if any(isinstance(each, ast.Slice) for each in ast.walk(getattr(place, "slice", ast.Pass()))):
            return [node]  # a slice is no Python int
        place.value = held("holder", place.value)
        if isinstance(place, ast.Subscript):
            place.slice = held("key", place.slice)
        read = copy.copy(place)
        read.ctx = ast.Load()
        old = held("old", read)
        node.target = ast.Name(f"{RUNTIME}old", ast.Store())
        return [*steps, *self._update(node), ast.Assign([place], old)]

    def _guarded(self, node: Any, level: str) -> ast.stmt:
        """These stay as they are around their rewritten blocks, so a branch inside is settled on the spot."""
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for name in ("body", "orelse", "finalbody"):
                if getattr(part, name, None):
                    setattr(part, name, self._block(getattr(part, name), level, False))
            for name in ("subject", "guard"):
                if getattr(part, name, None):
                    setattr(part, name, self._expressions.visit(getattr(part, name)))
            if isinstance(part, ast.ExceptHandler):
                part.body.insert(0, ast.Expr(call("check_caught")))
        if any(_tests_type(case.pattern) for case in getattr(node, "cases", ())):
            node.subject = call("subject", node.subject)
        for item in getattr(node, "items", ()):
            item.context_expr = call("context", self._expressions.visit(item.context_expr))
        return node


def definition(name: str, arguments: ast.arguments, body: Block) -> ast.FunctionDef:
    template: Any = ast.parse("def _(): pass").body[0]
    template.name, template.args, template.body = name, arguments, body
    return template


def _place_on_first_line(statement: ast.stmt, node: Any) -> None:
    head = getattr(node, "test", None) or getattr(node, "iter", None) or node
    ast.copy_location(statement, head if head.lineno == node.lineno else node)
