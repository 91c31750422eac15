"""Rewrites the expressions that take the truth of a value, and routes calls through the runtime."""

import ast
from typing import Any

from jaxstable.flow.rewrite.syntax import (
    Syntax,
    call,
    constant,
    delayed,
    is_negation,
    last_name,
    load,
    parameters,
    tuple_of,
)
from jaxstable.flow.session import RUNTIME

_COMPARISONS = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.In: "in", ast.NotIn: "not in", ast.Is: "is", ast.IsNot: "is not",
}  # fmt: skip
_FOLDS = ("sum", "any", "all")


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_literal(node: ast.expr | None) -> bool:
    if isinstance(node, ast.Slice):
        return all(map(_is_literal, (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple):
        return all(map(_is_literal, node.elts))
    return node is None or isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _calls(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def _has_plain_arguments(node: ast.Call) -> bool:
    return not node.keywords and not any(isinstance(arg, ast.Starred) for arg in node.args)


class Expressions(ast.NodeTransformer):
    """Nested functions and classes are left alone. They are rewritten if and when they are called."""

    def __init__(self, filename: str, first_parameter: str | None) -> None:
        self._filename, self._first_parameter = filename, first_parameter
        self._in_exception = False

    def construct(self, node: ast.stmt | ast.expr, dead: tuple = ()) -> ast.expr:
        """The fields of a `Construct`."""
        return constant((f"{self._filename}:{node.lineno}", node.col_offset, dead))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.pattern):
            return node
        rewritten = super().visit(node)
        return ast.copy_location(rewritten, node) if hasattr(node, "lineno") else rewritten

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so its parts need not have one type."""
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(self._boolean(node, [self.test(x) for x in node.values], "both", "either"), node)
        if is_negation(node):
            return ast.copy_location(call("opposite", self.test(node.operand)), node)
        return ast.copy_location(call("truth", self.visit(node)), node)

    def in_exception(self, node: Syntax) -> Syntax:
        """Rewrite code that makes an exception, whose message may be traced on a path that never runs."""
        self._in_exception = True
        try:
            return self.visit(node)
        finally:
            self._in_exception = False

    def iterable(self, node: ast.expr) -> ast.expr:
        """The iterable of a `for`, which may be a range with traced bounds."""
        if not isinstance(node, ast.Call) or not _has_plain_arguments(node):
            return self.visit(node)
        if not _calls(node, "range", "enumerate", "zip", "reversed") and last_name(node.func) != "count":
            return self.visit(node)
        arguments = map(self.visit if _calls(node, "range") else self.iterable, node.args)
        return ast.copy_location(call("iterable", self.visit(node.func), *arguments), node)

    def _boolean(self, node: ast.BoolOp, operands: list[ast.expr], for_and: str, for_or: str) -> ast.expr:
        name = for_and if isinstance(node.op, ast.And) else for_or
        result = operands[0]
        for operand in operands[1:]:
            result = call(
                name, self.construct(operand if hasattr(operand, "lineno") else node), result, delayed(operand)
            )
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._boolean(node, [self.visit(value) for value in node.values], "and_", "or_")

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call("not_", self.test(node.operand))
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        may_format = isinstance(node.op, ast.Mod) and not _is_literal(node.right)
        return call("remainder", node.left, node.right) if may_format else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = delayed(self.visit(node.body)), delayed(self.visit(node.orelse))
        return call("choose", self.construct(node), self.test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        first = node.ops[0]
        is_equality = isinstance(first, ast.Eq | ast.NotEq) and not _is_literal(node.comparators[0])
        is_identity = isinstance(first, ast.Is | ast.IsNot) and not _is_none(node.comparators[0])
        needs_runtime = is_equality or is_identity or isinstance(first, ast.In | ast.NotIn)
        if len(node.ops) == 1 and not needs_runtime:
            return node
        names = tuple(_COMPARISONS[type(op)] for op in node.ops)
        return call("compare", self.construct(node), names, node.left, *map(delayed, node.comparators))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        # A walrus in one of our lambdas would bind there, so the variable's cell is set directly.
        return call("assign", delayed(load(node.target.id)), self.visit(node.value))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.ctx, ast.Store):
            self.generic_visit(node)
            node.value = call("store_into", node.value)
            return node
        if not isinstance(node.ctx, ast.Load) or _is_literal(node.slice):
            return self.generic_visit(node)
        return call("item", self.construct(node), self.visit(node.value), self.visit(node.slice))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return call("joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = "" if node.format_spec is None else self.visit(node.format_spec)
        field = ast.copy_location(call("field", self.visit(node.value), node.conversion, spec), node)
        return call("shown", delayed(field)) if self._in_exception else field

    def visit_Call(self, node: ast.Call) -> ast.AST:
        at, func = self.construct(node), node.func
        if _calls(node, "super") and not node.args and self._first_parameter:
            node.args = [load(name) for name in ("__class__", self._first_parameter)]
            return node
        if (fold := self._fold(node)) is not None:
            return fold
        if isinstance(func, ast.Subscript) and not isinstance(func.slice, ast.Constant | ast.Slice | ast.Tuple):
            node.func = call("callee_item", at, self.visit(func.value), self.visit(func.slice))
        elif isinstance(func, ast.Attribute) and func.attr == "append" and isinstance(func.value, ast.Subscript):
            self.generic_visit(func.value)  # left as it is, so that the walk sees that this list is only appended to
            node.func = call("callee", at, func, self._in_exception)
        if node.func is func:
            node.func = call("callee", at, self.visit(func), self._in_exception)
        node.args = [self.visit(arg) for arg in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def _fold(self, node: ast.Call) -> ast.expr | None:
        """`sum`, `any` or `all` of a generator expression, which can be merged item by item."""
        if not _calls(node, *_FOLDS) or len(node.args) != 1 or node.keywords:
            return None
        generator = node.args[0]
        if not isinstance(generator, ast.GeneratorExp) or len(generator.generators) != 1:
            return None
        (clause,) = generator.generators
        tests = clause.ifs or [constant(True)]
        keep = ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0]
        pair = tuple_of([delayed(self.test(ast.copy_location(keep, generator))), delayed(self.visit(generator.elt))])
        each = ast.comprehension(clause.target, load(f"{RUNTIME}items"), [], 0)
        pairs = ast.Lambda(parameters(f"{RUNTIME}items"), ast.GeneratorExp(pair, [each]))
        return call("fold", self.construct(node), node.func, self.visit(clause.iter), pairs, bool(clause.ifs))
