"""Starts watching at the moment a program imports JAX, so that it can set JAX's environment variables first."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from jaxstable.diagnostics.report import Report


class _AfterJax(importlib.abc.MetaPathFinder):
    """Runs an action once JAX has been imported, and then removes itself."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_searching = action, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name != "jax" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        load = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            sys.meta_path.remove(self)  # only now: a program may look JAX up without importing it
            del spec.loader.exec_module
            load(module)
            self._action()

        spec.loader.exec_module = exec_module
        return spec


@contextlib.contextmanager
def watching(report: Report, then: Callable[[], object] = lambda: None) -> Iterator[None]:
    """`then` is called once the watching has started."""
    with contextlib.ExitStack() as stack:

        def start() -> None:
            stack.enter_context(importlib.import_module("jaxstable.diagnostics.recorder").recording(report))
            then()

        if "jax" in sys.modules:
            start()
        else:
            sys.meta_path.insert(0, _AfterJax(start))
        yield
