"""JAXSTABLE_VERIFY: what a new trace must repeat."""

from collections.abc import Hashable

from jaxstable import origins
from jaxstable.cache import operands
from jaxstable.cache.entry import Expected
from jaxstable.capture.snapshot import Node
from jaxstable.programs import fingerprint
from jaxstable.tracing.call import TracedCall


def expected_of(traced: TracedCall) -> Expected:
    inputs = frozenset(node.source for node in (*traced.recording.inputs, *traced.recording.numbers))
    return Expected(inputs, traced.request.top_level, _summary(traced))


def _summary(traced: TracedCall) -> Hashable:
    """All that a trace decided, for JAXSTABLE_VERIFY to compare."""
    found, results = traced.fingerprint, traced.recording.results
    stored = [fingerprint.digest(each) for each in operands.suppliers_of(traced) if not isinstance(each, Node)]
    return found.key, *found.literal_values(), *stored, *results.constants, results.out_tree


def for_disk(expected: Expected) -> Expected:
    return expected._replace(summary=_lasting(expected.summary))


def _lasting(summary: Hashable) -> str:
    from jaxstable.cache.disk import encoding, folder

    return folder.digest(encoding.Encoder().text(summary))


def require_repeated(expected: Expected, traced: TracedCall, title: str) -> None:
    is_from_disk, summary = isinstance(expected.summary, str), _summary(traced)
    if (_lasting(summary) if is_from_disk else summary) != expected.summary:
        remedy = " This entry is from the disk cache, so delete that folder too." if is_from_disk else ""
        raise AssertionError(
            f"JAXSTABLE_VERIFY: at {origins.user_site()}, a fresh trace of {title} differs from the cached program. "
            "If the function reads no clock, file, environment variable or global random state, this is a bug in "
            f"jaxstable. Otherwise pass what it reads as an argument.{remedy}"
        )
