"""Abseil's flags."""

from collections.abc import Collection

from jaxstable.capture import rules
from jaxstable.capture.rules import ClassRule


class FlagValues(ClassRule):
    """The rule for `FLAGS`, which also lists its flags by the addresses of their modules. Each process has others."""

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "absl.flags", "FlagValues")

    def unread_attributes(self, instance: object) -> Collection[str]:
        return ("__flags_by_module_id",)


RULES = [FlagValues()]
