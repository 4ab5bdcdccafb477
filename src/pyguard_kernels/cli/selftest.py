"""`pyguard selftest`."""

import time
from typing import Annotated

import torch
import typer

from pyguard_kernels.cli.info import info
from pyguard_kernels.selftest import Verdict, accelerators, examine_device

_FAILED, _NOT_TESTED = 1, 3


def selftest(
    only: Annotated[
        str | None,
        typer.Option(
            "--device", metavar="DEVICE", help="Only 'cpu', 'cuda' or one such as 'cuda:1'."
        ),
    ] = None,
    timings: Annotated[bool, typer.Option(help="Time a few calls beside torch's.")] = True,
) -> None:
    """Test every kernel against torch, on each device. Paste the output into a bug report.

    Exit status: 0 passed, 1 failed, 2 a usage error, 3 a device that this build cannot serve.
    """
    start = time.monotonic()
    present = [*accelerators(), torch.device("cpu")]
    devices = [device for device in present if only in (None, device.type, str(device))]
    if not devices:
        seen = ", ".join(map(str, present))
        raise typer.BadParameter(f"torch sees no {only!r}, only {seen}", param_hint="--device")
    info()
    if len(present) == 1:
        print("\nTorch sees no GPU, so only the CPU is tested.")
    verdicts = {}
    for device in devices:
        print(f"\n{device}", flush=True)
        verdicts[device] = examine_device(device, timings)
    summary = ", ".join(f"{device} {verdict.value}" for device, verdict in verdicts.items())
    print(f"\nselftest: {summary} ({time.monotonic() - start:.0f} s)")
    if Verdict.FAILED in verdicts.values():
        raise typer.Exit(_FAILED)
    if Verdict.UNSERVED in verdicts.values():
        raise typer.Exit(_NOT_TESTED)
