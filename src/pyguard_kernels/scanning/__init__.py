"""Checks the labels of a whole data set before training.

Files or samples become masks, each mask is counted and inspected, the inspections are tallied, and
the findings are drawn from the tally. Only bad masks leave more behind than their counts.
"""

from pyguard_kernels.scanning.api import scan
from pyguard_kernels.scanning.result import ScanResult

__all__ = ["ScanResult", "scan"]
