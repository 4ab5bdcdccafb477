"""Fused checks and losses that turn PyTorch's device-side asserts into clear, catchable errors.

To find out why a run crashes, put it inside `guard()`, and for a NaN inside `watch(model)`.
`skip_bad_batches()` keeps a run alive, and `scan` checks a data set before training. The
`check_*` functions test one tensor, and the `safe_*` functions and `nn` replace torch's losses.

Every example in the package starts from these imports:

>>> import torch
>>> import pyguard_kernels as pg
>>> pg.safe_cross_entropy(torch.zeros(2, 3), torch.tensor([0, 255]))
Traceback (most recent call last):
pyguard_kernels.GuardError: cross_entropy: 1 of 2 target values is not a class in 0..2
...
"""

import importlib
from typing import TYPE_CHECKING, Any

# First, so that an old torch is refused before anything else trips over it.
from pyguard_kernels.runtime import backend as _backend  # noqa: F401

# isort: split
from pyguard_kernels import nn
from pyguard_kernels.checks import (
    check_dtype,
    check_finite,
    check_index,
    check_probability,
    check_range,
    safe_cast,
)
from pyguard_kernels.diagnosis.report import GuardError, GuardWarning, Report
from pyguard_kernels.ops import (
    OverlapSums,
    confusion_matrix,
    iou,
    overlap_sums,
    safe_binary_cross_entropy,
    safe_binary_cross_entropy_with_logits,
    safe_cross_entropy,
    safe_dice_loss,
    safe_embedding,
    safe_nll_loss,
    safe_one_hot,
    safe_sigmoid_focal_loss,
)
from pyguard_kernels.runtime.deferral import deferred, flush

if TYPE_CHECKING:
    from pyguard_kernels.guarding import disable, enable, guard
    from pyguard_kernels.scanning import scan
    from pyguard_kernels.skipping import skip_bad_batches
    from pyguard_kernels.watching import watch

__version__ = "0.1.0"
__all__ = [
    "GuardError",
    "GuardWarning",
    "OverlapSums",
    "Report",
    "check_dtype",
    "check_finite",
    "check_index",
    "check_probability",
    "check_range",
    "confusion_matrix",
    "deferred",
    "disable",
    "enable",
    "flush",
    "guard",
    "iou",
    "nn",
    "overlap_sums",
    "safe_binary_cross_entropy",
    "safe_binary_cross_entropy_with_logits",
    "safe_cast",
    "safe_cross_entropy",
    "safe_dice_loss",
    "safe_embedding",
    "safe_nll_loss",
    "safe_one_hot",
    "safe_sigmoid_focal_loss",
    "scan",
    "skip_bad_batches",
    "watch",
]

# The tools are imported on first use, which keeps `import pyguard_kernels` quick.
_TOOLS = {
    "guard": "guarding",
    "enable": "guarding",
    "disable": "guarding",
    "watch": "watching",
    "scan": "scanning",
    "skip_bad_batches": "skipping",
}


def __getattr__(name: str) -> Any:
    if name not in _TOOLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_TOOLS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
