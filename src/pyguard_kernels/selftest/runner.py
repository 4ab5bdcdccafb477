"""Takes one device through every family, printing each verdict as it comes."""

import enum
import warnings
from functools import partial

import torch

from pyguard_kernels.selftest import losses, scans, segmentation, survival, timings
from pyguard_kernels.selftest.devices import why_unserved
from pyguard_kernels.selftest.expect import Case, Family, Mismatch
from pyguard_kernels.selftest.segmentation import EVEN_RESIZES, IN_PLACE, RESIZES, in_every_dtype

_softmax, _sigmoid = (partial(segmentation.overlap, name) for name in ("softmax", "sigmoid"))

FAMILIES: dict[str, Family] = {
    "checks, integers": scans.integers,
    "checks, floats": scans.floats,
    "checks, whole floats": scans.whole_floats,
    "checks, strided": scans.strided,
    "checks, lists": scans.lists,
    "checks, large": scans.large,
    "cross entropy, 2 to 4 planes": partial(losses.cross_entropy, losses.FEW_PLANES),
    "cross entropy, planes": partial(losses.cross_entropy, losses.PLANES),
    "cross entropy, short rows": partial(losses.cross_entropy, losses.SHORT_ROWS),
    "cross entropy, rows": partial(losses.cross_entropy, losses.ROWS),
    "cross entropy, failures": losses.cross_entropy_failures,
    "BCE, flat": losses.binary_flat,
    "BCE, general": losses.binary_general,
    "BCE, failures": losses.binary_failures,
    "losses, large": losses.large,
    "cross entropy, resized": in_every_dtype(segmentation.cross_entropy, RESIZES),
    "overlap sums, softmax": in_every_dtype(_softmax, IN_PLACE),
    "overlap sums, softmax, resized": in_every_dtype(_softmax, RESIZES),
    "overlap sums, sigmoid": in_every_dtype(_sigmoid, IN_PLACE),
    "overlap sums, sigmoid, resized": in_every_dtype(_sigmoid, RESIZES),
    "focal loss": in_every_dtype(segmentation.focal, IN_PLACE),
    "confusion matrix": in_every_dtype(segmentation.confusion, IN_PLACE),
    "confusion matrix, resized": in_every_dtype(segmentation.confusion, EVEN_RESIZES),
    "segmentation, failures": segmentation.failures,
    "segmentation, large": segmentation.large,
    "working on after a bad label": survival.cases,
}
_SHOWN = 3  # failures of one family, so that the whole still fits in a bug report


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    UNSERVED = "NOT TESTED"


def _say(text: str) -> None:
    print(f"  {text}", flush=True)


def _in_a_line(error: Exception) -> str:
    first = str(error).partition("\n")[0]
    return first if isinstance(error, Mismatch) else f"{type(error).__name__}: {first}"


def _failure_of(case: Case, device: torch.device) -> str | None:
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            # Falling back on a CPU copy gives the right answer, with this kind of warning.
            warnings.simplefilter("error", RuntimeWarning)
            case.run(device)
    except Exception as error:
        return f"{case.name}: {_in_a_line(error)}"
    return None


def _passes(name: str, family: Family, device: torch.device) -> bool:
    """Raises if the device has stopped working, since every later case would fail with it."""
    cases, failures = list(family()), 0
    for case in cases:
        if failure := _failure_of(case, device):
            failures += 1
            if failures <= _SHOWN:
                _say(f"FAILED {name}: {failure}")
            why_unserved(device)
    verdict = f"FAILED {failures} of" if failures else "passed"
    _say(f"{name:<38}{verdict} {len(cases)} cases")
    return not failures


def examine_device(device: torch.device, with_timings: bool = True) -> Verdict:
    try:
        if reason := why_unserved(device):
            _say(f"No kernel ran, and its tensors are checked on a CPU copy: {reason}.")
            return Verdict.UNSERVED
        passes = [_passes(name, family, device) for name, family in FAMILIES.items()]
        if not all(passes):
            return Verdict.FAILED
        for line in timings.lines(device) if with_timings else ():
            _say(line)
    except RuntimeError as error:
        _say(f"The device failed, so nothing more ran on it: {_in_a_line(error)}")
        return Verdict.FAILED
    return Verdict.PASSED
