"""Takes a folder of real masks through the CUDA kernels, and holds them to the CPU's results.

Real masks have what random labels lack: long runs of one value, odd sizes and absent classes.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import pyguard_kernels as pg
from pyguard_kernels.runtime import backend
from pyguard_kernels.scanning import readers
from pyguard_kernels.selftest.expect import expect_close, expect_equal, expect_failure
from tools.gpu.cases import Case

VOID = 255
_MOST_MASKS = 20  # so that a whole data set cannot use up the card's time
_MOST_LOGITS = 2**29


def _read(path: Path) -> Tensor:
    mask, *_ = readers.read(str(path), readers.MAX_PIXELS)
    if mask.is_colour:
        raise ValueError(f"{path.name} holds colours, not class ids")
    return torch.from_numpy(np.array(mask.pixels))[None]


def _findings(
    logits: Tensor, labels: Tensor, device: str
) -> tuple[Tensor, Tensor, list[pg.Report]]:
    """The loss and gradient of the clean mask, and the reports of one with a bad label."""
    classes = logits.shape[1]
    logits = logits.detach().to(device).requires_grad_()
    calls: dict[str, Callable[[Tensor], Tensor]] = {
        "tensor": lambda t: pg.check_index(t, classes, ignore_index=VOID),
        "target": lambda t: pg.safe_cross_entropy(logits, t, ignore_index=VOID, reduction="sum"),
    }
    is_bad = torch.zeros(labels.shape, dtype=torch.bool)
    is_bad[0, labels.shape[1] * 2 // 3, labels.shape[2] // 3] = True
    bad = classes + (classes == VOID)
    fits = bad <= torch.iinfo(labels.dtype).max
    spoiled = labels.long().masked_fill(is_bad, bad).to(labels.dtype if fits else torch.int32)
    reports = [
        expect_failure(partial(call, spoiled.to(device)), name, spoiled, is_bad)
        for name, call in calls.items()
    ]
    # After the failures, which shows that the device has outlived them.
    loss = calls["target"](calls["tensor"](labels.to(device)))
    (gradient,) = torch.autograd.grad(loss, logits)
    pg.flush()  # the backward kernel has a verdict too
    return loss.detach(), gradient, reports


def _compare(path: Path, device: str, native: Any) -> None:
    stored = _read(path)
    values = stored.long()
    classes = max(2, int(values.masked_fill(values == VOID, 0).max()) + 1)
    if classes * stored.numel() > _MOST_LOGITS:
        raise ValueError(f"{path.name} would need {classes:,} classes at each of its pixels")
    torch.manual_seed(0)
    logits = torch.randn(1, classes, *stored.shape[1:])
    for labels in stored, values:
        cpu_loss, cpu_gradient, cpu_reports = _findings(logits, labels, "cpu")
        with patch.object(backend, "native", native):
            loss, gradient, reports = _findings(logits, labels, device)
        expect_close("loss", loss, cpu_loss.double())
        for c in range(classes):  # which spares several float64 copies of the whole
            expect_close(f"class {c}'s gradient", gradient[:, c], cpu_gradient[:, c].double())
        expect_equal("the reports", reports, cpu_reports)
    height, width = stored.shape[1:]
    print(
        f"{path.name}: {height} x {width}, {classes} classes: the loss is {loss:.8g} and the CPU's "
        f"{cpu_loss:.8g}; both found {reports[0].values[0]} at {list(reports[0].positions[0])}"
    )


def cases(folder: Path, device: str, native: Any) -> list[Case]:
    """`native` is the extension that serves `device`, which in a rehearsal is the emulator."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() == ".png")
    if not paths:
        raise FileNotFoundError(f"there is no PNG file under {folder}")
    if len(paths) > _MOST_MASKS:
        print(f"Taking the first {_MOST_MASKS} of {len(paths):,} masks.")
    return [
        (str(path.relative_to(folder)), partial(_compare, path, device, native))
        for path in paths[:_MOST_MASKS]
    ]
