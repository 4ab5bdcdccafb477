"""Where a check was called. Recording that is cheap; the work is done if it fails."""

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

import torch

from pyguard_kernels.diagnosis.evidence import Frame, Where
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.ranks import rank_and_world_size

# Innermost first: (code, bytecode offset), or a frame that the compiler traced.
Site: TypeAlias = list[tuple[CodeType, int] | Frame]

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$")  # after a graph break
# Inductor's cache can be anywhere, and names its files by their hash.
_GENERATED = re.compile(r"torchinductor|/(..)/c\1[a-z2-7]{49}\.py$")

_INTERCEPTORS = ("__torch_function__", "__torch_dispatch__")
_HIDDEN, _LIBRARY, _USER = range(3)
_OWN_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)


class _Owners(dict[str, int]):
    def __missing__(self, path: str) -> int:
        if path.startswith(("<eval_with_key", "<frozen")) or _GENERATED.search(path):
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


class Traced(NamedTuple):
    """Where the op of a compiled graph was written. No Python frame is left of that."""

    frames: tuple[Frame, ...]  # innermost first, without their source
    modules: tuple[tuple[str, str], ...]  # (dotted path, class) of each call, outermost first


# By the id of the code that runs a graph's ops: which op one of its frames is at.
graph_runners: dict[int, Callable[[FrameType], Traced | None]] = {}

names_modules = False  # the guard turns this on, since it takes a walk over the whole stack
_graph_caller: CodeType | None = None


def expect_compiled_calls() -> None:
    """For an op that is being traced. Any earlier, this would import the compiler for nothing."""
    global _graph_caller
    if _graph_caller is None and "torch._dynamo" in sys.modules:
        _graph_caller = torch_private.graph_caller_code()


class _SiteInModel(Site):
    """A site inside the call of `module`, which `model` made directly or through other modules."""

    model: torch.nn.Module | None = None
    module: torch.nn.Module | None = None
    inlined: tuple[tuple[str, str], ...] = ()  # the calls inside that one, as in `Traced`


def record_site(skip: int = 1, with_modules: bool = True) -> Site:
    """The nearest caller outside torch and this package; if that is a library, the user's too.

    `skip` frames are known to be ours, and are not looked at.
    """
    site: Site = []
    traced, is_compiled = None, False
    frame: FrameType | None = sys._getframe(skip)
    while frame is not None:
        code = frame.f_code
        owner = _owners[code.co_filename]
        if owner == _HIDDEN:
            if id(code) in graph_runners and not traced:
                traced = graph_runners[id(code)](frame)
                if traced and _extend(site, traced.frames):
                    break
            elif code is _graph_caller and torch_private.is_compiled_frame(frame.f_back):
                is_compiled = True
                frame = frame.f_back or frame  # that one shows only its function's first line
        elif code.co_name in _INTERCEPTORS:
            pass  # a tensor subclass or a mode, which only passes the call on
        elif owner == _USER:
            site.append((code, frame.f_lasti))
            break
        elif not site:
            site.append((code, frame.f_lasti))
        frame = frame.f_back
    if names_modules and with_modules:
        return _with_modules(site, sys._getframe(skip), traced, is_compiled)
    return site


def nearest_caller(skip: int) -> Site:
    """The first entry of `record_site`, which saves the walk through a library's frames."""
    frame: FrameType | None = sys._getframe(skip)
    while frame is not None:
        code = frame.f_code
        if _owners[code.co_filename] != _HIDDEN and code.co_name not in _INTERCEPTORS:
            return [(code, frame.f_lasti)]
        frame = frame.f_back
    return []


def _extend(site: Site, frames: Iterable[Frame]) -> bool:
    """Chooses from traced frames as `record_site` does from live ones. True if it is done."""
    for frame in frames:
        owner = _owners[frame.path]
        if owner == _USER or (owner == _LIBRARY and not site):
            site.append(frame)
        if owner == _USER:
            return True
    return False


def _with_modules(
    site: Site, frame: FrameType | None, traced: Traced | None, is_compiled: bool
) -> Site:
    calls = []
    while frame is not None:
        if frame.f_code is torch_private.MODULE_CALL_CODE:
            calls.append(frame)
        frame = frame.f_back
    if not calls and not traced:
        return site
    inside = _SiteInModel(site)
    if traced:
        inside.inlined = traced.modules
    if traced or is_compiled:  # the graph may itself have been called as a module
        is_graph = torch_private.may_be_the_compilers
        calls = [call for call in calls if not is_graph(torch_private.uncompiled(_called(call)))]
    if calls:
        inside.model, inside.module = _called(calls[-1]), _called(calls[0])
    return inside


def _called(call: FrameType) -> torch.nn.Module:
    module: torch.nn.Module = call.f_locals["self"]
    return module


def module_path(model: torch.nn.Module, module: torch.nn.Module) -> str:
    """As in "encoder.embeddings (Embedding in BertModel)"."""
    model, module = torch_private.uncompiled(model), torch_private.uncompiled(module)
    if module is model:
        return type(module).__name__
    path = next((path for path, part in model.named_modules() if part is module), "")
    return _part_of(type(model).__name__, path, type(module).__name__)


def _part_of(model: str, path: str, kind: str) -> str:
    return f"{path} ({kind} in {model})" if path else f"{kind} in {model}"


def _module_of(site: _SiteInModel) -> str:
    if not site.inlined:
        return (
            ""
            if site.model is None or site.module is None
            else module_path(site.model, site.module)
        )
    (root, model), (path, kind) = site.inlined[0], site.inlined[-1]
    if site.model is None or site.module is None:
        below = path.removeprefix(f"{root}.") if path.startswith(f"{root}.") else ""
        return model if len(site.inlined) == 1 else _part_of(model, below, kind)
    # One graph may serve many modules, so its path counts from the one that is being called.
    parts = dict(torch_private.uncompiled(site.module).named_modules(remove_duplicate=False))
    part = parts.get(path.partition(".")[2])
    if part is not None and type(part).__name__ == kind:
        return module_path(site.model, part)
    return _part_of(type(torch_private.uncompiled(site.model)).__name__, "", kind)


def _frame(entry: tuple[CodeType, int] | Frame) -> Frame:
    if not isinstance(entry, Frame):
        code, offset = entry
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        entry = Frame(code.co_filename, next(lines, None) or code.co_firstlineno, code.co_name, "")
    function = _RESUMED.sub(r"\1", entry.function)
    return Frame(
        entry.path, entry.line, function, linecache.getline(entry.path, entry.line).strip()
    )


def locate(site: Site | None = None) -> Where:
    """Resolves a recorded site, or the present one."""
    site = record_site() if site is None else site
    module = _module_of(site) if isinstance(site, _SiteInModel) else ""
    return Where(tuple(map(_frame, site)), *rank_and_world_size(), module)
