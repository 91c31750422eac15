"""Optax: its optimizers and schedules are plain closures."""

from types import FunctionType

from jaxstable import origins
from jaxstable.capture.rules import LibraryRule


class Optax(LibraryRule):
    """Keeps a schedule that has run like one that has not."""

    stateless_package = "optax"
    computing_modules = ("optax.",)
    jits_only_arrays = True

    def is_normalisation(self, function: FunctionType, before: object, after: object) -> bool:
        """The cosine schedule turns its length into a float when it first runs."""
        became_float = type(before) is int and type(after) is float and before == after
        return became_float and origins.package_of(origins.module_name_of(function)) == "optax"


RULES = [Optax()]
