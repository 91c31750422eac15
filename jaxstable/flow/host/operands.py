"""The operands of a piece of syntax, in the order in which Python evaluates them."""

import ast
import copy
from collections.abc import Callable
from typing import Any

from jaxstable.flow.rewrite.syntax import Statements, Syntax, assign, function_definition, load, parameters
from jaxstable.flow.session import RUNTIME

# Each of these evaluates all its operands once, in the order of its fields, and only then does its own work.
_STRICT = (
    ast.Attribute, ast.BinOp, ast.Call, ast.Compare, ast.Dict, ast.JoinedStr, ast.List, ast.NamedExpr, ast.Raise,
    ast.Return, ast.Set, ast.Subscript, ast.Tuple, ast.UnaryOp, ast.Yield, ast.YieldFrom,
)  # fmt: skip


def is_atom(node: ast.expr) -> bool:
    """Whether evaluating it runs no code."""
    if isinstance(node, ast.Lambda):
        return all(map(is_atom, filter(None, [*node.args.defaults, *node.args.kw_defaults])))
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.USub) and isinstance(node.operand, ast.Constant)
    return isinstance(node, ast.Constant | ast.Name)


def of(node: ast.AST) -> list[ast.expr]:
    """Empty if they cannot all be evaluated before the node's own work starts."""
    found: list[ast.expr] = []

    def collect(operand: ast.expr) -> ast.expr:
        found.append(operand)
        return operand

    if not isinstance(node, _STRICT) or (isinstance(node, ast.Compare) and len(node.ops) > 1):
        return found
    replaced(node, collect)
    unpacked = [position for position, each in enumerate(found) if each in _unpacked(node)]
    return [] if unpacked and not all(map(is_atom, found[unpacked[0] + 1 :])) else found


def _unpacked(node: ast.AST) -> list[ast.expr]:
    """The operands after a `*` or `**`, whose items are taken before the next operand is evaluated."""
    if isinstance(node, ast.Dict):
        return [value for key, value in zip(node.keys, node.values) if key is None]
    children = list(ast.iter_child_nodes(node))
    starred = [child.value for child in children if isinstance(child, ast.Starred)]
    return starred + [child.value for child in children if isinstance(child, ast.keyword) and child.arg is None]


def replaced(node: Syntax, replace: Callable[[ast.expr], ast.expr]) -> Syntax:
    """A copy with each operand replaced, from the first to the last."""

    def part(child: Any) -> Any:
        if isinstance(child, list):
            return [part(each) for each in child]
        if _only_holds_operands(child, node):
            return replaced(child, replace)
        return replace(child) if isinstance(child, ast.expr) else child

    new = copy.copy(node)
    if isinstance(new, ast.Dict):
        pairs = [(part(key), part(value)) for key, value in zip(new.keys, new.values)]
        new.keys, new.values = [key for key, _ in pairs], [value for _, value in pairs]
    elif isinstance(new, ast.NamedExpr | ast.FormattedValue):
        new.value = part(new.value)
    else:
        for name, value in ast.iter_fields(node):
            setattr(new, name, part(value))
    return new


def _only_holds_operands(child: object, parent: ast.AST) -> bool:
    """Whether it cannot stand by itself, or is the index of several axes."""
    if isinstance(child, ast.Tuple):
        return isinstance(parent, ast.Subscript) and child is parent.slice
    return isinstance(child, ast.Starred | ast.keyword | ast.Slice | ast.FormattedValue)


def as_read(place: ast.Name | ast.Attribute | ast.Subscript) -> ast.expr:
    read = copy.copy(place)
    read.ctx = ast.Load()
    return read


def as_function(node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp, name: str) -> ast.FunctionDef:
    """A function that does what the comprehension does, given the iterator of its first clause."""
    items, made = f"{RUNTIME}items", f"{RUNTIME}made"
    if isinstance(node, ast.GeneratorExp):
        innermost: ast.expr = ast.Yield(node.elt)
    else:
        item = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
        innermost = ast.Call(ast.Attribute(load(made), "append", ast.Load()), [item], [])
    body: Statements = [ast.Expr(innermost)]
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = [ast.If(test, body, [])]
        body = [ast.For(clause.target, load(items) if clause is node.generators[0] else clause.iter, body, [])]
    if not isinstance(node, ast.GeneratorExp):
        body = [assign(made, ast.List([], ast.Load())), *body, ast.Return(_collected(node, load(made)))]
    return ast.fix_missing_locations(ast.copy_location(function_definition(name, parameters(items), body), node))


def _collected(node: ast.expr, items: ast.expr) -> ast.expr:
    if isinstance(node, ast.SetComp):
        return ast.Set([ast.Starred(items, ast.Load())])
    if isinstance(node, ast.DictComp):
        empty = ast.Dict([], [])
        return ast.Call(ast.Attribute(empty, "__class__", ast.Load()), [items], [])  # the user may have a `dict`
    return items
