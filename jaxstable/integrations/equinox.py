"""Equinox: to its filters, a Python scalar in a module is a setting and an array is a parameter."""

import sys
from collections.abc import Collection

from jaxstable import origins
from jaxstable.capture import rules
from jaxstable.capture.rules import ClassRule, LibraryRule
from jaxstable.capture.snapshot import Kind, Node, Snapshot

_FILTERING_MODULES = ("equinox._ad", "equinox._filters", "equinox._jit", "equinox._vmap_pmap")


class EquinoxModule(ClassRule):
    """`equinox.Module`."""

    returns_scalars_unchanged = True
    stays_a_tree_when_wrapped = True

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "equinox", "Module")

    def scalars_are_settings(self, instance: object) -> bool:
        return type(instance).__module__.startswith("equinox.nn.")


class EquinoxMethod(EquinoxModule):
    """The pytree that Equinox gives in place of a bound method."""

    is_bound_method = True

    def applies_to(self, cls: type) -> bool:
        return super().applies_to(cls) and cls.__module__.startswith("equinox.") and cls.__name__ == "BoundMethod"


class Equinox(LibraryRule):
    """The filtered transformations."""

    stateless_package = "equinox"
    has_transforms = True
    environment_prefixes = ("EQX_",)
    computing_modules = ("equinox.",)

    def scalars_to_keep(self, snapshot: Snapshot) -> Collection[Node]:
        """Those in modules and containers, if the code filters. As tracers they would be trained as parameters."""
        scalars = [node for node in snapshot.of_kind(Kind.SCALAR) if node.depth > 1 and not node.stateful]
        if not scalars or "equinox" not in sys.modules:
            return ()
        modules = {origins.module_name_of(node.value) for node in snapshot.of_kind(Kind.KNOWN, Kind.IDENTITY)}
        return () if modules.isdisjoint(_FILTERING_MODULES) else scalars


RULES = [EquinoxMethod(), EquinoxModule(), Equinox()]
