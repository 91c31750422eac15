"""The pytest plugin. pytest loads it for every run, so it imports nothing else until the fixture is used."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import pytest


@pytest.fixture
def assert_no_compiles() -> Callable[..., AbstractContextManager]:
    """`jaxstable.assert_no_compiles`: use it as `with assert_no_compiles(): ...` after a warm-up call."""
    import jaxstable

    return jaxstable.assert_no_compiles
