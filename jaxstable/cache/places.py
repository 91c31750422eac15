"""Spreads a pytree prefix of shardings or partition specs over the arrays of a call."""

from collections.abc import Collection, Iterator
from typing import Any

import jax

from jaxstable import compat
from jaxstable.cache.transform import Transform
from jaxstable.capture import arguments, values
from jaxstable.capture.graph import Kind, Node, Snapshot


def is_leaf(prefix: Any) -> bool:
    return prefix is None or not compat.is_tree_node(type(prefix))


def key_of(prefix: Any) -> Any:
    """Identifies a prefix without its metadata, which may hold closures and has no effect on placement."""
    if is_leaf(prefix):
        return prefix
    keys = tuple(sorted(prefix, key=repr)) if type(prefix) is dict else None
    return type(prefix), keys, tuple(map(key_of, compat.flatten_one_level(prefix)[0]))


def split(prefix: Any, value: Any, count: int, option: str) -> list[Any]:
    """The prefix for each of the `count` children of a pytree node."""
    if is_leaf(prefix):
        return [prefix] * count
    parts = list(compat.flatten_one_level(prefix)[0])
    if type(prefix) is not type(value) or len(parts) != count or (type(value) is dict and set(prefix) != set(value)):
        raise _mismatch(prefix, value, option)
    return parts


def _mismatch(prefix: Any, value: Any, option: str) -> ValueError:
    found, given = (jax.tree.structure(tree, is_leaf=lambda x: x is None) for tree in (value, prefix))
    return ValueError(
        f"{option} must be a tree prefix of the value that it describes, but {given} is not one of {found}."
    )


def of_leaves(prefix: Any, value: Any, option: str) -> Iterator[tuple[Any, Any]]:
    """Each leaf of a pytree, with its place."""
    if is_leaf(prefix):
        yield from ((leaf, prefix) for leaf in jax.tree.leaves(value))
    elif not compat.is_tree_node(type(value)):
        raise _mismatch(prefix, value, option)
    else:
        children = list(compat.flatten_one_level(value)[0])
        for part, child in zip(split(prefix, value, len(children), option), children):
            yield from of_leaves(part, child, option)


def below(node: Node) -> Iterator[Node]:
    pending, seen = [node.target], {node.target}
    while pending:
        yield (node := pending.pop())
        children = [child.target for child in node.children.values() if child.kind is not Kind.NAMESPACE]
        pending += [child for child in children if child not in seen]
        seen.update(children)


def of_inputs(snapshot: Snapshot, transform: Transform) -> dict[Node, Any]:
    prefix, option = transform.in_places, f"in_{transform.places_name}"
    if prefix is None:
        return {}
    if snapshot.roots["kwargs"].children:
        raise ValueError(f"Keyword arguments cannot be combined with {option}. Pass them by position.")
    static = selected(snapshot, transform.static)
    nodes = [node for node in snapshot.roots["args"].children.values() if node not in static]
    if transform.takes_self and type(prefix) is tuple and len(prefix) == len(nodes) + 1:
        prefix = prefix[1:]
    if type(prefix) is tuple and len(prefix) != len(nodes):
        # Arguments that are static without being declared need no entry, just like declared ones.
        nodes = [node for node in nodes if any(map(values.is_jax_value, jax.tree.leaves(node.value)))]
    pending = list(zip(nodes, split(prefix, tuple(node.value for node in nodes), len(nodes), option)))
    places = {}
    while pending:
        node, prefix = pending.pop()
        if is_leaf(prefix):
            places.update(dict.fromkeys(below(node), prefix))
        elif node.kind is Kind.TREE:
            branches = arguments.branches(node)
            pending += zip(branches, split(prefix, node.value, len(branches), option))
        else:
            by_leaf = {id(leaf): place for leaf, place in of_leaves(prefix, node.value, option)}
            places.update({each: by_leaf.get(id(each.value)) for each in below(node)})
    return places


def selected(snapshot: Snapshot, selection: Collection[int | str]) -> list[Node]:
    positional, named = (list(snapshot.roots[name].children.values()) for name in ("args", "kwargs"))
    chosen = [node for n, node in enumerate(positional) if n in selection or n - len(positional) in selection]
    return chosen + [node for node in named if node.step[1] in selection]


def donated_nodes(snapshot: Snapshot, transform: Transform) -> set[Node]:
    return {node for member in selected(snapshot, transform.donated) for node in below(member)}
