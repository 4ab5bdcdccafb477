"""The extension in use. Always read as `backend.native`: the tests swap in an emulated GPU."""

import re

import torch

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):
    raise ImportError(
        f"pyguard_kernels needs torch 2.10 or later, and this is torch {torch.__version__}: "
        "it reads tensors through DLPack's C exchange API, which came with 2.10"
    )

from pyguard_kernels import _native

native = _native
