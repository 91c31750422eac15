"""The public functions. Each defines a `Transform`, which tells the cache how to run the user's function."""

import jaxstable.integrations  # noqa: F401  # registers the rules of libraries, before anything is wrapped
