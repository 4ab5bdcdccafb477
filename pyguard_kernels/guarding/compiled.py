"""Runs compiled code eagerly: Inductor's kernels bypass the dispatcher, and so any check."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import eval_frame

from pyguard_kernels.guarding.patching import replaced, shared

_callback_from_stance = eval_frame._callback_from_stance
_has_said_so = False


@shared
def run_eagerly() -> Iterator[None]:
    with (
        torch.compiler.set_stance("force_eager"),
        replaced(eval_frame, "_callback_from_stance", _say_so_once),
    ):
        yield


def _say_so_once(callback: Any) -> Any:
    """Every compiled function asks this on entry, so a program with none is told nothing."""
    global _has_said_so
    if callback and not _has_said_so:
        _has_said_so = True
        warnings.warn(
            "pyguard runs torch.compile regions eagerly, so that it can check them. To leave them "
            "compiled and unchecked, pass keep_compiled=True (pyguard run --keep-compiled).",
            RuntimeWarning,
            stacklevel=3,
        )
    return _callback_from_stance(callback)
