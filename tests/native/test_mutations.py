import pytest

from tests.native.mutations import MUTATIONS, is_caught


@pytest.mark.slow
@pytest.mark.parametrize("name", list(MUTATIONS)[:3])
def test_the_emulator_catches(name):
    assert is_caught(name)
