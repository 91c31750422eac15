"""Says why a call missed, as a difference from the nearest earlier call."""

import functools
import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax

from jaxstable import compat
from jaxstable.cache import fingerprint
from jaxstable.capture import arguments, flax_rules, objects, values
from jaxstable.capture.graph import Kind, Node, Snapshot
from jaxstable.capture.objects import ITEM

logger = logging.getLogger("jaxstable")
_MAX_LISTED = 5

_REMEDIES = {
    "shape": "Pad to a fixed shape, or to a few bucket sizes, to reuse the program.",
    "dtype": "Convert it to one dtype before the call.",
    "weak": "A Python scalar is weakly typed and a computed array is not. Start from jnp.asarray(value, dtype).",
    "sharding": "Place it the same way for every call with jax.device_put, or give in_shardings.",
    "value": "The trace depends on this value. If only JAX operations use it, make it a JAX array.",
    "structure": "Keep its type, keys and length the same from call to call.",
    "code": "Different code needs its own trace. Define classes once, outside the loop.",
    "contents": "Its contents could be read in Python. Pass it as an argument to have it traced.",
    "setting": "Keep this setting the same from call to call.",
}


class Fact(NamedTuple):
    label: str
    topic: str
    text: str
    detail: Any = None  # tells apart values that read the same


Facts = dict[Any, Fact]


def _array_fact(label: str, value: Any) -> Fact:
    aval = jax.typeof(value)
    text = f"{aval.dtype}[{','.join(map(str, aval.shape))}]" + " (weak type)" * bool(getattr(aval, "weak_type", False))
    kind = "Python scalar" if values.is_python_scalar(value) else ""
    return Fact(label, "array", text, (aval, kind))


def _fact(node: Node, inputs: Collection[Node]) -> Fact | None:
    value, kind = node.value, node.kind
    if kind in (Kind.CELL, Kind.NAMESPACE, Kind.METHOD) or (kind is Kind.TRUSTED and not node.whole):
        return None
    label, cls = node.label, type(value)
    if node in inputs:
        return _array_fact(label, value)
    if kind in (Kind.CONSTANT, Kind.SCALAR):
        return Fact(label, "value", f"{value!r:.80}", (cls, hash(repr(value))))
    if kind in (Kind.ARRAY, Kind.NUMPY, Kind.INPUT):
        is_small = not values.is_tracer(value) and value.size <= 8 and getattr(value, "is_fully_addressable", True)
        text = " ".join(str(value).split()) if is_small else f"{value.dtype}{list(value.shape)}"
        return Fact(label, "contents", text, fingerprint.digest(value) if kind is Kind.NUMPY else is_small or id(value))
    if kind is Kind.FUNCTION:
        code = value.__code__
        return Fact(label, "code", f"{code.co_qualname} (line {code.co_firstlineno})", code)
    if kind in (Kind.IDENTITY, Kind.TRUSTED):
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or getattr(value, "name", "")
        return Fact(label, "code", str(name or cls.__name__), (id(value), len(vars(value)) if node.whole else 0))
    if kind is Kind.ALIAS:
        is_silent = node.target.kind in (Kind.NAMESPACE, Kind.CELL)
        return None if is_silent else Fact(label, "structure", f"the same object as {node.target.label}")
    if kind is Kind.FLAT:
        text = repr(value)
        return Fact(label, "value", f"{text:.80}", hash(text))
    if kind is Kind.TREE:
        keys = [branch.step[1] for branch in arguments.branches(node)]
    else:
        keys = [key for how, key in node.children if how == ITEM] if node.whole else []
    named = [key for key in keys if type(key) is str]
    parts = f" with keys {named!r:.80}" if named else f" of length {len(keys)}" if keys else ""
    options = objects.OPTIONS[cls](value) if cls in objects.OPTIONS else None
    return Fact(label, "structure", f"{cls.__name__}{parts}", (id(cls), named, options))


def facts_of(snapshot: Snapshot, inputs: Collection[Node], options: dict[str, Any]) -> Facts:
    facts: Facts = {node.path: fact for node in snapshot.nodes if (fact := _fact(node, inputs))}
    facts.update(settings_facts())
    settings = {**flax_rules.flags(), **options} if snapshot.may_use_flax else options
    facts.update({name: Fact(name, "setting", f"{value!r:.200}") for name, value in settings.items()})
    return facts


def settings_facts() -> Facts:
    return _settings_facts(compat.trace_context(), compat.default_prng_impl.value)


@functools.lru_cache(16)
def _settings_facts(*_: Any) -> Facts:
    return {name: Fact(name, "setting", f"{value!r:.100}") for name, value in compat.context_settings().items()}


def placement_of(snapshot: Snapshot) -> Facts:
    arrays = [node for node in snapshot.of_kind(Kind.INPUT, Kind.ARRAY) if type(node.value) is not jax.Ref]
    facts: Facts = {node.path: Fact(node.label, "sharding", _sharding_text(node.value)) for node in arrays}
    return {**facts, **settings_facts()}


def _sharding_text(array: Any) -> str:
    if not getattr(array, "committed", False):
        return "uncommitted, with no sharding"
    sharding = array.sharding
    devices = sorted(device.id for device in sharding.device_set)
    return f"sharding {getattr(sharding, 'spec', 'whole')} on devices {devices}"


def _topic(old: Fact, new: Fact) -> str:
    if old.topic != "array" or new.topic != "array":
        return new.topic if old.topic == new.topic else "structure"
    before, after = old.detail[0], new.detail[0]
    for topic, attribute in (("shape", "shape"), ("dtype", "dtype"), ("weak", "weak_type"), ("sharding", "sharding")):
        if getattr(before, attribute, None) != getattr(after, attribute, None):
            return topic
    return "weak"


def _describe(old: Fact, new: Fact, topic: str) -> str:
    before, after = old.text, new.text
    if before == after and new.topic == old.topic == "array":
        if topic == "sharding":
            before, after = (
                f"sharding {f.detail[0].sharding.spec} on mesh {dict(f.detail[0].sharding.mesh.shape)}"
                for f in (old, new)
            )
        else:
            before, after = (fact.detail[1] or repr(fact.detail[0]) for fact in (old, new))
    return f"{new.label}: {before} -> {after}" if before != after else f"{new.label}: another {after}"


def difference(facts: Facts, earlier: Sequence[Facts]) -> str:
    def changed(old: Facts) -> list[Any]:
        return [key for key, fact in facts.items() if key in old and old[key][1:] != fact[1:]]

    nearest = min(earlier, key=lambda old: len(changed(old)) + len(facts.keys() ^ old.keys()))
    pairs = [(nearest[key], facts[key]) for key in changed(nearest)]
    if not pairs:
        return (
            "the cause is unknown. Its arguments, captured values and settings look like those of an earlier "
            "call; the call may be under another transformation, or reach a callback's own state."
        )
    topics = [_topic(old, new) for old, new in pairs]
    lines = [_describe(old, new, topic) for (old, new), topic in zip(pairs[:_MAX_LISTED], topics)]
    more = f", and {len(pairs) - _MAX_LISTED} more" * (len(pairs) > _MAX_LISTED)
    return "; ".join(lines) + f"{more}.\n" + " ".join(_REMEDIES[topic] for topic in list(dict.fromkeys(topics))[:2])


class Reason(NamedTuple):
    """The text is made only when someone asks for it."""

    name: str
    compiled: bool
    facts: Facts
    earlier: Sequence[Facts]
    obstacle: str | None = None
    was_evicted: bool = False

    def __str__(self) -> str:
        verb = "compiled" if self.compiled else "traced"
        lines = []
        if not self.earlier:
            lines += [f"{self.name} was {verb} for the first time."] * (self.compiled or not self.obstacle)
        elif self.compiled or not self.obstacle:
            reused = "" if self.compiled else ", and its program reused"
            lines.append(f"{self.name} was {verb} again{reused}: {difference(self.facts, self.earlier)}")
        if self.was_evicted:
            lines.append(
                "Some of its entries have been evicted; see JAXSTABLE_MAX_PER_FUNCTION and JAXSTABLE_MAX_TOTAL."
            )
        if self.obstacle:
            lines.append(
                f"{self.name} is traced on every call (rung 2), because {self.obstacle}.\n"
                "Read the values that it needs outside the function, and pass them in."
            )
        return "\n".join(lines)
