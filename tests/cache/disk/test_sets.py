"""Which uses of a set let its order show."""

import pytest

from jaxstable.cache.disk import sets
from jaxstable.capture import usage, walk
from jaxstable.capture.calls import Call

BLIND = [
    "return k in S",
    "return k not in {'a', 'b', 'c'}",
    "return k in {k, 'b'}",
    "return sorted(S)",
    "return len(set(d))",
    "return set(d) == S",
    "return sorted(set(d) - S)",
    "return sorted(d.keys() & S)",
    "return sorted({each for each in d})",
    "return [each for each in d if each in S]",
    "return isinstance(d, (list, set))",
    "return config.names.issubset(d)",
    "seen = set()\n    seen.add(k)\n    return k in seen",
    "return list({k})",
    "return list(NUMBERS)",
]
SHOWN = [
    "return list(S)",
    "return [each for each in S]",
    "return [each for each in {'a', 'b', 'c'}]",
    "for each in {'a', 'b'}: return each",
    "return list(set(d))",
    "return list({each for each in d})",
    "return list(d.keys() - {'a'})",
    "return list(S - {'a'})",
    "return S.copy().pop()",
    "return max(S, key=len)",
    "return sorted(S, key=len)",
    "return list(config.names)",
    "return list(NESTED[0])",
    "return list(map(set, [d]))",
    "other = S\n    return list(other)",
    "return first(S)",
]
GLOBALS = """
import types
S, NUMBERS, NESTED = {"a", "b"}, {1, 2}, (frozenset("ab"),)
config = types.SimpleNamespace(names=frozenset("ab"))
def first(items): return next(iter(items))
"""


@pytest.mark.parametrize("body", BLIND + SHOWN)
def test_order_shows(body):
    namespace = {"__name__": "job"}
    exec(f"{GLOBALS}def f(d, k):\n    {body}", namespace)
    snapshot = walk.snapshot_of_call(Call(namespace["f"], ({}, "a"), {}), usage.CALLED, "f", ["d", "k"], (), 1000)
    assert (sets.whose_order_may_show(snapshot) is not None) == (body in SHOWN)
