"""pytest rewrites the asserts of a test file as it imports it. The plugin itself is `_jaxstable_pytest`."""

import ast
import copy
import sys
from collections.abc import Collection
from types import CodeType

from jaxstable.capture.rules import LibraryRule

_REWRITER_GLOBAL = "@pytest_ar"


class Pytest(LibraryRule):
    """Lets functions with asserts, in test files, be guarded and rewritten like any other."""

    stateless_package = "_pytest"

    def owns_locals_call(self, global_names: Collection[str]) -> bool:
        """pytest calls it to word a failed assert, and reaches it without naming the global."""
        return _REWRITER_GLOBAL in global_names and "locals" not in global_names

    def rewritten_module(self, code: CodeType, tree: ast.Module, text: str, filename: str) -> ast.Module | None:
        rewriter = sys.modules.get("_pytest.assertion.rewrite")
        if rewriter is None or not _was_rewritten(code):
            return None
        tree = copy.deepcopy(tree)
        rewriter.rewrite_asserts(tree, text.encode(), filename)
        return tree


def _was_rewritten(code: CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return _REWRITER_GLOBAL in code.co_names or any(map(_was_rewritten, inner))


RULES = [Pytest()]
