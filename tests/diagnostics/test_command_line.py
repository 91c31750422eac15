import json
import subprocess
import sys

import pytest

COMPILES_TWICE = "import jax\nfor n in range(2):\n    jax.jit(lambda x: x + n)(1.0)\n"


@pytest.fixture
def run(tmp_path):
    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        command = [sys.executable, "-m", "jaxstable", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def test_script_runs_as_python_would_run_it(run, tmp_path):
    script = (
        "import os, sys, sibling\n"
        "os.environ['JAX_ENABLE_X64'] = '1'\n"
        f"{COMPILES_TWICE}"
        "from jaxstable import stable_jit\n"
        "print(__name__, sys.argv, stable_jit(lambda x: x)(1.0).dtype)\n"
        "os.chdir('..')\n"
        "sys.exit(5)\n"
    )
    done = run("--json", "out.json", "train.py", "--json", "-m", "--", "x", train=script, sibling="")
    assert (done.returncode, done.stdout) == (5, "__main__ ['train.py', '--json', '-m', '--', 'x'] float64\n")
    assert "train.py:5" in done.stderr and "stable_jit" in done.stderr
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["compiles"] == 3
    assert [(site["line"], site["compiles"]) for site in saved["sites"] if site["line"] == 5] == [(5, 2)]


@pytest.mark.parametrize("ending, status", [("raise LookupError('mine')", 1), ("raise KeyboardInterrupt", 130)])
def test_module_that_ends_badly_still_gets_its_report(run, ending, status):
    done = run("-m", "job", job=COMPILES_TWICE + ending)
    assert done.returncode == status
    assert "2 XLA compiles" in done.stderr and ending in done.stderr
    assert "runpy" not in done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent.py"], "cannot open 'absent.py'"),
        (["-m", "absent"], "no module named 'absent'"),
        (["--json", "absent/out.json", "empty.py"], "cannot write"),
    ],
)
def test_bad_arguments_get_one_line(run, arguments, message):
    done = run(*arguments, empty="")
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_help(run):
    done = run("--help")
    assert done.returncode == 0 and "--json FILE" in done.stdout


def test_main_module_lasts_for_threads_and_exit_handlers(run):
    script = (
        "import atexit, importlib.util, os, pickle, threading\n"
        "assert importlib.util.find_spec('jax')\n"
        "class Saved: pass\n"
        "atexit.register(lambda: print(pickle.loads(pickle.dumps(Saved)).__name__, os.path.isabs(__file__)))\n"
        "import jax\n"
        "threading.Timer(0.2, lambda: jax.jit(lambda x: x + 1)(1.0)).start()\n"
    )
    done = run("late.py", late=script)
    assert (done.returncode, done.stdout) == (0, "Saved True\n")
    assert "1 XLA compile " in done.stderr and "late.py:6" in done.stderr


def test_directory_with_a_main_file(run):
    done = run(".", __main__=COMPILES_TWICE)
    assert done.returncode == 0 and "2 XLA compiles" in done.stderr
