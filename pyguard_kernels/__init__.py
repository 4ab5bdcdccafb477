"""Fused checks and losses that turn PyTorch's device-side asserts into clear, catchable errors."""

from pyguard_kernels.runtime import backend as _backend  # isort: skip (refuses an old torch first)
from pyguard_kernels.checks import (
    check_dtype,
    check_finite,
    check_index,
    check_probability,
    check_range,
    safe_cast,
)
from pyguard_kernels.diagnosis.report import GuardError, GuardWarning, Report
from pyguard_kernels.runtime.deferral import deferred, flush

__version__ = "0.1.0"
