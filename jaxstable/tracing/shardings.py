"""Spreads a pytree prefix of shardings, or of partition specs, over the arrays of a call."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxstable.capture import kinds, rules, values
from jaxstable.capture.snapshot import Kind, Node, reachable
from jaxstable.compat import pytrees
from jaxstable.tracing.transform import Shardings, Transform


def is_library_prefix(prefix: Shardings) -> bool:
    """Whether it says, in a library's own way, how each array in one of that library's objects is sharded."""
    return rules.for_value(prefix).is_sharding_prefix


def is_leaf(prefix: Shardings) -> bool:
    return prefix is None or not (pytrees.is_node_class(type(prefix)) or is_library_prefix(prefix))


def has_library_prefix(prefix: Shardings) -> bool:
    return any(map(is_library_prefix, jax.tree.leaves(prefix, is_leaf=is_library_prefix)))


def without_library_prefixes(prefix: Shardings) -> Shardings:
    if not has_library_prefix(prefix):
        return prefix
    return jax.tree.map(lambda each: None if is_library_prefix(each) else each, prefix, is_leaf=is_library_prefix)


def key_of(prefix: Shardings) -> object:
    """Identifies a prefix without its metadata, which may hold closures and has no effect on placement."""
    if prefix is None or not pytrees.is_node_class(type(prefix)):
        return prefix
    keys = tuple(sorted(prefix, key=repr)) if type(prefix) is dict else None
    return type(prefix), keys, tuple(map(key_of, pytrees.children_of(prefix)))


def split(prefix: Shardings, value: object, count: int, option: str) -> list[Shardings]:
    """The prefix for each of the `count` children of a pytree node."""
    if is_leaf(prefix) or is_library_prefix(prefix):
        return [prefix] * count
    parts = pytrees.children_of(prefix)
    has_other_keys = type(prefix) is dict and type(value) is dict and prefix.keys() != value.keys()
    if type(prefix) is not type(value) or len(parts) != count or has_other_keys:
        raise _mismatch(prefix, value, option)
    return parts


def _mismatch(prefix: Shardings, value: object, option: str) -> ValueError:
    found, given = (jax.tree.structure(tree, is_leaf=lambda x: x is None) for tree in (value, prefix))
    return ValueError(
        f"{option} must be a tree prefix of the value that it describes, but {given} is not one of {found}."
    )


def of_leaves(prefix: Shardings, value: object, option: str) -> Iterator[tuple[object, Shardings]]:
    """Each leaf of a pytree, with its sharding."""
    if is_leaf(prefix):
        yield from ((leaf, prefix) for leaf in jax.tree.leaves(value))
    elif is_library_prefix(prefix) and not kinds.is_tree_node(value):
        yield from rules.for_value(prefix).spread(prefix, value)
    elif not pytrees.is_node_class(type(value)):
        raise _mismatch(prefix, value, option)
    else:
        children = pytrees.children_of(value)
        for part, child in zip(split(prefix, value, len(children), option), children):
            yield from of_leaves(part, child, option)


def below(node: Node) -> set[Node]:
    """A node and all that it holds, apart from the globals of its functions."""

    def held_by(holder: Node) -> list[Node]:
        return [child.target for child in holder.children.values() if child.kind is not Kind.NAMESPACE]

    return reachable([node.target], held_by)


def of_arguments(transform: Transform, args: Sequence[object]) -> dict[int, Shardings]:
    """The prefix for each of these positional arguments, which are those that are not declared static, by position."""
    prefix, positions = transform.in_shardings, list(range(len(args)))
    if transform.takes_self and type(prefix) is tuple and len(prefix) == len(args) + 1:
        prefix = prefix[1:]
    if type(prefix) is tuple and len(prefix) != len(args):
        # Arguments that are static without being declared need no entry, just like declared ones.
        positions = [n for n in positions if any(map(values.is_jax_value, jax.tree.leaves(args[n])))]
    described = tuple(args[position] for position in positions)
    return dict(zip(positions, split(prefix, described, len(positions), f"in_{transform.shardings_word}")))


def map_leaves(function: Callable[[Any, Shardings], object], prefix: Shardings, value: object, option: str) -> Any:
    """Replace each leaf by what the function makes of it and its sharding. A stateful object is one leaf."""
    if not kinds.is_tree_node(value):
        return function(value, prefix)
    children, metadata = pytrees.flatten_one_level(value)
    parts = split(prefix, value, len(children := list(children)), option)
    mapped = [map_leaves(function, part, child, option) for part, child in zip(parts, children)]
    if all(new is old for new, old in zip(mapped, children)):
        return value
    return pytrees.unflatten_of(type(value))(metadata, mapped)


def of_inputs(transform: Transform, nodes: list[Node]) -> dict[Node, Shardings]:
    """The sharding of each node in such arguments."""
    option = f"in_{transform.shardings_word}"
    pending = [(nodes[n], prefix) for n, prefix in of_arguments(transform, [node.value for node in nodes]).items()]
    found = {}
    while pending:
        node, prefix = pending.pop()
        if is_leaf(prefix):
            found.update(dict.fromkeys(below(node), prefix))
        elif node.kind is Kind.TREE:
            branches = node.branches()
            pending += zip(branches, split(prefix, node.value, len(branches), option))
        else:
            by_leaf = {id(leaf): sharding for leaf, sharding in of_leaves(prefix, node.value, option)}
            found.update({each: by_leaf.get(id(each.value)) for each in below(node)})
    return found
