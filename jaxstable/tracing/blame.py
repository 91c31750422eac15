"""Whether an error may come from a tracer that we put in place of a value, so that another attempt could help."""

import types

from jaxstable import origins
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.values import MISSING
from jaxstable.compat import functions
from jaxstable.tracing.attempt import TraceError

# Given a tracer, each of these either does what it would for the value, or raises an error that says so.
_BLIND_BUILTINS = (abs, all, any, len, max, min, print, sorted, sum)
# These hold only data that JAX computes with, or lead to other nodes.
_RUN_NO_CODE = (
    Kind.INPUT, Kind.SCALAR, Kind.ARRAY, Kind.CELL, Kind.NAMESPACE, Kind.MODULE, Kind.METHOD, Kind.ALIAS, Kind.IDENTITY,
)  # fmt: skip


def is_users_own(raised: TraceError, snapshot: Snapshot) -> bool:
    """Whether eager Python would certainly raise this too, as it would a plain `KeyError`."""
    # Using a tracer as a number, or a number as an array, raises one of these.
    if isinstance(raised.error, TypeError | AttributeError):
        return False
    # NumPy raises an error of its own while it handles a tracer's.
    if raised.is_about_a_tracer or raised.is_from_jax or raised.error.__context__ is not None:
        return False
    # Otherwise only code that notices a tracer in silence can have gone another way.
    if snapshot.obstacle or snapshot.catches_errors or snapshot.tests_identity:
        return False
    return all(map(_is_blind_to_tracers, snapshot.nodes))


def _is_blind_to_tracers(node: Node) -> bool:
    """Whether this value is known to run no code that looks at the type or text of another. If not, we trace again."""
    value, kind = node.value, node.kind
    if kind is Kind.FUNCTION:
        return not origins.is_library_function(value) and _is_blind_code(value.__code__)
    if kind is Kind.KNOWN:
        return _is_blind_known(value)
    if kind is Kind.CONSTANT:
        return value is MISSING or _is_pythons(type(value))
    if kind in (Kind.OBJECT, Kind.FLAT):  # the methods of the user's own classes have their own nodes
        return _is_pythons(type(value)) or not origins.is_library_class(type(value))
    if kind is Kind.TREE:  # the walk does not follow the rule that rebuilds a registered node
        return _is_pythons(type(value))
    return kind in _RUN_NO_CODE


def _is_blind_code(code: types.CodeType) -> bool:
    summary = summarize(code)
    reads_types = summary.tests_types or "type" in summary.globals or "__class__" in summary.names
    return not (reads_types or summary.formats_text or summary.imports)


def _is_blind_known(value: object) -> bool:
    if isinstance(value, types.ModuleType) or functions.takes_arrays(value):
        return True
    if isinstance(value, type):
        return (_is_pythons(value) and value is not str) or not origins.is_library_class(value)
    return any(value is blind for blind in _BLIND_BUILTINS)


def _is_pythons(cls: type) -> bool:
    return cls.__module__ == "builtins" or cls is types.SimpleNamespace


def are_alike(first: Exception, second: Exception) -> bool:
    """Whether two attempts failed in the same way, at the same line."""
    if type(first) is not type(second) or str(first) != str(second):
        return False
    return origins.sites_of(first)[-1:] == origins.sites_of(second)[-1:]
