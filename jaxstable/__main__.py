"""`python -m jaxstable script.py`: runs an unchanged program and reports where it compiled, or fixes that."""

import argparse
import atexit
import builtins
import contextlib
import importlib.util
import json
import os
import pkgutil
import runpy
import sys
import time
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from typing import Any

from jaxstable import settings
from jaxstable.diagnostics import deferred
from jaxstable.diagnostics.report import Report

# Start-up dominates a run if compiles take this share of it, counted from when it has imported JAX.
_DOMINANT_SHARE = 0.25
_WORTH_SAVING_SECONDS = 0.2


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m jaxstable",
        usage="%(prog)s [--fix] [--json FILE] (script.py | -m module) [ARGS ...]",
        description="Run a Python program unchanged, then print to stderr where JAX compiled and what would help.",
        allow_abbrev=False,
    )
    parser.add_argument("--fix", action="store_true", help="remove the needless compiles, as jaxstable.install() does")
    parser.add_argument("--json", metavar="FILE", help="also save the report as JSON")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", help="the script or module; everything after it is passed on")
    # argparse would read the program's own options, and drop its "--".
    position = 0
    while position < len(argv) and argv[position].startswith("-"):
        position += 2 if argv[position] == "--json" else 1
    options = parser.parse_args(argv[: position + 1])
    options.arguments = argv[position + 1 :]
    return options


def _module_exists(name: str) -> bool:
    """Only the top package is looked up: importing more here would run its code unwatched."""
    try:
        return importlib.util.find_spec(name.partition(".")[0]) is not None
    except (ImportError, ValueError):
        return False


def _problem(options: argparse.Namespace) -> str | None:
    if options.is_module and not _module_exists(options.program):
        return f"no module named {options.program!r}"
    if not options.is_module and not os.path.exists(options.program):
        return f"cannot open {options.program!r}: no such file"
    if options.json and (os.path.isdir(options.json) or not os.access(os.path.dirname(options.json), os.W_OK)):
        return f"cannot write the report to {options.json!r}"
    return None


def _run(options: argparse.Namespace) -> None:
    """In a `__main__` that lasts, as threads and exit handlers need it after the last line has run."""
    sys.argv = [options.program, *options.arguments]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if options.is_module:
        runpy._run_module_as_main(options.program)  # type: ignore[attr-defined]
        return
    path = os.path.abspath(options.program)
    if pkgutil.get_importer(path) is not None:  # a directory or a zip file
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    main.__file__, main.__loader__ = path, loader
    code: Any = loader.get_code("__main__") if path.endswith(".pyc") else compile(loader.get_data(path), path, "exec")
    exec(code, vars(main))


def _print_exception(error: BaseException) -> None:
    """As Python would have, without the frames that lead from here to the program."""
    tb = error.__traceback__
    while tb is not None and (tb.tb_frame.f_globals is globals() or tb.tb_frame.f_globals is vars(runpy)):
        tb = tb.tb_next
    sys.excepthook(type(error), error.with_traceback(tb), tb)


def _advice_on_start_up(report: Report, seconds: float) -> str | None:
    spent = report._storable_seconds()
    if settings.cache_dir() is not None or spent < max(_WORTH_SAVING_SECONDS, _DOMINANT_SHARE * seconds):
        return None
    covered = "" if report._is_of_switch else " With --fix, that covers plain jax.jit too."
    return (
        f"Tracing and compiling took {spent:.1f} s of this run's {seconds:.1f} s. Set JAXSTABLE_CACHE_DIR to a folder "
        f"of your own, and the next run loads the programs from there.{covered}"
    )


def _finish(report: Report, watching: contextlib.ExitStack, json_path: str | None, process: int) -> None:
    watching.close()
    if os.getpid() != process:
        return
    print(f"\njaxstable: {report}", file=sys.stderr)
    if (advice := _advice_on_start_up(report, time.perf_counter() - report._opened_at)) is not None:
        print(f"\n{advice}", file=sys.stderr)
    if json_path:
        with open(json_path, "w", encoding="utf-8") as file:
            json.dump(report._as_json(), file, indent=2)


def _install() -> None:
    from jaxstable.switch.install import install  # which imports JAX

    install()


def main(argv: Sequence[str]) -> object:
    options = _parse(argv)
    options.json = options.json and os.path.abspath(options.json)  # the program may change directory
    if problem := _problem(options):
        print(f"jaxstable: {problem}", file=sys.stderr)
        return 2
    report, watching = Report(is_of_switch=options.fix), contextlib.ExitStack()
    watching.enter_context(deferred.watching(report, _install) if options.fix else deferred.watching(report))
    # Registered first, so it runs after the program's own threads and exit handlers.
    atexit.register(_finish, report, watching, options.json, os.getpid())
    try:
        _run(options)
    except SystemExit as exit:
        return exit.code
    except BaseException as error:
        _print_exception(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))  # type: ignore[arg-type]
