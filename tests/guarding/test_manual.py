"""The manual lists the ops of the table. `python -m tests.guarding.test_manual` rewrites it."""

import re
from pathlib import Path

from pyguard_kernels.guarding.table import TABLE

MANUAL = Path(__file__).parents[2] / "docs" / "guard.md"
HEADER = "| Op | Valid | When deferred |\n|---|---|---|\n"


def _line(row):
    names = dict.fromkeys(row.written_as or name.partition(".")[0] for name in row.overloads)
    in_place = all(name.partition(".")[0].endswith("_") for name in row.overloads)
    pending = "waits" if in_place or row.waits else "goes on"
    return f"| {', '.join(f'`{name}`' for name in names)} | {row.valid} | {pending} |\n"


def current(text):
    table = HEADER + "".join(_line(row) for row in TABLE if row.valid)
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table, text)


def test_the_list_of_guarded_ops_is_current():
    text = MANUAL.read_text()
    assert HEADER in text and text == current(text)


if __name__ == "__main__":
    MANUAL.write_text(current(MANUAL.read_text()))
