"""Lets the loops and branches of `jax.lax` take pytrees with leaves that are not arrays."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxstable import origins
from jaxstable.capture import values


class Split:
    """A pytree whose arrays go through a `lax` function while its other leaves go around it."""

    def __init__(self, tree: object, keep_scalars: bool = False) -> None:
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(tree)
        self._is_static = [
            not values.is_jax_value(leaf) or (keep_scalars and values.is_python_scalar(leaf)) for leaf in leaves
        ]
        self._is_whole = not any(self._is_static)
        self._leaves = [leaf if is_static else None for leaf, is_static in zip(leaves, self._is_static)]
        self._dynamic = tree if self._is_whole else self._without_statics(leaves)

    @classmethod
    def of_input(cls, tree: object) -> "Split":
        """By now a Python scalar is one whose value is needed. The others have become tracers."""
        return cls(tree, keep_scalars=True)

    def take_dynamic(self) -> Any:
        """The arrays, once. They are not kept, as `jax.checking_leaks` would find them after their trace."""
        dynamic, self._dynamic = self._dynamic, None
        return dynamic

    def _without_statics(self, leaves: Sequence[object]) -> list[object]:
        return [leaf for leaf, is_static in zip(leaves, self._is_static) if not is_static]

    def join(self, dynamic: Any) -> Any:
        if self._is_whole:
            return dynamic
        rest = iter(dynamic)
        leaves = [leaf if is_static else next(rest) for leaf, is_static in zip(self._leaves, self._is_static)]
        return self._tree.unflatten(leaves)

    def dynamic_part_of(self, tree: object, what: str) -> object:
        """For a tree that must agree with this one in everything else."""
        if self._is_whole:
            return tree
        paths, structure = jax.tree.flatten_with_path(tree)
        if structure != self._tree:
            raise TypeError(
                f"{origins.user_site()}: {what} must have one structure, but {structure} is not {self._tree}."
            )
        for (path, leaf), own, is_static in zip(paths, self._leaves, self._is_static):
            if is_static and not values.is_same(leaf, own):
                raise TypeError(
                    f"{origins.user_site()}: {what} differ at {jax.tree_util.keystr(path) or 'the root'}: {own!r} and "
                    f"{leaf!r}. A leaf that is not an array, or whose value Python needs, must stay the same."
                )
        return self._without_statics([leaf for _, leaf in paths])
