"""`backend` runs a test on every CPU instruction set, on emulated CUDA and on a real GPU."""

import gc
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import pyguard_kernels as pg
from pyguard_kernels import _native
from pyguard_kernels.runtime import backend as runtime_backend
from pyguard_kernels.runtime.ledger import ledger
from tests import emulator as emulation
from tests.emulator.autograd import run_backward_on_device_thread

# Or Inductor first spends half a minute on trying each instruction set that the CPU reports.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PYGUARD_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate] if "PYGUARD_NO_SHRINKING" in os.environ else list(Phase),
)
settings.load_profile("quick")

HAS_GPU = torch.cuda.is_available() and _native.cuda_version is not None
GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else []
BACKENDS = [*_native.usable_isas(), "emulated", *GPU]


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def put(self, t):
        """`t` on this back end's device, with its strides and its offset kept."""
        if t is None or self.device == "cpu":
            return t
        storage = t.untyped_storage().cuda()
        moved = torch.empty(0, dtype=t.dtype, device="cuda")
        return moved.set_(storage, t.storage_offset(), t.shape, t.stride())


@pytest.fixture
def emulator(monkeypatch):
    """CPU tensors go through the CUDA source, and verdicts arrive only when waited for.

    Yields the controls of tests/emulator/runtime.cpp.
    """
    native, controls = emulation.modules()
    controls.reset(0)
    runtime_backend.native = native
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", run_backward_on_device_thread)
    yield controls
    try:
        pg.flush()  # a backward pass leaves its fingerprint to be read
    finally:
        runtime_backend.native = _native
    assert controls.pushed_contexts() == 0


@pytest.fixture(params=BACKENDS)
def backend(request):
    previous = _native.current_isa()
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    elif request.param != "cuda":
        _native.select_isa(request.param)
    yield Backend(request.param)
    _native.select_isa(previous)


@pytest.fixture(params=["emulated", *GPU])
def gpu(request):
    """The device name for tensors whose checks are to run as CUDA kernels."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return Backend(request.param).device


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """What is alive between files is mostly torch and pytest: millions of objects to walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_and_nothing_left_pending():
    torch.manual_seed(0)
    yield
    assert runtime_backend.native is _native
    if HAS_GPU:
        pg.flush()
    assert ledger.is_idle()
