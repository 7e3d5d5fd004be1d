"""Runs the examples of the README and of each page of the manual."""

from pathlib import Path

import pytest
from runner import ROOT, Installation, PageError, run_page

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES)
def test_page(page: str, installation: Installation, tmp_path: Path) -> None:
    try:
        run_page(ROOT / page, installation, tmp_path)
    except PageError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
