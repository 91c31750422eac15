"""Abseil's flags."""

from collections.abc import Collection

from jaxstable.capture import rules
from jaxstable.capture.rules import ClassRule


class FlagValues(ClassRule):
    """It lists its flags by the addresses of their modules too, which would make each process's key its own."""

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "absl.flags", "FlagValues")

    def unread_attributes(self, instance: object) -> Collection[str]:
        return ("__flags_by_module_id",)


RULES = [FlagValues()]
