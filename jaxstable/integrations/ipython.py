"""IPython and Jupyter."""

import sys

from jaxstable.capture.rules import LibraryRule


class IPython(LibraryRule):
    """A cell has a temporary file, and may hold magics."""

    def is_cell_file(self, filename: str) -> bool:
        return "ipykernel" in filename or "ipython-input" in filename

    def cell_as_python(self, text: str) -> str:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        return shell.transform_cell(text) if shell else text


RULES = [IPython()]
