"""An entry as bytes. Whatever is the user's own is not copied, but named by the node at which a call finds it.

Two snapshots with the same key have their nodes in the same order, so a node is known by its position.
"""

import enum
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable import origins
from jaxstable.cache.disk.lines import Lines, StoredLine
from jaxstable.cache.disk.records import NotStorable
from jaxstable.capture import objects, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.compat import devices, executables
from jaxstable.compat.classes import ArrayImpl, KeyArray
from jaxstable.origins import Site

_PLAIN = frozenset({bool, int, float, bytes, type(None), tuple, list, dict, set, frozenset})


_NAMES_IN_TYPES = {id(types.CellType): "CellType", id(types.MethodType): "MethodType"}  # pickle looks in `builtins`


class WithLines(NamedTuple):
    """Marks a value in which each `Site`, and each `file:line` in a text, stands for a line of the user's."""

    value: Any


class Scene:
    """The objects of one process that an entry may refer to."""

    def __init__(
        self, snapshot: Snapshot, inputs: Collection[Node], formulas: Sequence[Node], transforms_own: Sequence[object]
    ) -> None:
        self._snapshot = snapshot
        self.tables = [node.value for node in snapshot.of_kind(Kind.NUMPY) if node not in inputs]  # part of the key
        self.nodes = [*snapshot.nodes, *formulas]
        self.fixed = [values.MISSING, *transforms_own]

    @functools.cached_property
    def lines(self) -> Lines:
        return Lines(self._snapshot)

    @functools.cached_property
    def references(self) -> dict[int, tuple]:
        """By the id of the object."""
        found: dict[int, tuple] = {id(code): ("code", number) for number, code in enumerate(self.lines.codes)}
        for position, node in enumerate(self.nodes):
            found[id(node)] = "node", position
            if not origins.is_library_class(type(node.value)):
                found.setdefault(id(type(node.value)), ("type", position))
            if not values.is_constant(node.value):
                found.setdefault(id(node.value), ("value", position))
        return found | {id(each): ("fixed", position) for position, each in enumerate(self.fixed)}


def dumps(value: object, scene: Scene, has_lines: bool = False) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file, scene, has_lines).dump(value)
        return file.getvalue()


def loads(data: bytes, scene: Scene) -> Any:
    return _Unpickler(io.BytesIO(data), scene).load()


class _Pickler(pickle.Pickler):
    """Writes an entry. It copies only what is known to mean the same as a copy."""

    def __init__(self, file: io.BytesIO, scene: Scene, has_lines: bool) -> None:
        super().__init__(file, protocol=4)  # from 5 on, NumPy hands over buffers in place of bytes
        self._scene = scene
        self._mentions = scene.lines.mentions() if has_lines else None

    def reducer_override(self, value: object) -> Any:
        return executables.reduce_by_name(value)

    def persistent_id(self, value: Any) -> tuple | None:
        cls = type(value)
        if cls is str:
            return None if self._mentions is None or not self._mentions.search(value) else self._text(value)
        if (reference := self._scene.references.get(id(value))) is not None or cls in _PLAIN:
            return reference
        if self._mentions is not None and issubclass(cls, jax.core.Tracer):  # in the arguments of an exception
            return "text", "<traced value>", []
        if id(value) in _NAMES_IN_TYPES:
            return "global", "types", _NAMES_IN_TYPES[id(value)]
        if cls is WithLines:
            return "with lines", dumps(value.value, self._scene, has_lines=True)
        if cls is Site and not origins.is_library_file(value.filename):
            return "site", self._stored_line(value.filename, value.line), value.function
        if issubclass(cls, jax.Device):
            return "device", value.platform, value.id
        if cls is ArrayImpl or cls is KeyArray:
            return self._array(value)
        if executables.reduce_by_name(value) is not NotImplemented:
            return None
        if values.is_constant(value) or origins.is_library_export(value) or _is_builtin(value):
            return None
        if (found := _find_in_libraries(value)) is not None:
            return "global", *found
        if not _can_be_copied(value):
            name = getattr(value, "__qualname__", None) if callable(value) else None
            what = f"`{name}`" if name else f"a {cls.__name__}"
            raise NotStorable(f"its result holds {what}, which only the trace can make")
        return None

    def _text(self, text: str) -> tuple:
        assert self._mentions is not None
        first, *rest = self._mentions.split(text)
        lines = [self._stored_line(filename, int(line)) for filename, line in zip(rest[::3], rest[1::3])]
        return "text", first, list(zip(lines, rest[2::3]))

    def _stored_line(self, filename: str, line: int) -> StoredLine | None:
        """None for the line that has called the wrapper."""
        stored = self._scene.lines.stored_line(filename, line)
        if stored is None and origins.user_site()[:2] != (filename, line):
            raise NotStorable("one of its messages names a line outside the function")
        return stored

    def _array(self, array: Any) -> tuple:
        """One that the trace has built. If it only repeats a NumPy array of the user's, that is named instead."""
        if array.committed or len(array.sharding.device_set) > 1:
            raise NotStorable("it has a constant that is placed on chosen devices")
        if type(array) is KeyArray:
            return "key", jax.random.key_data(array), executables.name_of_key_kind(array.dtype)
        data = np.array(jax.device_get(array))
        for table in filter(values.is_numeric_numpy, self._scene.tables):
            is_alike = table.shape == data.shape and np.can_cast(table.dtype, data.dtype, "same_kind")
            if is_alike and not values.numpy_differs(table.astype(data.dtype), data):
                return "array", table, jax.typeof(array)
        return "array", data, jax.typeof(array)


def _is_builtin(value: object) -> bool:
    return type(value) is np.ndarray or (isinstance(value, type) and not origins.is_heap_class(value))


def _find_in_libraries(value: object) -> tuple[str, str] | None:
    """The module and name of a library's global, such as a sentinel or a default activation."""
    if not origins.is_library_class(type(value)) or origins.package_of(str(type(value).__module__)) == "jaxstable":
        return None
    found = _library_globals(len(sys.modules)).get(id(value))
    return found if found is not None and getattr(sys.modules.get(found[0]), found[1], None) is value else None


@functools.lru_cache(1)
def _library_globals(_modules_loaded: int) -> dict[int, tuple[str, str]]:
    """Those of the stateless packages, which stay in place."""
    modules = [(name, each) for name, each in list(sys.modules.items()) if type(each) is types.ModuleType]
    return {
        id(value): (module_name, name)
        for module_name, module in modules
        if origins.is_stateless_package(module_name) and module_name not in ("builtins", "sys")
        for name, value in list(vars(module).items())
    }


def _can_be_copied(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, enum.Enum) or cls in (jax.tree_util.PyTreeDef, types.MethodType):
        return True
    is_known_by_identity = issubclass(cls, type | types.FunctionType | BaseException) or cls is object
    return not is_known_by_identity and objects.can_copy(value)


class _Unpickler(pickle.Unpickler):
    """Puts this process's objects in place of the references."""

    def __init__(self, file: io.BytesIO, scene: Scene) -> None:
        super().__init__(file)
        self._scene = scene

    def persistent_load(self, reference: tuple) -> object:
        scene = self._scene
        match reference:
            case "node", position:
                return scene.nodes[position]
            case "value", position:
                return scene.nodes[position].value
            case "type", position:
                return type(scene.nodes[position].value)
            case "fixed", position:
                return scene.fixed[position]
            case "code", position:
                return scene.lines.codes[position]
            case "global", module, name:
                return getattr(importlib.import_module(module), name)
            case "with lines", data:
                return WithLines(loads(data, scene))
            case "site", stored, function:
                return Site(*scene.lines.line_now(stored), function)
            case "text", first, rest:
                return first + "".join("{}:{}{}".format(*scene.lines.line_now(stored), text) for stored, text in rest)
            case "device", platform, number:
                return executables.device_of(platform, number)
            case "key", data, kind:
                return jax.random.wrap_key_data(data, impl=kind)
            case "array", data, aval:
                return devices.upload(np.array(data, aval.dtype), aval)
        raise pickle.UnpicklingError(f"Unknown reference {reference[0]!r}.")
