"""The extension in use. Always read as `backend.native`: the tests swap in an emulated GPU."""

import importlib.util
import re
from pathlib import Path

import torch

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):
    raise ImportError(
        f"pyguard_kernels needs torch 2.10 or later, and this is torch {torch.__version__}: "
        "it reads tensors through DLPack's C exchange API, which came with 2.10"
    )

if importlib.util.find_spec("pyguard_kernels._native") is None:
    raise ImportError(
        f"pyguard_kernels was imported from {Path(__file__).parents[1]}, where its kernels are not "
        "built for this Python. If it is installed, this folder hides it: start Python elsewhere, "
        "and keep the folder above it off PYTHONPATH. To build it here, run `pip install -e .` in "
        "the clone."
    )

from pyguard_kernels import _native

native = _native
