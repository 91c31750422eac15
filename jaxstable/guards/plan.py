"""A guard as a list of typed checks over sources.

To add a kind of check, define it here, emit it in `build`, and give it a case in `code` and in `facts`. Both
end in `assert_never`, so mypy reports a case that is missing.
"""

import enum
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture.rules import DefaultSigns
from jaxstable.capture.sources import Source, Step
from jaxstable.compat.classes import Aval
from jaxstable.compat.pytrees import Flatten
from jaxstable.guards.comparisons import SmallArray


class Identity(NamedTuple):
    """One particular object. A class or function that may be made again is held weakly, so that it can die."""

    holder: Any
    is_weak: bool = False

    @classmethod
    def of(cls, value: object) -> "Identity":
        definition = type(value) if isinstance(value, enum.Enum) else value  # a member holds its class
        is_short_lived = isinstance(definition, type | FunctionType) and origins.is_local_definition(definition)
        if is_short_lived and type(value).__weakrefoffset__:
            return cls(weakref.ref(value), is_weak=True)
        return cls(value)

    @classmethod
    def weak(cls, value: object) -> "Identity":
        """For an instance, which the cache should not keep alive."""
        return cls(weakref.ref(value), is_weak=True) if type(value).__weakrefoffset__ else cls(value)

    def get(self) -> Any:
        return self.holder() if self.is_weak else self.holder


# Checks of the surroundings of a call


class SameContext(NamedTuple):
    """JAX's trace context, and its default kind of random key."""

    context: tuple
    prng_impl: str


class AtTopLevel(NamedTuple):
    """No transformation is running."""


class Holds(NamedTuple):
    """A function with an importable name, which looks at the running transformations, gives True."""

    condition: Callable[[], bool]


class SameFlags(NamedTuple):
    """A library's live table of settings has these values, and with `is_whole` no others."""

    table: Mapping[str, object]
    expected: Mapping[str, object]
    is_whole: bool


class ThreadStateIsDefault(NamedTuple):
    """`read()` gives None. Where the `signs` hold, it need not be called."""

    read: Callable[[], object]
    signs: DefaultSigns | None


class Distinct(NamedTuple):
    """These sources hold `size` different objects. Two that have become one would behave differently."""

    sources: tuple[Source, ...]
    size: int


# Checks of one value


class SameObject(NamedTuple):
    """It is this very object."""

    source: Source
    expected: Identity


class HeldByProgram(NamedTuple):
    """It is the very object that a callback or derivative rule of the program will read."""

    source: Source
    expected: object


class SameAs(NamedTuple):
    """It is the object that is at an earlier source too."""

    source: Source
    earlier: Source


class SameValue(NamedTuple):
    """It is a constant that no code can tell from `expected`, or from one of the `equivalents`."""

    source: Source
    expected: object
    equivalents: tuple[object, ...] = ()


class IsAbsent(NamedTuple):
    """There is no such attribute, item or variable."""

    source: Source
    in_plain_dict: bool


class HasType(NamedTuple):
    """Its class is exactly this."""

    source: Source
    expected: Identity


class SameCode(NamedTuple):
    """It is a function with equal code."""

    source: Source
    expected: CodeType


class BoundToParent(NamedTuple):
    """It is a method of the object from which it was read."""

    source: Source


class SameOptions(NamedTuple):
    """`read(value)` is equal to `expected`, as for the options of a jitted function."""

    source: Source
    read: Callable[[Any], object]
    expected: object


# Checks of the shape of a container. Its parts have checks of their own


class HasLength(NamedTuple):
    """A sequence or set has this many items. `base` is the built-in class to ask, if its own is a subclass."""

    source: Source
    length: int
    base: type | None = None


class HasKeys(NamedTuple):
    """A mapping has these keys in this order, and its values are at `steps`.

    `keys` is None if they are not constants, and so have a source of their own. `base` is as for `HasLength`.
    """

    source: Source
    keys: tuple | None
    steps: tuple[Step, ...]
    base: type[dict] | None = None


class HasKeySet(NamedTuple):
    """A dict has these keys in any order, as is enough for JAX, which sorts them."""

    source: Source
    keys: tuple[str, ...]


class HasAttributes(NamedTuple):
    """The `__dict__` of an instance has these names, in this order if `is_ordered`."""

    source: Source
    names: tuple[str, ...]
    is_ordered: bool
    overrides_getattribute: bool


class HasMembers(NamedTuple):
    """The `__dict__` of a class has this many entries."""

    source: Source
    size: int


class Flattens(NamedTuple):
    """A registered pytree node has this many children."""

    source: Source
    flatten: Flatten
    size: int


# Checks of a whole container of constants


class SameItems(NamedTuple):
    """A list, set or dict holds the same constants in the same order. Only a dict has `keys`."""

    source: Source
    keys: tuple | None
    items: tuple


class EqualTable(NamedTuple):
    """A dict of a library's, for which `==` is strict enough."""

    source: Source
    expected: Mapping[object, object]


# Checks of inputs of the program, which may take any value of their type


class ArrayOfType(NamedTuple):
    """An array with this abstract value. `cls` and `key_type` describe the one that was traced, for a quick check."""

    source: Source
    aval: Aval
    cls: type
    key_type: tuple | None  # of a typed random key
    is_argument: bool  # a NumPy array or a `ShapeDtypeStruct` will do as well
    checked_by_program: bool  # JAX's dispatch compares it too
    refuses_wide: bool = False  # but 64-bit NumPy data will not


class NumpyOfType(NamedTuple):
    """A NumPy array with this shape and dtype, or as an argument any array with this abstract value."""

    source: Source
    aval: Aval
    dtype: np.dtype
    is_argument: bool
    refuses_wide: bool = False  # other than 64-bit NumPy data


class ScalarOfType(NamedTuple):
    """A scalar of this class, or with `accepts_arrays` any array with this abstract value."""

    source: Source
    aval: Aval
    cls: type
    accepts_arrays: bool


# Checks of arrays whose contents are part of the program


class SameBuffer(NamedTuple):
    """A NumPy array with the same type and bytes as this copy. The `frozen` one has them while it is read-only."""

    source: Source
    saved: np.ndarray
    frozen: weakref.ref | None = None


class SameArray(NamedTuple):
    """The same JAX array or, if it is small enough for `contents` to be kept, one that is just like it."""

    source: Source
    reference: Callable[[], object]
    aval: Aval
    contents: SmallArray | None


SurroundingsCheck: TypeAlias = SameContext | AtTopLevel | Holds | SameFlags | ThreadStateIsDefault | Distinct
ValueCheck: TypeAlias = (
    SameObject | HeldByProgram | SameAs | SameValue | IsAbsent | HasType | SameCode | BoundToParent | SameOptions
)
ContainerCheck: TypeAlias = (
    HasLength | HasKeys | HasKeySet | HasAttributes | HasMembers | Flattens | SameItems | EqualTable
)
ArrayCheck: TypeAlias = ArrayOfType | NumpyOfType | ScalarOfType | SameBuffer | SameArray
Check: TypeAlias = SurroundingsCheck | ValueCheck | ContainerCheck | ArrayCheck


class Plan(NamedTuple):
    """What must hold for a call to be like one that was traced.

    The checks run in order. Those of an object come before those of its parts, so that reading a part never runs code
    that the traced call did not run.
    """

    checks: Sequence[Check]
    known: Mapping[Source, Identity]  # the objects from which the `KNOWN` sources start


# What a guard hands to the program once its checks have passed


class CopyOf(NamedTuple):
    """A JAX array of this type with the contents of the NumPy array at a source. It is made again when they change."""

    source: Source
    aval: Aval


class Stored(NamedTuple):
    """An array that the entry keeps."""

    array: jax.Array


Operand: TypeAlias = Source | CopyOf | Stored


# What the direct form of a guard does with the program's outputs, where that is simple


class Store(NamedTuple):
    """One output goes into the `__dict__` of the object at a source."""

    source: Source
    name: str
    output: int


class AttributeWrites(NamedTuple):
    """All the writes of a call, and which output is its result. Without one, the result is None."""

    stores: Sequence[Store]
    result: int | None
    is_single: bool  # the program returns its only output, and no tuple
    require_allowed: Callable[[tuple, tuple], None]  # takes the outputs and the given objects, under a transformation
