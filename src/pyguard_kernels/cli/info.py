"""`pyguard info`."""

import platform

import torch

from pyguard_kernels import __version__, _native
from pyguard_kernels.selftest import why_unserved


def _card(index: int) -> str:
    try:
        card = torch.cuda.get_device_properties(index)
        reason = why_unserved(torch.device("cuda", index))
    except RuntimeError as error:  # one card that is full or broken must not hide the others
        return "unusable: " + str(error).partition("\n")[0]
    served = f"checked on a CPU copy: {reason}" if reason else "CUDA kernels"
    return f"{card.name}, compute capability {card.major}.{card.minor}: {served}"


def info() -> None:
    """Show what was built and what is in use."""
    built = f"nvcc {_native.cuda_version}, for {_native.cuda_architectures}"
    rows = {
        "pyguard_kernels": __version__,
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "CPU kernels": ", ".join(_native.usable_isas()),
        "CPU in use": f"{_native.current_isa()}, {_native.threads()} thread(s)",
        "CUDA kernels": built if _native.cuda_version else "not built",
    }
    for index in range(torch.cuda.device_count()):
        rows[f"cuda:{index}"] = _card(index)
    if not torch.cuda.device_count():
        rows["CUDA in use"] = "no: torch sees no GPU"
    for label, text in rows.items():
        print(f"{label:<17}{text}", flush=True)
