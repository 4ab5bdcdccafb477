"""Where a check was called. Recording that is cheap; the work is done if it fails."""

import linecache
import os
import sys
import sysconfig
from types import CodeType, FrameType
from typing import TypeAlias

import torch

from pyguard_kernels.diagnosis.evidence import Frame, Where
from pyguard_kernels.runtime.ranks import rank_and_world_size

Site: TypeAlias = list[tuple[CodeType, int]]  # (code, bytecode offset), innermost first

_HIDDEN, _LIBRARY, _USER = range(3)
_OWN_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)


class _Owners(dict[str, int]):
    def __missing__(self, path: str) -> int:
        if path.startswith(("<eval_with_key", "<frozen")) or "torchinductor" in path:
            return _HIDDEN  # not remembered: generated names never stop coming
        if path.startswith(_OWN_FOLDERS):
            owner = _HIDDEN
        elif "site-packages" in path or "dist-packages" in path:
            owner = _LIBRARY
        else:
            owner = _HIDDEN if path.startswith(sysconfig.get_path("stdlib") + os.sep) else _USER
        self[path] = owner
        return owner


_owners = _Owners()
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__

names_modules = False  # the guard turns this on, since it takes a walk over the whole stack


class _SiteInModel(Site):
    """A site inside the call of `module`, which `model` made directly or through other modules."""

    model: torch.nn.Module
    module: torch.nn.Module


def record_site(skip: int = 1, with_modules: bool = True) -> Site:
    """The nearest caller outside torch and this package; if that is a library, the user's too.

    `skip` frames are known to be ours, and are not looked at.
    """
    site: Site = []
    frame: FrameType | None = sys._getframe(skip)
    while frame is not None:
        code = frame.f_code
        owner = _owners[code.co_filename]
        if owner == _USER:
            site.append((code, frame.f_lasti))
            break
        if owner == _LIBRARY and not site:
            site.append((code, frame.f_lasti))
        frame = frame.f_back
    return _with_modules(site, sys._getframe(skip)) if names_modules and with_modules else site


def _with_modules(site: Site, frame: FrameType | None) -> Site:
    calls = []
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            calls.append(frame)
        frame = frame.f_back
    if not calls:
        return site
    inside = _SiteInModel(site)
    inside.model, inside.module = calls[-1].f_locals["self"], calls[0].f_locals["self"]
    return inside


def module_path(model: torch.nn.Module, module: torch.nn.Module) -> str:
    """As in "encoder.embeddings (Embedding in BertModel)"."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    path = next((path for path, part in model.named_modules() if part is module), "")
    kind = type(module).__name__
    if module is model:
        return kind
    where = f"{kind} in {type(model).__name__}"
    return f"{path} ({where})" if path else where


def _frame(code: CodeType, offset: int) -> Frame:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    line = next(lines, None) or code.co_firstlineno
    source = linecache.getline(code.co_filename, line).strip()
    return Frame(code.co_filename, line, code.co_name, source)


def locate(site: Site | None = None) -> Where:
    """Resolves a recorded site, or the present one."""
    site = record_site() if site is None else site
    module = module_path(site.model, site.module) if isinstance(site, _SiteInModel) else ""
    return Where(tuple(_frame(*entry) for entry in site), *rank_and_world_size(), module)
