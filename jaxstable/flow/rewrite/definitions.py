"""Finds the syntax tree of a function. Files get edited, so it counts only if it compiles to the live code."""

import __future__

import ast
import contextlib
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from jaxstable.capture import rules
from jaxstable.capture.bytecode import nested_code
from jaxstable.flow.rewrite import syntax
from jaxstable.flow.session import RUNTIME


class Definition(NamedTuple):
    """Where a function is defined."""

    node: ast.FunctionDef | ast.Lambda
    class_name: str | None  # decides how private names are mangled
    file: "SourceFile"


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def compile_quietly(tree: ast.Module, filename: str, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # the user has seen them once already
        return compile(tree, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def compile_in_place(function: ast.FunctionDef, free: Sequence[str], code: CodeType, found: Definition) -> CodeType:
    """Compile a new form of `code`, inside a function with these variables and a class like that around the old."""
    body: syntax.Statements = [function]
    if found.class_name:
        body = [syntax.class_definition(found.class_name, body)]
        if found.class_name not in free:  # or else the method would take it for a variable of the function around it
            body.insert(0, ast.Global([found.class_name]))
    outer = syntax.function_definition("_", syntax.parameters(*free), body)
    module = ast.fix_missing_locations(ast.Module([outer], []))
    compiled = compile_quietly(module, code.co_filename, future_flags(code))
    new = _renamed(next(each for each in nested_code(compiled) if each.co_name == function.name), code)
    found.file.trusted.update(each for each in nested_code(new) if each is not new and RUNTIME not in each.co_freevars)
    return new


def _renamed(code: CodeType, original: CodeType) -> CodeType:
    """Tracebacks should show the user's function, and nested functions should keep their own names."""
    consts = tuple(_renamed(each, original) if inspect.iscode(each) else each for each in code.co_consts)
    if code.co_name.startswith(RUNTIME):
        return code.replace(co_consts=consts, co_name=original.co_name, co_qualname=original.co_qualname)
    own_name = code.co_qualname.rpartition(RUNTIME)[2].partition(".")[2]
    return code.replace(co_consts=consts, co_qualname=f"{original.co_qualname}.{own_name}")


class SourceFile:
    """One text of a file, and the code objects that it is known to compile to."""

    def __init__(self, filename: str, text: str) -> None:
        self._filename, self._text = filename, text
        with warnings.catch_warnings(action="ignore"):
            self._tree = ast.parse(text, filename)
        self.trusted: set[CodeType] = set()
        self._tried: set[tuple[object, int]] = set()

    def _ways_to_compile(self, code: CodeType) -> Iterator[tuple[object, list[ast.Module]]]:
        """Each has a key by which it is remembered."""
        yield "module", [self._tree]
        # A notebook compiles a cell one statement at a time, which changes the bytecode of calls on imports.
        yield "cell", [ast.Module([statement], []) for statement in self._tree.body]
        for library in rules.libraries:
            if (tree := library.rewritten_module(code, self._tree, self._text, self._filename)) is not None:
                yield library, [tree]

    def produces(self, code: CodeType) -> bool:
        if code in self.trusted:
            return True
        flags = future_flags(code)
        for way, trees in self._ways_to_compile(code):
            if (way, flags) not in self._tried:
                self._tried.add((way, flags))
                for tree in trees:
                    with contextlib.suppress(SyntaxError, ValueError):
                        self.trusted.update(nested_code(compile_quietly(tree, self._filename, flags)))
            if code in self.trusted:
                return True
        return False

    def locate(self, code: CodeType) -> Definition | None:
        matches = []
        pending: list[tuple[ast.AST, str | None]] = [(self._tree, None)]
        while pending:
            node, class_name = pending.pop()
            if isinstance(node, ast.FunctionDef | ast.Lambda) and _defines(node, code):
                matches.append(Definition(node, class_name, self))
            inside = node.name if isinstance(node, ast.ClassDef) else class_name
            children = ast.iter_child_nodes(node)
            pending += [(child, inside) for child in children if _may_hold(child, code.co_firstlineno)]
        return matches[0] if len(matches) == 1 else None


def _may_hold(node: ast.AST, line: int) -> bool:
    if not isinstance(node, ast.stmt):
        return True
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return first <= line <= (node.end_lineno or line)


def _defines(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    # A line may have several lambdas. This one must hold every instruction, and as many lambdas as the code does.
    start, end = syntax.span_of(node)
    spans = [((line, col), (end_line, end_col)) for line, end_line, col, end_col in code.co_positions() if end_col]
    if not spans or not all(start <= first and last <= end for first, last in spans):
        return False
    inner_lambdas = sum(isinstance(inner, ast.Lambda) for inner in ast.walk(node.body))
    return 1 + inner_lambdas == sum(inner.co_name == "<lambda>" for inner in nested_code(code))


@functools.lru_cache(64)
def _parsed(filename: str, text: str) -> SourceFile | None:
    try:
        return SourceFile(filename, text)
    except (SyntaxError, ValueError):
        return None


def _cell_as_python(text: str) -> str:
    for library in rules.libraries:
        text = library.cell_as_python(text)
    return text


def find(code: CodeType, module_globals: dict[str, object]) -> Definition | None:
    filename = code.co_filename
    for _ in range(2):
        text = "".join(linecache.getlines(filename, module_globals))
        file = _parsed(filename, text) or _parsed(filename, _cell_as_python(text))
        if file is not None and file.produces(code):
            return file.locate(code)
        linecache.checkcache(filename)  # the module may have been reloaded since the file was read
    return None
