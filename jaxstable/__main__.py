"""`python -m jaxstable script.py`: runs an unchanged program and reports where it compiled."""

import argparse
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Sequence

from jaxstable.diagnostics import deferred
from jaxstable.diagnostics.report import Report


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m jaxstable",
        usage="%(prog)s [--json FILE] (script.py | -m module) [ARGS ...]",
        description="Run a Python program unchanged, then print to stderr where JAX compiled and what would help.",
        allow_abbrev=False,
    )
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
    sys.argv = [options.program, *options.arguments]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(options.program))
        runpy.run_path(options.program, run_name="__main__")


def _print_exception(error: BaseException) -> None:
    """As Python would have, without the frames that lead from here to the program."""
    tb = error.__traceback__
    while tb is not None and (tb.tb_frame.f_globals is globals() or tb.tb_frame.f_globals is vars(runpy)):
        tb = tb.tb_next
    if tb is None and isinstance(error, ImportError):
        print(f"jaxstable: {error}", file=sys.stderr)
    else:
        sys.excepthook(type(error), error.with_traceback(tb), tb)


def main(argv: Sequence[str]) -> object:
    options = _parse(argv)
    options.json = options.json and os.path.abspath(options.json)  # the program may change directory
    if problem := _problem(options):
        print(f"jaxstable: {problem}", file=sys.stderr)
        return 2
    status: object = 0
    report = Report()
    with deferred.watching(report):
        try:
            _run(options)
        except SystemExit as exit:
            status = exit.code
        except BaseException as error:
            _print_exception(error)
            status = 130 if isinstance(error, KeyboardInterrupt) else 1
    print(f"\njaxstable: {report}", file=sys.stderr)
    if options.json:
        with open(options.json, "w", encoding="utf-8") as file:
            json.dump(report._as_json(), file, indent=2)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))  # type: ignore[arg-type]
