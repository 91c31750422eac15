import configparser
import pathlib
import runpy
import subprocess
import sys

import jax
import pytest

from jaxstable.compat import version

SETUP = configparser.ConfigParser()
SETUP.read(pathlib.Path(__file__).parents[2] / "setup.cfg")
REQUIREMENTS = SETUP["options"]["install_requires"].split()
(JAX_REQUIREMENT,) = (line for line in REQUIREMENTS if line.startswith("jax>"))


def check_as_if_installed(monkeypatch, found):
    monkeypatch.setattr(jax, "__version__", found)
    namespace = runpy.run_path(version.__file__)
    namespace["require_supported"]()
    return namespace["INSTALLED"]


def test_the_supported_range_is_the_one_that_pip_enforces():
    assert version.requirement() == JAX_REQUIREMENT
    assert version.requirement().replace("jax", "jaxlib") in REQUIREMENTS


@pytest.mark.parametrize("found", ["0.4.38", "0.9.2", "0.10.1", "0.13.0", "0.13.0.dev20270101", "1.0.0"])
def test_an_unsupported_version_is_named_with_the_range(monkeypatch, found):
    with pytest.raises(ImportError) as raised:
        check_as_if_installed(monkeypatch, found)
    assert f"found jax {found}" in str(raised.value)
    assert JAX_REQUIREMENT in str(raised.value)


@pytest.mark.parametrize(
    "found, numbers", [("0.10.2", (0, 10, 2)), ("0.11.0rc1", (0, 11, 0)), ("0.12.10.dev20261201+ab12", (0, 12, 10))]
)
def test_a_supported_version_is_accepted(monkeypatch, found, numbers):
    assert check_as_if_installed(monkeypatch, found) == numbers


def test_import_reports_the_version_before_it_misses_a_private_name(tmp_path):
    code = (
        "import jax, jax._src.core, jax._src.config\n"
        "jax.__version__ = '0.13.0'\n"
        "del jax._src.core.trace_state_clean, jax._src.config.trace_context, jax._src.core.JaxprEqn\n"
        "import jaxstable"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert f"ImportError: jaxstable needs {JAX_REQUIREMENT}, but found jax 0.13.0." in done.stderr
