"""Every Python example in the docs runs.

A page's examples run in order, in one namespace and an empty folder. A comment of the form
``<!-- setup ... -->`` holds Python that makes the files which the examples name.
"""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```|^<!-- setup\n(.*?)^-->", re.S | re.M)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text()
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)
    for match in CODE.finditer(text):
        lines_above = "\n" * (text.count("\n", 0, match.start()) + 1)
        exec(compile(lines_above + (match[1] or match[2]), str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", CODE.sub("", page.read_text()))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
