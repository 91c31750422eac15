"""Every private JAX name, equation parameter and error wording that jaxstable uses, and every version difference.

Nothing here has a fallback: what JAX has renamed must fail, at import where that is possible. `tests/compat` checks
each behaviour that we rely on.
"""

from jaxstable.compat import version

version.require_supported()
