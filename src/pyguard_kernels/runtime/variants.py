"""Gives a compiled function a variant of its own for the tools that are on when it is called.

Dynamo keeps its cached code apart by backend, and to Dynamo each variant is another backend. So
code that was compiled without a tool never runs under it, code compiled for it never runs without
it, and neither is thrown away.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import GraphModule

from pyguard_kernels.runtime import checkpoints, torch_private


class Edit(Hashable, Protocol):
    """What one tool does to each graph. Equal edits share their compiled code."""

    def compile(self, graph: GraphModule, backend: Callable[[], Any]) -> Any:
        """May change `graph`. Returns `backend()`, which compiles it, or a wrapper around that."""


class _Thread(threading.local):
    edits: tuple[Edit, ...] = ()  # for the frame that is being compiled


_thread = _Thread()
_tools: list[Callable[[], Edit | None]] = []
_edits = checkpoints.Choice[tuple[Edit, ...]](())


@contextmanager
def asking(tool: Callable[[], Edit | None]) -> Iterator[None]:
    """`tool` is asked for its edit each time that a compiled function is entered."""
    _install()
    _tools.append(tool)
    try:
        yield
    finally:
        _tools.remove(tool)


def edits_being_made() -> tuple[Edit, ...]:
    return _thread.edits


def require_uncompiled(tool: str) -> None:
    """The function has chosen its variant already, and the tool would see nothing in its graphs."""
    if torch.compiler.is_dynamo_compiling() or torch_private.compiler_callback():
        raise RuntimeError(f"{tool}: open the block around the compiled function, not inside it")


@functools.cache
def _install() -> None:
    torch_private.on_entering_compiled_code(_choose)
    torch_private.around_backends(_compile)


@dataclass(frozen=True)
class _Variant:
    backend: Any
    edits: tuple[Edit, ...]

    def __call__(self, *args: Any) -> Any:
        return self.backend(*args)


class _Callback:
    def __init__(self, callback: Any, edits: tuple[Edit, ...]) -> None:
        backend = callback
        while hasattr(backend, torch_private.INNER_BACKEND):
            backend = getattr(backend, torch_private.INNER_BACKEND)
        self._callback, self._edits = callback, edits
        setattr(self, torch_private.INNER_BACKEND, _Variant(backend, edits) if edits else callback)

    def __call__(self, frame: Any, *rest: Any) -> Any:
        before, _thread.edits = _thread.edits, self._edits
        try:
            with torch_private.with_room_beside(frame, self._is_of_this_variant):
                return self._callback(frame, *rest)
        finally:
            _thread.edits = before

    def _is_of_this_variant(self, backend: Any) -> bool:
        return self._edits == (backend.edits if isinstance(backend, _Variant) else ())


def _choose(callback: Any) -> Any:
    if isinstance(callback, _Callback) or torch.compiler.is_exporting():
        return callback
    edits = {edit for tool in _tools[:] if (edit := tool()) is not None}
    return _Callback(callback, _edits.choose(tuple(sorted(edits, key=repr))))


def _compile(graph: GraphModule, backend: Callable[[], Any]) -> Any:
    for edit in _thread.edits:
        backend = functools.partial(edit.compile, graph, backend)
    return backend()
