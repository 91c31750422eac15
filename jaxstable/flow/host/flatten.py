"""Takes statements apart into steps, without changing the order in which anything is evaluated.

    log.append(float(norm(x)))      ->      t0 = log.append
                                            t1 = norm(x)
                                            t2 = float(t1)
                                            t3 = t0(t2)

Syntax that is not taken apart here stays whole, and is one step.
"""

import ast
import copy
import itertools
from collections.abc import Callable, Iterator

from jaxstable.flow.host import operands
from jaxstable.flow.host.steps import HOST, TEMPORARY, Hole, Role, Sequence, Step, Unit
from jaxstable.flow.rewrite import liveness, normalize
from jaxstable.flow.rewrite.syntax import Statements, Syntax, assign, constant, is_dotted_name, is_negation, load, store
from jaxstable.flow.session import RUNTIME

_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_BOOL_TESTS = ((ast.Is(), True), (ast.IsNot(), False))
# Gives the definition of a nested function in the host's form, from its plain one and the variables around it.
Nest = Callable[[ast.FunctionDef, liveness.Names], ast.FunctionDef]


def _host(name: str, argument: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Attribute(load(HOST), name, ast.Load()), [argument], []), argument)


def _truth(test: ast.expr) -> ast.expr:
    if is_negation(test):
        return ast.UnaryOp(test.op, _truth(test.operand))
    if not isinstance(test, ast.Name):
        return _host("truth", test)
    # `test is True or (test is not False and truth(test))`, which saves a call for a plain bool.
    is_true, is_other = (ast.Compare(test, [op], [constant(value)]) for op, value in _BOOL_TESTS)
    return ast.BoolOp(ast.Or(), [is_true, ast.BoolOp(ast.And(), [is_other, _host("truth", test)])])


def _releasing(temporaries: list[str]) -> Statements:
    """Or they would keep large arrays and open generators alive."""
    return [ast.Assign([store(name) for name in temporaries], constant(None))] if temporaries else []


def _changed(node: Syntax, **fields: object) -> Syntax:
    new = copy.copy(node)
    for name, value in fields.items():
        setattr(new, name, value)
    return new


class Flattener:
    """Of one unit. It leaves the user's tree as it is."""

    def __init__(self, unit: Unit, nest: Nest) -> None:
        self._unit = unit
        self._nest = nest
        self._sequence = Sequence(unit, is_protected=False)
        self._statement: ast.stmt = ast.Pass()
        self._temporaries: list[str] = []  # of that statement
        self._serial = itertools.count()

    def function_body(self, statements: Statements) -> Hole:
        hole = self._block(statements)
        hole.sequence.ends_function = True
        return hole

    # Sequences and steps

    def _hole(self, fill: Callable[[], object], is_protected: bool = False) -> Hole:
        hole, outer = Hole(), self._sequence
        hole.sequence = self._sequence = Sequence(self._unit, outer.is_protected or is_protected)
        fill()
        self._sequence = outer
        return hole

    def _block(self, statements: Statements, is_protected: bool = False) -> Hole:
        hole = self._hole(lambda: self._statements(statements), is_protected)
        hole.sequence.ends_function = bool(statements) and isinstance(statements[-1], ast.Return)
        return hole

    def _statements(self, statements: Statements) -> None:
        outer = self._statement, self._temporaries
        for statement in statements:
            self._statement, self._temporaries, count = statement, [], len(self._sequence.steps)
            self._flatten(statement)
            if len(self._sequence.steps) > count:
                last = self._sequence.steps[-1]
                last.ends_statement = True
                last.on_host += _releasing(self._temporaries)
        self._statement, self._temporaries = outer

    def _add(self, role: Role, in_piece: ast.stmt, at: ast.AST, on_host: Statements | None = None) -> Step:
        on_host = [in_piece] if on_host is None else on_host
        for statement in (in_piece, *on_host):
            if not hasattr(statement, "lineno"):
                ast.copy_location(statement, at)
        step = Step(role, in_piece, on_host, self._statement)
        self._sequence.steps.append(step)
        return step

    def _new_temporary(self) -> str:
        name = f"{TEMPORARY}{len(self._temporaries)}"
        self._temporaries.append(name)
        self._unit.temporaries.add(name)
        return name

    def _compute(self, role: Role, value: ast.expr, on_host: Callable[[str], Statements] | None = None) -> ast.Name:
        name = self._new_temporary()
        self._add(role, assign(name, value), value, on_host(name) if on_host else None).temporary = name
        return ast.copy_location(load(name), value)

    # Expressions

    def _value(self, node: ast.expr) -> ast.expr:
        """Add the steps of an expression, and return the variable or constant that then holds its value."""
        if operands.is_atom(node):
            return node
        if is_dotted_name(node):
            return self._compute(Role.LOAD, node)
        if isinstance(node, ast.BoolOp):
            return self._boolean(node, is_test=False)
        if isinstance(node, ast.IfExp):
            return self._conditional(node)
        if isinstance(node, _Comprehension):
            return self._comprehension(node)
        if isinstance(node, ast.Call):
            call = self._call(node)
            on_host = _changed(call, func=_host("callee", call.func))
            spent = [each.id for each in call.args if isinstance(each, ast.Name) and each.id in self._temporaries]
            return self._compute(Role.COMPUTE, call, lambda name: [assign(name, on_host), *_releasing(spent)])
        if isinstance(node, ast.JoinedStr) and len(node.values) > 1:
            return self._text(node)
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return self._compute(Role.HOST, self._with_atoms(node))
        return self._compute(Role.LOAD if isinstance(node, ast.Attribute) else Role.COMPUTE, self._with_atoms(node))

    def _with_atoms(self, node: Syntax) -> Syntax:
        """The node with its operands evaluated by steps of their own."""
        found = operands.of(node)
        atoms = iter(self._atoms(found))
        return operands.replaced(node, lambda _: next(atoms)) if found else node

    def _atoms(self, nodes: list[ast.expr]) -> Iterator[ast.expr]:
        for position, node in enumerate(nodes):
            atom = self._value(node)
            is_read_last = all(map(operands.is_atom, nodes[position + 1 :]))
            yield atom if is_read_last else self._steady(atom)

    def _steady(self, atom: ast.expr) -> ast.expr:
        """What a later operand's evaluation cannot change."""
        may_change = isinstance(atom, ast.Name) and atom.id not in (*self._unit.steady, *self._temporaries)
        return self._compute(Role.LOAD, atom) if may_change else atom

    def _call(self, node: ast.Call) -> ast.Call:
        found = operands.of(node)
        if found and isinstance(node.func, ast.Attribute) and all(map(operands.is_atom, found[1:])):
            # Nothing runs between finding the method and calling it, so that is one step.
            return node if is_dotted_name(node.func) else _changed(node, func=self._with_atoms(node.func))
        return self._with_atoms(node)

    def _text(self, node: ast.JoinedStr) -> ast.expr:
        """Each field is formatted before the next is evaluated."""
        parts = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                text = self._value(ast.copy_location(ast.JoinedStr([part]), part.value))
                part = ast.copy_location(ast.FormattedValue(text, -1, None), part)
            parts.append(part)
        return self._compute(Role.COMPUTE, _changed(node, values=parts))

    def _test(self, node: ast.expr) -> ast.expr:
        """The same as `_value` where only the truth matters, which is taken once. The result may be negated."""
        if is_negation(node):
            return _changed(node, operand=self._test(node.operand))
        return self._boolean(node, is_test=True) if isinstance(node, ast.BoolOp) else self._value(node)

    def _arm(self, name: str, node: ast.expr, is_test: bool = False) -> Hole:
        def fill() -> None:
            value = self._test(node) if is_test else self._value(node)
            if is_negation(value):
                self._add(Role.HOST, assign(name, _truth(value)), node)
            else:
                self._add(Role.STORE, assign(name, value), node)

        return self._hole(fill)

    def _boolean(self, node: ast.BoolOp, is_test: bool) -> ast.expr:
        head, *others = node.values
        first = self._test(head) if is_test else self._value(head)
        rest = others[0] if len(others) == 1 else _changed(node, values=others)

        def on_host(name: str) -> Statements:
            holds = _truth(ast.copy_location(load(name), head))
            goes_on = holds if isinstance(node.op, ast.And) else ast.UnaryOp(ast.Not(), holds)
            start = assign(name, _truth(first) if is_test else first)
            return [start, ast.If(goes_on, [self._arm(name, rest, is_test)], [])]

        return self._compute(Role.COMPOUND, _changed(node, values=[first, *others]), on_host)

    def _conditional(self, node: ast.IfExp) -> ast.expr:
        test = self._test(node.test)

        def on_host(name: str) -> Statements:
            return [ast.If(_truth(test), [self._arm(name, node.body)], [self._arm(name, node.orelse)])]

        return self._compute(Role.COMPOUND, _changed(node, test=test), on_host)

    def _comprehension(self, node: _Comprehension) -> ast.expr:
        """On the host it is a nested function with loops, as it is to Python 3.11."""
        is_async = any(clause.is_async for clause in node.generators)
        if is_async or any(isinstance(each, ast.NamedExpr) for each in ast.walk(node)):
            return self._compute(Role.HOST, node)

        def on_host(name: str) -> Statements:
            function = self._nest(operands.as_function(node, f"{RUNTIME}{next(self._serial)}"), self._unit.variables)
            # As in any comprehension, the outermost iterator is made at once.
            call = ast.Call(load(function.name), [_host("iterate", load(name))], [])
            return [function, self._arm(name, node.generators[0].iter), assign(name, call)]

        return self._compute(Role.COMPOUND, node, on_host)

    # Statements

    def _flatten(self, node: ast.stmt) -> None:
        if isinstance(node, ast.AnnAssign):
            if node.value is not None:
                self._flatten(ast.copy_location(ast.Assign([node.target], node.value), node))
        elif isinstance(node, ast.Assign):
            unpacks = any(isinstance(target, ast.Tuple | ast.List) for target in node.targets)
            self._add(Role.COMPUTE if unpacks else Role.STORE, _changed(node, value=self._value(node.value)), node)
        elif isinstance(node, ast.AugAssign):
            self._update(node)
        elif isinstance(node, ast.Expr):
            self._add(Role.STORE, _changed(node, value=self._value(node.value)), node)
        elif isinstance(node, ast.Return | ast.Raise):
            self._add(Role.HOST, self._with_atoms(node), node)
        elif isinstance(node, ast.Assert):
            if __debug__:
                checked = _changed(node, test=self._test(node.test))
                self._add(Role.COMPOUND, checked, node, [_changed(node, test=_truth(checked.test))])
        elif isinstance(node, ast.If):
            test = self._test(node.test)
            on_host = _changed(node, test=_truth(test), body=[self._block(node.body)], orelse=self._rest(node.orelse))
            self._add(Role.COMPOUND, _changed(node, test=test), node, [on_host])
        elif isinstance(node, ast.While):
            self._add(Role.COMPOUND, node, node, self._while(node))
        elif isinstance(node, ast.For):
            self._add(Role.COMPOUND, node, node, self._for(node))
        elif isinstance(node, normalize.Enclosing):
            self._enclosing(node)
        elif not isinstance(node, ast.Global | ast.Nonlocal | ast.Pass):
            self._add(Role.HOST, node, node)

    def _rest(self, statements: Statements, is_protected: bool = False) -> Statements:
        return [self._block(statements, is_protected)] if statements else []

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Name) and (target.id in self._unit.steady or operands.is_atom(node.value)):
            self._add(Role.COMPUTE, _changed(node, value=self._value(node.value)), node)
            return
        start = len(self._sequence.steps)
        place = operands.replaced(target, lambda operand: self._steady(self._value(operand)))
        old = self._compute(Role.COMPUTE if isinstance(place, ast.Subscript) else Role.LOAD, operands.as_read(place))
        # These are read twice, so a piece cannot put their expressions in their place.
        twice = liveness.read(place, old)
        for step in self._sequence.steps[start:]:
            step.temporary = None if step.temporary in twice else step.temporary
        self._add(Role.COMPUTE, _changed(node, target=store(old.id), value=self._value(node.value)), node)
        self._add(Role.STORE, ast.Assign([place], old), node)

    def _while(self, node: ast.While) -> Statements:
        has_ended = f"{RUNTIME}ended{next(self._serial)}"

        def iteration() -> None:
            leave = [assign(has_ended, constant(True)), ast.Break()]
            self._add(Role.HOST, ast.If(ast.UnaryOp(ast.Not(), _truth(self._test(node.test))), leave, []), node.test)
            self._statements(node.body)

        loop = _changed(node, test=constant(True), body=[self._hole(iteration)], orelse=[])
        otherwise = [ast.If(load(has_ended), self._rest(node.orelse), [])] if node.orelse else []
        return [assign(has_ended, constant(False)), loop, *otherwise]

    def _for(self, node: ast.For) -> Statements:
        name = self._new_temporary()
        before = self._arm(name, node.iter)
        # Only the loop may hold the iterable, so that a `break` closes a generator at once.
        released = [ast.NamedExpr(store(each), constant(None)) for each in self._temporaries]
        items = ast.Subscript(ast.Tuple([load(name), *released], ast.Load()), constant(0), ast.Load())
        body, orelse = [self._block(node.body)], self._rest(node.orelse)
        return [before, _changed(node, iter=ast.copy_location(items, node.iter), body=body, orelse=orelse)]

    def _enclosing(self, node: normalize.Enclosing) -> None:
        is_match = isinstance(node, ast.Match)

        def with_holes(part: Syntax) -> Syntax:
            names = [name for name in normalize.BLOCK_FIELDS if hasattr(part, name)]
            return _changed(part, **{name: self._rest(getattr(part, name), not is_match) for name in names})

        if isinstance(node, ast.Match):
            node = _changed(node, subject=self._value(node.subject))
        on_host = with_holes(node)
        for name in ("handlers", "cases"):
            if hasattr(node, name):
                setattr(on_host, name, [with_holes(clause) for clause in getattr(node, name)])
        self._add(Role.COMPOUND if is_match else Role.HOST, node, node, [on_host])
