"""NumPyro: the handlers that are active around a model take part in each of its `sample` statements."""

import sys
from collections.abc import Collection

from jaxstable import origins
from jaxstable.capture.rules import LibraryRule


class NumPyro(LibraryRule):
    """The walk finds the stack of handlers like any other global, so an entry serves only while that is empty."""

    def may_be_used_by(self, modules: Collection[str]) -> bool:
        return "numpyro" in map(origins.package_of, modules)

    def must_inline(self) -> bool:
        """A handler records and replaces values for the inference around it, so the model is part of that trace."""
        primitives = sys.modules.get("numpyro.primitives")
        return primitives is not None and bool(primitives._PYRO_STACK)


RULES = [NumPyro()]
