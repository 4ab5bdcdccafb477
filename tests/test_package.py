"""The package as a user first meets it: its import and its commands."""

import re

import pytest

import pyguard_kernels as pg
from tests.helpers import run_script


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
def test_info_shows_the_instruction_set_in_use(tmp_path):
    isa = pg._native.usable_isas()[-1]
    done = run_script(
        tmp_path, "from pyguard_kernels.cli.info import info; info()", env={"PYGUARD_ISA": isa}
    )
    assert re.search(rf"CPU in use +{isa}, ", done.stdout) and "CUDA kernels" in done.stdout
