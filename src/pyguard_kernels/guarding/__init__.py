"""Checks every torch op that can assert on the device, in code that is not changed."""

from pyguard_kernels.guarding.switch import disable, enable, guard

__all__ = ["disable", "enable", "guard"]
