"""What users install."""

import pathlib
import shutil
import subprocess
import sys
import zipfile

ROOT = pathlib.Path(__file__).parent.parent


def python(code, cwd):
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_wheel_runs_outside_the_checkout_without_flax(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert {path.name for path in site.glob("*.py")} == {"_jaxstable_pytest.py"}
    assert (site / "jaxstable" / "py.typed").exists()
    code = (
        "import sys; sys.modules['flax'] = None\n"
        "import jaxstable\n"
        "assert 'site' in jaxstable.__file__.split('/')\n"
        "print(jaxstable.cond_dispatch(lambda x: x if x > 0 else -x)(-2.0))"
    )
    assert python(code, site) == "2.0"


def test_import_starts_no_backend_and_patches_nothing(tmp_path):
    code = (
        "import sys, jax\n"
        "from jax._src import core, pjit, xla_bridge\n"
        "watched = [jax, jax.lax, pjit, core.Tracer, core.ShapedArray]\n"
        "before = [dict(vars(each)) for each in watched]\n"
        "import jaxstable\n"
        "changed = [k for old, each in zip(before, watched) for k in old if vars(each)[k] is not old[k]]\n"
        "print(changed, xla_bridge.backends_are_initialized(), 'flax' in sys.modules)"
    )
    assert python(code, tmp_path) == "[] False False"


def test_pytest_plugin_does_not_import_jax(tmp_path):
    assert python("import sys, _jaxstable_pytest; print('jax' in sys.modules)", tmp_path) == "False"
