"""The public functions. Each defines a `Transform`, which tells the cache how to run the user's function."""

# The first checks JAX's version before any other module can trip over it. The second registers the rules of libraries.
from jaxstable import compat, integrations  # noqa: F401
