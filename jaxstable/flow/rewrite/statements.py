"""Rewrites the statements of a function, so that each arm and loop body is a function that the runtime can call.

    if x > 0:                   def arm():
        y = x                       nonlocal y
                        ->          y = x
                                    return NEXT
                                resolve(branch(at, truth(x > 0), arm, nothing))

A block reports how it ended by returning an `Exit`. Lines and columns stay those of the user's file.
"""

import ast
import copy
import enum
import itertools

from jaxstable.flow.rewrite import liveness, normalize
from jaxstable.flow.rewrite.expressions import Expressions
from jaxstable.flow.rewrite.liveness import Live, Liveness
from jaxstable.flow.rewrite.normalize import Enclosing, Normalizer, can_exit
from jaxstable.flow.rewrite.syntax import (
    Statements,
    as_locals,
    bare,
    body_of,
    call,
    declarations,
    delayed,
    function_definition,
    is_dotted_name,
    last_name,
    load,
    parameters,
    runtime,
    store,
    tuple_of,
)
from jaxstable.flow.session import RUNTIME

_NUMBER_TYPES = ("bool", "int", "float", "complex", "Number", "Real", "Integral", "Array", "ndarray")
_Compound = ast.If | ast.While | ast.For


class Unsupported(Exception):
    """The function is left as it is, and its branches are replayed."""


class _Level(enum.Enum):
    """What the end of a block leads to."""

    FUNCTION = enum.auto()  # the caller, so the block returns plain values
    ARM = enum.auto()  # more statements, so the block returns an `Exit`
    LOOP = enum.auto()  # the next iteration, so a last `continue` does nothing

    def of_nested_block(self, is_last: bool) -> "_Level":
        return _Level.LOOP if self is _Level.LOOP and is_last else _Level.ARM


class Rewriter:
    """Rewrites one function, and changes its tree in doing so. Every local stays a variable of the outer function."""

    def __init__(self, node: ast.FunctionDef | ast.Lambda, filename: str) -> None:
        self._node = node
        self._body = Normalizer().block(list(body_of(node)))
        inside = list(liveness.walk_scope(self._body))
        self._globals = {name for each in inside if isinstance(each, ast.Global) for name in each.names}
        self._nonlocals = {name for each in inside if isinstance(each, ast.Nonlocal) for name in each.names}
        if any(isinstance(each, ast.NamedExpr) and each.target.id in self._globals for each in inside):
            raise Unsupported
        self._locals = liveness.assigned(self._body) - self._globals - self._nonlocals
        self._liveness = Liveness(self._body)
        positional = [*node.args.posonlyargs, *node.args.args]
        self._expressions = Expressions(filename, positional[0].arg if positional else None)
        self._serial = itertools.count()

    def function(self, name: str) -> ast.FunctionDef:
        arguments = bare(self._node.args)
        body = [*declarations(self._globals, self._nonlocals), *as_locals(self._locals)]
        body += self._block(self._body, _Level.FUNCTION, is_tail=True)
        return ast.fix_missing_locations(ast.copy_location(function_definition(name, arguments, body), self._node))

    def _construct(self, node: ast.stmt, live: Live, **more: liveness.Names) -> ast.expr:
        ways = {"next": live.next, "break": live.breaking, "continue": live.continuing, "return": live.always, **more}
        dead = tuple((kind, tuple(sorted(self._locals - names - live.always))) for kind, names in ways.items())
        return self._expressions.construct(node, dead)

    def _thunk(self, into: Statements, statements: Statements, level: _Level, *names: str) -> ast.expr:
        """Define a function with these parameters that runs these statements. Returns its name."""
        if not statements:
            return runtime("nothing")
        name = f"{RUNTIME}{next(self._serial)}"
        body = declarations(self._globals, liveness.assigned(statements) - self._globals)
        body += [*self._block(statements, level, is_tail=True), ast.Return(runtime("NEXT"))]
        into.append(ast.copy_location(function_definition(name, parameters(*names), body), statements[0]))
        return load(name)

    def _leave(self, ending: ast.expr, level: _Level, node: ast.stmt) -> ast.stmt:
        if level is _Level.FUNCTION:
            dead = tuple(sorted(self._locals - self._liveness.after[self._body[-1]].always))
            ending = call("finish", self._expressions.construct(node, (("return", dead),)), ending)
        return ast.Return(ending)

    def _block(self, statements: Statements, level: _Level, is_tail: bool) -> Statements:
        """With `is_tail`, nothing follows these statements in the function that is being written."""
        out: Statements = []
        for position, node in enumerate(statements):
            start, rest = len(out), statements[position + 1 :]
            is_last = is_tail and not rest
            takes_the_rest = is_tail and isinstance(node, _Compound) and can_exit(node)
            if isinstance(node, ast.Assign) and _builds_message(node, rest):
                out.append(self._expressions.in_exception(node))
            elif not isinstance(node, _Compound):
                out += self._simple(node, level, is_last)
            else:
                ending = self._compound(out, node, level.of_nested_block(is_last))
                if is_last:
                    out.append(self._leave(ending, level, node))
                elif takes_the_rest:
                    out.append(self._leave(self._sequence(out, ending, rest, level), level, node))
                else:
                    out.append(self._settle(ending, level, node))
            for statement in out[start:]:
                if not hasattr(statement, "lineno"):
                    _place_on_first_line(statement, node)
            if takes_the_rest:
                break
        return out or [ast.Pass()]

    def _settle(self, ending: ast.expr, level: _Level, node: ast.stmt) -> ast.stmt:
        """Decide on the spot how a statement has ended, and leave if it did."""
        if not can_exit(node):
            return ast.Expr(call("resolve", ending))
        name = f"{RUNTIME}exit"
        kind = ast.Attribute(ast.NamedExpr(store(name), call("resolve", ending)), "kind", ast.Load())
        has_left = ast.Compare(kind, [ast.NotEq()], [ast.Constant("next")])
        return ast.If(has_left, [self._leave(load(name), level, node)], [])

    def _sequence(self, into: Statements, first: ast.expr, rest: Statements, level: _Level) -> ast.expr:
        """The statements after one that can exit, as a block up to each further exit."""
        steps, chunk = [], []
        for node in rest:
            chunk.append(node)
            if node is rest[-1] or can_exit(node):
                thunk = self._thunk(into, chunk, level.of_nested_block(node is rest[-1]))
                steps.append(tuple_of([self._construct(node, self._liveness.after[node]), thunk]))
                chunk = []
        return call("sequence", first, *steps)

    def _compound(self, into: Statements, node: _Compound, level: _Level) -> ast.expr:
        """An expression that runs the statement, and gives its ending."""
        at = self._construct(node, self._liveness.after[node])
        return self._branches(into, at, node, level) if isinstance(node, ast.If) else self._loop(into, at, node)

    def _branches(self, into: Statements, at: ast.expr, node: ast.If, level: _Level) -> ast.expr:
        chain = [node]
        while (following := normalize.elif_of(chain[-1])) is not None and not liveness.assigned([following.test]):
            chain.append(following)
        thunks = [self._thunk(into, block, level) for block in (*(each.body for each in chain), chain[-1].orelse)]
        tests = [self._expressions.test(each.test) for each in chain]
        if len(tests) == 1:
            return call("branch", at, tests[0], *thunks)
        return call("chain", at, tuple_of(map(delayed, tests)), tuple_of(thunks))

    def _loop(self, into: Statements, at: ast.expr, node: ast.While | ast.For) -> ast.expr:
        live = self._liveness.in_loop[node]
        inside = self._construct(node, live, step=live.next | live.breaking, done=live.next)
        isolates_body = normalize.has_enclosed_exit(node.body)
        is_endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and bool(node.test.value)
        # Python leaves the `else` of such a loop out of the bytecode, so the walk would not know what it writes.
        orelse = self._thunk(into, node.orelse, _Level.ARM) if node.orelse and not is_endless else None
        if isinstance(node, ast.While):
            test, body = delayed(self._expressions.test(node.test)), self._thunk(into, node.body, _Level.LOOP)
            return call("while_loop", at, inside, test, body, orelse, isolates_body, is_endless)
        item = f"{RUNTIME}item"
        bind = ast.copy_location(ast.Assign([node.target], load(item)), node.target)
        body = self._thunk(into, [bind, *node.body], _Level.LOOP, item)
        return call("for_loop", at, inside, self._expressions.iterable(node.iter), body, orelse, isolates_body)

    def _simple(self, node: ast.stmt, level: _Level, is_last: bool) -> Statements:
        expressions = self._expressions
        if isinstance(node, ast.Global | ast.Nonlocal):
            return []
        if isinstance(node, ast.AnnAssign):
            if node.value is None:
                return []
            node = ast.copy_location(ast.Assign([node.target], node.value), node)
        if isinstance(node, ast.Return) and level is not _Level.FUNCTION:
            return [ast.Return(call("Exit", "return", expressions.visit(node.value) if node.value else None))]
        if isinstance(node, ast.Break):
            return [ast.Return(runtime("BREAK"))]
        if isinstance(node, ast.Continue):
            return [ast.Return(runtime("NEXT" if is_last and level is _Level.LOOP else "CONTINUE"))]
        if isinstance(node, ast.Assert):
            return [self._assert(node)] if __debug__ else []
        if isinstance(node, ast.AugAssign):
            return self._update(expressions.visit(node))
        if isinstance(node, ast.Raise):
            return [self._raise(node)]
        if isinstance(node, Enclosing):
            return [self._enclosing(node, level)]
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "sort" | "fill"))):
                return [ast.Expr(call("check_update", load(name))), expressions.visit(node)]
        return [expressions.visit(node)]

    def _assert(self, node: ast.Assert) -> ast.stmt:
        expressions = self._expressions
        message = None
        if node.msg:
            message = delayed(call("shown", delayed(expressions.in_exception(node.msg))))
        return ast.Expr(call("assert_", expressions.construct(node), expressions.test(node.test), message))

    def _raise(self, node: ast.Raise) -> ast.stmt:
        cls = node.exc.func if isinstance(node.exc, ast.Call) and is_dotted_name(node.exc.func) else None
        node = self._expressions.in_exception(node)
        if cls is not None and node.exc is not None:
            node.exc = ast.copy_location(call("exception", cls, delayed(node.exc)), node.exc)
        if node.exc is not None:
            node.exc = ast.copy_location(call("check_raised", node.exc), node.exc)
        return node

    def _update(self, node: ast.AugAssign) -> Statements:
        if not isinstance(node.target, ast.Name):
            return self._update_through_name(node, node.target)
        return [ast.Expr(call("check_update", load(node.target.id))), node]

    def _update_through_name(self, node: ast.AugAssign, place: ast.Attribute | ast.Subscript) -> Statements:
        """`a[k] += v` in the steps that Python takes, so that the old value can be seen and each part runs once."""
        steps: Statements = []

        def held(name: str, value: ast.expr) -> ast.expr:
            steps.append(ast.Assign([store(RUNTIME + name)], value))
            return load(RUNTIME + name)

        if isinstance(place, ast.Subscript) and any(isinstance(each, ast.Slice) for each in ast.walk(place.slice)):
            return [node]  # a tracer refuses to be assigned a slice
        place.value = held("holder", place.value)
        if isinstance(place, ast.Subscript):
            place.slice = held("key", place.slice)
        read = copy.copy(place)
        read.ctx = ast.Load()
        old = held("old", read)
        node.target = store(f"{RUNTIME}old")
        return [*steps, *self._update(node), ast.Assign([place], old)]

    def _enclosing(self, node: Enclosing, level: _Level) -> ast.stmt:
        for part in (node, *normalize.clauses_of(node)):
            for field in normalize.BLOCK_FIELDS:
                if block := getattr(part, field, None):
                    setattr(part, field, self._block(block, level, is_tail=False))
            if isinstance(part, ast.ExceptHandler):
                part.body.insert(0, ast.Expr(call("check_caught")))
            elif isinstance(part, ast.match_case) and part.guard:
                part.guard = self._expressions.visit(part.guard)
        if isinstance(node, ast.Match):
            node.subject = self._expressions.visit(node.subject)
            if any(_tests_type(case.pattern) for case in node.cases):
                node.subject = call("subject", node.subject)
        elif isinstance(node, ast.With):
            for item in node.items:
                item.context_expr = call("Context", self._expressions.visit(item.context_expr))
        return node


def _builds_message(node: ast.Assign, rest: Statements) -> bool:
    """Whether this sets a variable just before a `raise`."""
    return bool(rest) and isinstance(rest[0], ast.Raise) and all(isinstance(each, ast.Name) for each in node.targets)


def _tests_type(pattern: ast.pattern) -> bool:
    """Whether a Python number and a tracer that stands for it could match differently."""
    return any(
        (isinstance(part, ast.MatchSingleton) and part.value is not None)
        or (isinstance(part, ast.MatchClass) and last_name(part.cls) in _NUMBER_TYPES)
        for part in ast.walk(pattern)
    )


def _place_on_first_line(statement: ast.stmt, node: ast.stmt) -> None:
    """So that a traceback shows the head of a compound statement, and not all of it."""
    head = getattr(node, "test", None) or getattr(node, "iter", None) or node
    ast.copy_location(statement, head if head.lineno == node.lineno else node)
