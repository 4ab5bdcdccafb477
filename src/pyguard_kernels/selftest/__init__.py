"""Runs every family of kernels on this machine's devices, and holds each to torch in float64."""

from pyguard_kernels.selftest.devices import accelerators, why_unserved
from pyguard_kernels.selftest.runner import Verdict, examine_device

__all__ = ["Verdict", "accelerators", "examine_device", "why_unserved"]
