"""What a run leaves in its results folder: four files, each written as the run goes."""

import re
from dataclasses import dataclass
from pathlib import Path

_FILE_BYTES = 15 << 20  # a machine that lends a card may limit what it sends back
_STAGE_CHARACTERS = 500_000  # so that one stage's flood leaves room for the others
_TRACEBACK_CHARACTERS = 6000
_PRINTED_TRACEBACKS = 3  # of one stage
# Pytest's error, the self-test's, Python's, or else the last line.
_TELLING_LINES = [r"^E  .*", r"^ *FAILED .*", r"^\S*(Error|Mismatch)\b.*", r"^.+\Z"]


@dataclass(frozen=True)
class Failure:
    stage: str
    case: str
    detail: str

    def in_a_line(self) -> str:
        found = (re.search(line, self.detail.strip(), re.MULTILINE) for line in _TELLING_LINES)
        gist = next((match[0].strip() for match in found if match), "")
        return f"{self.stage}: {self.case[:130]}: {gist[:130]}"


class Records:
    """A second run into the same folder adds to the files."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.failures: list[Failure] = []
        self.figures: list[tuple[str, str]] = []  # a stage, and a row that it measured
        self._logged: dict[str, int] = {}
        self._summary = folder / "summary.txt"
        self._earlier = self._summary.read_text() + "\n" if self._summary.exists() else ""

    def _append(self, name: str, text: str) -> None:
        with open(self.folder / name, "ab") as file:
            if file.tell() + len(data := text.encode()) <= _FILE_BYTES:
                file.write(data)

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._append("log.txt", text + "\n")

    def relay(self, stage: str, output: str) -> None:
        room = _STAGE_CHARACTERS - self._logged.get(stage, 0)
        self._logged[stage] = self._logged.get(stage, 0) + len(output)
        if output and room >= 0:
            self.say(output[:room].removesuffix("\n"))
            if len(output) > room:
                self.say(f"{stage}: the rest of its output is left out")

    def fail(self, failure: Failure) -> None:
        self.failures.append(failure)
        detail, half = failure.detail.strip(), _TRACEBACK_CHARACTERS // 2
        if len(detail) > 2 * half:
            detail = f"{detail[:half]}\n[...]\n{detail[-half:]}"
        whole = f"FAILED {failure.stage}: {failure.case}\n{detail}\n"
        self._append("failures.txt", whole + "\n")
        is_early = sum(f.stage == failure.stage for f in self.failures) <= _PRINTED_TRACEBACKS
        self.say(whole if is_early else f"FAILED {failure.in_a_line()}")

    def measure(self, stage: str, row: str, as_json: str) -> None:
        self.figures.append((stage, row))
        self._append("benchmarks.jsonl", as_json + "\n")
        self.say(row)

    def summarise(self, text: str) -> None:
        self._summary.write_text(f"{self._earlier}{text}\n")
