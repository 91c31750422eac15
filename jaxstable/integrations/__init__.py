"""Rules for the libraries that need them. Importing this registers them all, and imports none of the libraries."""

from jaxstable.capture import rules
from jaxstable.integrations import (
    absl,
    equinox,
    flax,
    ipython,
    linen,
    nnx,
    numpyro,
    optax,
    pytest,
    stateless,
    type_checkers,
)

for _integration in (flax, linen, nnx, equinox, optax, numpyro, absl, type_checkers, stateless, pytest, ipython):
    rules.register(*_integration.RULES)
