import functools
import sys

import disk_checks
import pytest

import jaxstable as js


@pytest.fixture
def project(tmp_path):
    return disk_checks.Project(tmp_path)


@pytest.fixture
def restart(tmp_path):
    """With the disk cache on, in the folder `cache` of `tmp_path`."""
    js.set_cache_dir(tmp_path / "cache")
    yield functools.partial(disk_checks.restart, tmp_path)
    js.set_cache_dir(None)
    sys.modules.pop("job", None)
