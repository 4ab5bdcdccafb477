"""How the workers of a stage share out its cases, and tell the runner what became of each.

Every worker lists the same cases, and runs those that it is first to claim. So a worker that
replaces a dead one goes on from the next case, and nothing runs twice.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

VARIABLE = "PYGUARD_JOURNAL"  # a worker's file of events; the claims lie beside it
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


def claim(folder: Path, index: int) -> bool:
    try:
        (folder / f"{index}.claim").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def tell(event: str, **details: Any) -> None:
    with open(os.environ[VARIABLE], "a") as events:
        events.write(json.dumps({"event": event, **details}) + "\n")


def claimed(names: Sequence[str]) -> Iterator[int]:
    """The cases that fall to this worker. It must `end` each before it asks for the next."""
    tell("listed", count=len(names))
    folder = Path(os.environ[VARIABLE]).parent
    for index, name in enumerate(names):
        if claim(folder, index):
            tell("began", index=index, name=name)
            yield index


def end(outcome: str, detail: str = "") -> None:
    tell("ended", outcome=outcome, detail=detail)
