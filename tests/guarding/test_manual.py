"""The manual lists the ops of the table. `python -m tests.guarding.test_manual` rewrites it."""

import re
from pathlib import Path

from pyguard_kernels.guarding.running import overloads
from pyguard_kernels.guarding.table import TABLE

MANUAL = Path(__file__).parents[2] / "docs" / "guard.md"
HEADER = "| Op | Valid values | Waits when deferred |\n|---|---|---|\n"


def _listed(names):
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _line(row):
    out_forms = ("out", "grad_input")  # they all wait, as the page says in words
    forms = [overloads()[name] for name in row.overloads if not name.endswith(out_forms)]
    waiting = [form.op for form in forms if form.waits]
    waits = "yes" if len(waiting) == len(forms) else f"only {_listed(waiting)}" if waiting else "no"
    return f"| {_listed(form.op for form in forms)} | {row.valid} | {waits} |\n"


def current(text):
    table = HEADER + "".join(_line(row) for row in TABLE if row.valid)
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table, text)


def test_the_list_of_guarded_ops_is_current():
    text = MANUAL.read_text()
    assert HEADER in text and text == current(text)


if __name__ == "__main__":
    MANUAL.write_text(current(MANUAL.read_text()))
