"""Runs the benchmarks: `python benchmarks/run.py [group ...]`."""

import argparse
import importlib
import platform

import jax
from timing import HEADING

GROUPS = ("whole", "calls", "scaling", "growth", "processes", "footprint")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}; all by default")
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    jax.config.update("jax_num_cpu_devices", 4)
    print(f"Python {platform.python_version()}, jax {jax.__version__}, {jax.device_count()} {jax.default_backend()}")
    print(HEADING)
    for group in groups:
        for line in importlib.import_module(group).run():
            print(line, flush=True)
