"""Whether a trace may depend on the order of a set, which for strings differs from one process to the next.

A use of a set is found through the positions of instructions: it is the next one whose source encloses the set's.
"""

import dis
import functools
import types
from collections.abc import Collection, Sequence

from jaxstable import origins
from jaxstable.capture import bytecode, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot

_MAKE_A_SET = ("set", "frozenset")
_VIEWS = ("keys", "items")  # of a dict. An operator makes a set of them
_BLIND_FUNCTIONS = ("all", "any", "bool", "isinstance", "len", "max", "min", "sorted")
_BLIND_METHODS = ("add", "discard", "isdisjoint", "issubset", "issuperset", "remove", "update")
_BLIND_OPERATIONS = ("CONTAINS_OP", "COMPARE_OP", "IS_OP", "UNARY_NOT")
_CALLS = ("PRECALL", "CALL", "CALL_KW")


def held_by(snapshot: Snapshot) -> list[Node]:
    """The sets of constants whose order follows the hashes of strings."""
    return [node for node in snapshot.nodes if type(node.value) in (set, frozenset) and _has_varying_order(node.value)]


def _has_varying_order(items: Collection) -> bool:
    return len(items) > 1 and not all(type(item) in values.PYTHON_SCALARS for item in items)


def whose_order_may_show(snapshot: Snapshot) -> str | None:
    """Words for a set that the user's code may go through. Libraries are trusted not to let the order show."""
    functions = [node.value for node in snapshot.of_kind(Kind.FUNCTION) if not origins.is_library_function(node.value)]
    codes = [_Code.of(code) for function in functions for code in bytecode.nested_code(function.__code__)]
    for node in snapshot.of_kind(Kind.CONSTANT, Kind.FLAT, Kind.OBJECT, Kind.ALIAS):
        if _holds_a_set(node) and not _is_a_librarys(node):
            name = node.label.rpartition(".")[2]
            is_named = type(node.value) in (set, frozenset) and name.isidentifier()
            if not is_named or not _is_used_blindly(name, codes, set()):
                return f"the set `{node.label}`"
    for code in codes:
        for position in code.new_sets():
            if not code.is_blind_to(position, codes, set()):
                return f"the set at {code.filename}:{code.line_of(position)}"
    return None


def _holds_a_set(node: Node) -> bool:
    """Itself, or among constants that have no nodes."""
    pending = [node.value]
    if node.kind is Kind.FLAT and type(node.value) is not set:
        pending = [*node.value, *(node.value.values() if type(node.value) is dict else ())]
    for value in pending:
        if type(value) in (set, frozenset) and _has_varying_order(value):
            return True
        if type(value) is tuple and node.kind in (Kind.CONSTANT, Kind.FLAT):
            pending += value
    return False


def _is_a_librarys(node: Node) -> bool:
    cell = node.parent
    is_in_closure = cell is not None and cell.kind is Kind.CELL and cell.parent is not None
    return node.is_remote or (is_in_closure and origins.is_library_function(cell.parent.value))  # type: ignore[union-attr]


def _is_used_blindly(name: str, codes: Sequence["_Code"], seen: set[str]) -> bool:
    """By every line that reads a variable or an attribute of this name."""
    if name in seen:
        return True
    seen.add(name)
    return all(code.is_blind_to(position, codes, seen) for code in codes for position in code.reads_of(name))


class _Code:
    """The instructions of one code object. A value is known by the position of one that leaves it on the stack."""

    def __init__(self, code: types.CodeType) -> None:
        self.filename = code.co_filename
        self._is_comprehension = code.co_name == "<setcomp>"
        self._instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        self._spans = [_span(each.positions) for each in self._instructions]

    @staticmethod
    @functools.lru_cache(1024)
    def of(code: types.CodeType) -> "_Code":
        return _Code(code)

    def line_of(self, position: int) -> int:
        return self._spans[position][0][0]

    def reads_of(self, name: str) -> list[int]:
        def reads(each: dis.Instruction) -> bool:
            names = each.argval if type(each.argval) is tuple else (each.argval,)
            return "LOAD_" in each.opname and each.opname not in ("LOAD_CONST", "LOAD_CLOSURE") and name in names

        return [position for position, each in enumerate(self._instructions) if reads(each)]

    def new_sets(self) -> list[int]:
        found = []
        for position, each in enumerate(self._instructions):
            is_display = each.opname == "BUILD_SET" and each.arg != 1 and not self._is_comprehension
            is_constant = type(each.argval) is frozenset and _has_varying_order(each.argval)
            if is_display or is_constant or getattr(each.argval, "co_name", None) == "<setcomp>":
                found.append(position)
            elif each.opname == "LOAD_GLOBAL" and each.argval in _MAKE_A_SET:
                found += self._call_of(position) or [position]  # or it may be called elsewhere, as by `map`
            elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _VIEWS:
                users = [self._user_of(call) for call in self._call_of(position)]
                found += [user for user in users if user is not None and self._instructions[user].opname == "BINARY_OP"]
        return found

    def is_blind_to(self, position: int, codes: Sequence["_Code"], seen: set[str]) -> bool:
        """Whether nothing that is done with this set depends on its order."""
        later = range(position + 1, len(self._spans))
        following = next((self._instructions[n] for n in later if not self._encloses(position, n)), None)
        if following is not None and following.opname in ("STORE_FAST", "STORE_DEREF"):
            return _is_used_blindly(following.argval, codes, seen)
        if (user := self._user_of(position)) is None:
            return False
        instruction = self._instructions[user]
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return instruction.argval in _BLIND_METHODS
        callee = self._callee(user) if instruction.opname in _CALLS else None
        if instruction.opname in ("BINARY_OP", "BUILD_TUPLE") or callee in _MAKE_A_SET:
            return self.is_blind_to(user, codes, seen)
        return instruction.opname in _BLIND_OPERATIONS or callee in _BLIND_FUNCTIONS

    def _encloses(self, outer: int, inner: int) -> bool:
        return self._spans[outer][0] <= self._spans[inner][0] and self._spans[inner][1] <= self._spans[outer][1]

    def _user_of(self, position: int) -> int | None:
        later = range(position + 1, len(self._spans))
        return next((n for n in later if self._encloses(n, position) and not self._encloses(position, n)), None)

    def _call_of(self, callee: int) -> list[int]:
        """Empty if it is not called."""
        user = self._user_of(callee)
        is_call = user is not None and self._instructions[user].opname in _CALLS
        return [user] if is_call and self._spans[user][0] == self._spans[callee][0] else []  # type: ignore[list-item, index]

    def _callee(self, call: int) -> str | None:
        """Its name, if it is a plain global."""
        starting = [n for n in range(call) if self._spans[n][0] == self._spans[call][0]]
        named = [
            self._instructions[n] for n in starting if self._instructions[n].opname not in ("PUSH_NULL", "KW_NAMES")
        ]
        return named[0].argval if len(named) == 1 and named[0].opname == "LOAD_GLOBAL" else None


def _span(positions: dis.Positions | None) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)
