"""The real stages of `make gpu`, as far as they can be shown quickly and without a card."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pyguard_kernels import _native
from pyguard_kernels.selftest.expect import Mismatch
from tests import emulator as emulation
from tests.conftest import HAS_GPU
from tests.helpers import ROOT
from tools.gpu import masks
from tools.gpu.stages import stages_for


def make_gpu(results, *settings):
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"RESULTS={results}", *settings]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my masks"
    folder.mkdir()
    labels = (np.arange(23 * 31).reshape(23, 31) // 100).astype(np.uint8)
    labels[0] = masks.VOID
    Image.fromarray(labels).save(folder / "bytes.png")
    Image.fromarray(np.minimum(labels, 254)).save(folder / "every byte is taken.png")
    Image.fromarray(labels.astype(np.uint16) + 40).save(folder / "wide.PNG")
    return folder


def test_a_rehearsal_has_every_stage_and_says_how_it_stands_in():
    real, rehearsed = (stages_for(device, Path("masks")) for device in ("cuda", "cpu"))
    assert [stage.name for stage in real] == [stage.name for stage in rehearsed]
    assert all(stage.command for stage in real) and all(stage.note for stage in rehearsed)
    unrehearsed = [stage.name for stage in rehearsed if not stage.command]
    assert unrehearsed == ["memcheck", "racecheck", "synccheck"]


def test_every_path_that_a_stage_names_exists():
    words = {word.removeprefix("--ignore=") for s in stages_for("cuda", None) for word in s.command}
    paths = [word for word in words if word.startswith("tests/")]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.slow
def test_make_takes_masks_through_the_emulator(folder, tmp_path):
    emulation.library()
    done = make_gpu(tmp_path / "out", "DEVICE=cpu", f"MASKS={folder}", "STAGES=masks memcheck")
    assert done.returncode == 0, done.stdout
    assert "3 passed" in done.stdout and "both found 256 at [0, 15, 10]" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="shows what happens without one")
def test_without_a_gpu_it_fails_before_it_builds(tmp_path):
    done = make_gpu(tmp_path)
    assert done.returncode != 0 and "build: before its first case: Torch sees no GPU" in done.stdout
    assert "passed" not in done.stdout


def test_masks_fail_on_a_kernel_that_differs_from_the_cpus(folder, monkeypatch):
    native, controls = emulation.modules()
    controls.reset(0)
    _, compare = masks.cases(folder, "cpu", native)[0]
    compare()
    assert controls.calls("launch") > 0

    def backward(*arguments, real=native.cross_entropy_backward):
        real(*arguments)
        arguments[-1][0, 2, 5, 5] += 1e-4

    monkeypatch.setattr(native, "cross_entropy_backward", backward)
    with pytest.raises(Mismatch, match=r"class 2's gradient\[0, 5, 5\]"):
        compare()


def test_masks_that_hold_no_class_ids_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no PNG file"):
        masks.cases(tmp_path, "cpu", _native)
    Image.new("RGB", (4, 4), "red").save(tmp_path / "colour.png")
    with pytest.raises(ValueError, match="holds colours"):
        masks.cases(tmp_path, "cpu", _native)[0][1]()
