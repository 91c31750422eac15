"""Says why a call missed, as the difference between the facts of its plan and those of the nearest earlier one."""

import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from jaxstable.capture import values
from jaxstable.compat.classes import Aval


class Topic(enum.Enum):
    """What a fact is about. The value is the remedy for a change in it."""

    SHAPE = "Pad to a fixed shape, or to a few bucket sizes, to reuse the program."
    DTYPE = "Convert it to one dtype before the call."
    WEAK_TYPE = "A Python scalar is weakly typed and a computed array is not. Start from jnp.asarray(value, dtype)."
    SHARDING = "Place it the same way for every call with jax.device_put, or give in_shardings."
    VALUE = "The trace depends on this value. If only JAX operations use it, make it a JAX array."
    CHOICE = "Each value of it needs a trace of its own, so let it take only a few."
    STRUCTURE = "Keep its type, keys and length the same from call to call."
    CODE = "Different code needs its own trace. Define classes once, outside the loop."
    CONTENTS = "Its contents could be read in Python. Pass it as an argument to have it traced."
    SETTING = "Keep this setting the same from call to call."


class Expectation(NamedTuple):
    """What is expected of one value. Two are equal if the same values meet both."""

    topic: Topic
    text: str
    detail: object = None  # tells apart values that read the same


class ExpectedType(NamedTuple):
    """What is expected of an input of the program. Its topic depends on which part of the type has changed."""

    aval: Aval
    is_python_scalar: bool = False

    @property
    def text(self) -> str:
        if not hasattr(self.aval, "dtype"):  # such as a token
            return self.aval.str_short()
        text = values.type_text(self.aval.dtype, self.aval.shape)
        return f"{text} (weak type)" if getattr(self.aval, "weak_type", False) else text


class Fact(NamedTuple):
    """An expectation, with the user's name for the value."""

    label: str
    expected: Expectation | ExpectedType
    seen: Expectation | None = None  # the value of a captured number that has become an input


# By source, or by name for a setting.
Facts: TypeAlias = dict[Hashable, Fact]


_MAX_LISTED = 5
_MAX_REMEDIES = 2
_TYPE_TOPICS = {"shape": Topic.SHAPE, "dtype": Topic.DTYPE, "weak_type": Topic.WEAK_TYPE, "sharding": Topic.SHARDING}
_UNKNOWN = (
    "the cause is unknown. Its arguments, captured values and settings look like those of an earlier "
    "call; the call may be under another transformation, or reach a callback's own state."
)


def hash_of(facts: Facts) -> int:
    """Equal for calls of which the same is expected."""
    return hash(repr([fact.expected for fact in facts.values()]))


def changes(old: Facts, new: Facts) -> list[tuple[Fact, Fact]]:
    return list(changes_by_key(old, new).values())


def changes_by_key(old: Facts, new: Facts) -> dict[Hashable, tuple[Fact, Fact]]:
    pairs = ((key, *_comparable(old[key], fact)) for key, fact in new.items() if key in old)
    return {key: (before, after) for key, before, after in pairs if _differ(before.expected, after.expected)}


def difference(facts: Facts, earlier: Sequence[Facts]) -> str:
    """What changed, and the remedy. Of the earlier calls that are equally near, the first counts."""
    nearest = min(earlier, key=lambda old: len(changes(old, facts)) + len(facts.keys() ^ old.keys()))
    changed = changes(nearest, facts)
    if not changed:
        return _UNKNOWN
    listed = "; ".join(str(describe(old, new)) for old, new in changed[:_MAX_LISTED])
    if len(changed) > _MAX_LISTED:
        listed += f", and {len(changed) - _MAX_LISTED} more"
    topics = list(dict.fromkeys(_topic(old.expected, new.expected) for old, new in changed))
    return f"{listed}.\n" + " ".join(topic.value for topic in topics[:_MAX_REMEDIES])


def _differ(old: Expectation | ExpectedType, new: Expectation | ExpectedType) -> bool:
    if isinstance(old, Expectation) and isinstance(new, Expectation) and old.topic is new.topic is Topic.CODE:
        return old.detail != new.detail  # the text has a line number, which may have moved
    return old != new


def _comparable(old: Fact, new: Fact) -> tuple[Fact, Fact]:
    """Whether a number is an input is our doing. The user can only have changed its value."""
    if (old.seen is None) == (new.seen is None):
        return old, new
    return Fact(old.label, old.seen or old.expected), Fact(new.label, new.seen or new.expected)


def _topic(old: Expectation | ExpectedType, new: Expectation | ExpectedType) -> Topic:
    if isinstance(old, ExpectedType) and isinstance(new, ExpectedType):
        for attribute, topic in _TYPE_TOPICS.items():
            if getattr(old.aval, attribute, None) != getattr(new.aval, attribute, None):
                return topic
        return Topic.WEAK_TYPE  # one is a Python scalar
    if isinstance(old, Expectation) and isinstance(new, Expectation) and old.topic is new.topic:
        is_class_made_again = new.topic is Topic.STRUCTURE and old.text == new.text and isinstance(new.detail, int)
        return Topic.CODE if is_class_made_again else new.topic
    return Topic.STRUCTURE


class Difference(NamedTuple):
    """How one value has changed, in words."""

    label: str
    change: str

    def __str__(self) -> str:
        return f"{self.label}: {self.change}"


def describe(old: Fact, new: Fact) -> Difference:
    before, after = old.expected.text, new.expected.text
    if before == after and isinstance(old.expected, ExpectedType) and isinstance(new.expected, ExpectedType):
        topic = _topic(old.expected, new.expected)
        before, after = _finer_text(old.expected, topic), _finer_text(new.expected, topic)
    return Difference(new.label, f"{before} -> {after}" if before != after else f"another {after}")


def _finer_text(expected: ExpectedType, topic: Topic) -> str:
    """For types that have the same dtype and shape."""
    if topic is Topic.SHARDING:
        sharding = expected.aval.sharding
        return f"sharding {sharding.spec} on mesh {dict(sharding.mesh.shape)}"
    return "Python scalar" if expected.is_python_scalar else repr(expected.aval)
