"""Every valid program gives under each mode what it gives plain. See registry.py to add one."""

import contextlib
import functools
import warnings

import pytest
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.watching import watch_every_module
from tests.valid_programs import autograd, compilers, training  # noqa: F401
from tests.valid_programs.registry import PROGRAMS, Later

MODES = {
    "guard": [pg.guard],
    "guard, kept compiled": [lambda: pg.guard(keep_compiled=True)],
    "guard, fused": [lambda: pg.guard(fuse=True)],
    "guard, all ranks": [pg.guard, lambda: pg.deferred(all_ranks=True)],
    "watch": [watch_every_module],
    "emulated: guard, deferred": [lambda: pg.guard(deferred=True)],
    "emulated: guard and watch": [pg.guard, watch_every_module],
}


def observe(name, blocks):
    """Each leaf of what the program gives, by its path, and the warnings that it caused."""
    torch.compiler.reset()
    suspicions.forget()
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block())
            results = {"result": PROGRAMS[name](), "random state": torch.get_rng_state()}
        results = tree_map_only(Later, lambda later: later.function(), results)
    leaves = {keystr(path): leaf for path, leaf in tree_flatten_with_path(results)[0]}
    return leaves, {str(warning.message) for warning in seen}


@functools.cache
def plain(name):
    return observe(name, [])


def assert_same(leaves, expected, tolerance):
    assert leaves.keys() == expected.keys()
    for path, leaf in leaves.items():
        assert type(leaf) is type(expected[path]), path
        if not isinstance(leaf, torch.Tensor):
            assert leaf == expected[path], path
            continue
        assert leaf.requires_grad == expected[path].requires_grad, path
        torch.testing.assert_close(
            leaf, expected[path], **tolerance, equal_nan=True, msg=f"{path}: {{}}".format
        )


def marked(name):
    is_slow = PROGRAMS[name].__module__ == compilers.__name__
    return pytest.param(name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [marked(name) for name in PROGRAMS])
def test_a_mode_changes_nothing(name, mode, request):
    expected, its_own_warnings = plain(name)
    if mode.startswith("emulated"):
        request.getfixturevalue("emulator")
    leaves, said = observe(name, MODES[mode])
    # A fused kernel rounds in its own way, and so does the CUDA source of a safe function.
    is_exact = "fused" not in mode and not ("emulated" in mode and "safe" in name)
    assert_same(leaves, expected, {"rtol": 0, "atol": 0} if is_exact else {})
    assert said <= its_own_warnings


@pytest.mark.parametrize(
    "spoil",
    [
        lambda leaves: {**leaves, "['result'][1][0]": None},
        lambda leaves: {**leaves, "['result'][0]": leaves["['result'][0]"].detach()},
        lambda leaves: {**leaves, "['result'][0]": leaves["['result'][0]"] * (1 + 2**-22)},
    ],
    ids=["a lost gradient", "a cut graph", "one rounding"],
)
def test_the_comparison_notices(spoil):
    leaves, _ = plain("safe_modules")
    assert spoil(leaves).keys() == leaves.keys()
    with pytest.raises(AssertionError):
        assert_same(spoil(leaves), leaves, {"rtol": 0, "atol": 0})
