import pytest


@pytest.fixture(params=["cpu", "emulator"])
def place(request):
    if request.param == "emulator":
        request.getfixturevalue("emulator")
