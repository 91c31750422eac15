"""Flax NNX: modules and Variables are changed in place, and each knows which trace may do so."""

import sys
from typing import Any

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


RULES = [NnxVariable(), NnxPytree(), NnxAttributeKinds()]
