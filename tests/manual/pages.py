"""Reads the manual's pages."""

import doctest
import re

from tests.helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
FENCED = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}  # as the output in the manual is


def blocks_of(page, language):
    return [text for kind, text in FENCED.findall(page.read_text()) if kind == language]


def examples_of(page):
    return blocks_of(page, "python")


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def assert_shows(shown, printed):
    """In what a page shows, `...` stands for any text."""
    is_same = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
    assert is_same, f"the page shows:\n{shown}\nbut the output is:\n{printed}"
