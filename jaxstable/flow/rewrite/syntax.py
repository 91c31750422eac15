"""Builds the pieces of syntax that rewritten code is made of, and reads those of the user's."""

import ast
from collections.abc import Collection, Iterable
from typing import TypeAlias, TypeGuard, TypeVar

from jaxstable.flow.session import RUNTIME

Syntax = TypeVar("Syntax", bound=ast.AST)
Statements: TypeAlias = list[ast.stmt]
Embeddable: TypeAlias = str | int | tuple | None


def runtime(name: str) -> ast.expr:
    return ast.Attribute(load(RUNTIME), name, ast.Load())


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([store(name)], value)


def declarations(global_names: Collection[str], nonlocals: Collection[str]) -> Statements:
    statements: Statements = [ast.Global(sorted(global_names))] if global_names else []
    return [*statements, ast.Nonlocal(sorted(nonlocals))] if nonlocals else statements


def as_locals(names: Collection[str]) -> Statements:
    """An annotation makes a name local without giving it a value, so that nested functions can close over it."""
    return [ast.AnnAssign(store(name), ast.Constant(0), None, 1) for name in sorted(names)]


def bare(arguments: ast.arguments) -> ast.arguments:
    """Drops the defaults and annotations, which must not be evaluated again."""
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for parameter in ast.iter_child_nodes(arguments):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    return arguments


def constant(value: Embeddable) -> ast.expr:
    return ast.Constant(value)  # type: ignore[arg-type]  # the compiler takes tuples too


def call(name: str, *args: ast.expr | Embeddable) -> ast.expr:
    """A call of a function of `runtime`."""
    return ast.Call(runtime(name), [arg if isinstance(arg, ast.expr) else constant(arg) for arg in args], [])


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def delayed(body: ast.expr) -> ast.expr:
    thunk = ast.Lambda(parameters(), body)
    return ast.copy_location(thunk, body) if hasattr(body, "lineno") else thunk


def tuple_of(items: Iterable[ast.expr]) -> ast.expr:
    return ast.Tuple(list(items), ast.Load())


# Definitions are parsed, because their nodes have other fields in each version of Python.


def function_definition(name: str, arguments: ast.arguments, body: Statements) -> ast.FunctionDef:
    (node,) = ast.parse("def _(): pass").body
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args, node.body = name, arguments, body
    return node


def class_definition(name: str, body: Statements) -> ast.ClassDef:
    (node,) = ast.parse("class _: pass").body
    assert isinstance(node, ast.ClassDef)
    node.name, node.body = name, body
    return node


# Reading syntax


def body_of(node: ast.FunctionDef | ast.Lambda) -> Statements:
    """That of a lambda is one `return`."""
    return [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body


def is_negation(node: ast.expr) -> TypeGuard[ast.UnaryOp]:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def is_dotted_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_dotted_name(node.value))


def span_of(node: ast.stmt | ast.expr) -> tuple[tuple, tuple]:
    """The line and column at which it starts, and those at which it ends."""
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def last_name(node: ast.AST) -> str | None:
    """`c` for the expressions `c` and `a.b.c`."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None
