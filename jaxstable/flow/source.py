"""Finds the syntax tree of a function. Files get edited, so it counts only if it compiles to the live code."""

import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda


class Found(NamedTuple):
    node: Definition
    class_name: str | None  # decides how private names are mangled
    source: "Source"


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from nested_code(inner)


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def compile_quietly(tree: ast.Module, filename: str, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # the user has seen them once already
        return compile(tree, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


class Source:
    def __init__(self, filename: str, text: str) -> None:
        self._filename, self._text = filename, text
        with warnings.catch_warnings(action="ignore"):
            self._tree = ast.parse(text, filename)
        self.trusted: set[CodeType] = set()
        self._tried: set[tuple[str, int]] = set()

    def _variants(self, code: CodeType) -> Iterator[tuple[str, list[ast.Module]]]:
        yield "module", [self._tree]
        # IPython compiles a cell one statement at a time, which changes the bytecode of calls on imports.
        yield "cell", [ast.Module([statement], []) for statement in self._tree.body]
        if "_pytest.assertion.rewrite" in sys.modules and "@pytest_ar" in {
            n for c in nested_code(code) for n in c.co_names
        }:
            tree = copy.deepcopy(self._tree)
            sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, self._text.encode(), self._filename)
            yield "pytest", [tree]

    def produces(self, code: CodeType) -> bool:
        flags = future_flags(code)
        for name, trees in () if code in self.trusted else self._variants(code):
            if (name, flags) not in self._tried:
                self._tried.add((name, flags))
                for tree in trees:
                    with contextlib.suppress(SyntaxError, ValueError):
                        self.trusted.update(nested_code(compile_quietly(tree, self._filename, flags)))
            if code in self.trusted:
                break
        return code in self.trusted

    def locate(self, code: CodeType) -> Found | None:
        spans = [(line, col, end_line, end_col) for line, end_line, col, end_col in code.co_positions() if end_col]
        matches: list[Found] = []
        pending: list[tuple[ast.AST, str | None]] = [(self._tree, None)]
        while pending:
            node, class_name = pending.pop()
            if isinstance(node, ast.FunctionDef):
                first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                    matches.append(Found(node, class_name, self))
            elif isinstance(node, ast.Lambda) and (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno):
                is_inside = all(_is_within(span, node) for span in spans)
                if spans and is_inside:
                    matches.append(Found(node, class_name, self))
            inside = node.name if isinstance(node, ast.ClassDef) else class_name
            pending += [(child, inside) for child in ast.iter_child_nodes(node)]
        if code.co_name == "<lambda>":  # of nested lambdas, the one with as many more inside it as the code has
            count = sum(inner.co_name == "<lambda>" for inner in nested_code(code))
            matches = [m for m in matches if 1 + sum(isinstance(n, ast.Lambda) for n in ast.walk(m.node.body)) == count]  # type: ignore[arg-type]
        return matches[0] if len(matches) == 1 else None


def _is_within(span: tuple[Any, ...], node: Any) -> bool:
    return (node.lineno, node.col_offset) <= span[:2] and span[2:] <= (node.end_lineno, node.end_col_offset)


@functools.lru_cache(64)
def _source(filename: str, text: str) -> Source | None:
    try:
        return Source(filename, text)
    except (SyntaxError, ValueError):
        return None


def _cell_as_python(text: str) -> str:
    """An IPython cell may hold magics."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.transform_cell(text) if shell else text


def find(code: CodeType, module_globals: dict[str, Any]) -> Found | None:
    filename = code.co_filename
    for _ in range(2):
        text = "".join(linecache.getlines(filename, module_globals))
        source = _source(filename, text) or _source(filename, _cell_as_python(text))
        if source is not None and source.produces(code):
            return source.locate(code)
        linecache.checkcache(filename)  # the module may have been reloaded since the file was read
    return None
