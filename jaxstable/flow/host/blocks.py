"""What Python holds, between two pieces on a mesh, in place of an array that each device has its own of."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from jaxstable.capture import forms, layouts
from jaxstable.capture.sources import SLOT, Step
from jaxstable.compat.classes import ArrayImpl

if TYPE_CHECKING:
    from jaxstable.flow.host.mesh import MeshHost

ARRAY = Step(SLOT, "array")
_READERS = ("item", "tolist", "tobytes")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")


class Layout(NamedTuple):
    """How the blocks of all devices lie in one array."""

    spec: PartitionSpec
    is_stacked: bool = False  # they were given a first axis, as scalars must be


class Block:
    """The array stays on its devices. A piece gets its own block in place of this, and so does any other operation."""

    __slots__ = ("array", "host", "layout")
    __array_priority__ = 1000  # so that NumPy leaves its operators to ours
    __hash__ = None  # type: ignore[assignment]
    __class__ = property(lambda self: jax.Array)  # type: ignore[assignment]  # for `isinstance`

    def __init__(self, host: "MeshHost", layout: Layout, array: jax.Array) -> None:
        self.host = host
        self.array = array
        self.layout = layout

    def __len__(self) -> int:
        return len(self.host.local_type(self))

    def __iter__(self) -> Iterator["Block"]:
        return iter(self.host.apply(tuple, self))

    def __repr__(self) -> str:
        return f"<per-device {self.array.dtype}{list(self.host.local_type(self).shape)}>"


def _attribute(name: str, block: Block) -> Any:
    if name in ("dtype", "weak_type"):
        return getattr(block.array, name)
    if name in ("shape", "ndim", "size"):
        return getattr(block.host.local_type(block), name)
    if name in _READERS:
        return getattr(block.host.read(block), name)
    if name == "block_until_ready":
        return lambda: Block(block.host, block.layout, block.array.block_until_ready())
    if name == "at":
        return _At(block, None)
    if callable(getattr(type(block.array), name, None)):
        return functools.partial(_call_method, block, name)
    if not hasattr(block.array, name):
        raise AttributeError(f"A per-device array has no attribute {name!r}.")
    return block.host.apply(getattr, block, name)


def _call_method(array: Any, name: str, /, *args: object, **kwargs: object) -> object:
    if type(array) is Block:
        return array.host.apply(_call_method, array, name, *args, **kwargs)
    return getattr(array, name)(*args, **kwargs)


@dataclasses.dataclass
class _At:
    """`block.at`, and `block.at[index]`."""

    array: Any
    index: object

    def __getitem__(self, index: object) -> "_At":
        return _At(self.array, index)

    def __getattr__(self, name: str) -> Callable:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_update, self.array, self.index, name)


def _update(array: Any, index: object, name: str, /, *args: object, **kwargs: object) -> object:
    if type(array) is Block:
        return array.host.apply(_update, array, index, name, *args, **kwargs)
    return getattr(array.at[index], name)(*args, **kwargs)


def _operator(function: Callable, is_reflected: bool = False) -> Callable:
    if is_reflected:
        return lambda self, other: self.host.apply(function, other, self)
    return lambda self, *others: self.host.apply(function, self, *others)


def _reader(name: str) -> Callable:
    return lambda self, *args, **kwargs: getattr(self.host.read(self), name)(*args, **kwargs)


# Properties, because a `__getattr__` would slow each read of the block's own slots.
for _name in dir(ArrayImpl):
    if not _name.startswith("_") and _name not in Block.__slots__:
        setattr(Block, _name, property(functools.partial(_attribute, _name)))
for _name in (*_ARITHMETIC, *_BITWISE):
    setattr(Block, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Block, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), is_reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem"):
    setattr(Block, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in ("bool", "int", "float", "complex", "index", "array", "format", "str"):
    setattr(Block, f"__{_name}__", _reader(f"__{_name}__"))


@dataclasses.dataclass(frozen=True)
class BlockForm(forms.FixedForm):
    """Made from one output of a piece."""

    host: "MeshHost"
    layout: Layout

    def maker(self, steps: forms.Steps) -> Callable[..., object]:
        return maker(self.host, self.layout)


def maker(host: "MeshHost", layout: Layout) -> Callable[[jax.Array], Block]:
    """For a steady call, which it spares the cost of going through `Block.__init__`."""
    new = object.__new__

    def make(array: jax.Array) -> Block:
        block = new(Block)
        block.host, block.layout, block.array = host, layout, array
        return block

    return make


def local(block: Block, array: jax.Array) -> jax.Array:
    """The block of one device, from what `shard_map` gives it."""
    return array[0] if block.layout.is_stacked else array


# To a trace, the copy of a block is its tracer.
layouts.COMPOSITES[Block] = layouts.Composite((ARRAY,), local, operator.attrgetter("layout"))
