"""Chooses the checks that show a call to be like the one of which a snapshot was taken."""

import collections
import dataclasses
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import layouts, objects, rules, sources, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import CONTENTS, DICT, ITEM, KEYS, METADATA, Source
from jaxstable.capture.values import MISSING
from jaxstable.compat import config, pytrees, traces
from jaxstable.compat.classes import KeyArray
from jaxstable.guards import comparisons, plan
from jaxstable.guards.plan import Check, Identity, Plan


@dataclasses.dataclass(frozen=True)
class Requirements:
    """What the trace has shown about the snapshot. With the defaults, every value must be the same."""

    inputs: Collection[Node] = ()  # of the program, which may take any value of their type
    formulas: Sequence[Node] = ()  # computed on the host. One that is no input must give the same value
    updated: Collection[Node] = ()  # objects that each call writes to
    checked_by_program: Collection[Node] = ()  # those of them whose type the program can check
    sees_wide_numpy: bool = False  # 64-bit NumPy data among the arguments is traced unlike any other array
    like_arrays: Collection[Node] = ()  # Python scalars that an array of the same type may replace
    equivalents: Mapping[Node, object] = dataclasses.field(default_factory=dict)  # a constant that would do as well
    # What the callbacks and derivative rules of the program go on reading:
    held_objects: Collection[Node] = ()
    held_cells: Sequence[tuple[types.CellType, object]] = ()  # with their contents
    top_level_only: bool = False
    transformed_only: bool = False
    condition: Callable[[], bool] | None = None  # on the surroundings of the call


def build_plan(snapshot: Snapshot, requirements: Requirements) -> Plan:
    known = {node.source: Identity.of(node.value) for node in snapshot.of_kind(Kind.KNOWN)}
    checks = list(_surroundings(snapshot, requirements))
    for serial, (cell, held) in enumerate(requirements.held_cells):
        source = sources.start(sources.KNOWN, ("cell of a callback", serial))
        known[source] = Identity(cell)
        checks.append(plan.HeldByProgram(source.then(CONTENTS), held))
    checks += checks_of([*snapshot.nodes, *requirements.formulas], requirements)
    checks += [
        plan.SameObject(node.source, Identity.weak(node.value)) for node in snapshot.nodes if node in snapshot.addressed
    ]
    checks += _distinct_objects(snapshot, requirements.updated)
    return Plan(tuple(checks), known)


def checks_of(nodes: Sequence[Node], requirements: Requirements) -> Iterator[Check]:
    return _NodeChecks(requirements).of_all(nodes)


def _surroundings(snapshot: Snapshot, requirements: Requirements) -> Iterator[Check]:
    yield plan.SameContext(config.trace_context(), config.default_prng_impl.value)
    if requirements.top_level_only:
        yield plan.AtTopLevel()
    if requirements.transformed_only:
        yield plan.Holds(traces.is_transformed)
    if requirements.condition is not None:
        yield plan.Holds(requirements.condition)
    for library in snapshot.libraries():
        state = library.thread_state()
        # Settings other than the defaults have been walked, and get the checks of their nodes.
        if state is not None and sources.start(sources.RESULT, state.read) not in snapshot.roots:
            yield plan.ThreadStateIsDefault(state.read, state.signs(snapshot.library_modules))
        if (flags := library.flags(snapshot.library_modules)) is not None:
            names = flags.table if flags.names is None else flags.names
            yield plan.SameFlags(flags.table, {name: flags.table[name] for name in names}, flags.names is None)


class _NodeChecks:
    """The checks of each node, given those of the nodes before it."""

    def __init__(self, requirements: Requirements) -> None:
        self._required = requirements
        self._covered: set[Node] = set()  # by a check of their parent
        self._lasting: set[Node] = set()  # functions that are checked by identity

    def of_all(self, nodes: Sequence[Node]) -> Iterator[Check]:
        for node in nodes:
            if node in self._required.held_objects:
                yield plan.HeldByProgram(node.source, node.value)
            if node not in self._covered:
                yield from self._of(node)

    def _of(self, node: Node) -> Iterator[Check]:
        source, value, kind = node.source, node.value, node.kind
        if node in self._required.inputs:
            yield self._input(node)
        elif value is MISSING:
            assert node.parent is not None
            yield plan.IsAbsent(source, node.step.how == ITEM and type(node.parent.value) is dict)
        elif kind in (Kind.CONSTANT, Kind.SCALAR) or (kind is Kind.INPUT and isinstance(value, np.generic)):
            equivalents = self._required.equivalents
            yield plan.SameValue(source, value, (equivalents[node],) if node in equivalents else ())
        elif kind in (Kind.INPUT, Kind.ARRAY, Kind.NUMPY):
            yield _same_contents(source, value)
        elif kind is Kind.IDENTITY:
            yield plan.SameObject(source, Identity.of(value))
        elif kind is Kind.KEYED and not node.children:
            yield plan.SameObject(source, Identity.weak(value))
        elif kind is Kind.ALIAS:
            yield plan.SameAs(source, node.target.source)
        elif kind is Kind.FUNCTION:
            yield from self._function(node)
        elif kind is Kind.METHOD:
            yield plan.BoundToParent(source)
        elif kind is Kind.NAMESPACE or (kind is Kind.KNOWN and type(value) is dict):
            if node.whole:
                yield plan.HasKeys(source, tuple(value), steps=())
        elif kind is Kind.KNOWN:
            if node.whole:
                yield plan.HasMembers(source, len(vars(value)))
        elif _is_table_of_flags(node):
            self._covered.update(node.children.values())
            yield plan.EqualTable(source, dict(value))
        elif kind is not Kind.CELL:  # which only leads to its contents
            yield plan.HasType(source, Identity.of(type(value)))
            yield from _shape(node)

    def _input(self, node: Node) -> Check:
        source, value = node.source, node.value
        is_argument = node.kind is Kind.INPUT
        aval = jax.typeof(0 if type(value) is int else value)  # one that is only computed with may be of any size
        refuses_wide = self._required.sees_wide_numpy
        is_wide = refuses_wide and values.is_wide_numpy(value)
        if node.kind in (Kind.SCALAR, Kind.CONSTANT) or (is_wide and type(value) is not np.ndarray):
            return plan.ScalarOfType(source, aval, type(value), node in self._required.like_arrays)
        if type(value) is np.ndarray:
            return plan.NumpyOfType(source, aval, value.dtype, is_argument and not is_wide, refuses_wide)
        key_type = traces.key_data_type(value) if type(value) is KeyArray else None
        is_checked = node in self._required.checked_by_program
        return plan.ArrayOfType(source, aval, type(value), key_type, is_argument, is_checked, refuses_wide)

    def _function(self, node: Node) -> Iterator[Check]:
        is_lasting = self._is_method_of_lasting_class(node)
        if is_lasting:
            self._lasting.add(node)
            yield plan.SameObject(node.source, Identity(node.value))
        if not (is_lasting and origins.is_library_function(node.value)):
            yield plan.SameCode(node.source, node.value.__code__)

    def _is_method_of_lasting_class(self, node: Node) -> bool:
        """Such a function is not made again, and is cheaper to check as itself than by its content."""
        parent = node.parent
        if parent is None:
            return False
        if parent.kind is Kind.CELL:
            decorator = parent.parent
            return decorator is not None and decorator in self._lasting and origins.is_library_function(decorator.value)
        is_class = parent.kind is Kind.KNOWN and isinstance(parent.value, type)
        return is_class and not origins.is_local_definition(parent.value)


def _same_contents(source: Source, array: jax.Array | np.ndarray) -> Check:
    if type(array) is np.ndarray:
        frozen = weakref.ref(array) if values.is_frozen_table(array) else None
        return plan.SameBuffer(source, comparisons.saved_copy(array), frozen)
    return plan.SameArray(source, values.reference(array), jax.typeof(array), comparisons.small_contents(array))


def _is_table_of_flags(node: Node) -> bool:
    """Libraries mark functions and objects with such tables. The empty `__dict__` of a plain function is one too."""
    if node.parent is None or not node.whole or type(node.value) is not dict:
        return False
    is_in_place = node.step in (DICT, rules.for_value(node.parent.value).flags_slot)
    return is_in_place and rules.holds_only_flags(node.value)


def _shape(node: Node) -> Iterator[Check]:
    """What makes the children of a container, or of an instance, the only ones."""
    source, value = node.source, node.value
    if node.kind is Kind.TREE:
        branches = node.branches()
        has_order = node.is_callers_own and isinstance(value, dict) and len(value) > 1
        if has_order:  # a key that is no constant is checked with the metadata
            yield plan.HasKeys(source, tuple(value), steps=())
        if METADATA in node.children:
            yield plan.Flattens(source, pytrees.fastest_flatten(type(value)), len(branches))
        elif has_order:
            return
        elif type(value) is dict:
            yield plan.HasKeySet(source, tuple(branch.step.key for branch in branches))
        else:
            yield plan.HasLength(source, len(branches))
    elif node.kind is Kind.FLAT:
        if (table := rules.for_value(value).table_attribute) is not None:
            yield plan.EqualTable(source.then(table), dict(objects.read(value, table)))
        elif type(value) is dict:
            yield plan.SameItems(source, tuple(value), tuple(value.values()))
        else:
            yield plan.SameItems(source, None, tuple(value))
    elif node.kind is Kind.OBJECT:
        if (read_options := layouts.options_reader(type(value))) is not None:
            yield plan.SameOptions(source, read_options, read_options(value))
        if node.whole and (layout := layouts.layout_of(type(value))) is not None:
            yield from _instance_shape(node, layout)


def _instance_shape(node: Node, layout: layouts.Layout) -> Iterator[Check]:
    source, value, cls = node.source, node.value, type(node.value)
    base = None if cls is layout.base else layout.base
    if layout.is_mapping:
        keys = node.item_keys
        steps = tuple(sources.step_to_entry(key, position) for position, key in enumerate(keys))
        yield plan.HasKeys(source, None if KEYS in node.children else keys, steps, base)
    elif layout.is_sequence:
        yield plan.HasLength(source, len(node.item_keys), base)
    if layout.has_dict:
        names = tuple(objects.instance_dict(value))
        is_ordered = not rules.for_class(cls).has_fixed_fields(value)
        yield plan.HasAttributes(source, names, is_ordered, objects.overrides(cls, "__getattribute__"))


def _distinct_objects(snapshot: Snapshot, updated: Collection[Node]) -> Iterator[Check]:
    """Objects that were two must not have become one, where the code could tell."""
    written_types = {type(node.value) for node in snapshot.nodes if node.written} | {
        type(node.value) for node in updated
    }
    writes_globals = any(node.written for node in snapshot.of_kind(Kind.NAMESPACE))

    def identity_matters(node: Node) -> bool:
        is_container = type(node.value) in (list, dict, set) or node.kind is Kind.FLAT
        is_only_read = is_container and type(node.value) not in written_types
        return snapshot.tests_identity or not is_only_read or (node.stateful and node.kind is Kind.OBJECT)

    # Only objects that pass the same checks could be mistaken for each other.
    alike: dict[object, list[Node]] = collections.defaultdict(list)
    for node in snapshot.nodes:
        if node.kind is Kind.INPUT:  # of which there may be thousands
            continue
        if node.kind is Kind.FUNCTION:
            alike[id(node.value.__code__)].append(node)
        elif node.kind is Kind.CELL and types.CellType in written_types:
            alike["cell", node.label].append(node)
        elif node.kind is Kind.NAMESPACE and writes_globals:
            alike["globals"].append(node)
        elif node.kind is Kind.ARRAY and type(node.value) is jax.Ref:
            alike["refs"].append(node)
        elif node.kind in (Kind.ARRAY, Kind.NUMPY) and snapshot.tests_identity:
            alike["arrays"].append(node)
        elif (node.kind is Kind.TREE and node.is_callers_own and node.parent and type(node.value) in written_types) or (
            node.kind in (Kind.OBJECT, Kind.FLAT) and objects.is_mutable(node.value) and identity_matters(node)
        ):
            alike[id(type(node.value))].append(node)
    for nodes in alike.values():
        if len(nodes) > 1:
            yield plan.Distinct(tuple(node.source for node in nodes), len({id(node.value) for node in nodes}))
