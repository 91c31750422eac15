"""Whether an error may come from a tracer that we put in place of a value, so that another attempt could help."""

import builtins
import types

from jaxstable import origins
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.compat import functions
from jaxstable.tracing.attempt import TraceError

# Given a tracer, each of these either does what it would for the value, or raises an error that says so.
_BLIND_BUILTINS = (abs, all, any, len, max, min, print, sorted, sum)


def is_users_own(raised: TraceError, snapshot: Snapshot) -> bool:
    """Whether eager Python would certainly raise this too, as it would a plain `KeyError`."""
    # Using a tracer as a number, or a number as an array, raises one of these.
    if isinstance(raised.error, TypeError | AttributeError):
        return False
    if raised.is_about_a_tracer or raised.is_from_jax:
        return False
    # Otherwise only code that notices a tracer in silence can have gone another way.
    if snapshot.obstacle or snapshot.catches_errors or snapshot.tests_identity:
        return False
    return all(map(_is_blind_to_tracers, snapshot.of_kind(Kind.FUNCTION, Kind.KNOWN)))


def _is_blind_to_tracers(node: Node) -> bool:
    """Whether this code is known never to ask what type a value has. Any other costs one more trace."""
    value = node.value
    if node.kind is Kind.FUNCTION:
        if origins.is_library_function(value):
            return False
        summary = summarize(value.__code__)
        return not (summary.tests_types or "type" in summary.globals or "__class__" in summary.dunders)
    if not callable(value) or functions.takes_arrays(value):
        return True
    if isinstance(value, type):
        # `str` turns a tracer into other text, and the functions of the user's own classes have their own nodes.
        is_pythons = origins.module_name_of(value) in (builtins.__name__, types.__name__) and value is not str
        return is_pythons or not origins.is_library_class(value)
    return any(value is blind for blind in _BLIND_BUILTINS)


def are_alike(first: Exception, second: Exception) -> bool:
    """Whether two attempts failed in the same way, at the same line."""
    if type(first) is not type(second) or str(first) != str(second):
        return False
    return origins.sites_of(first)[-1:] == origins.sites_of(second)[-1:]
