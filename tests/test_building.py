"""What a source install chooses and says, and what it leaves a process with."""

import shutil
import sysconfig
from pathlib import Path

import pytest

import pyguard_kernels
from buildkit import requirements, toolkit
from tests.helpers import ROOT, run_script


@pytest.fixture
def nvcc_12(monkeypatch):
    """Gives an nvcc that compiles for 5.0 to 9.0, on a machine with the GPUs that are named."""

    def beside(*gpus):
        answers = {"--list-gpu-code": "sm_50 sm_70 sm_80 sm_86 sm_90", "--version": "release 12.4"}
        monkeypatch.setattr(toolkit, "_output", lambda nvcc, option: answers[option])
        monkeypatch.setattr(toolkit, "_ask_driver", lambda field: gpus)
        return toolkit.Toolkit(Path("nvcc"))

    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return beside


def codes(nvcc):
    return [flag.rpartition("=")[2] for flag in nvcc.architecture_flags()]


@pytest.mark.parametrize("gpus", [(), ("12.0",)], ids=["no GPU", "a GPU newer than nvcc"])
def test_without_a_known_gpu_the_build_is_the_oldest_ptx_and_says_so(nvcc_12, gpus):
    nvcc = nvcc_12(*gpus)
    assert codes(nvcc) == ["compute_70"]
    assert "7.0 (PTX only)" in toolkit.describe_build(nvcc)


def test_the_machines_gpus_get_machine_code_unless_others_are_asked_for(nvcc_12, monkeypatch):
    nvcc = nvcc_12("9.0", "8.6")
    assert codes(nvcc) == ["sm_86", "sm_90", "compute_90"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0;8.0+PTX")
    assert codes(nvcc) == ["sm_70", "sm_80", "compute_80"]


def test_a_missing_compiler_is_named_with_its_remedy(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"(?s)needs a C\+\+ compiler.*apt install g\+\+"):
        requirements.require_compiler()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("CXX", "c++ -U__clang__ -U__GNUC__ -D__GNUC__=8", "needs GCC 9"),
        ("CXX", "c++ -nostdinc++", "cannot build a C..17 program"),
        ("LDFLAGS", "-l:absent.so", "cannot link(?s:.*)absent.so"),
    ],
)
def test_a_compiler_that_will_not_do_is_refused_with_the_reason(monkeypatch, variable, value, says):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=says):
        requirements.require_compiler()


@pytest.mark.slow
def test_missing_python_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(SystemExit, match=r"(?s)no Python\.h.*apt install python3\.\d+-dev"):
        requirements.require_compiler()


@pytest.mark.slow
def test_an_unbuilt_source_tree_says_so(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(pyguard_kernels.__path__[0], tmp_path / "pyguard_kernels", ignore=unbuilt)
    said = run_script(tmp_path, "import pyguard_kernels").stderr
    assert f"imported from {tmp_path / 'pyguard_kernels'}, where its kernels are not built" in said


@pytest.mark.slow
def test_the_kernels_run_on_torchs_threads(tmp_path):
    done = run_script(tmp_path, (ROOT / "tests" / "one_pool.py").read_text())
    assert done.returncode == 0, done.stderr
