"""Which JAX is installed, and whether it is one that we know."""

import re

import jax

OLDEST = (0, 10, 2)
FIRST_UNSUPPORTED = (0, 13)
INSTALLED = tuple(int(number) for number in re.findall(r"\d+", jax.__version__)[:3])


def requirement() -> str:
    oldest, too_new = (".".join(map(str, version)) for version in (OLDEST, FIRST_UNSUPPORTED))
    return f"jax>={oldest},<{too_new}"


def require_supported() -> None:
    if not OLDEST <= INSTALLED < FIRST_UNSUPPORTED:
        raise ImportError(
            f"jaxstable needs {requirement()}, but found jax {jax.__version__}. "
            f'Install a supported version with: pip install "{requirement()}"'
        )
