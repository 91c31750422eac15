"""Walks the arguments of a call: pytrees as `jax.jit` sees them, and everything else as captured state."""

from collections.abc import Collection, Sequence

from jaxstable.capture import kinds, sources, values
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import BRANCH, ITEM, METADATA, Source, Step
from jaxstable.capture.usage import WHOLE
from jaxstable.capture.walk import passing
from jaxstable.capture.walk.state import MAX_DEPTH, Walk
from jaxstable.compat import pytrees


def add_arguments(
    walk: Walk, call: Call, callee: Node | None, names: Sequence[str], static: Collection[int | str]
) -> None:
    """With a `callee`, which is given the arguments as they are, only what it names in an object is followed."""

    def add(root: Node, key: int | str, label: str) -> None:
        node = walk.new_child(root, Step(ITEM, key), root.value[key], label)
        if kinds.kind_of(node.value) is Kind.OBJECT and not pytrees.is_node_class(type(node.value)):
            passing.pass_argument(walk, callee, key, walk.classify(node))
        elif key in static:
            walk.demand(walk.classify(node), WHOLE)
        elif walk.shares_containers and type(node.value) is list and passing.only_appends(walk, callee, key):
            node.is_callers_own = True  # and no pytree, or each new length would be a new program
            passing.pass_argument(walk, callee, key, walk.classify(node))
        else:
            add_tree(walk, node)

    args = _add_root(walk, sources.ARGS, call.args)
    for position in range(len(call.args)):
        add(args, position, names[position] if position < len(names) else f"args[{position}]")
    kwargs = _add_root(walk, sources.KWARGS, call.kwargs)
    kwargs.is_callers_own = walk.shares_containers and len(call.kwargs) > 1  # only so that they keep their order
    for name in sorted(call.kwargs):
        add(kwargs, name, name)


def _add_root(walk: Walk, source: Source, value: tuple | dict) -> Node:
    root = walk.snapshot.roots[source] = walk.new_root(source, value, str(source))
    root.kind = Kind.TREE
    return root


def add_tree(walk: Walk, root: Node) -> None:
    """Classify a new node, and all below it, as a traced argument."""
    pending = [root]
    while pending:
        node = pending.pop()
        value = node.value
        if node.depth > MAX_DEPTH + root.depth:
            raise ValueError(
                f"The argument `{root.label}` is nested more than {MAX_DEPTH} deep, or contains itself. "
                "Flatten it, or list it in static_argnums."
            )
        if values.is_python_scalar(value):
            node.kind = Kind.SCALAR
        elif values.is_traceable(value) and not values.is_host_number(value):
            node.kind = Kind.INPUT
        elif value is not None and kinds.is_tree_node(value) and (not walk.shares_containers or kinds.sorts(value)):
            node.kind = Kind.TREE
            node.is_callers_own = walk.shares_containers and not node.stateful and type(value) in kinds.CONTAINERS
            pending += reversed(_new_branches(walk, node))
        else:
            walk.demand(walk.classify(node), WHOLE)


def _new_branches(walk: Walk, node: Node) -> list[Node]:
    value = node.value
    if kinds.is_builtin_tree_node(value):
        keys = sorted(value) if type(value) is dict else range(len(value))
        return [walk.new_child(node, Step(ITEM, key), value[key]) for key in keys]
    walk.demand_class_of(value)
    if pytrees.is_unregistered_namedtuple(type(value)):
        return [walk.new_child(node, Step(ITEM, position), item) for position, item in enumerate(value)]
    children, metadata = pytrees.flatten_one_level(value)
    walk.demand(walk.child(node, METADATA, metadata), WHOLE)
    labels = [node.label + label.replace("'", '"') for label in pytrees.child_labels(value)]
    return [walk.new_child(node, Step(BRANCH, n), child, labels[n]) for n, child in enumerate(children)]
