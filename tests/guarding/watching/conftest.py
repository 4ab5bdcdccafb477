"""`watch` runs with verdicts at once and, through the emulator, as late as they can come."""

import pytest
import torch

from tests.conftest import HAS_GPU


@pytest.fixture(
    params=["cpu", "emulator", *([pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else [])]
)
def place(request):
    if request.param == "emulator":
        request.getfixturevalue("emulator")
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield
