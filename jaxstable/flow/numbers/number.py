"""The object that stands for a number in the user's code."""

import copy
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.compat import functions, traces
from jaxstable.compat.classes import Aval, ExactTracer
from jaxstable.flow import failures, session
from jaxstable.flow.numbers import array_bounds, cases, maths, numpy_data, operations
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.callers import expects_tracers, is_spelled_out, sees_arrays
from jaxstable.flow.numbers.cases import Case
from jaxstable.flow.numbers.operations import Cases, TypesDiffer
from jaxstable.flow.numbers.python_operators import OPERATORS
from jaxstable.flow.paths import Path
from jaxstable.flow.precautions import KeepTypes
from jaxstable.flow.session import Abandon, Construct, NeedsHost, NeedsValue, Refusal
from jaxstable.flow.text import TextTracer
from jaxstable.tracing import numbers, swallowed

# No number equals these, or computes with them other than as a count.
_NO_NUMBERS = (type(None), str, bytes, tuple, list, dict, set, frozenset)
_ASKED_BY_JAX = ("aval", "__jax_array__")  # from C++, so that the user's frame seems to ask
_METADATA = ("shape", "ndim", "size", "dtype")


class Origin(NamedTuple):
    """Where a number comes from."""

    is_converted: bool = False  # by `float`, `int` or `item`, so that the caller expects a Python number
    is_from_data: bool = False  # no other way of tracing would give Python its value
    mixed_at: frozenset[Construct] = frozenset()  # the merges that gave it several types
    is_view: bool = False  # of another NumPy array, with which it changes. Arithmetic does not pass this on

    @classmethod
    def of(cls, operands: Iterable[object]) -> "Origin":
        found = [each.origin for each in operands if is_number(each)]
        mixed_at = frozenset().union(*(each.mixed_at for each in found))
        return cls(any(each.is_converted for each in found), any(each.is_from_data for each in found), mixed_at)


_PLAIN = Origin()


class Number(ExactTracer):
    """To JAX, the array that it makes of such a number. To other code, the number, as far as that needs no value.

    Whatever does need the value ends the attempt, however it is caught.
    """

    __slots__ = ("_cases", "_staged", "input", "origin")

    def __init__(
        self, found: Cases | Callable[[], Cases], origin: Origin = _PLAIN, given: jax.Array | None = None
    ) -> None:
        """For an argument, `given` is the input of the trace, and the cases are staged only if they are used."""
        self._cases = found
        self._staged: dict[str, tuple[Path | None, jax.Array]] = {}
        self.input = given
        self.origin = origin
        if given is not None:
            super().__init__(jax.typeof(given), traces.trace_of(given))
        else:
            super().__init__(_aval_of(self.cases))

    @property
    def cases(self) -> Cases:
        if callable(self._cases):
            self._cases = self._cases()
        return self._cases

    def tracers(self) -> list[jax.Array]:
        if self.input is not None:
            return [self.input]
        return [each for case in self.cases for each in (case.value, case.when) if values.is_tracer(each)]

    # As an array

    def resolve(self) -> jax.Array:
        """For a use by JAX that we know nothing about."""
        if self.input is None and len({case.sort.narrow_dtype for case in self.cases}) > 1:
            self.keep_types_apart()
        return self.narrowed()

    def narrowed(self) -> jax.Array:
        return self.input if self.input is not None else self._stage("array", operations.narrowed)

    def truth(self) -> jax.Array:
        if self.input is not None and self.input.dtype == bool:
            return self.input
        with cases.staging():
            return self._stage("truth", lambda found: cases.select(found, cases.truth))

    def _stage(self, name: str, compute: Callable[[Cases], jax.Array]) -> jax.Array:
        """Once on each path, so that its checks and the answers to its branches are not repeated."""
        current = session.local.session
        if current is None or current.path is None:
            raise jax.errors.UnexpectedTracerError(
                f"{origins.user_site()}: a number that depends on a traced value is used after its trace has ended."
            )
        path, found = self._staged.get(name, (None, None))
        if found is None or not any(each is path for each in current.path.lineage()):
            found = compute(self.cases)
            if values.is_tracer(found) and traces.trace_of(found) is current.path.trace:
                self._staged[name] = current.path, found
        return found

    # Giving up

    def need(self, *_: object, **__: object) -> NoReturn:
        site, questions = origins.user_site(), swallowed.current()
        if self.origin.is_from_data:
            raise NeedsHost(f"{site}: {failures.NEEDS_VALUE}")
        is_from_inputs = questions is not None and all([questions.note(each, False) for each in self.tracers()])
        raise (Refusal if is_from_inputs else NeedsValue)(f"{site}: {failures.NEEDS_NUMBER}")

    def keep_types_apart(self) -> NoReturn:
        if constructs := self.origin.mixed_at - session.current().precautions.keeps_types:
            where = min(construct.where for construct in constructs)
            raise Abandon(KeepTypes(f"a value has another type on each path through {where}", constructs))
        self.need()

    # What Python asks of it

    def __getattribute__(self, name: str) -> Any:
        """Even `isinstance` comes here, for `__class__`."""
        caller = sys._getframe(1)
        if name in _ASKED_BY_JAX or origins.is_own_file(caller.f_code.co_filename):
            return object.__getattribute__(self, name)
        if functions.is_operator_asking(name, caller):
            return lambda: False  # so that it leaves the operation to our reflected method
        return object.__getattribute__(self, name) if sees_arrays(caller) else Number._attribute(self, name, caller)

    def __getattr__(self, name: str) -> Any:
        caller = sys._getframe(1)
        if origins.is_own_file(caller.f_code.co_filename) or sees_arrays(caller):
            return super().__getattr__(name)
        raise AttributeError(f"'{self.cases[0].cls.__name__}' object has no attribute '{name}'")

    def _attribute(self, name: str, caller: FrameType) -> object:
        sorts = [case.sort for case in self.cases]
        if name == "__class__":
            return sorts[0].cls if len(sorts) == 1 else self.keep_types_apart()
        if name == functions.IS_ARRAY:
            return self.keep_types_apart() if any(sort.is_array for sort in sorts) else lambda: False
        if name == "__array__":  # without which NumPy would put the tracer itself into an array of objects
            self.need()
        if name in ("__copy__", "__deepcopy__") and caller.f_globals is vars(copy):
            return object.__getattribute__(self, name)
        has_it = [hasattr(self.aval if sort.is_array else sort.sample(), name) for sort in sorts]
        if all(has_it):
            return self._common_attribute(name)
        # Where eager Python would fail, it serves as an array, as a scalar does under `jax.jit`.
        is_numpy_asking = name in ("shape", "ndim", "size") and caller.f_code.co_name == name  # as in `np.ndim`
        if is_numpy_asking or (is_spelled_out(caller) and not failures.may_be_caught()):
            return getattr(self.narrowed(), name)
        if any(has_it):
            self.keep_types_apart()
        raise AttributeError(name)

    def _common_attribute(self, name: str) -> object:
        sorts = [case.sort for case in self.cases]
        if name.startswith("__") and hasattr(type(self), name):
            return object.__getattribute__(self, name)
        if name == "real" and bool not in (sort.cls for sort in sorts):
            return self
        if name == "is_integer" and all(sort.is_python for sort in sorts):
            return lambda: self % 1 == 0
        if any(sort.is_python for sort in sorts) or name.startswith("_"):
            self.need()
        if name in _METADATA:
            found = {getattr(sort.sample() if not sort.is_array else self.aval, name) for sort in sorts}
            return found.pop() if len(found) == 1 else self.keep_types_apart()
        if name == "T":
            return self._call_method("transpose")
        if not callable(getattr(np.ndarray, name, None)):
            self.need()
        return self._item if name == "item" else functools.partial(self._call_method, name)

    def _call_method(self, name: str, /, *args: Any, **keywords: Any) -> object:
        """Of NumPy's."""

        def with_jax(array: jax.Array) -> Any:
            return getattr(array, name)(*args, **keywords)

        if name == "dot" and len(args) == 1 and not keywords and self.ndim and np.ndim(args[0]) in (1, 2):
            return self @ args[0]
        if name not in numpy_data.METHODS or not all(map(_is_option, (*args, *keywords.values()))):
            session.current().monitor.note_host_step(f"NumPy's `{name}` needs its values. Use jax.numpy.")
            return with_jax(self.narrowed())
        result = compute(lambda case: [numpy_data.method(case, name, args, keywords)], with_jax, self)
        return as_view_of(self, result) if name in numpy_data.GIVE_VIEWS else result

    def _item(self, *args: object) -> object:
        return self.need() if args or self.size != 1 else converted(maths.item, self)

    def __bool__(self) -> bool:
        return bool(self.truth() if self.size == 1 else self.narrowed())

    def __round__(self, digits: Any = None) -> Any:
        is_pythons = all(case.sort.is_python or case.sort.is_array or digits is None for case in self.cases)
        if self.ndim or not is_pythons or not maths.can_round(digits):
            self.need()
        return compute(lambda case: [maths.rounded(case, digits)], lambda array: round(array, digits), self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __copy__(self, *_: object) -> "Number":
        return self

    __deepcopy__ = __copy__
    __iter__ = __len__ = __reversed__ = None  # type: ignore[assignment]

    def __getitem__(self, key: object) -> Any:
        is_pythons = any(case.sort.is_python for case in self.cases) if self.input is None else not self.ndim
        if is_pythons or origins.is_jax_file(sys._getframe(1).f_code.co_filename):
            return self.narrowed()[key]
        return item(self, key)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **keywords: object) -> object:
        """NumPy's operators come here too."""
        found = list(map(cases_of, operands))
        is_known = ufunc.__name__ in numpy_data.UFUNCS and getattr(np, ufunc.__name__) is ufunc
        if not is_known or method != "__call__" or keywords or None in found:
            self.need()
        name = ufunc.__name__
        if name in OPERATORS and any(case.sort.is_array for each in found for case in each or ()):
            return _operate(name, *operands)  # as NumPy leaves its operators to JAX
        return compute(lambda *choice: [numpy_data.apply(name, *choice)], None, *operands)

    def __repr__(self) -> str:
        if session.local.session is None or expects_tracers(sys._getframe(1)):
            return f"Tracer<{self.aval.str_short()}>"
        self.need()

    def __hash__(self) -> int:  # type: ignore[override]
        if session.local.session is None or sees_arrays(sys._getframe(1)):
            raise TypeError("unhashable type: 'Tracer'")
        self.need()


class NumpyArray(Number):
    """A `Number` that stands for a NumPy array with axes."""

    __slots__ = ("has_views", "updated_on")
    __setitem__ = Number.need

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.has_views = False
        self.updated_on: list[Path] = []  # the paths on which `+=` has replaced it, so that other names are stale
        super().__init__(*args, **kwargs)

    @property
    def cases(self) -> Cases:
        self._require_not_stale()
        return Number.cases.fget(self)  # type: ignore[attr-defined]

    def narrowed(self) -> jax.Array:
        self._require_not_stale()
        return Number.narrowed(self)

    def _require_not_stale(self) -> None:
        current = session.local.session
        if not self.updated_on or current is None or current.path is None:
            return
        if any(path in self.updated_on for path in current.path.lineage()):
            self._refuse_update()

    def update(self, name: str, other: object) -> object:
        """`+=` and the like. It only rebinds, which is the same as long as nothing else looks at the array."""
        result = _operate(name, self, other)
        if self.input is None and type(result) is NumpyArray:
            is_alike = [case.sort for case in result.cases] == [case.sort for case in self.cases]
            if self.origin.is_view or self.has_views or not is_alike:
                self._refuse_update()
            self.updated_on.append(session.current().current_path)
        return result

    def _refuse_update(self) -> NoReturn:
        raise NeedsValue(f"{origins.user_site()}: {failures.CHANGED_IN_PLACE}")

    def __len__(self) -> int:  # type: ignore[override]
        return self.shape[0]

    def __iter__(self) -> Iterator[object]:  # type: ignore[override]
        return (item(self, position) for position in range(len(self)))

    def __reversed__(self) -> Iterator[object]:  # type: ignore[override]
        return iter(item(self, slice(None, None, -1)))


# Python's own errors name the class, and such an error is told by this word.
Number.__name__, NumpyArray.__name__ = "NumberTracer", "NumpyTracer"


def is_number(value: object) -> TypeGuard[Number]:
    return type(value) is Number or type(value) is NumpyArray


def made_of(found: Cases, origin: Origin = _PLAIN) -> Any:
    """A number, or else a plain array."""
    if len(found) == 1 and found[0].sort.is_array:
        return found[0].value
    # A derivative of an exact value is zero, and it is computed with outside the `grad`.
    plain = traces.without_derivatives
    found = [
        case._replace(value=case.value if case.sort.is_array else plain(case.value), when=plain(case.when))  # type: ignore[arg-type]
        for case in found
    ]
    origin = origin if len(found) > 1 else origin._replace(mixed_at=frozenset())
    return (NumpyArray if found[0].sort.shape else Number)(found, origin)


def _aval_of(found: Cases) -> Aval:
    common, first = operations.narrow_type(found), jax.typeof(found[0].value)
    axes = frozenset().union(
        *(traces.varying_axes_of_type(jax.typeof(x)) for case in found for x in (case.value, case.when))
    )
    return traces.with_varying_axes(first.update(dtype=common.dtype, weak_type=common.weak_type), axes)


def cases_of(value: Any) -> Cases | None:
    """None for what is no real number or array of such."""
    if is_number(value):
        return value.cases
    if type(value) is numbers.HostNumber:
        exact, fits_int32 = value.exactly()
        known = Bounds.of_dtype(np.dtype("int32") if fits_int32 else exact.dtype)
        return [Case(type(value.node.value), exact, known)]
    if values.is_array(value):
        is_real = type(value) not in (jax.Ref, TextTracer) and any(
            jnp.issubdtype(value.dtype, each) for each in _REAL_DTYPES
        )
        return [Case(jax.Array, value, array_bounds.of(value))] if is_real else None
    found = cases.constant(value)
    return None if found is None else [found]


_REAL_DTYPES = (jnp.floating, jnp.integer, jnp.bool_)


# Computing


def compute(exactly: Callable[..., Cases], with_jax: Callable | None, *operands: object) -> Any:
    """See `operations.distribute`. Each operand must have cases."""
    found = [cases_of(each) or () for each in operands]
    return _computing(lambda: operations.distribute(exactly, with_jax, *found), operands)


def _computing(run: Callable[[], Cases], operands: Sequence[object]) -> Any:
    mixed = [each for each in operands if is_number(each) and each.input is None and len(each.cases) > 1]
    try:
        return made_of(run(), Origin.of(operands))
    except (TypesDiffer, TypeError):  # which may be for one case only
        if not mixed:
            raise
    max(mixed, key=lambda each: len(each.origin.mixed_at)).keep_types_apart()


def converted(convert: Callable[..., Case], *operands: Any) -> Any:
    """The result of `float`, `int`, `item` or a function of `math`, which take arrays too."""
    questions = swallowed.current()
    arrays = [each for each in operands if values.is_tracer(each) and not is_number(each)]
    is_from_data = any(questions is None or not questions.could_answer(each) for each in arrays)
    session.current().monitor.has_read_arrays |= bool(arrays)
    result = compute(lambda *choice: [convert(*choice)], None, *operands)
    result.origin = result.origin._replace(is_converted=True, is_from_data=result.origin.is_from_data or is_from_data)
    return result


def item(array: Any, key: object) -> Any:
    """Of a NumPy array, or of a number that stands for one."""
    parts = key if type(key) is tuple else (key,)
    indices = [each for each in parts if values.is_tracer(each)]
    ends = [end for each in parts if type(each) is slice for end in (each.start, each.stop, each.step)]
    has_traced_shape = any(each.dtype == bool for each in indices) or any(map(values.is_tracer, ends))
    if has_traced_shape or not all(values.is_tracer(each) or _is_fixed_index(each) for each in parts):
        return jnp.asarray(array)[key]  # JAX says why not, or has a way
    found = [cases_of(each) or () for each in indices]
    if any(len(each) != 1 for each in found):
        next(filter(is_number, indices)).keep_types_apart()

    def exactly(case: Case) -> Cases:
        given = iter(found)
        return [numpy_data.item(case, [next(given)[0] if values.is_tracer(each) else each for each in parts])]

    result = compute(exactly, lambda each: each[key], array)
    copies = any(type(each) is list or (values.is_jax_value(each) and jax.typeof(each).shape) for each in parts)
    return result if copies else as_view_of(array, result)


def as_view_of(array: Any, part: Any) -> Any:
    """Notes that NumPy would change each of the two with the other."""
    if type(part) is not NumpyArray or (type(array) is np.ndarray and not array.flags.writeable):
        return part
    part.origin = part.origin._replace(is_view=True)
    if type(array) is NumpyArray:
        array.has_views = True
    elif id(array) not in (viewed := session.current().viewed):
        viewed[id(array)] = array, array.copy(), str(origins.user_site())
    return part


def _is_fixed_index(part: object) -> bool:
    return values.is_constant(part) or type(part) in (list, np.ndarray) or values.is_array(part)


def _is_option(value: object) -> bool:
    return values.is_constant(value) or isinstance(value, type)


def _operate(name: str, *operands: Any) -> Any:
    found = [cases_of(each) for each in operands]
    if None not in found:
        if (questions := swallowed.current()) is not None:
            questions.note_hoisted(operands)
        plain = [each for each in operands if values.is_array(each) and not is_number(each)]
        if (
            plain
            and name != "power"
            and all(len(each.cases) == 1 for each in operands if is_number(each) and each.input is None)
        ):
            return OPERATORS[name](*(each.narrowed() if is_number(each) else each for each in operands))
        return _computing(lambda: operations.operate(name, *found), operands)  # type: ignore[arg-type]
    other = operands[found.index(None)]
    if values.is_jax_value(other) and type(other) is not int:  # such as a complex number
        return OPERATORS[name](*(each.resolve() if is_number(each) else each for each in operands))
    if type(other) in _NO_NUMBERS or not origins.is_extension_class(type(other)):
        return NotImplemented  # Python goes on to the other's method, which gets this as it would a number
    next(filter(is_number, operands)).need()


# Its special methods


def _operator(name: str, is_reflected: bool) -> Callable:
    def method(self: Number, *other: object) -> object:
        operands = (*other, self) if is_reflected else (self, *other)
        if origins.is_jax_file(sys._getframe(1).f_code.co_filename):  # which has taken it for an array
            return OPERATORS[name](*(each.resolve() if is_number(each) else each for each in operands))
        return _operate(name, *operands)

    return method


def _conversion(name: str) -> Callable:
    def method(self: Number, *args: object, **keywords: object) -> object:
        if not expects_tracers(sys._getframe(1)):
            self.need()
        return getattr(self.narrowed(), name)(*args, **keywords)  # raises an error that such code may expect

    return method


def _add_special_methods() -> None:
    for name, function in OPERATORS.items():
        special = function.__name__.removesuffix("_")
        setattr(Number, f"__{special}__", _operator(name, is_reflected=False))
        if hasattr(int, f"__r{special}__") or function is operator.matmul:
            setattr(Number, f"__r{special}__", _operator(name, is_reflected=True))
        if hasattr(np.ndarray, f"__i{special}__"):
            setattr(NumpyArray, f"__i{special}__", functools.partialmethod(NumpyArray.update, name))
    for special in ("int", "float", "complex", "index", "array", "format", "reduce_ex"):
        setattr(Number, f"__{special}__", _conversion(f"__{special}__"))
    for special in ("floor", "ceil", "trunc"):
        setattr(Number, f"__{special}__", functools.partialmethod(_rounding, special))


def _rounding(number: Number, name: str) -> object:
    return number.need() if number.ndim else compute(lambda case: [maths.apply(name, case)], None, number)


_add_special_methods()
