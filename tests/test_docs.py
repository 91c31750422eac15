"""The code in the README, the docs and the docstrings runs, and prints what it says."""

import doctest
import pathlib
import re
import runpy

import pytest

import jaxstable

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block of Python, and the block of output right after it if there is one.
BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name)
def test_page_runs(page, tmp_path, capsys):
    blocks, script = BLOCK.findall(page.read_text()), tmp_path / f"{page.stem}.py"
    script.write_text("\n".join(code for code, _ in blocks))
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    assert [output for _, output in blocks if output not in printed] == [], printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", re.sub(r"`[^`]*`", "", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", ["stable_jit", "stable_scan", "cond_dispatch", "key_by", "watch", "install"])
def test_docstring_example(name):
    public = {each: getattr(jaxstable, each) for each in jaxstable.__all__}
    (test,) = doctest.DocTestFinder(recurse=False).find(getattr(jaxstable, name), name, globs=public)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jaxstable.__all__ if name not in reference] == []
