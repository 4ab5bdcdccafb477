"""`pyguard info`."""

import torch

from pyguard_kernels import __version__, _native
from pyguard_kernels.diagnosis.evidence import FINITE


def _how_served(device: int) -> str:
    """Found by trying, since only the driver knows whether it can load this build's code."""
    try:
        ticket = _native.scan(torch.zeros(1, device=f"cuda:{device}"), (FINITE, 0, 0, None))
    except _native.Unserved as reason:
        return f"checked on a CPU copy: {reason}"
    if not isinstance(ticket, int):
        return "checked on a CPU copy: this build has no kernels for it"
    _native.take(ticket)
    return "CUDA kernels"


def info() -> None:
    """Show what was built and what is in use."""
    built = f"nvcc {_native.cuda_version}, for {_native.cuda_architectures}"
    rows = {
        "pyguard_kernels": __version__,
        "torch": torch.__version__,
        "CPU kernels": ", ".join(_native.usable_isas()),
        "CPU in use": f"{_native.current_isa()}, {_native.threads()} thread(s)",
        "CUDA kernels": built if _native.cuda_version else "not built",
    }
    for device in range(torch.cuda.device_count()):
        rows[f"cuda:{device}"] = f"{torch.cuda.get_device_name(device)}: {_how_served(device)}"
    if not torch.cuda.device_count():
        rows["CUDA in use"] = "no: torch sees no GPU"
    for label, text in rows.items():
        print(f"{label:<17}{text}")
