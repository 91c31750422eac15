"""What one process trusts to stay as it is, and so does not guard, though another process may find it changed."""

import contextlib
import gc
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

from jaxstable import origins
from jaxstable.capture import bytecode, layouts
from jaxstable.capture.snapshot import Kind, Snapshot
from jaxstable.capture.sources import Source
from jaxstable.capture.walk.hidden import MEMOISED
from jaxstable.guards.plan import Identity


def parts_of(snapshot: Snapshot) -> Iterator[tuple[Source | None, object]]:
    """For the key, each with the source that it is about."""
    for source, value in snapshot.trusted_names.items():
        yield source, (source, Identity(value))
    modules = sorted(snapshot.library_modules & sys.modules.keys())
    yield None, [Identity(sys.modules[name]) for name in modules]
    packages = sorted(set(map(origins.package_of, modules)) & sys.modules.keys())
    yield None, [str(vars(sys.modules[name]).get("__version__")) for name in packages]
    yield None, [(name, _can_be_imported(name)) for name in sorted(snapshot.unimported)]
    for node in snapshot.nodes:
        cls = type(node.value)
        if node.kind is Kind.TREE and (read_options := layouts.options_reader(cls)) is not None:
            yield node.source, (node.source, read_options(node.value))  # the metadata of a wrapper only numbers them
        elif cls is MEMOISED and node.value.cache_info().currsize:
            yield node.source, (node.source, _memoised(node.value))
        elif cls is types.FunctionType and _may_read_the_command_line(node.value):
            yield None, list(sys.argv)


def _may_read_the_command_line(function: types.FunctionType) -> bool:
    """An installed package reads `sys` unguarded."""
    return not origins.is_trusted_function(function) and "argv" in bytecode.summarize(function.__code__).names


def _can_be_imported(name: str) -> bool:
    """As far as can be told without importing anything."""
    parent = name.rpartition(".")[0]
    if parent and parent not in sys.modules:
        return _can_be_imported(parent)
    with contextlib.suppress(ImportError, ValueError):  # its parent is no package, or it is relative
        return importlib.util.find_spec(name) is not None
    return False


def _memoised(function: Any) -> list[object]:
    """Its arguments and results so far. The calls that gave them were seen by no witness, and may have read a file."""
    held = [
        each for each in gc.get_referents(function) if each is not vars(function) and each is not function.__wrapped__
    ]
    flat = [item for each in held for item in ([*each, *each.values()] if type(each) is dict else [each])]
    its_own_types = ("object", "type", "_lru_list_elem")  # of its sentinel, its classes and its links
    return [each for each in flat if type(each).__name__ not in its_own_types]
