"""Flax NNX: modules and Variables are changed in place, and each knows which trace may do so."""

import functools
import operator
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxstable.capture import rules
from jaxstable.capture.rules import ClassRule
from jaxstable.capture.sources import ATTR, SLOT, Step


class NnxVariable(ClassRule):
    """`nnx.Variable`, such as a `Param`."""

    is_stateful = True
    has_plain_attributes = False
    hidden_attributes = ("_trace_state",)
    value_slot = Step(SLOT, "_raw_value")
    flags_slot = Step(SLOT, "_var_metadata")
    may_trace_numbers = True

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "flax.nnx.variablelib", "Variable")

    def adopt(self, instance: object) -> None:
        object.__setattr__(instance, "_trace_state", sys.modules["flax.nnx.tracers"].TraceState())

    def can_update(self, instance: Any) -> bool:
        return instance._can_update

    def require_can_update(self, instance: Any) -> None:
        instance._check_can_update()


class NnxPytree(ClassRule):
    """`nnx.Pytree`, which is the base of modules, optimizers and `Rngs`."""

    is_stateful = True
    has_plain_attributes = False
    hidden_attributes = ("_pytree__state",)

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "flax.nnx.pytreelib", "Pytree")

    def is_class_bookkeeping(self, name: str) -> bool:
        return name.startswith("_pytree__")

    def adopt(self, instance: object) -> None:
        object.__setattr__(instance, "_pytree__state", sys.modules["flax.nnx.pytreelib"].PytreeState())

    def can_update(self, instance: Any) -> bool:
        return instance._pytree__state.trace_state.is_valid()

    def require_can_update(self, instance: Any) -> None:
        instance._check_valid_context(lambda: f"Cannot mutate {type(instance).__name__} from a different trace level")


class NnxAttributeKinds(ClassRule):
    """The immutable mapping in which a module lists its data attributes."""

    table_attribute = Step(ATTR, "_mapping")

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "flax.nnx.graphlib", "HashableMapping")


class NnxStateSharding(ClassRule):
    """`nnx.StateSharding`, which chooses a sharding for each Variable by filters."""

    is_sharding_prefix = True

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "flax.nnx.transforms.compilation", "StateSharding")

    def spread(self, prefix: Any, value: object) -> Iterator[tuple[object, object]]:
        _, state = sys.modules["flax.nnx.graphlib"].flatten(value, graph=True)
        for path, variable in state:
            sharding = self.sharding_at(prefix, path, variable)
            yield from ((leaf, sharding) for leaf in jax.tree.leaves(variable))

    def sharding_at(self, prefix: Any, path: tuple, variable: object) -> object:
        return prefix.map_prefix(path, variable)


class NnxPrefix(NnxStateSharding):
    """What `nnx.prefix` gives in graph mode: the state of a module, with a sharding in place of each Variable."""

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "flax.nnx.extract", "TreeState")

    def sharding_at(self, prefix: Any, path: tuple, variable: object) -> object:
        return functools.reduce(operator.getitem, path, prefix.state)


RULES = [NnxVariable(), NnxPytree(), NnxAttributeKinds(), NnxStateSharding(), NnxPrefix()]
