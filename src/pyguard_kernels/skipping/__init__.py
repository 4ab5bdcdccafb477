"""Drops the optimizer steps that met a failure, in training code that is not changed."""

from pyguard_kernels.skipping.skipper import Skipped, skip_bad_batches

__all__ = ["Skipped", "skip_bad_batches"]
