"""Splits what a traced function returned into program outputs and a recipe for the rest.

The recipe refers to the caller's own objects by their place in the snapshot, so that each caller gets its
own metadata back.
"""

import enum
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxstable import compat, origins
from jaxstable.cache import places
from jaxstable.capture import arguments, equinox_rules, flax_rules, objects, values
from jaxstable.capture.graph import Kind, Node, Snapshot
from jaxstable.capture.journal import Change
from jaxstable.capture.objects import SLOT, Parts

_VARIABLE_VALUE = (SLOT, flax_rules.VARIABLE_VALUE)
_MAX_DEPTH = 100


class Call:
    """What one call's result is built from."""

    __slots__ = ("made", "outputs", "references")

    def __init__(self, outputs: Sequence[Any], references: Sequence[Any]) -> None:
        self.outputs, self.references = outputs, references
        self.made: dict[int, Any] = {}


Recipe = Callable[[Call], Any]


def is_plain(value: Any) -> bool:
    """Whether JAX's own dispatch can build this result."""
    if arguments.is_builtin_node(value) or compat.is_unregistered_namedtuple(type(value)):
        return all(map(is_plain, value.values() if type(value) is dict else value))
    return value is None or values.is_jax_value(value)


class Describer:
    def __init__(self, snapshot: Snapshot, copies: Mapping[Node, Any], option: str) -> None:
        self.outputs: list[Any] = []  # plain pytrees
        self.places: list[Any] = []  # one for each of their leaves
        self.references: list[Node] = []
        self.constants: list[Any] = []
        self._option, self._snapshot = option, snapshot
        self._scalars: dict[tuple[type, Any, int], Node] = {}
        # An object of unknown origin may be the user's own, and is then handed back as it is.
        self._copies_containers = snapshot.obstacle is None
        skipped = (Kind.CONSTANT, Kind.SCALAR, Kind.TREE, Kind.INPUT, Kind.ALIAS, Kind.TRUSTED)
        self._known = {id(node.value): node for node in reversed(snapshot.nodes) if node.kind not in skipped}
        self._known.update({id(copy): node for node, copy in copies.items()})
        self._recipes: dict[int, Recipe] = {}
        self._described: list[Any] = []  # keeps the ids above from being reused
        self._place_of: Callable[[Any], Any] = lambda _: None

    def hand_back_scalars(self, tracers: Mapping[Node, Any]) -> None:
        """Keep as Python the scalars that come back in the field they came in, where an array would not do.

        Otherwise `model = step(model)` would work once, and then fail on a flag that has become an array.
        """
        for node in self._snapshot.of_kind(Kind.SCALAR):
            parent = node.parent
            if parent is None or parent.parent is None or parent.kind is not Kind.TREE:
                continue
            if node not in tracers or equinox_rules.is_module(parent.value):
                stand_in = tracers.get(node, node.value)
                self._scalars[type(parent.value), arguments.branches(parent).index(node), id(stand_in)] = node

    def _scalar(self, parent: Any, position: int, child: Any) -> Node | None:
        return self._scalars.get((type(parent), position, id(child)))

    def is_plain(self, value: Any) -> bool:
        """Whether the whole value can be one output of the program."""
        if not is_plain(value):
            return False
        if not self._scalars or value is None or values.is_jax_value(value):
            return True
        children = enumerate(compat.flatten_one_level(value)[0])
        return all(self._scalar(value, n, child) is None and self.is_plain(child) for n, child in children)

    def _child(self, parent: Any, position: int, child: Any, place: Any) -> Recipe:
        node = self._scalar(parent, position, child)
        if node is None and type(child) in values.PYTHON_SCALARS and equinox_rules.is_own_layer(parent):
            return self._object(child)
        if node is None:
            return self.result(child, place)
        reference = self._reference(node)
        return lambda call: call.references[reference]

    def output(self, value: Any, place: Any) -> Recipe:
        position = len(self.outputs)
        self.outputs.append(value)
        self.places += [leaf_place for _, leaf_place in places.of_leaves(place, value, self._option)]
        return lambda call: call.outputs[position]

    def result(self, value: Any, place: Any) -> Recipe:
        if self.is_plain(value):
            return self.output(value, place)
        cls = type(value)
        if flax_rules.is_nnx_node(value) or not compat.is_tree_node(cls):
            by_leaf = {id(leaf): each for leaf, each in places.of_leaves(place, value, self._option)}
            self._place_of = lambda leaf: place if places.is_leaf(place) else by_leaf.get(id(leaf))
            return self._object(value)
        children, metadata = compat.flatten_one_level(value)
        children = list(children)
        spread = places.split(place, value, len(children), self._option)
        parts = [self._child(value, n, child, each) for n, (child, each) in enumerate(zip(children, spread))]
        self._place_of = lambda _: None
        get_metadata = self._object(metadata)
        return lambda call: compat.unflatten_one_level(cls, get_metadata(call), [part(call) for part in parts])

    def _reference(self, node: Node) -> int:
        self.references.append(node)
        return len(self.references) - 1

    def _object(self, value: Any) -> Recipe:
        if id(value) in self._recipes:
            return self._recipes[id(value)]
        node, key = self._known.get(id(value)), id(value)
        self._described.append(value)
        if node is not None and not values.is_constant(value):
            position = self._reference(node)
            self._recipes[key] = lambda call: call.references[position]
        elif values.is_tracer(value):
            self._recipes[key] = self.output(value, self._place_of(value))
        elif type(value) is np.ndarray and self._copies_containers:
            saved = value.copy()
            return lambda _: saved.copy()
        elif not self._must_be_remade(value):
            self.constants.append(value)
            return lambda _: value
        elif objects.is_mutable(value):
            parts: dict[objects.Step, Recipe] = {}
            self._recipes[key] = functools.partial(_remake, key, type(value), parts)
            parts.update(self._parts(objects.contents(value)))
        else:
            make, parts = objects.maker(value, self._real_globals(value)), self._parts(objects.contents(value))
            self._recipes[key] = lambda call: make(_follow(parts, call))
        return self._recipes[key]

    def _real_globals(self, value: Any) -> dict[str, Any] | None:
        """For a function that the trace made under a copy of the user's globals, the original."""
        node = self._known.get(id(value.__globals__)) if type(value) is types.FunctionType else None
        return None if node is None or node.value is value.__globals__ else node.value

    def _parts(self, parts: Parts) -> dict[objects.Step, Recipe]:
        return {step: self._object(part) for step, part in parts.items()}

    def _must_be_remade(self, root: Any) -> bool:
        """Whether it holds something of this call's, or is a container that the caller could change."""
        pending, seen = [(root, 0, self._copies_containers)], set()
        while pending:
            value, depth, is_exposed = pending.pop()
            if id(value) in seen or values.is_constant(value):
                continue
            seen.add(id(value))
            node = self._known.get(id(value))
            if values.is_tracer(value) or (node is not None and node.kind is not Kind.IDENTITY):
                return True
            if self._real_globals(value) is not None:
                return True
            if node is not None or not _is_ordinary(value):
                continue
            if depth > _MAX_DEPTH:
                raise ValueError(f"The function returned an object that is nested more than {_MAX_DEPTH} deep.")
            cls = type(value)
            is_data = cls in (list, dict, set, types.SimpleNamespace) or not origins.is_library_class(cls)
            if flax_rules.is_nnx_node(value) or (is_exposed and is_data):
                return True
            pending += [(part, depth + 1, is_exposed and cls is tuple) for part in objects.contents(value).values()]
        return False

    def update(self, change: Change, place: Any) -> Callable[[Call], None]:
        """A step that repeats, on the caller's NNX object, what the trace did to its copy."""
        node = change.record.node
        if change.steps == [_VARIABLE_VALUE]:
            return self.variable_update(node, change.after[_VARIABLE_VALUE], place)
        self._place_of = lambda _: place
        position = self._reference(node)
        if flax_rules.is_nnx_node(node.value):
            changed = self._parts({step: change.after.get(step, values.MISSING) for step in change.steps})
            return lambda call: _write_all(call.references[position], _follow(changed, call))
        parts = self._parts(change.after)
        return lambda call: objects.overwrite(call.references[position], _follow(parts, call))

    def variable_update(self, node: Node, value: Any, place: Any) -> Callable[[Call], None]:
        position, recipe = self._reference(node), self.result(value, place)
        assign = objects.class_attribute(type(node.value), flax_rules.VARIABLE_VALUE).__set__
        if self.is_plain(value):  # the usual case, once for each parameter of a model
            output = len(self.outputs) - 1
            return lambda call: assign(call.references[position], call.outputs[output])
        return lambda call: assign(call.references[position], recipe(call))


def _is_ordinary(value: Any) -> bool:
    return not (
        issubclass(type(value), type | types.ModuleType | enum.Enum)
        or values.is_array(value)
        or values.is_inert(value)
        or not objects.can_copy(value)
        or (callable(value) and origins.is_library_export(value))
    )


def _follow(parts: Mapping[objects.Step, Recipe], call: Call) -> Parts:
    return {step: recipe(call) for step, recipe in parts.items()}


def _write_all(target: Any, parts: Parts) -> None:
    for step, value in parts.items():
        objects.write(target, step, value)


def _remake(key: int, cls: type, parts: Mapping[objects.Step, Recipe], call: Call) -> Any:
    if key not in call.made:
        call.made[key] = objects.empty_like(cls)
        objects.overwrite(call.made[key], _follow(parts, call))
    return call.made[key]
