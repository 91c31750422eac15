"""Equinox: to its filters, a Python scalar in a module is a setting and an array is a parameter."""

from collections.abc import Collection

from jaxstable import origins
from jaxstable.capture import rules
from jaxstable.capture.rules import ClassRule, LibraryRule
from jaxstable.capture.snapshot import Kind, Node, Snapshot

_FILTERING_MODULES = ("equinox._ad", "equinox._filters", "equinox._jit", "equinox._vmap_pmap")


class EquinoxModule(ClassRule):
    """`equinox.Module`."""

    returns_scalars_unchanged = True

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

    def scalars_to_keep(self, snapshot: Snapshot) -> Collection[Node]:
        """Those in modules, if the code filters. As tracers they would count as parameters, and be trained."""
        scalars = [
            node
            for node in snapshot.of_kind(Kind.SCALAR)
            if node.parent is not None and isinstance(rules.for_value(node.parent.value), EquinoxModule)
        ]
        if not scalars:
            return ()
        modules = {origins.module_name_of(node.value) for node in snapshot.of_kind(Kind.KNOWN, Kind.IDENTITY)}
        return () if modules.isdisjoint(_FILTERING_MODULES) else scalars


RULES = [EquinoxMethod(), EquinoxModule(), Equinox()]
