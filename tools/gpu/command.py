"""The command line of `make gpu`, and the summary that it ends with."""

import argparse
import re
import shlex
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tools.gpu import runner
from tools.gpu.process import GRACE_SECONDS
from tools.gpu.records import Records
from tools.gpu.runner import Progress, Stage

FAILED, UNFINISHED = 1, 3
_LISTED = 12  # failures, and missed targets: the summary must fit a short tail of the output


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu", description="See docs/development.md."
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE[:FIRST_CASE]")
    parser.add_argument("--results", type=Path, default=Path("results/gpu"), metavar="DIR")
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--masks", type=Path, metavar="DIR")
    return parser


def _chosen(words: list[str], stages: Sequence[Stage]) -> list[tuple[Stage, int]]:
    by_name = {stage.name: stage for stage in stages}
    chosen = {}
    for word in words or by_name:
        parts = re.fullmatch(r"([^:]+)(?::(\d+))?", word)
        if not parts or parts[1] not in by_name:
            raise ValueError(f"there is no stage {word!r}. There are: {' '.join(by_name)}")
        chosen[parts[1]] = by_name[parts[1]], int(parts[2] or 0)
    return sorted(chosen.values(), key=lambda pair: not pair[0].is_needed)


def _to_run(words: list[str], run: Sequence[Progress], options: argparse.Namespace) -> str:
    # The next call may get a fresh machine, so it repeats what every stage needs.
    needed = [progress.stage.name for progress in run if progress.stage.is_needed]
    settings = {
        "RESULTS": options.results,
        "MINUTES": f"{options.minutes:g}",
        "DEVICE": options.device if options.device != "cuda" else None,
        "MASKS": options.masks,
        "STAGES": " ".join(dict.fromkeys([*needed, *words])),
    }
    return "  make gpu " + " ".join(f"{k}={shlex.quote(str(v))}" for k, v in settings.items() if v)


def _some(title: str, lines: list[str], file: str) -> list[str]:
    more = [f"  and {len(lines) - _LISTED} more in {file}"] * (len(lines) > _LISTED)
    return ["", title, *(f"  {line}" for line in lines[:_LISTED]), *more] if lines else []


def _left(run: Sequence[Progress]) -> list[str]:
    return [
        progress.stage.name + (f":{progress.resume_at}" if progress.resume_at else "")
        for progress in run
        if progress.resume_at is not None
    ]


def _summary(run: Sequence[Progress], records: Records, options: argparse.Namespace) -> str:
    is_rehearsal = options.device == "cpu"
    lines = ["A rehearsal: nothing ran on a GPU." if is_rehearsal else "The run on the GPU:"]
    for progress in run:
        why = "" if progress.stage.command else f"  {progress.stage.note}"
        lines.append(f"  {progress.in_a_line()}{why}")
    headline = [row for stage, row in records.figures if stage == "headline"]
    lines += ["", "Headline timings:", *(f"  {row}" for row in headline)] if headline else []
    missed = [
        f"{stage}: {row}"
        for stage, row in records.figures
        if stage != "headline" and "MISSED" in row
    ]
    lines += _some("Other missed targets:", missed, "log.txt")
    lines += _some("Failures:", [f.in_a_line() for f in records.failures], "failures.txt")
    lines += ["", f"The results are in {records.folder}."]
    if failed := [progress.stage.name for progress in run if progress.has_failed]:
        lines += ["To repeat the stages that failed:", _to_run(failed, run, options)]
    left = _left(run)
    lines += ["To continue:", _to_run(left, run, options)] if left else ["No stage is left."]
    return "\n".join(lines)


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Being told to stop brings the deadline forward, so the run still ends with its summary."""
    noted: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: noted.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield noted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def main(
    stages_for: Callable[[str, Path | None], Sequence[Stage]], arguments: list[str] | None = None
) -> int:
    start, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    if not options.minutes > 0:
        parser.error("MINUTES must be above 0")
    if options.masks and not options.masks.is_dir():
        parser.error(f"MASKS must be a folder, and {options.masks} is not one")
    if not options.masks and any(word.split(":")[0] == "masks" for word in options.stages):
        parser.error("the stage 'masks' needs MASKS=DIR")
    try:
        chosen = _chosen(options.stages, stages_for(options.device, options.masks))
    except ValueError as error:
        parser.error(str(error))

    deadline = start + 60 * options.minutes - 2 * GRACE_SECONDS  # which leaves time to stop
    records = Records(options.results)
    with tempfile.TemporaryDirectory() as scratch, _noting_signals() as signals:
        run = [Progress(s, first, Path(scratch, s.name), records) for s, first in chosen]
        runner.run(
            run,
            records,
            is_over=lambda: bool(signals) or time.monotonic() >= deadline,
            after_each=lambda: records.summarise(_summary(run, records, options)),
        )
    summary = _summary(run, records, options)
    records.summarise(summary)
    records.say(f"\n{summary}")
    return FAILED if records.failures else UNFINISHED if _left(run) else 0
