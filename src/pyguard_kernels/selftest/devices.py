"""Which devices there are, and whether this build's kernels run on them."""

import torch

from pyguard_kernels.diagnosis.evidence import FINITE
from pyguard_kernels.runtime import backend


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if kind else 0
    return [torch.device(kind.type, index) for index in range(count) if kind]


def why_unserved(device: torch.device) -> str | None:
    """Found by trying, since only the driver knows whether it can load this build's code."""
    native = backend.native
    try:
        ticket = native.scan(torch.zeros(1, device=device), (FINITE, 0, 0, None))
    except native.Unserved as reason:
        return str(reason)
    if ticket is NotImplemented:
        return "this build has no kernels for it"
    if isinstance(ticket, int):
        native.take(ticket)
    return None
