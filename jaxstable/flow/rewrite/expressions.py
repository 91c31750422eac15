"""Rewrites the expressions that take the truth of a value, and routes calls through the runtime."""

import ast
from typing import Any, TypeVar

from jaxstable.flow import readings
from jaxstable.flow.rewrite.syntax import call, constant, delayed, last_name, load, parameters, tuple_of
from jaxstable.flow.session import RUNTIME

Syntax = TypeVar("Syntax", bound=ast.AST)
_COMPARISONS = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.In: "in", ast.NotIn: "not in", ast.Is: "is", ast.IsNot: "is not",
}  # fmt: skip
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_FOLDS = ("sum", "any", "all")
_PRINTERS = ("print", "debug", "info", "warning", "warn", "error")


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_plain_number(node: ast.expr) -> bool:
    """A literal that, as a right operand, means the same to JAX as to Python."""
    return isinstance(node, ast.Constant) and type(node.value) is not bool


def is_negation(node: ast.expr) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)


def _calls(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def _has_plain_arguments(node: ast.Call) -> bool:
    return not node.keywords and not any(isinstance(arg, ast.Starred) for arg in node.args)


class Expressions(ast.NodeTransformer):
    """Nested functions and classes are left alone. They are rewritten if and when they are called."""

    def __init__(self, filename: str, first_parameter: str | None) -> None:
        self._filename, self._first_parameter = filename, first_parameter
        self._in_message = False  # text for people, in which a traced value may show as a placeholder
        self._in_output = False  # the same, and it is written out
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
            return ast.copy_location(self._boolean(node, [self.test(value) for value in node.values]), node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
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
        arguments = map(self._index if _calls(node, "range") else self.iterable, node.args)
        return ast.copy_location(call("iterable", self.visit(node.func), *arguments), node)

    def _index(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Call) and _calls(node, "int") and len(node.args) == 1 and _has_plain_arguments(node):
            return ast.copy_location(call("as_index", node.func, self.visit(node.args[0])), node)
        return self.visit(node)

    def _boolean(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        result = operands[0]
        for operand in operands[1:]:
            result = call(
                name, self.construct(operand if hasattr(operand, "lineno") else node), result, delayed(operand)
            )
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._boolean(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call("not_", self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return ast.UnaryOp(node.op, call("as_number", self.visit(node.operand)))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod) and isinstance(node.left, ast.Constant) and isinstance(node.left.value, str):
            return call(
                "format_with", ast.Attribute(node.left, "__mod__", ast.Load()), self._allows_placeholders, node.right
            )
        if _is_plain_number(node.right):
            return node
        if isinstance(node.op, ast.Pow):
            return call("power", node.left, node.right, is_negation(node.right))
        if type(node.op) in _ARITHMETIC:
            return call("arithmetic", _ARITHMETIC[type(node.op)], node.left, node.right)
        return node

    @property
    def _allows_placeholders(self) -> bool:
        return self._in_message or self._in_exception

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = delayed(self.visit(node.body)), delayed(self.visit(node.orelse))
        return call("choose", self.construct(node), self.test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        first = node.ops[0]
        is_identity = isinstance(first, ast.Is | ast.IsNot)
        needs_runtime = isinstance(first, ast.In | ast.NotIn) or (is_identity and not _is_none(node.comparators[0]))
        if len(node.ops) == 1 and not needs_runtime:
            return node
        names = tuple(_COMPARISONS[type(op)] for op in node.ops)
        return call("compare", self.construct(node), names, node.left, *map(delayed, node.comparators))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        # A walrus in one of our lambdas would bind there, so the variable's cell is set directly.
        return call("assign", delayed(load(node.target.id)), self.visit(node.value))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        is_concrete = all(isinstance(part, ast.Constant) for part in parts)
        has_slice = any(isinstance(part, ast.Slice | ast.Starred) for part in parts)
        if isinstance(node.ctx, ast.Store):
            self.generic_visit(node)
            node.value = call("store_into", node.value)
            return node
        if not isinstance(node.ctx, ast.Load) or is_concrete or has_slice:
            return self.generic_visit(node)
        return call("item", self.construct(node), self.visit(node.value), self._index(node.slice))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        if self._in_exception:
            node.value = call("shown", delayed(node.value))
        elif not self._in_message:
            node.value = call("concrete", node.value)
        elif self._in_output:
            node.value = call("written", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        at, func = self.construct(node), node.func
        if _calls(node, "super") and not node.args and self._first_parameter:
            node.args = [load(name) for name in ("__class__", self._first_parameter)]
            return node
        if (fold := self._fold(node)) is not None:
            return fold
        if readings.is_appended_conversion(node) and isinstance(inner := node.args[0], ast.Call):
            return call("append_converted", at, self.visit(func), inner.func, self.visit(inner.args[0]))
        if isinstance(func, ast.Subscript) and not isinstance(func.slice, ast.Constant | ast.Slice | ast.Tuple):
            node.func = call("callee_item", at, self.visit(func.value), self._index(func.slice))
        before = self._in_message, self._in_output
        self._in_output |= last_name(func) in _PRINTERS
        self._in_message |= self._in_output or last_name(func) == "named_scope"
        if node.func is func:
            node.func = call("callee", at, self.visit(func), self._allows_placeholders)
        node.args = [self.visit(arg) for arg in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        self._in_message, self._in_output = before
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
        return call("fold", self.construct(node), node.func, self.visit(clause.iter), pairs)
