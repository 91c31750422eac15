"""Runs a program again on one disk cache: in a new process, or more quickly in this one with its memory cleared."""

import json
import os
import subprocess
import sys
import textwrap
import types
from typing import NamedTuple

import jax
from checks import python_calls, xla_compiles

from jaxstable.cache import functions

HEADER = """\
import abc, collections, dataclasses, enum, functools, json, operator, os, pathlib, random, sys, time, typing
import jax, jax.numpy as jnp, numpy as np
import jaxstable as js
"""
# `work(call)` gives the result, how often a function named `core` was entered, and how many programs XLA compiled.
MEASURING = """
def work(call):
    entered, compiled = [], []
    listener = lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))
    jax.monitoring.register_event_duration_secs_listener(listener)
    sys.setprofile(lambda frame, event, _: entered.append(event == "call" and frame.f_code.co_name == "core"))
    result = call()
    sys.setprofile(None)
    jax.monitoring.unregister_event_duration_listener(listener)
    return [jax.tree.map(lambda x: np.asarray(x).tolist(), result), sum(entered), sum(compiled)]
"""


class Project:
    """A folder with some modules and a disk cache. Its `job.py` prints one JSON value."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(source) if name.endswith(".py") else source)

    def write_job(self, source):
        self.write("job.py", MEASURING + textwrap.dedent(source))

    def start(self, *arguments, **variables):
        environment = {**os.environ, "JAXSTABLE_CACHE_DIR": self.cache, "PYTHONHASHSEED": "random", **variables}
        return subprocess.Popen(
            [sys.executable, "-B", *(arguments or ["job.py"])],
            cwd=self.folder,
            env={name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        output, self.errors = process.communicate(timeout=200)
        assert process.returncode == 0, self.errors[-3000:]
        return json.loads(output)

    def run(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))


def restart(folder, source):
    """Forget all that is in memory, and run this source as the module `job`."""
    jax.clear_caches()
    functions.clear_all()
    path, module = folder / "job.py", types.ModuleType("job")
    path.write_text(HEADER + textwrap.dedent(source))
    module.__file__, sys.modules["job"] = str(path), module
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


class Work(NamedTuple):
    result: object
    traces: int  # of the function named `core`
    compiles: int

    @property
    def is_warm(self):
        return self.traces == self.compiles == 0


def work(function, *args, **kwargs):
    with python_calls("core") as entered, xla_compiles() as compiled:
        result = function(*args, **kwargs)
    return Work(result, len(entered), len(compiled))
