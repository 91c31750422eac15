"""Writes the straight-line body of a guard, and knows how to read each source in it.

The text holds only numbered names. The user's values reach it as globals. The user's attribute names and string keys
have placeholders, which are exchanged in the compiled code object, where they are read as quickly as if written out.
"""

import collections
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxstable.capture import objects, sources
from jaxstable.capture.sources import (
    ATTR,
    CLOSURE,
    COMPUTED,
    GLOBALS,
    ITEM,
    LITERAL,
    READ,
    RESULT,
    ROOT,
    SLOT,
    Source,
    Step,
)
from jaxstable.guards.plan import Identity

# Python's own attributes are spelled out, to keep a guard readable.
_SPELLED_OUT = {
    step.key: step.key
    for step in (sources.CONTENTS, GLOBALS, sources.DICT, sources.FUNC, sources.SELF, sources.DEFAULTS)
}


class Assignment(NamedTuple):
    """A line that names a value."""

    statement: str


class Test(NamedTuple):
    """A line that leaves the guard if `failed` is true."""

    failed: str
    found: str  # the value that failed, as a hint to which entry to try next
    failed_when_direct: str | None  # the same for the direct form, where None leaves the whole test to the program


class BodyWriter:
    """Each source is read once: in place if only one line needs it, and otherwise into a variable."""

    def __init__(self, known: Mapping[Source, Identity], needed: Iterable[Source]) -> None:
        self.lines: list[Assignment | Test] = []
        self.constants: dict[str, object] = {}
        self.users_names: dict[str, str] = {}  # by the placeholder that stands for each in the text
        self._constant_names: dict[int, str] = {}
        self._placeholders: dict[str, str] = {}
        self._known = dict(known)
        self._variables: dict[Source, str] = {}
        self._dicts: dict[tuple[Source, str], str] = {}  # by parent and kind of step, the dict to read parts from
        self._readers = _count_readers(needed)

    def constant(self, value: object) -> str:
        if value is None or value is True or value is False:
            return repr(value)
        if id(value) not in self._constant_names:
            name = self._constant_names[id(value)] = f"c{len(self.constants)}"
            self.constants[name] = value
        return self._constant_names[id(value)]

    def identity(self, expected: Identity) -> str:
        name = self.constant(expected.holder)
        return f"{name}()" if expected.is_weak else name

    def fail_if(self, failed: str, found: str = "None") -> None:
        self.lines.append(Test(failed, found, failed))

    def assign(self, expression: str) -> str:
        variable = f"v{len(self.lines)}"
        self.lines.append(Assignment(f"{variable} = {expression}"))
        return variable

    def needs_any(self, parent: Source, steps: Sequence[Step]) -> bool:
        return any(parent.then(step) in self._readers for step in steps)

    def unpack(self, parent: Source, steps: Sequence[Step], iterable: str) -> None:
        """Read the parts at these steps in one go, which also checks how many there are."""
        targets = []
        for position, step in enumerate(steps):
            source = parent.then(step)
            if source in self._readers:
                self._variables[source] = f"v{len(self.lines)}_{position}"
            targets.append(self._variables.get(source, "_"))
        if any(target != "_" for target in targets):
            self.lines.append(Assignment(f"{', '.join(targets)}, = {iterable}"))

    def flatten(self, parent: Source, call: str) -> str:
        """Read the metadata of a pytree node from a call of its rule. Returns the variable that holds its children."""
        children, metadata = f"v{len(self.lines)}_children", f"v{len(self.lines)}_metadata"
        self._variables[parent.then(sources.METADATA)] = metadata
        self.lines.append(Assignment(f"{children}, {metadata} = {call}"))
        return children

    def read(self, source: Source) -> str:
        """An expression for a test that evaluates it once when it passes."""
        return self.variable(source) if self._readers[source] > 1 else self.read_last(source)

    def read_last(self, source: Source) -> str:
        """The same, where no later line will read the source."""
        return self.variable(source) if source in self._variables or source in self._known else self._access(source)

    def variable(self, source: Source) -> str:
        """An expression that costs next to nothing, and cannot raise."""
        if source not in self._variables and source not in self._known:
            expression = self._access(source)
            self._variables[source] = expression if expression.isidentifier() else self.assign(expression)
        return self.identity(self._known[source]) if source in self._known else self._variables[source]

    def known_object(self, source: Source) -> Identity | None:
        return self._known.get(source)

    def settle(self, source: Source, expected: Identity) -> None:
        """Note that the lines so far have shown which object is at this source."""
        self._known[source] = expected

    def place(self, source: Source, expression: str) -> None:
        """Read this source with an expression that cannot raise, and not from its parent."""
        self._variables[source] = expression

    def read_parts_from(self, parent: Source, how: str, dictionary: str) -> None:
        self._dicts[parent, how] = dictionary

    def _access(self, source: Source) -> str:
        how, key = step = source.step
        if how == ROOT:
            return key
        if how == RESULT:
            return f"{self.constant(key)}()"
        if how == LITERAL:
            return self.constant(key[0])
        if how == COMPUTED:
            return f"{self.constant(key[0])}({', '.join(map(self.variable, key[1:]))})"
        parent = source.parent
        if (parent, how) in self._dicts:
            return f"{self._dicts[parent, how]}[{self.key(key)}]"
        function = self._known.get(parent)
        if function and type(function.holder) is types.FunctionType and (how == CLOSURE or step == GLOBALS):
            return self.constant(objects.read(function.holder, step))  # a function cannot be given others
        owner = self.read(parent)
        if how == CLOSURE:
            return f"{owner}.__closure__[{key:d}]"
        if how == READ:
            return f"{self.constant(key)}({owner})"
        if how == ITEM:
            return f"{owner}[{self.key(key)}]"
        assert how in (ATTR, SLOT), f"{source} is read only by the check of its parent"
        return f"{owner}.{_SPELLED_OUT.get(key) or self._placeholder(key)}"

    def key(self, key: object) -> str:
        return f"'{self._placeholder(key)}'" if type(key) is str else self.constant(key)

    def _placeholder(self, name: str) -> str:
        placeholder = self._placeholders.setdefault(name, f"name{len(self._placeholders)}")
        self.users_names[placeholder] = name
        return placeholder


def _count_readers(needed: Iterable[Source]) -> collections.Counter[Source]:
    """For each source, how many lines and how many of its parts read it."""
    readers: collections.Counter[Source] = collections.Counter()
    for source in needed:
        readers[source] += 1
        while readers[source] == 1 and not source.is_start:
            source = source.parent
            readers[source] += 1
    return readers
