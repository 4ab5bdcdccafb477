import re

import pytest

from buildkit.native import CSRC
from tests.native.mutations import MUTATIONS, is_caught


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_line_to_break_is_there(name):
    file, pattern, *_ = MUTATIONS[name]
    assert len(re.findall(pattern, (CSRC / file).read_text())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", list(MUTATIONS)[:2])
def test_the_emulator_catches(name):
    assert is_caught(name)
