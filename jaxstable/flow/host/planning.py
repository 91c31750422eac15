"""How far a piece should reach, judged from the source and the present values, without running anything.

This only saves traces that would fail, and keeps plain Python out of pieces. Being wrong here costs time, and no more:
each piece is still traced under the monitor, and guarded.
"""

import ast
import enum
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstable import origins
from jaxstable.capture import kinds, objects, values, world
from jaxstable.capture.values import MISSING
from jaxstable.flow import failures, monitor
from jaxstable.flow.host import operands
from jaxstable.flow.host.form import Start, may_return_in_a_piece
from jaxstable.flow.host.steps import Role, Step
from jaxstable.flow.rewrite import liveness, normalize, syntax

_CONVERSIONS = (float, int, bool, complex, str, repr, format, range)
_READING_METHODS = ("item", "tolist", "tobytes", "block_until_ready")
_METADATA = ("shape", "ndim", "size", "dtype")
_LOOK_ONLY_AT_STRUCTURE = (len, isinstance, type, enumerate, zip, reversed, hasattr, callable, iter)
_NEVER_IN_A_PIECE = (
    ast.Yield, ast.YieldFrom, ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.AsyncFunctionDef,
)  # fmt: skip
_OPERATORS = (ast.BinOp, ast.Compare, ast.UnaryOp, ast.AugAssign)
_ITEMS_SAMPLED = 4


class _Unknown(enum.Enum):
    """Stands for a value that an earlier step of the run will compute."""

    PYTHON = enum.auto()  # with no JAX array in it
    ANY = enum.auto()
    READER = enum.auto()  # a method that brings an array to the host


class _Work(enum.Enum):
    """What a step would do in a piece."""

    NONE = enum.auto()  # plain Python
    LEADS = enum.auto()  # nothing yet, but the step that uses its value may
    OPERATOR = enum.auto()  # one operator on arrays, which JAX dispatches as quickly as we could
    ARRAYS = enum.auto()


class _HostStep(Exception):
    """The step cannot be in a piece. If it has to do with arrays or with the world, the text says why."""


class Plan(NamedTuple):
    """A piece from the start up to `stop`, or with 0 none."""

    stop: int
    reason: str = ""  # why the first step runs on the host, if that is worth telling


class Planner:
    """Looks at the steps from one start on."""

    def __init__(
        self, start: Start, variables: Mapping[str, object], function: types.FunctionType, code: types.CodeType
    ) -> None:
        """`function` has the globals of the running code, of which `code` is the original."""
        self._start = start
        self._values = dict(variables)
        self._namespaces = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
        self._own_code = code

    def plan(self, limit: int, is_mapped: bool) -> Plan:
        """The piece stops before `limit`. On a mesh even one operator needs a piece, and devices may return apart."""
        sequence, first = self._start
        may_return = is_mapped and limit > len(sequence.steps) and may_return_in_a_piece(sequence)
        work: dict[int, _Work] = {}
        for position, step in enumerate(sequence.steps[first:limit], first):
            if position > first and step.exit_test and not is_mapped:
                if position - 1 in work and (stop := self._stop_past_exit(position, limit)):
                    return Plan(stop)
                break
            if position > first and not is_mapped and self._is_part_of_a_reading(step):
                self._values.update(dict.fromkeys(liveness.assigned([step.in_piece]), _Unknown.ANY))
                if step.ends_statement and max(work, default=first) >= self._first_of(step.statement):
                    work[position] = _Work.ARRAYS  # as the piece cannot stop between these steps
                continue
            try:
                found = self._step(step, may_return)
            except _HostStep as host_step:
                if may_return and self._has_exit(first, position):
                    return self.plan(position, is_mapped)
                if position == first:
                    return Plan(0, str(host_step))
                break
            if position == first and found is _Work.NONE:
                return Plan(0)
            if found in (_Work.OPERATOR, _Work.ARRAYS):
                work[position] = found
        else:
            if may_return and self._has_exit(first, len(sequence.steps), Role.COMPOUND):
                return Plan(len(sequence.steps) + 1)
        is_worth_it = bool(work) and (is_mapped or list(work.values()) != [_Work.OPERATOR])
        return Plan(max(work) + 1 if is_worth_it else 0)

    def _stop_past_exit(self, exit_at: int, limit: int) -> int:
        """The end of the statements after an exit that only give new arrays to variables. 0 if they do no work."""
        sequence, before = self._start.sequence, dict(self._values)
        stop, has_work, assigned = 0, False, set[str]()
        for position, step in enumerate(sequence.steps[exit_at + 1 : limit], exit_at + 1):
            inside = liveness.walk_scope([step.statement])
            if any(map(_may_write, inside)) or normalize.can_exit(step.in_piece):
                break
            try:
                has_work |= self._step(step, may_return=False) in (_Work.OPERATOR, _Work.ARRAYS)
            except _HostStep:
                break
            assigned |= liveness.assigned([step.statement])
            if step.ends_statement and has_work:
                live = sequence.live_after(position) | sequence.live_after(exit_at - 1) | sequence.unit.shared
                # If the exit is taken, each must keep what it has.
                if all(name in before and not _is_python(before[name]) for name in assigned & live):
                    stop, has_work = position + 1, False
        return stop

    def _first_of(self, statement: ast.stmt) -> int:
        return next(n for n, step in enumerate(self._start.sequence.steps) if step.statement is statement)

    def _is_part_of_a_reading(self, step: Step) -> bool:
        """Whether it belongs to `items.append(float(...))`, but not to the value inside."""
        call = getattr(step.statement, "value", None)
        if not isinstance(call, ast.Call) or not _is_appended_conversion(call):
            return False
        starts_inside = self._first_of(step.statement) < self._start.position
        if starts_inside or type(getattr(self._look_up(call.func), "__self__", None)) is not list:
            return False
        value = call.args[0].args[0]  # type: ignore[attr-defined]
        start, end = syntax.span_of(step.in_piece)
        return not (syntax.span_of(value)[0] <= start and end <= syntax.span_of(value)[1])

    def _has_exit(self, start: int, stop: int, *roles: Role) -> bool:
        steps = self._start.sequence.steps[start:stop]
        return any(normalize.can_exit(step.in_piece) for step in steps if not roles or step.role in roles)

    def _step(self, step: Step, may_return: bool) -> _Work:
        statement = step.in_piece
        if may_return and isinstance(statement, ast.Return):
            return _Work.NONE
        if step.role is Role.HOST:
            raise _HostStep
        value: object = _Unknown.ANY
        if step.role is Role.COMPOUND:
            work = self._compound(statement, may_return)
        elif isinstance(statement, ast.AugAssign):
            work, value = self._operation(statement, [statement.target, statement.value])
        elif isinstance(statement, ast.Assign | ast.Expr):
            work, value = self._expression(statement.value)
            if step.role is Role.COMPUTE and step.temporary is None and isinstance(statement.value, ast.Name):
                work, value = self._unpacking(value)
        self._values.update(dict.fromkeys(liveness.assigned([statement]), value))
        return work

    def _unpacking(self, value: object) -> tuple[_Work, object]:
        if _is_python(value):
            return _Work.NONE, _Unknown.PYTHON
        return _Work.NONE if isinstance(value, tuple | list) else _Work.ARRAYS, _Unknown.ANY

    # Expressions

    def _expression(self, node: ast.expr) -> tuple[_Work, object]:
        if operands.is_atom(node) or isinstance(node, ast.Attribute):
            value = self._look_up(node)
            if isinstance(node, ast.Attribute) and type(value) is types.BuiltinMethodType and _is_of_an_object(value):
                raise _HostStep  # a piece could not hand it on
            is_of_array = isinstance(node, ast.Attribute) and value is _Unknown.ANY
            return _Work.LEADS if is_of_array else _Work.NONE, value
        if isinstance(node, ast.Call):
            return self._call(node)
        found = operands.of(node) or [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        return self._operation(node, found)

    def _operation(self, node: ast.AST, found: list[ast.expr]) -> tuple[_Work, object]:
        given = [self._look_up(each) for each in found]
        if all(map(_is_python, given)):
            if any(type(each) is np.ndarray for each in given):
                raise _HostStep  # a piece would have to compare its contents on each call
            return _Work.NONE, _Unknown.PYTHON
        if isinstance(node, ast.JoinedStr):
            raise _HostStep(failures.NEEDS_VALUE)
        is_identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
        if is_identity:
            return _Work.NONE, _Unknown.PYTHON
        is_item = isinstance(node, ast.Subscript) and isinstance(given[0], list | tuple | dict)
        if is_item or isinstance(node, ast.Tuple | ast.List | ast.Dict | ast.Set | ast.NamedExpr):
            return _Work.NONE, _Unknown.ANY
        is_known = not any(each is _Unknown.ANY for each in given)
        return _Work.OPERATOR if is_known and isinstance(node, _OPERATORS) else _Work.ARRAYS, _Unknown.ANY

    def _call(self, node: ast.Call) -> tuple[_Work, object]:
        function = self._look_up(node.func)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        are_python = all(_is_python(self._look_up(each)) for each in arguments)
        self._require_traceable(function, may_get_arrays=not are_python)
        if _is_numpys(function):
            raise _HostStep
        if function is next:
            raise _HostStep("this takes an item from an iterator. Take it outside, and pass it in.")
        if function is _Unknown.PYTHON or (are_python and _is_pythons(function)):
            return _Work.NONE, _Unknown.PYTHON
        is_of_container = type(function) is types.BuiltinMethodType and _is_of_an_object(function)
        if is_of_container or any(function is each for each in _LOOK_ONLY_AT_STRUCTURE):
            return _Work.NONE, _Unknown.PYTHON if function is len else _Unknown.ANY
        return _Work.ARRAYS, _Unknown.ANY

    def _require_traceable(self, function: Any, may_get_arrays: bool) -> None:
        if isinstance(function, _Unknown):
            if function is _Unknown.READER:
                raise _HostStep(failures.NEEDS_VALUE)
            return
        if (touch := world.touch_of(function)) is not None:
            raise _HostStep(monitor.reason_for(touch, world.name_of(function)))
        is_math = getattr(function, "__module__", None) == "math"
        if may_get_arrays and (is_math or _is_numpys(function) or any(function is each for each in _CONVERSIONS)):
            raise _HostStep(failures.NEEDS_VALUE)
        plain = function.__func__ if type(function) is types.MethodType else function
        if type(plain) is types.FunctionType and (
            plain.__code__ is self._own_code or inspect.isgeneratorfunction(plain)
        ):
            raise _HostStep  # it is running on the host already, or does nothing yet

    # Branches and loops

    def _compound(self, statement: ast.stmt, may_return: bool) -> _Work:
        node = statement.value if isinstance(statement, ast.Assign) else statement
        test = node.values[0] if isinstance(node, ast.BoolOp) else getattr(node, "test", None)
        is_decided = test is not None and not isinstance(node, ast.While) and self._are_python(test)
        is_first = statement is self._start.sequence.steps[self._start.position].in_piece
        try:
            self._require_all_traceable(statement, may_return)
        except _HostStep as host_step:
            is_on_arrays = test is not None and not self._are_python(test)
            raise _HostStep(f"this condition is read on the host, as {host_step}" if is_on_arrays else "") from None
        if isinstance(node, ast.For) and self._is_python_data(node.iter):
            raise _HostStep  # unrolled, it would need a program for each length
        if isinstance(node, ast.For) and isinstance(self._look_up(node.iter), Iterator):
            raise _HostStep
        if (is_decided and is_first) or self._are_python(statement):
            return _Work.NONE  # each arm can have its own pieces
        return _Work.LEADS if isinstance(node, ast.GeneratorExp) else _Work.ARRAYS

    def _require_all_traceable(self, statement: ast.stmt, may_return: bool) -> None:
        remedy = "Once no line in it needs the host, it is compiled too."
        if normalize.can_exit(statement) and not (may_return and _only_returns(statement)):
            raise _HostStep("it can leave code that takes host steps. Once none does, it is compiled too.")
        assigned, nodes = liveness.assigned([statement]), list(liveness.walk_scope([statement]))
        messages = [node.msg for node in nodes if isinstance(node, ast.Assert) and node.msg]
        only_if_raising = set(liveness.walk_scope([*messages, *(n for n in nodes if isinstance(n, ast.Raise))]))
        for node in nodes:
            unbinds = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)
            is_host_step = unbinds or isinstance(node, _NEVER_IN_A_PIECE)
            if isinstance(node, ast.FormattedValue) and node not in only_if_raising:
                is_host_step = not self._are_python(node)
            elif isinstance(node, ast.Call) and node not in only_if_raising:
                try:
                    is_known = liveness.read(node.func).isdisjoint(assigned)
                    unknown = _attribute(_Unknown.ANY, getattr(node.func, "attr", ""))
                    self._require_traceable(self._look_up(node.func) if is_known else unknown, False)
                except _HostStep:
                    is_host_step = True
            if is_host_step:
                raise _HostStep(f"line {getattr(node, 'lineno', '')} runs there. {remedy}")

    def _is_python_data(self, items: ast.expr) -> bool:
        """Such as a list of tokens, and unlike a range or a tuple that the source spells out."""
        found = [self._look_up(ast.Name(name)) for name in liveness.read(items)]
        return self._are_python(items) and any(type(each) in (list, str, np.ndarray) for each in found)

    def _are_python(self, node: ast.AST) -> bool:
        """Whether all the names in it hold plain Python, or are assigned in it."""
        names = liveness.read(node) - (liveness.assigned([node]) - self._values.keys())
        found = [self._look_up(ast.Name(name)) for name in names]
        return all(_is_python(value) or _is_pythons(value) for value in found)

    # Values

    def _look_up(self, node: ast.expr) -> object:
        """What an operand will be, as far as that can be told without running any code."""
        if isinstance(node, ast.Constant | ast.UnaryOp):
            return _Unknown.PYTHON
        if isinstance(node, ast.Starred):
            return self._look_up(node.value)
        if isinstance(node, ast.Name):
            is_variable = node.id in self._start.sequence.unit.variables or node.id in self._values
            tables = (self._values,) if is_variable else self._namespaces
            return next((table[node.id] for table in tables if node.id in table), _Unknown.ANY)
        return _attribute(self._look_up(node.value), node.attr) if isinstance(node, ast.Attribute) else _Unknown.ANY


def _attribute(owner: object, name: str) -> object:
    if owner is _Unknown.PYTHON:
        return owner
    if owner is _Unknown.ANY or values.is_array(owner):
        return _Unknown.READER if name in _READING_METHODS else _Unknown.PYTHON if name in _METADATA else _Unknown.ANY
    found = inspect.getattr_static(owner, name, MISSING)
    is_of_class = isinstance(owner, type) or found is objects.class_attribute(type(owner), name)
    runs_code = is_of_class and kinds.is_custom_descriptor(found) and type(found) is not types.MethodDescriptorType
    if found is MISSING or runs_code or objects.overrides(type(owner), "__getattribute__"):
        return _Unknown.ANY
    return getattr(owner, name)


def _is_appended_conversion(node: ast.AST) -> bool:
    """Whether it has the form `items.append(float(value))`, or the same with `int`, whose value no host step needs."""
    match node:
        case ast.Call(ast.Attribute(attr="append"), [ast.Call(ast.Name("float" | "int"), [value], [])], []):
            return not isinstance(value, ast.Starred)
    return False


def _may_write(node: ast.AST) -> bool:
    is_place = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    return is_place or isinstance(node, ast.Expr)


def _only_returns(statement: ast.stmt) -> bool:
    """Whether no `break` or `continue` leaves it."""
    as_loop = ast.While(ast.Constant(True), [statement], [])
    return normalize.exit_count(as_loop) == normalize.exit_count(statement)


def _is_python(value: object, depth: int = 2) -> bool:
    """Of a container, only the first items are looked at."""
    if value is _Unknown.PYTHON or values.is_constant(value) or type(value) is np.ndarray:
        return True
    if not depth or not issubclass(type(value), list | tuple | set | dict):
        return False
    items = dict.values(value) if isinstance(value, dict) else value
    return all(_is_python(item, depth - 1) for _, item in zip(range(_ITEMS_SAMPLED), items))  # type: ignore[call-overload]


def _is_of_an_object(method: types.BuiltinMethodType) -> bool:
    return method.__self__ is not None and not isinstance(method.__self__, types.ModuleType)


def _is_pythons(function: object) -> bool:
    """Whether it is a function or class that is written in C, and so gives no array unless it is given one."""
    if type(function) is types.BuiltinFunctionType:
        return not str(function.__module__).startswith("jax")
    return issubclass(type(function), type) and function.__module__ == "builtins"


def _is_numpys(function: Callable | object) -> bool:
    owner = (
        getattr(function, "__self__", None) if type(function) in (types.MethodType, types.BuiltinMethodType) else None
    )
    modules = origins.module_name_of(function), origins.module_name_of(owner)
    return any(origins.package_of(str(module)) == "numpy" for module in modules)
