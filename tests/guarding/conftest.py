import pytest
import torch

from tests.conftest import HAS_GPU


@pytest.fixture(params=["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else [])])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _new_call_sites_and_guard_left_off():
    from pyguard_kernels.guarding import state, suspicions

    suspicions.forget()
    yield
    assert state.options is None


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
