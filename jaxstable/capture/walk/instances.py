"""Follows instances and containers: only the parts that the code names where that is safe, and otherwise all."""

import collections
import functools
import sys
import types

import jax

from jaxstable import origins
from jaxstable.capture import kinds, layouts, members, objects, rules, values
from jaxstable.capture.layouts import COMPOSITES, Layout, known_layout
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import (
    ALL_ITEMS,
    ATTR,
    DICT,
    FUNC,
    ITEM,
    KEYS,
    PARTIAL_ARGS,
    PARTIAL_FUNC,
    PARTIAL_KEYWORDS,
    SELF,
    SLOT,
    Step,
)
from jaxstable.capture.usage import CALLED, EACH, RETURNED, SUPER, WHOLE, Usage, Use
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk import arguments, functions, passing
from jaxstable.capture.walk.state import ARRAYS_PER_OBJECT, Demand, Walk
from jaxstable.compat import jits
from jaxstable.compat.classes import JitFunction

_WRITE_ONLY_METHODS: dict[type, tuple[str, ...]] = {
    list: ("append", "extend"),
    set: ("add",),
    collections.deque: ("append",),
}
_TALLIES = (collections.Counter, collections.defaultdict, collections.OrderedDict)
_MAX_ITEMS_WITH_NODES = 8  # more constants than this are compared in one go


def use_object(walk: Walk, demand: Demand) -> None:
    node, usage, user = demand
    cls, uses = type(node.value), usage.reading_uses
    if cls is types.MethodType and not usage.parts:
        function = walk.read_child(node, FUNC)
        passing.call_with_self(walk, function, walk.read_child(node, SELF, None if node.depth else "self"))
    elif cls in (functools.partial, jax.tree_util.Partial) and uses == {Use.CALLED} and not usage.parts:
        callee = walk.read_child(node, PARTIAL_FUNC)
        walk.demand(callee, CALLED)
        passing.pass_bound_arguments(walk, node, PARTIAL_ARGS, callee)
        passing.pass_bound_arguments(walk, node, PARTIAL_KEYWORDS, callee)
    elif uses - {Use.CALLED} or not kinds.has_plain_attributes(node.value):
        node.positions = None
        _read_whole(walk, node)
        if layouts.is_jitted(cls):
            _use_added_attributes(walk, demand)
    elif walk.is_for_branch and cls is list and all(_is_at_an_end(*each) for each in usage.parts.items()):
        _use_ends(walk, node, usage)
    else:
        node.positions = None
        if uses:
            _use_call(walk, node)
        for step, part in usage.parts.items():
            if not _use_part(walk, node, step, part, user):
                _read_whole(walk, node)


def _is_at_an_end(step: Step, usage: Usage) -> bool:
    return type(step.key) is int and not usage.is_written if step.how == ITEM else step == Step(ATTR, "append")


def _use_ends(walk: Walk, node: Node, usage: Usage) -> None:
    """A list that is appended to, or read at fixed positions. A long loop can then stack what it appends."""
    _read_whole(walk, node)
    if Step(ATTR, "append") in usage.parts:
        node.note_write(ALL_ITEMS)
    if node.positions is not None:
        node.positions += tuple(step.key for step in usage.parts if step.how == ITEM)


def _use_added_attributes(walk: Walk, demand: Demand) -> None:
    """Those that the user has set on a jitted function, which are not among its contents."""
    node, usage, user = demand
    for step, part in usage.parts.items():
        if step.how == ATTR and part.is_read and not hasattr(JitFunction, step.key):
            walk.demand(walk.read_child(node, step, fixed=True), part, user)


def _use_call(walk: Walk, node: Node) -> None:
    cls = type(node.value)
    method = objects.class_attribute(cls, "__call__")
    if type(method) is types.FunctionType and not origins.is_trusted_function(method):
        passing.call_with_self(walk, walk.child(walk.known(cls), Step(ATTR, "__call__"), method, fixed=True), node)
    else:
        _read_whole(walk, node)


def _use_part(walk: Walk, node: Node, step: Step, usage: Usage, user: Node | None) -> bool:
    """Returns False if code that we cannot follow may run, as do the functions for each kind of part."""
    if step == SUPER:
        return _use_super(walk, node, usage, user)
    if step == EACH and type(node.value) in (list, tuple, collections.deque):
        _read_whole(walk, node, usage, user)
        return True
    if step.how == ITEM:
        return _use_item(walk, node, step, usage, user)
    return step.how == ATTR and _use_attribute(walk, node, step, usage, user)


def _use_item(walk: Walk, node: Node, step: Step, usage: Usage, user: Node | None) -> bool:
    cls = type(node.value)
    if step == ALL_ITEMS:  # a computed key, which in a sequence could be a slice
        if cls not in (dict, *_TALLIES):
            return False
        _read_whole(walk, node, usage, user)
        return True
    is_position = cls in (list, tuple) and type(step.key) is int and step.key >= 0
    if cls in _TALLIES and usage.is_read:  # reading a key may add it
        _read_whole(walk, node, usage, user, step)
    elif cls is not dict and cls not in _TALLIES and not is_position:
        return False
    elif (read := walk.access(node, step, usage)) is not None:
        if cls in _TALLIES:
            return False
        walk.demand(walk.read_child(node, step), read, user)
    return True


def _use_attribute(walk: Walk, node: Node, step: Step, usage: Usage, user: Node | None) -> bool:
    value, name = node.value, step.key
    cls = type(value)
    layout = known_layout(cls)
    if name in _WRITE_ONLY_METHODS.get(cls, ()):
        node.note_write(ALL_ITEMS)
        is_called = usage.uses == {Use.CALLED} or Use.WHOLE in usage.uses
        return is_called and not walk.must_read(node, ALL_ITEMS)
    is_only_called = usage.uses == {Use.CALLED} and not usage.aliases and not usage.passed_to
    if cls is dict and is_only_called and usage.parts.keys() == {RETURNED}:
        _read_whole(walk, node, usage.parts[RETURNED], user)
        return True
    member = objects.class_attribute(cls, name)
    if name in layout.slots:
        step = Step(SLOT, name)
    elif type(member).__name__ == "_tuplegetter":
        step = Step(ITEM, cls._fields.index(name))
    elif type(member) is property and not usage.is_written:
        holder = walk.child(walk.known(cls), step, member, fixed=True)
        # What the getter returns escapes from it, and so is read whole.
        passing.call_with_self(walk, walk.read_child(holder, Step(ATTR, "fget"), fixed=True), node)
        return True
    elif layouts.step_to_callee(type(member)) is not None and layout.has_dict:
        return _use_wrapped_method(walk, node, step, usage)
    elif kinds.is_custom_descriptor(member):
        return False
    if usage.is_written and objects.overrides(cls, "__setattr__"):
        return False
    read = walk.access(node, step, usage)
    if read is None:
        return True
    on_instance = step.how != ATTR or (layout.has_dict and name in objects.instance_dict(value))
    if not on_instance and member is MISSING and hasattr(cls, "__getattr__"):
        return False
    if step not in node.children and not on_instance and type(member) is types.FunctionType:
        walk.new_child(node, step, objects.read(value, step)).kind = Kind.METHOD
    walk.demand(walk.read_child(node, step, fixed=not on_instance), read, user)
    return True


def _use_super(walk: Walk, node: Node, usage: Usage, user: Node | None) -> bool:
    """Follow `super().method(...)`. Returns False for any other use of `super()`."""
    if user is None or usage.reading_uses or usage.aliases or usage.passed_to:
        return False
    own_class = functions.free_variable(walk, user, user.value.__code__.co_freevars.index("__class__")).value
    order = type(node.value).__mro__
    bases = order[order.index(own_class) + 1 :] if own_class in order else ()
    for method, part in usage.parts.items():
        owner = next((base for base in bases if method.key in vars(base)), None)
        if owner is None or type(vars(owner)[method.key]) is not types.FunctionType or part.parts:
            return False
        for base in bases[: bases.index(owner) + 1]:  # one before the owner could get a method of that name
            function = walk.read_child(walk.known(base), method, fixed=True)
        passing.call_with_self(walk, function, node)
    return True


def _use_wrapped_method(walk: Walk, node: Node, step: Step, usage: Usage) -> bool:
    """One that is behind a wrapper of ours. Binding it is slow, so the guard looks at the class instead."""
    if usage.parts or usage.is_written or step.key in objects.instance_dict(node.value):
        return False
    walk.read_child(walk.read_child(node, DICT, fixed=True), Step(ITEM, step.key))  # it must stay absent
    passing.call_with_self(walk, walk.read_child(walk.known(type(node.value)), step, fixed=True), node)
    return True


def _read_whole(
    walk: Walk, node: Node, item_usage: Usage = WHOLE, user: Node | None = None, only: Step | None = None
) -> None:
    """Guard every part. The items are used as `item_usage` says, or just the one at `only`."""
    if not walk.is_first_read((node, item_usage, user, only)):
        return
    value = node.value
    cls = type(value)
    if cls in COMPOSITES:
        for step, part in objects.contents(value).items():
            walk.demand(walk.child(node, step, part), WHOLE)
        return
    if value is sys.modules:
        walk.refuse(node, "gives access to variables that the code does not name")
        return
    rule, layout = rules.for_class(cls), known_layout(cls)
    if not walk.is_for_branch and (barrier := rule.barrier(value)) is not None:
        walk.snapshot.must_inline |= barrier.must_inline
        walk.refuse(node, barrier.reason)
        return
    if cls not in (list, tuple, dict):
        walk.demand_class_of(value)
    if _is_too_large(walk, node, layout):
        walk.refuse(node, f"has {layout.base.__len__(value):,} entries, too many to compare on every call")
        walk.snapshot.oversized.add(node)
        return
    node.whole = True
    if not node.children and (rule.table_attribute is not None or _is_flat(node)):
        node.kind = Kind.FLAT
    else:
        _read_contents(walk, Demand(node, item_usage, user), only)


def _is_too_large(walk: Walk, node: Node, layout: Layout) -> bool:
    if not node.is_counted or not (layout.is_mapping or layout.is_sequence):
        return False
    size = layout.base.__len__(node.value)
    if size <= walk.max_objects:
        return False
    items = layout.base.values(node.value) if layout.is_mapping else layout.base.__iter__(node.value)
    first = next(iter(items))
    if walk.snapshot.may_write and objects.is_mutable(first):  # the walk goes on, to watch them
        return size > walk.max_objects * walk.overdraft
    return size > walk.max_objects * ARRAYS_PER_OBJECT or not values.is_array(first)


def _is_flat(node: Node) -> bool:
    value = node.value
    if type(value) not in (list, dict, set) or (len(value) <= _MAX_ITEMS_WITH_NODES and not node.stateful):
        return False
    if type(value) is dict and not all(map(values.is_constant, value.values())):
        return False
    return all(map(values.is_constant, value))


def _read_contents(walk: Walk, demand: Demand, only: Step | None) -> None:
    node, item_usage, user = demand
    value = node.value
    rule, layout = rules.for_value(value), known_layout(type(value))
    if layout.is_mapping and not all(map(values.is_constant, layout.base.keys(value))):
        walk.demand(walk.read_child(node, KEYS, fixed=True), WHOLE)
    contents = objects.contents(value)
    node.item_keys = tuple(step.key for step in contents if step.how == ITEM)
    for name in layout.slots:
        if name not in rule.hidden_attributes:
            contents.setdefault(Step(SLOT, name), MISSING)  # an empty slot must stay empty
    unread = rule.unread_attributes(value)
    # Items come first, so that a position in `contents` is the position in the mapping too.
    for position, (step, part) in enumerate(contents.items()):
        if step.how in (ATTR, SLOT) and step.key in unread:
            continue
        if step.how == ATTR and step.key in jits.DESCRIPTIVE_ATTRIBUTES:
            continue
        if step.how == ATTR and step.key in members.DESCRIPTIVE:
            walk.read_if_named(node, step)
        elif step == rule.value_slot and not walk.is_for_branch:
            arguments.add_tree(walk, walk.new_child(node, step, part))
        elif step.how == ITEM and layout.is_mapping:
            entry = walk.entry(node, step.key, position, part)
            if only is None or step == only:
                walk.demand(entry, item_usage, user)
        elif step.how == ITEM and item_usage is not WHOLE:
            walk.demand(walk.child(node, step, part), item_usage, user)
        else:
            walk.demand(walk.child(node, step, part, fixed=layout.base in (set, frozenset)), WHOLE)
