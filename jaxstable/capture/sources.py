"""Access paths, such as `fun.__closure__[0].cell_contents.config.depth`, as data."""

from collections.abc import Callable
from typing import Any, NamedTuple

# How a step leads from an object to one of its parts.
ATTR = "attribute"  # getattr(parent, key). Among an object's contents, an entry of its __dict__
SLOT = "slot"  # the same, for a name in __slots__
MEMBER = "member"  # vars(parent)[key] of a class, which runs no descriptor
ITEM = "item"  # parent[key], or the position in a set
ENTRY = "entry"  # the value at this position in a mapping, whose key would mean nothing in another process
CLOSURE = "closure"  # parent.__closure__[key]
READ = "read"  # key(parent), where key is a function with an importable name
BRANCH = "branch"  # the child at this position in a pytree node, or with the key None its metadata
# How a source starts.
ROOT = "root"  # a part of the call: fun, args or kwargs
KNOWN = "known"  # an object that is the same for every call, such as a class. The key is its name and a serial number
RESULT = "result"  # key(), which reads a library's thread-local state
COMPUTED = "computed"  # arithmetic on numbers. The key is the operator, and a source for each operand
LITERAL = "literal"  # a number in such arithmetic. The key is the number and its `repr`, as 1 equals 1.0


class Step(NamedTuple):
    """One link of an access path."""

    how: str
    key: Any


CONTENTS = Step(SLOT, "cell_contents")
GLOBALS = Step(ATTR, "__globals__")
DICT = Step(ATTR, "__dict__")
FUNC = Step(ATTR, "__func__")
SELF = Step(ATTR, "__self__")
DEFAULTS = Step(ATTR, "__defaults__")
KEYWORD_DEFAULTS = Step(ATTR, "__kwdefaults__")
WRAPPED = Step(ATTR, "__wrapped__")
PARTIAL_FUNC = Step(SLOT, "func")
PARTIAL_ARGS = Step(SLOT, "args")
PARTIAL_KEYWORDS = Step(SLOT, "keywords")
KEYS = Step(READ, tuple)
METADATA = Step(BRANCH, None)
ALL_ITEMS = Step(ITEM, ...)  # the buffer of a NumPy array, whichever item an `append` adds, or any item


class Source(tuple[Step, ...]):
    """Where a call finds one value: a starting point, and the steps from there.

    A source holds no address and no object of the user's, so the same place has an equal source in every call and in
    every process.
    """

    __slots__ = ()

    @property
    def step(self) -> Step:
        return self[-1]

    @property
    def is_start(self) -> bool:
        return len(self) == 1

    @property
    def parent(self) -> "Source":
        return Source(self[:-1])

    def then(self, step: Step) -> "Source":
        return Source((*self, step))

    def __repr__(self) -> str:
        text = ""
        for step in self:
            text = _spell(step, text)
        return text


def start(how: str, key: str | tuple | Callable[[], object]) -> Source:
    return Source([Step(how, key)])


FUN = start(ROOT, "fun")
ARGS = start(ROOT, "args")
KWARGS = start(ROOT, "kwargs")


def step_to_entry(key: object, position: int) -> Step:
    """The step by which a source reaches one value of a mapping."""
    return Step(ITEM, key) if type(key) in (str, int) else Step(ENTRY, position)


def _spell(step: Step, parent: str) -> str:
    """As Python, for people. Guards are not made from this text."""
    how, key = step
    if how == ROOT:
        return key
    if how == KNOWN:
        name, serial = key
        return f"<{name} #{serial}>" if serial else f"<{name}>"
    if how == COMPUTED:
        return f"{key[0].__name__}({', '.join(map(repr, key[1:]))})"
    if how == LITERAL:
        return key[1]
    if how in (READ, RESULT):
        return f"{key.__name__}({parent})"
    if how in (ATTR, SLOT):
        return f"{parent}.{key}"
    if step == METADATA:
        return f"metadata({parent})"
    containers = {
        ITEM: parent,
        MEMBER: f"vars({parent})",
        ENTRY: f"values({parent})",
        CLOSURE: f"{parent}.__closure__",
        BRANCH: f"children({parent})",
    }
    return f"{containers[how]}[{key!r}]"
