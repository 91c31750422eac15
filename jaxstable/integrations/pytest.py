"""pytest rewrites the asserts of a test file as it imports it. The plugin itself is `_jaxstable_pytest`."""

import ast
import copy
import sys
from collections.abc import Collection
from types import CodeType

from jaxstable.capture.bytecode import summarize
from jaxstable.capture.rules import LibraryRule

_REWRITER_GLOBAL = "@pytest_ar"


class Pytest(LibraryRule):
    """Lets functions with asserts, in test files, be guarded and rewritten like any other."""

    def owns_locals_call(self, global_names: Collection[str]) -> bool:
        """pytest calls it to word a failed assert, and reaches it without naming the global."""
        return _REWRITER_GLOBAL in global_names and "locals" not in global_names

    def rewritten_module(self, code: CodeType, tree: ast.Module, text: str, filename: str) -> ast.Module | None:
        rewriter = sys.modules.get("_pytest.assertion.rewrite")
        if rewriter is None or _REWRITER_GLOBAL not in summarize(code).globals:
            return None
        tree = copy.deepcopy(tree)
        rewriter.rewrite_asserts(tree, text.encode(), filename)
        return tree


RULES = [Pytest()]
