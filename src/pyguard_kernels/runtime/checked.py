"""Tells the guard which calls of torch's ops have had their arguments checked already."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

T = TypeVar("T")


class _Thread(threading.local):
    is_checked = False


thread = _Thread()


def already_checked(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Calls one of torch's functions, which the guard then neither checks again nor fuses."""
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    before, thread.is_checked = thread.is_checked, True
    try:
        return function(*args, **kwargs)
    finally:
        thread.is_checked = before
