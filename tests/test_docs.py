import subprocess
import sys
from pathlib import Path

import pytest
from pages import BLOCK

import leafwise as lw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_PAGES = {"README"}  # the rest are slow: each starts JAX afresh


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in FIRST_PAGES else pytest.mark.slow)
        for page in PAGES
        if BLOCK.search(page.read_text(encoding="utf-8"))
    ],
)
def test_a_page_prints_what_it_shows(page, tmp_path):
    command = [sys.executable, ROOT / "tests" / "pages.py", page]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_reference_lists_every_public_name():
    lines = (ROOT / "docs" / "reference.md").read_text().splitlines()
    listed = [line.removeprefix("::: leafwise.") for line in lines if line.startswith(":::")]
    assert sorted(listed) == sorted(lw.__all__)
