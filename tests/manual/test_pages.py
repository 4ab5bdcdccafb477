"""Every page's Python runs and prints what its `output` blocks show, and its links work."""

import re

import pytest

import pyguard_kernels as pg
from tests.helpers import ROOT, run_script
from tests.manual.pages import (
    ON_THE_CPU,
    PAGES,
    anchors_of,
    assert_shows,
    blocks_of,
    examples_of,
    prose_of,
)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    done = run_script(tmp_path, "\n".join(examples_of(page)))
    assert done.returncode == 0, done.stderr
    for shown in blocks_of(page, "output"):
        assert_shows(f"...{shown}...", done.stdout)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in pg.__all__ if not getattr(pg, name) or name not in manual] == []


@pytest.mark.slow
def test_the_demo_prints_the_readmes_message_and_then_learns(tmp_path):
    done = run_script(tmp_path, (ROOT / "examples" / "demo.py").read_text(), env=ON_THE_CPU)
    shown = blocks_of(ROOT / "README.md", "text")[1].replace("examples/demo.py", "script.py")
    assert_shows(f"...{shown}...", done.stdout)
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 10
