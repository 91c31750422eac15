"""Python numbers that keep changing, such as a step count.

A stand-in records the arithmetic and comparisons that Python does with one. The guard does them again on the host, in
Python's precision, and passes the results to the program. Any other use needs the real number.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NoReturn

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import sources, values
from jaxstable.capture.snapshot import Node
from jaxstable.capture.sources import COMPUTED, LITERAL, Source
from jaxstable.compat import functions, wide
from jaxstable.compat.classes import Aval, ExactTracer, NumberTracer

NUMBER_TYPES = (int, float, np.int32, np.int64, np.float32, np.float64)
# Beyond these, such as in a Python loop over the number, a retrace is the simpler way.
_MAX_FORMULAS = 256
_MAX_FORMULA_SIZE = 64
_CALL_JAX_FOR_THE_USER = ("jaxstable.flow.runtime.calls", "jaxstable.flow.runtime.stacking")
_ASKED_OF_ANY_OPERAND = ("__array_priority__", "__array_ufunc__")  # by NumPy's operators


def fits_int32(number: int) -> bool:
    return bool(-(2**31) <= number < 2**31)


class NumberNeeded(TypeError):
    """Ends an attempt early. It need not arrive, as the `Ledger` has been told."""


class Ledger:
    """The arithmetic of one attempt."""

    def __init__(self) -> None:
        self.needed: set[Node] = set()  # numbers for which a stand-in would not do
        self.formulas: dict[Source, Node] = {}  # each after its operands. One that is a bool is a condition
        self.numbers: list[HostNumber] = []
        self._exact: dict[Node, HostNumber] = {}
        self.before_first_condition: Callable[[], None] | None = None
        self.is_closed = False  # the attempt is over
        self.has_conditions = False  # from then on, what Python does may depend on the numbers

    def note_condition(self) -> None:
        if not self.has_conditions and self.before_first_condition is not None:
            self.before_first_condition()
        self.has_conditions = True

    def stand_in(self, node: Node) -> "HostNumber":
        return HostNumber(self, node, frozenset([node]), 1)

    def record(self, function: Callable, operands: tuple[Source, ...], value: object) -> Node:
        source = sources.start(COMPUTED, (function, *operands))
        if source not in self.formulas:
            self.formulas[source] = Node.of_formula(source, value)
        return self.formulas[source]

    def exact_value(self, node: Node, roots: frozenset[Node] | None = None) -> "HostNumber":
        """An input of the program that has all 64 bits of this number or NumPy array."""
        if node not in self._exact:
            formula = self.record(wide.argument, (node.source,), wide.argument(node.value))
            self._exact[node] = HostNumber(self, formula, roots or frozenset([node]), 1, jax.typeof(formula.value))
        return self._exact[node]

    def note_size(self, node: Node) -> bool:
        """Whether this int fits 32 bits, as it then will in every call that the guard lets through."""
        return self.record(fits_int32, (node.source,), fits_int32(node.value)).value

    def note_operands(self, consts: Iterable[object]) -> None:
        """The program takes the numbers among the consts of its jaxpr as inputs, so they must fit their types."""
        for number in consts:
            if type(number) is not HostNumber:
                continue
            if number._ledger is not self:  # but that of a trace around this one
                number.need()
            value = number.node.value
            is_int32 = isinstance(value, int | np.integer) and jax.typeof(number).dtype == np.int32
            if is_int32 and not self.note_size(number.node):
                self.needed |= number.roots


class HostNumber(NumberTracer):
    """To JAX, a scalar that is captured from outside the trace. To Python, a number that can only be computed with."""

    __slots__ = ("_ledger", "_size", "may_be_array", "node", "roots")

    def __init__(self, ledger: Ledger, node: Node, roots: frozenset[Node], size: int, aval: Aval | None = None) -> None:
        self._ledger = ledger
        self._size = size
        self.node = node
        self.roots = roots  # the captured numbers that it was computed from
        self.may_be_array = False  # a JAX function may have returned it, where it would have made a new array
        ledger.numbers.append(self)
        super().__init__(aval or jax.typeof(type(node.value)(0)))

    def exactly(self) -> tuple[Any, bool]:
        """This as a 64-bit input of the program, and whether it is an int that fits 32 bits."""
        is_int = isinstance(self.node.value, int | np.integer)
        if self.may_be_array or self._ledger.is_closed or (is_int and abs(int(self.node.value)) >= 2**63):
            self.need()
        return self._ledger.exact_value(self.node, self.roots), is_int and self._ledger.note_size(self.node)

    def need(self, *_: object, **__: object) -> NoReturn:
        self._ledger.needed |= self.roots
        raise NumberNeeded(f"Python needs the value of `{min(root.label for root in self.roots)}`.")

    def __getattribute__(self, name: str) -> Any:
        """Even `isinstance` comes here, for `__class__`."""
        caller = sys._getframe(1)
        if not origins.is_own_file(caller.f_code.co_filename) and name not in _ASKED_OF_ANY_OPERAND:
            HostNumber._note_look(self, caller)
        return object.__getattribute__(self, name)

    def _note_look(self, caller: FrameType) -> None:
        frames = (frame for frame in origins.frames(caller) if not origins.only_relays(frame))
        inside_jax = []
        for frame in frames:
            filename = frame.f_code.co_filename
            if not origins.is_jax_file(filename):
                break
            inside_jax.append(frame)
        if origins.is_own_file(filename) and not (inside_jax and frame.f_globals["__name__"] in _CALL_JAX_FOR_THE_USER):
            return
        if not inside_jax:
            self.need()
        self.may_be_array |= not functions.makes_new_array(inside_jax)

    def to_concrete_value(self) -> None:
        """JAX asks where an int that it knows makes another program, as for a loop bound or an exponent."""
        if isinstance(self.node.value, int | np.integer) and functions.specialises_on_integer(sys._getframe(1)):
            self.need()

    def __repr__(self) -> str:
        self.need()

    __hash__ = __format__ = __int__ = __float__ = __complex__ = __index__ = need  # type: ignore[assignment]
    __array__ = __reduce_ex__ = __iter__ = __len__ = __getitem__ = need  # type: ignore[assignment]
    __trunc__ = __floor__ = __ceil__ = __divmod__ = __rdivmod__ = __copy__ = __deepcopy__ = need

    def __eq__(self, other: object) -> Any:
        """A cache of JAX's may outlive the attempt with this in a key, which must then match nothing."""
        return self is other if self._ledger.is_closed else self._operate("eq", other, is_reflected=False)

    def __bool__(self) -> bool:
        return self._compute(operator.truth, self)

    def __round__(self, digits: object = None) -> Any:
        return self._compute(round, self) if digits is None else self._compute(round, self, digits)

    def _operate(self, name: str, other: object, is_reflected: bool) -> Any:
        """Only the special method of a binary operator may call this, as it looks at who called that."""
        # With an array the operation is JAX's, as is an integer's inside JAX, which takes the number for an array.
        is_inside_jax = origins.is_jax_file(sys._getframe(2).f_code.co_filename)
        if issubclass(type(other), ExactTracer) and not is_inside_jax:
            return NotImplemented
        if values.is_array(other) or (is_inside_jax and not isinstance(self.node.value, float | np.floating)):
            return functions.array_operator(f"__{'r' if is_reflected else ''}{name}__")(self, other)
        if is_inside_jax or not is_number(other):
            self.need()
        function = getattr(operator, f"__{name}__")
        return self._compute(function, other, self) if is_reflected else self._compute(function, self, other)

    def _compute(self, function: Callable, *operands: Any) -> Any:
        numbers = [each for each in operands if type(each) is HostNumber]
        size = 1 + sum(each._size for each in numbers)
        ledger, roots = self._ledger, frozenset().union(*(each.roots for each in numbers))
        try:
            value = function(*(each.node.value if type(each) is HostNumber else each for each in operands))
        except Exception:
            value = None  # the user must get the real error
        is_understood = type(value) in (*NUMBER_TYPES, bool, np.bool_) and all(map(is_number, operands))
        is_too_long = size > _MAX_FORMULA_SIZE or len(ledger.formulas) > _MAX_FORMULAS
        if not is_understood or is_too_long or any(each.may_be_array or each._ledger is not ledger for each in numbers):
            for number in numbers:
                number._ledger.needed |= number.roots
            self.need()
        node = ledger.record(function, tuple(map(_source_of, operands)), value)
        if type(value) in NUMBER_TYPES:
            return HostNumber(ledger, node, roots, size)
        ledger.note_condition()
        return value


def apply(function: Callable, *operands: object) -> object:
    """Call a function of numbers, such as `math.sqrt`. With a host number among them, the guard will do it again."""
    number = next((each for each in operands if type(each) is HostNumber), None)
    return function(*operands) if number is None else number._compute(function, *operands)


def shared_by(candidates: Sequence[object]) -> HostNumber | None:
    """If all are host numbers of one formula, as when several paths compute it, one that can stand for them all."""
    numbers = [each for each in candidates if type(each) is HostNumber]
    if len(numbers) < len(candidates) or len({number.node for number in numbers}) != 1:
        return None
    return next((number for number in numbers if number.may_be_array), numbers[0])


def is_number(value: object) -> bool:
    return type(value) in (HostNumber, bool, *NUMBER_TYPES)


def _source_of(operand: object) -> Source:
    return operand.node.source if type(operand) is HostNumber else sources.start(LITERAL, (operand, repr(operand)))


def _binary(name: str, is_reflected: bool) -> Callable:
    return lambda self, other: self._operate(name, other, is_reflected)


def _unary(function: Callable) -> Callable:
    return lambda self: self._compute(function, self)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(HostNumber, f"__{_name}__", _binary(_name, is_reflected=False))
    setattr(HostNumber, f"__r{_name}__", _binary(_name, is_reflected=True))
for _name in ("lt", "le", "gt", "ge", "ne"):
    setattr(HostNumber, f"__{_name}__", _binary(_name, is_reflected=False))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(HostNumber, f"__{_name}__", _unary(getattr(operator, _name)))
