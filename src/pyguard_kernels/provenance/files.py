"""Finds a sample's files by loading it again and seeing what it opens.

That happens in a forked copy of the process, so that nothing in this one moves: no random stream,
no cache and no state of the data set's own.
"""

import json
import os
import random
import select
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch

_PATIENCE = 10.0  # seconds for all the samples
_NOT_DATA = (".py", ".pyc", ".so")
_SYSTEM = ("/proc/", "/sys/", "/etc/")
_PACKAGES = ("site-packages", "dist-packages")


def files_of(samples: Sequence[tuple[Any, Any]]) -> list[list[str]]:
    """For each (data set, index). Files picked at random, as for a mosaic, are left out."""
    first = _in_a_copy(samples, seed=1)
    second = _in_a_copy(samples, seed=2) if any(first) else first
    return [[path for path in a if path in b] for a, b in zip(first, second, strict=True)]


def _in_a_copy(samples: Sequence[tuple[Any, Any]], seed: int) -> list[list[str]]:
    theirs_to_read, ours = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads; a timeout covers that
        child = os.fork()
    if not child:
        try:
            _let_go_of_descriptors(ours)
            # On a new thread, which is not inside the dispatcher or a backward pass.
            loader = threading.Thread(target=_load, args=(samples, seed, ours))
            loader.start()
            loader.join()
        finally:
            os._exit(0)
    os.close(ours)
    try:
        lines = _lines_from(theirs_to_read, len(samples))
    finally:
        os.close(theirs_to_read)
        with suppress(OSError):  # the program may reap its children itself
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return [*map(json.loads, lines), *[[]] * (len(samples) - len(lines))]


def _lines_from(pipe: int, count: int) -> list[bytes]:
    poller, deadline, data = select.poll(), time.monotonic() + _PATIENCE, b""
    poller.register(pipe, select.POLLIN)
    while data.count(b"\n") < count and poller.poll(1000 * max(0, deadline - time.monotonic())):
        if not (block := os.read(pipe, 1 << 16)):
            break
        data += block
    return data.split(b"\n")[:-1]


def _let_go_of_descriptors(kept: int) -> None:
    """A fork shares each file's position and each connection with the program."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/dev/fd"))) - {kept, nowhere}:
        with suppress(OSError):
            is_file = number > 2 and stat.S_ISREG(os.fstat(number).st_mode)
            own = nowhere
            if is_file and sys.platform == "linux":
                own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, number)


def _load(samples: Sequence[tuple[Any, Any]], seed: int, pipe: int) -> None:
    torch.set_num_threads(1)  # the parent's pool of threads is not here
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    opened: list[Any] = []
    sys.addaudithook(lambda event, args: opened.append(args[0]) if event == "open" else None)
    _note_native_readers(opened)
    for dataset, index in samples:
        opened.clear()
        with suppress(Exception):
            dataset[index]
        paths = [os.fsdecode(p) for p in opened if isinstance(p, (str, bytes, os.PathLike))]
        line = json.dumps([path for path in dict.fromkeys(paths) if _is_data(path)])
        os.write(pipe, f"{line}\n".encode())


def _note_native_readers(opened: list[Any]) -> None:
    """These open files in C, where Python's audit hook does not see it."""

    def noting(read: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                opened.extend(argument if isinstance(argument, (list, tuple)) else [argument])
            return read(*args, **kwargs)

        return noted

    if itk := sys.modules.get("SimpleITK"):
        itk.ImageFileReader.SetFileName = noting(itk.ImageFileReader.SetFileName)
        itk.ImageSeriesReader.SetFileNames = noting(itk.ImageSeriesReader.SetFileNames)
    if cv2 := sys.modules.get("cv2"):
        readers = {id(read): noting(read) for read in (cv2.imread, cv2.imreadmulti)}
        for module in list(sys.modules.values()):  # also after `from cv2 import imread`
            names = vars(module) if type(module) is ModuleType else {}
            names.update({n: readers[id(v)] for n, v in names.items() if id(v) in readers})


def _is_data(path: str) -> bool:
    is_code = path.endswith(_NOT_DATA) or any(folder in path for folder in _PACKAGES)
    return not is_code and not path.startswith(_SYSTEM) and os.path.isfile(path)
