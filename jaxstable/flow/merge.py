"""Merges what several paths returned and wrote into one Python structure with slots for the differences."""

import dataclasses
import enum
import types
from collections.abc import Callable, Collection, Iterable, Iterator, MappingView, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import compat, origins
from jaxstable.capture import flax_rules, objects, values
from jaxstable.capture.journal import Record, changed_steps
from jaxstable.capture.objects import Parts, Step
from jaxstable.capture.values import MISSING
from jaxstable.flow import failures, session
from jaxstable.flow.session import Refusal, Restart, Site

TRACE_STATE = type(compat.get_opaque_trace_state())
_MAX_DEPTH = 100
_HIDDEN = (Iterator, MappingView, bytearray, BaseExceptionGroup)


class Made:
    """An object that a path created, as it was when the path ended. Anything else stands for itself."""

    __slots__ = ("original", "parts")

    def __init__(self, original: Any) -> None:
        self.original = original
        self.parts: Parts = {}


def _is_structure(value: Any) -> bool:
    cls = type(value)
    if cls in (tuple, list, dict) or (issubclass(cls, BaseException) and not issubclass(cls, BaseExceptionGroup)):
        return True
    return not (
        values.is_constant(value)
        or values.is_array(value)
        or values.is_inert(value)
        or cls is TRACE_STATE
        or issubclass(cls, type | types.ModuleType | enum.Enum | BaseException)
        or not objects.can_copy(value)
        or (callable(value) and origins.is_library_export(value))
    )


def _contents(value: Any) -> Parts:
    if not issubclass(type(value), BaseException):
        return objects.contents(value)
    return {(objects.ATTR, name): part for name, part in {"args": value.args, **vars(value)}.items()}


def _is_mutable(value: Any) -> bool:
    return not issubclass(type(value), BaseException) and objects.is_mutable(value)


def _make(model: Any, parts: Parts) -> Any:
    if not issubclass(type(model), BaseException):
        return objects.maker(model)(parts)
    attributes = {name: part for (_, name), part in parts.items()}
    error = failures.new_exception(type(model), attributes.pop("args"), attributes)
    error.__cause__, error.__context__ = model.__cause__, model.__context__
    error.__suppress_context__ = model.__suppress_context__
    return error.with_traceback(model.__traceback__)


class Sketcher:
    def __init__(self, known: Collection[int]) -> None:
        self._known = known
        self._made: dict[int, Made] = {}
        self.tracers: dict[int, Any] = {}
        self.hidden: str | None = None  # the type of a new object that may hold tracers, or change, unseen

    def sketch(self, value: Any, depth: int = 0) -> Any:
        if values.is_tracer(value):
            self.tracers[id(value)] = value
        if id(value) in self._known:
            return value
        if not _is_structure(value):
            if issubclass(type(value), _HIDDEN) and not values.is_inert(value):
                self.hidden = type(value).__name__
            return value
        if depth > _MAX_DEPTH:
            raise Refusal(f"{origins.user_site()}: a branch builds an object nested more than {_MAX_DEPTH} deep.")
        if id(value) not in self._made:
            made = self._made[id(value)] = Made(value)
            made.parts = self.parts(_contents(value), depth + 1)
        return self._made[id(value)]

    def parts(self, parts: Parts, depth: int = 0) -> Parts:
        return {step: self.sketch(part, depth) for step, part in parts.items()}


class Outcome(NamedTuple):
    """One way in which a region ended."""

    kind: str
    value: Any
    writes: dict[int, tuple[Record, Parts]]  # the new contents of objects that existed before, by id
    hidden: str | None = None  # see `Sketcher`


class Mismatch(Exception):
    pass


class Slot(NamedTuple):
    position: int
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    is_number: bool
    sources: Sequence[Any]  # one for each outcome


class Same(NamedTuple):
    value: Any


@dataclasses.dataclass(eq=False)
class Build:
    model: Any
    parts: dict[Step, Any]
    replaces: list[Any]  # objects that existed before, and that the merged object stands in for
    site: Site


class StandIn(NamedTuple):
    """A merged object is right only for as long as neither it nor an object that it replaces is changed."""

    site: Site
    replaces: list[Any]
    watched: list[tuple[Any, Parts]]

    def check(self) -> None:
        if any(changed_steps(before, _state(value)) for value, before in self.watched):
            self.give_up()

    def give_up(self) -> None:
        plan = session.current().plan
        if self.site in plan.keeps_objects:
            raise Refusal(
                f"{self.site.where}: which object a variable holds depends on a traced condition, and that "
                "object is changed in place later. Build a new object instead of changing it."
            )
        plan.keeps_objects.add(self.site)
        raise Restart


def _is_buffer(value: Any) -> bool:
    return type(value) is np.ndarray and value.ndim > 0 and value.flags.writeable


def _state(value: Any) -> Parts:
    if values.is_array(value):
        return {}
    return {(objects.ITEM, ...): value.copy()} if type(value) is np.ndarray else objects.contents(value)


def _watch(site: Site, merged: Any, replaces: Sequence[Any]) -> None:
    current = session.current()
    # An object that is replaced may itself stand in for others.
    earlier = [
        other for each in replaces if id(each) in current.stand_ins for other in current.stand_ins[id(each)].replaces
    ]
    distinct = list({id(each): each for each in (*replaces, *earlier)}.values())
    watched = [(each, _state(each)) for each in (merged, *distinct)]
    current.stand_ins[id(merged)] = stand_in = StandIn(site, distinct, watched)
    if current.path is not None:
        current.path.stand_ins.append(stand_in)


def describe(value: Any) -> str:
    value = value.original if type(value) is Made else value
    if value is MISSING:
        return "not defined"
    if values.is_array(value) or values.is_numeric_numpy(value):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    if values.is_constant(value) and type(value) is not tuple:
        return f"{value!r:.60}"
    if type(value) is dict:
        return f"a dict with keys {list(value)!r:.80}"
    if type(value) in (list, tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return getattr(value, "__name__", None) or f"a {type(value).__name__}"


def _fits(number: Any, dtype: Any) -> bool:
    """Whether a Python number, or a weakly typed tracer, keeps its value as `dtype`."""
    is_bool = jnp.result_type(type(number) if values.is_python_scalar(number) else number) == np.bool_
    if is_bool or dtype == np.bool_:
        return is_bool and dtype == np.bool_
    if not values.is_python_scalar(number):
        return jnp.promote_types(number.dtype, dtype) == dtype and dtype.itemsize >= min(4, number.dtype.itemsize)
    if jnp.issubdtype(dtype, jnp.integer):
        return isinstance(number, int) and jnp.iinfo(dtype).min <= number <= jnp.iinfo(dtype).max
    if isinstance(number, complex):
        return jnp.issubdtype(dtype, jnp.complexfloating)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return False
    with np.errstate(all="ignore"):
        rounded = np.asarray(float(number), dtype).item()
    is_near = dtype.itemsize >= 4 and isinstance(number, float) and abs(rounded - number) <= 1e-6 * abs(number)
    return rounded == number or number != number or is_near


def _common_type(items: Sequence[Any]) -> tuple[tuple[int, ...], Any, bool] | None:
    shapes = {np.shape(item) for item in items}
    numbers = [i for i in items if values.is_python_scalar(i) or getattr(i, "weak_type", False)]
    dtypes = {jax.typeof(item).dtype for item in items if not any(item is number for number in numbers)}
    if len(shapes) > 1 or len(dtypes) > 1:
        return None
    if dtypes:
        dtype = dtypes.pop()
    else:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*(type(n)(0) if values.is_python_scalar(n) else n for n in numbers))
    is_weak = len(numbers) == len(items) and dtype != np.bool_
    return (shapes.pop(), dtype, is_weak) if all(_fits(number, dtype) for number in numbers) else None


class Merge:
    """The common structure of some outcomes. Raises `Mismatch` if they have none."""

    def __init__(
        self,
        site: Site,
        outcomes: Sequence[Outcome],
        is_local: Callable[[Any], bool],
        owned: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self.site, self.outcomes, self.kind = site, outcomes, outcomes[0].kind
        self._is_local, self._owned, self._plan = is_local, owned, session.current().plan
        self.slots: list[Slot] = []
        self._kept: list[tuple[Any, Parts]] = []  # new objects that are used as they are, and their contents
        self._builds: dict[tuple[int, ...], Any] = {}
        self._partners: list[dict[int, tuple[int, ...]]] = [{} for _ in outcomes]
        if any(outcome.kind != self.kind for outcome in outcomes):
            raise Mismatch("one path leaves the block and another does not")
        self.value = self._merge([outcome.value for outcome in outcomes], "the result", True)
        self.writes: list[tuple[Record, dict[Step, Any]]] = []
        self.varying_writes: list[Any] = []
        records = {key: record for outcome in outcomes for key, (record, _) in outcome.writes.items()}
        for key, record in records.items():
            before = record.read()
            contents = [outcome.writes[key][1] if key in outcome.writes else before for outcome in outcomes]
            count = len(self.slots)
            if type(record.target) is np.ndarray:
                if any(changed_steps(contents[0], other) for other in contents):
                    raise Mismatch(f"the NumPy array `{record.node.label}` is written on one path only")
                self.writes.append((record, {step: Same(array) for step, array in contents[0].items()}))
                continue
            self.writes.append(
                (record, self._parts(contents, record.node.label, _may_hold_numbers(record), record.target))
            )
            if len(outcomes) > 1 and len(self.slots) > count:
                self.varying_writes.append(record.target)

    def _parts(self, contents: Sequence[Parts], label: str, numbers: bool, holder: Any) -> dict[Step, Any]:
        first = contents[0]
        is_ordered = not flax_rules.is_nnx_node(holder) and type(holder) is not types.SimpleNamespace
        for other in contents[1:]:
            items = ([step for step in parts if step[0] == objects.ITEM] for parts in (first, other))
            if first.keys() != other.keys() or (is_ordered and next(items) != next(items)):
                raise Mismatch(f"{_quoted(label)} {_contrast(first, other, holder)}")
        is_set = isinstance(holder, set | frozenset)
        return {
            step: self._merge([parts[step] for parts in contents], label + _suffix(step), numbers and not is_set)
            for step in first
        }

    def _merge(self, items: Sequence[Any], label: str, numbers: bool) -> Any:
        first = items[0]
        if type(first) is not Made and not self._is_local(first):
            is_constant = values.is_constant(first)
            if all(item is first or (is_constant and not values.differs(item, first)) for item in items):
                return Same(first)
        if all(type(item) is TRACE_STATE for item in items):
            return Same(first)
        if all(map(values.is_jax_value, items)):
            return self._slot(items, label, numbers)
        originals = [item.original if type(item) is Made else item for item in items]
        if all(map(_is_structure, originals)) and all(_is_same_sort(originals[0], other) for other in originals):
            return self._build(items, originals, label, numbers)
        raise _differ(items, label)

    def _slot(self, items: Sequence[Any], label: str, numbers: bool) -> Slot:
        on_host = [item for item in items if not values.is_array(item)]
        if on_host and (not numbers or self.site in self._plan.keeps_numbers):
            raise _differ(items, label)
        if self.site in self._plan.keeps_objects and any(map(_is_buffer, on_host)):
            raise Mismatch(f"{_quoted(label)} is a different NumPy array on each path, and is changed in place")
        has_refs = any(
            values.is_array(item) and not isinstance(jax.typeof(item), jax.core.ShapedArray) for item in items
        )
        common = None if has_refs else _common_type(items)
        if common is None:
            raise _differ(items, label)
        known = session.current().python_numbers
        is_number = any(values.is_python_scalar(item) or id(item) in known for item in items)
        self.slots.append(Slot(len(self.slots), *common, is_number or bool(on_host), items))
        return self.slots[-1]

    def _build(self, items: Sequence[Any], originals: list[Any], label: str, numbers: bool) -> Any:
        key, model = tuple(map(id, items)), originals[0]
        if key in self._builds:
            return self._builds[key]
        build = Build(model, {}, [], self.site)
        if _is_mutable(model):
            self._check_identities(items, key, build, label)
        self._builds[key] = build
        contents = [item.parts if type(item) is Made else _contents(item) for item in items]
        is_data = type(model) in (tuple, list, dict, types.CellType, types.SimpleNamespace, types.FunctionType)
        is_data = is_data or not origins.is_library_class(type(model)) or flax_rules.is_variable(model)
        build.parts = self._parts(contents, label, numbers and is_data and not flax_rules.is_linen_module(model), model)
        if not build.replaces and all(original is model for original in originals):
            now = _contents(model)
            if list(now) == list(build.parts) and all(
                type(p) is Same and p.value is now[s] for s, p in build.parts.items()
            ):
                self._builds[key] = Same(model)
                self._kept += [(model, now)] * _is_mutable(model)
        return self._builds[key]

    def _check_identities(self, items: Sequence[Any], key: tuple[int, ...], build: Build, label: str) -> None:
        stand_ins = session.current().stand_ins
        for item, partners, outcome in zip(items, self._partners, self.outcomes):
            if type(item) is Made:
                if partners.setdefault(id(item), key) != key:
                    raise Mismatch(f"{_quoted(label)} is shared with another variable on one path only")
                if (earlier := stand_ins.get(id(item.original))) is not None and earlier.replaces:
                    build.replaces, build.site = build.replaces + earlier.replaces, earlier.site
            elif id(item) in outcome.writes or (self.site in self._plan.keeps_objects and not self._owned(item)):
                raise Mismatch(f"{_quoted(label)} is a different object on each path, and is changed in place")
            elif not self._owned(item):
                build.replaces.append(item)

    def realize(self, filled: Sequence[Any]) -> Any:
        """Make the writes, with these values in the slots, and return the result."""
        current, made = session.current(), {}  # type: ignore[var-annotated]
        for kept, contents in self._kept:  # a path that was given this one before may have changed it
            if changed_steps(contents, objects.contents(kept)):
                objects.overwrite(kept, contents)
        for slot in self.slots:
            if slot.is_number:
                current.python_numbers[id(filled[slot.position])] = filled[slot.position]
                if not all(map(values.is_array, slot.sources)):
                    current.number_sites.setdefault(self.site, False)
            earlier = [current.stand_ins[id(each)] for each in slot.sources if id(each) in current.stand_ins]
            arrays = [*filter(_is_buffer, slot.sources), *(array for each in earlier for array in each.replaces)]
            if arrays:
                _watch(earlier[0].site if earlier else self.site, filled[slot.position], arrays)

        def build(plan: Any) -> Any:
            if type(plan) is not Build:
                return plan.value if type(plan) is Same else filled[plan.position]
            if plan in made:
                return made[plan]
            if not _is_mutable(plan.model):
                return made.setdefault(plan, _make(plan.model, build_all(plan.parts)))
            value = made[plan] = objects.empty_like(type(plan.model))
            objects.overwrite(value, build_all(plan.parts))
            if plan.replaces:
                _watch(plan.site, value, plan.replaces)
            return value

        def build_all(parts: dict[Step, Any]) -> Parts:
            return {step: build(part) for step, part in parts.items()}

        for record, parts in self.writes:
            record.write(build_all(parts))
        return build(self.value)

    def signature(self) -> Any:
        """Equal for two merges whose slots mean the same."""
        numbered: dict[Build, int] = {}

        def of(plan: Any) -> Any:
            if type(plan) is Same:
                return repr(plan.value) if values.is_constant(plan.value) else id(plan.value)
            if type(plan) is Slot:
                return plan[:4]
            if plan in numbered:
                return numbered[plan]
            numbered[plan] = len(numbered)
            return type(plan.model), of_all(plan.parts)

        def of_all(parts: dict[Step, Any]) -> Any:
            return tuple((step, of(part)) for step, part in parts.items())

        return of(self.value), tuple((id(record.target), of_all(parts)) for record, parts in self.writes)


def _is_same_sort(a: Any, b: Any) -> bool:
    cls = type(a)
    if cls is not type(b):
        return False
    if issubclass(cls, BaseException):
        return failures.sites_of(a) == failures.sites_of(b)
    if cls is types.FunctionType:
        return a.__code__ is b.__code__ and a.__globals__ is b.__globals__
    return cls not in objects.OPTIONS or objects.OPTIONS[cls](a) == objects.OPTIONS[cls](b)


def _may_hold_numbers(record: Record) -> bool:
    """Linen's counters name submodules and derive random keys, so they must stay Python's."""
    node: Any = record.node
    while node is not None:
        if flax_rules.is_scope(node.value) or flax_rules.is_linen_module(node.value):
            return False
        node = node.parent
    return True


def _quoted(label: str) -> str:
    return label if label.startswith("the result") else f"`{label}`"


def _suffix(step: Step) -> str:
    how, key = step
    if how == objects.ITEM:
        return f"[{key!r:.40}]"
    return f".{key}" if type(key) is str and step != objects.CONTENTS else ""


def _contrast(first: Parts, other: Parts, holder: Any) -> str:
    if type(holder) is types.CellType:
        one, two = (describe(parts.get(objects.CONTENTS, MISSING)) for parts in (first, other))
    elif isinstance(holder, list | tuple | set):
        one, two = (f"of length {len(parts)}" for parts in (first, other))
    else:
        one, two = (f"made of {[key for _, key in parts]!r:.100}" for parts in (first, other))
    return f"is {one} on one path and {two} on another"


def _differ(items: Sequence[Any], label: str) -> Mismatch:
    texts = list(dict.fromkeys(map(describe, items)))
    other = texts[1] if len(texts) > 1 else "something else of that sort"
    return Mismatch(f"{_quoted(label)} is {texts[0]} on one path and {other} on another")


def group(
    outcomes: Iterable[Outcome], merge: Callable[[Sequence[Outcome]], Merge], first: Merge | None = None
) -> tuple[list[Merge], str]:
    """Sort outcomes into as few merges as will hold them. Also returns what keeps them apart."""
    outcomes = list(outcomes)
    if outcomes and first is None:
        try:
            return [merge(outcomes)], ""
        except Mismatch:
            pass
    merges, difference = [first] if first else [], ""
    for outcome in outcomes:
        for n, candidate in enumerate(merges):
            if candidate.kind == outcome.kind:
                try:
                    merges[n] = merge([*candidate.outcomes, outcome])
                    break
                except Mismatch as mismatch:
                    difference = difference or str(mismatch)
        else:
            merges.append(merge([outcome]))
    return merges, difference
