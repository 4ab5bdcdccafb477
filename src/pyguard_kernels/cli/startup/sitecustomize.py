"""Turns the guard on in every Python process below `pyguard run`, once it has imported torch.

Not before: a script may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS first, and a process that
never uses torch should not have to load it.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_TRIGGERS = ("torch", "pyguard_kernels")  # the second imports the first, and must be whole too


def _start() -> None:
    if importlib.util.find_spec("pyguard_kernels") is None:
        print(f"pyguard: not installed for {sys.executable}, which runs unguarded", file=sys.stderr)
        return
    from pyguard_kernels.guarding.switch import enable, open_until_exit

    flags = os.environ.get("PYGUARD_RUN", "").split(",")
    enable("deferred" in flags, "fuse" in flags, "keep-compiled" in flags)
    if "skip-bad-batches" in flags:
        from pyguard_kernels.skipping import skip_bad_batches

        limit = os.environ.get("PYGUARD_RUN_SKIP_LIMIT")
        skipping = skip_bad_batches(int(limit)) if limit else skip_bad_batches()
        open_until_exit().enter_context(skipping)
    if "watch" in flags:
        from pyguard_kernels.watching import watch_every_module

        open_until_exit().enter_context(watch_every_module("keep-compiled" in flags))


class _StartAfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _TRIGGERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_start(module: ModuleType) -> None:
            is_outermost = self in sys.meta_path
            if is_outermost:
                sys.meta_path.remove(self)
            execute(module)
            if is_outermost:
                _start()

        spec.loader.exec_module = execute_then_start  # type: ignore[method-assign]
        return spec


class _FindInstalled:
    """Python adds the script's folder to the path later, and a source tree there must not win."""

    def __init__(self) -> None:
        self._folders = list(sys.path)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders) if name == "pyguard_kernels" else None


def _step_aside() -> None:
    """Leaves `sys.path` as it would have been, and runs the `sitecustomize` that this one hid."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    hidden = PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path[:0] = [_StartAfterImport(), _FindInstalled()]
    _step_aside()
