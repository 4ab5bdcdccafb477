"""The package as a user first meets it: its import, its commands, and the manual's examples."""

import re

import pytest

import pyguard_kernels as pg
from tests.helpers import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    done = run_script(tmp_path, "\n".join(examples_of(page)))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in pg.__all__ if not getattr(pg, name) or name not in manual] == []


@pytest.mark.slow
def test_the_import_is_light_and_leaves_cuda_alone(tmp_path):
    source = """
        import sys, torch
        before = set(sys.modules)
        import pyguard_kernels
        print(set(sys.modules) - before)
        assert not torch.cuda.is_initialized()
    """
    done = run_script(tmp_path, source)
    assert done.returncode == 0, done.stderr
    assert not re.search("typer|rich|PIL|jinja2|_dynamo|sympy", done.stdout)


@pytest.mark.slow
def test_an_old_torch_is_refused_by_name(tmp_path):
    done = run_script(
        tmp_path, "import torch; torch.__version__ = '2.9.1+cu128'; import pyguard_kernels"
    )
    assert "ImportError: pyguard_kernels needs torch 2.10 or later" in done.stderr


@pytest.mark.slow
def test_the_demo_recovers_and_learns(tmp_path):
    done = run_script(tmp_path, (ROOT / "examples" / "demo.py").read_text())
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", done.stdout)]
    assert "target[3, 17, 40] = 255" in done.stdout and losses[-1] < losses[0] / 10


@pytest.mark.slow
def test_info_shows_the_instruction_set_in_use(tmp_path):
    isa = pg._native.usable_isas()[-1]
    done = run_script(
        tmp_path, "from pyguard_kernels.cli.info import info; info()", env={"PYGUARD_ISA": isa}
    )
    assert re.search(rf"CPU in use +{isa}, ", done.stdout) and "CUDA kernels" in done.stdout
