"""Compiles the host's form of a function: its steps as plain Python, with a site before each that can start a piece.

    if done <= 3 and not ((site := sites[7]) and (done := site(frame))):
        t2 = host.callee(norm)(x)

A site that has run a piece gives the position after the piece's last step, and otherwise 0. It reads and assigns the
variables through `frame`, a lambda that closes over them all. Lines and columns stay those of the user's file.
"""

import ast
import copy
import functools
import inspect
import types
from typing import NamedTuple

from jaxstable import origins
from jaxstable.flow.host.flatten import Flattener
from jaxstable.flow.host.steps import HOST, RESULT, Hole, Role, Sequence, Unit
from jaxstable.flow.rewrite import convert, definitions, liveness, normalize, syntax
from jaxstable.flow.rewrite.definitions import Definition
from jaxstable.flow.rewrite.syntax import Statements, assign, constant, load, store
from jaxstable.flow.session import RUNTIME

SITES = origins.SITES_VARIABLE
_FRAME, _SITE, _UNUSED = f"{RUNTIME}frame", f"{RUNTIME}site", f"{RUNTIME}unused"
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_START_PIECES = (Role.LOAD, Role.COMPUTE, Role.COMPOUND)


class Start(NamedTuple):
    """A step at which a piece can start."""

    sequence: Sequence
    position: int


class HostForm(NamedTuple):
    """Besides the original's free variables, its code has `HOST`, and `SITES` with one item for each start."""

    code: types.CodeType
    starts: list[Start]
    original: types.CodeType
    definition: Definition


def of(function: types.FunctionType, is_mapped: bool) -> HostForm | None:
    """None if the function must run as it is."""
    code = function.__code__
    found = None if code.co_flags & _ASYNC else convert.definition_of(function)
    return None if found is None else _compile(code, found, is_mapped)


@functools.lru_cache(1024)
def _compile(code: types.CodeType, found: Definition, is_mapped: bool) -> HostForm | None:
    variables = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if found.class_name and any(name.startswith(f"_{found.class_name.lstrip('_')}__") for name in variables):
        return None  # its private variables have other names in the source
    writer = _Writer(is_mapped)
    try:
        function = writer.function(_prepared(found.node, code), frozenset(code.co_freevars))
        new = definitions.compile_in_place(function, [HOST, SITES, *code.co_freevars], code, found)
    except RecursionError:  # as from hundreds of `elif`s
        return None
    return HostForm(new, writer.starts, code, found)


def _prepared(node: ast.FunctionDef | ast.Lambda, code: types.CodeType) -> ast.FunctionDef:
    """A copy as a `def`, in which `super()` names its arguments, as a piece has none."""
    node = copy.deepcopy(node)
    body = syntax.body_of(node)
    for each in liveness.walk_scope(body) if code.co_argcount and "__class__" in code.co_freevars else ():
        if isinstance(each, ast.Call) and isinstance(each.func, ast.Name) and each.func.id == "super" and not each.args:
            each.args = [ast.copy_location(load(name), each) for name in ("__class__", code.co_varnames[0])]
    function = syntax.function_definition(f"{RUNTIME}function", syntax.bare(node.args), body)
    return ast.copy_location(function, node)


def may_return_in_a_piece(sequence: Sequence) -> bool:
    """Whether a piece that reaches the end of the sequence could choose what the function returns."""
    compounds = [step.in_piece for step in sequence.steps if step.role is Role.COMPOUND]
    return sequence.ends_function and any(map(normalize.can_exit, compounds))


class _Writer(ast.NodeTransformer):
    """Puts the code of each sequence in the place of its hole."""

    def __init__(self, is_mapped: bool) -> None:
        self.starts: list[Start] = []
        self._is_mapped = is_mapped  # so that devices may take an exit apart, which only a piece can follow
        self._depth = 0

    def function(self, node: ast.FunctionDef, outer_variables: liveness.Names) -> ast.FunctionDef:
        names = [each.arg for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)]
        unit = Unit(node.body, names, outer_variables)
        unit.temporaries.add(RESULT)
        steps = self.visit_Hole(Flattener(unit, self.function).function_body(node.body))
        own = (unit.locals | unit.temporaries).difference(names)
        seen = (liveness.read(*node.body) & unit.variables) | unit.locals | unit.nonlocals | unit.temporaries
        frame = syntax.delayed(syntax.tuple_of(map(load, sorted(seen))))
        body = [*syntax.declarations(unit.globals, unit.nonlocals), *syntax.as_locals(own), assign(_FRAME, frame)]
        new = syntax.function_definition(node.name, node.args, body + steps)
        return ast.fix_missing_locations(ast.copy_location(new, node))

    def visit(self, node: ast.AST) -> object:
        """Holes stand only among the statements that the flattener has made."""
        is_finished = isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        return node if is_finished else super().visit(node)

    def visit_Hole(self, hole: Hole) -> Statements:
        sequence, done = hole.sequence, f"{RUNTIME}done{self._depth}"
        self._depth += 1
        out: Statements = [assign(done, constant(0))]
        may_be_done = False
        for position, step in enumerate(sequence.steps):
            body = self.generic_visit(ast.Module(step.on_host, [])).body  # type: ignore[attr-defined]
            is_due: list[ast.expr] = [ast.Compare(load(done), [ast.LtE()], [constant(position)])] if may_be_done else []
            if step.exit_test and not self._is_mapped:
                # Python always takes this step. No piece starts here, but its site says why to `explain()`.
                visit = self._no_piece_runs(Start(sequence, position), _UNUSED)
                is_due, body = [], [_on_first_line(ast.Expr(visit), step.in_piece), *body]
            elif step.role in _START_PIECES:
                is_due.append(self._no_piece_runs(Start(sequence, position), done))
                may_be_done = True
            elif step.role is Role.HOST and not may_return_in_a_piece(sequence):
                is_due, may_be_done = [], False
            if is_due:
                test = is_due[0] if len(is_due) == 1 else ast.BoolOp(ast.And(), is_due)
                body = [_on_first_line(ast.If(test, body, []), step.in_piece)]
            out += body
        if may_return_in_a_piece(sequence):
            has_returned = ast.Compare(load(done), [ast.Gt()], [constant(len(sequence.steps))])
            out.append(ast.If(has_returned, [ast.Return(load(RESULT))], []))
        self._depth -= 1
        return out

    def _no_piece_runs(self, start: Start, done: str) -> ast.expr:
        site = ast.Subscript(load(SITES), constant(len(self.starts)), ast.Load())
        self.starts.append(start)
        run = ast.NamedExpr(store(done), ast.Call(load(_SITE), [load(_FRAME)], []))
        return ast.UnaryOp(ast.Not(), ast.BoolOp(ast.And(), [ast.NamedExpr(store(_SITE), site), run]))


def _on_first_line(statement: ast.stmt, step: ast.stmt) -> ast.stmt:
    ast.copy_location(statement, step)
    if step.end_lineno != step.lineno:
        statement.end_lineno, statement.end_col_offset = step.lineno, step.col_offset
    return statement
