"""Process-wide changes to torch that last only while some block needs them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def shared(change: Callable[[], Iterator[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Like `contextmanager`, but blocks that overlap share one entry, and may end in any order."""
    lock, undo, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def block() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                undo.enter_context(contextmanager(change)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    undo.close()

    return block
