"""`pyguard scan`."""

import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from pyguard_kernels.scanning.api import scan_files
from pyguard_kernels.scanning.readers import MAX_PIXELS, suffix_of
from pyguard_kernels.scanning.settings import validated
from pyguard_kernels.scanning.views import page, text

_BAD_LABELS, _USAGE, _INTERRUPTED = 1, 2, 130
_STYLES = {
    r"(?m)^error:|  bad$": "bold red",
    r"(?m)^warning:": "bold yellow",
    r"(?m)^help:|^ +try:": "bold cyan",
    r"\Ascan: .*": "bold",
}


def scan(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Masks, or folders of them.")
    ],
    num_classes: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Without it, describe the labels and suggest settings."
        ),
    ] = None,
    ignore_index: Annotated[
        list[str] | None,
        typer.Option(metavar="I", help="A value that the loss ignores, or nan. Repeatable."),
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Match each mask to its image there. Repeatable."),
    ] = None,
    glob: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only these files: '*_labelTrainIds.png'.")
    ] = None,
    reduce_zero_label: Annotated[
        bool,
        typer.Option("--reduce-zero-label", help="Turn 0 into 255, and subtract 1 from the rest."),
    ] = False,
    mappings: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="FROM:TO,...", help="Replace values, after any reduction."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Threads. Default: one a core, up to 8.")
    ] = None,
    max_pixels: Annotated[
        int, typer.Option(min=1, metavar="N", help="Refuse larger masks, from their header.")
    ] = MAX_PIXELS,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with every bad file.")
    ] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Write a report with pictures."),
    ] = None,
) -> None:
    """Find the masks whose labels would crash or spoil training.

    Exit status: 0 clean, 1 bad labels, bad pairs or unread files, 2 a usage error or no masks.
    """
    if html and (suffix_of(html.name) or not html.parent.is_dir()):
        problem = "that is a mask's name" if html.parent.is_dir() else "its folder does not exist"
        raise typer.BadParameter(problem, param_hint="--html")
    ignored = list(map(_parse_ignored, ignore_index or []))
    settings = validated(num_classes, ignored, reduce_zero_label, _parse_map(mappings or []))
    try:
        result = scan_files(paths, settings, glob, images or [], workers, max_pixels)
    except FileNotFoundError as error:
        _refuse(str(error))
    if as_json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        _show(text.render(result, text.as_flags))
    if html:
        try:
            html.write_text(page.render(result, text.as_flags), encoding="utf-8")
        except OSError as error:
            _refuse(f"scan: cannot write the report: {error}")
    raise typer.Exit(_INTERRUPTED if result.interrupted else 0 if result.ok else _BAD_LABELS)


def _parse_ignored(option: str) -> float:
    with suppress(ValueError):
        return int(option)
    with suppress(ValueError):
        if math.isnan(value := float(option)) or value.is_integer():
            return value
    raise typer.BadParameter(
        f"{option!r} is not a whole number or nan", param_hint="--ignore-index"
    )


def _parse_map(options: list[str]) -> dict[int, int]:
    mapping: dict[int, int] = {}
    for pair in (pair for option in options for pair in option.split(",")):
        try:
            old, new = map(int, pair.split(":"))
        except ValueError:
            raise typer.BadParameter(
                f"{pair!r} is not FROM:TO, as in 255:1", param_hint="--map"
            ) from None
        if mapping.setdefault(old, new) != new:
            raise typer.BadParameter(f"{old} is mapped twice", param_hint="--map")
    return mapping


def _show(report: str) -> None:
    console = Console(soft_wrap=True)
    # Text is never read as markup, so "[red]" in a file's name stays as it is.
    styled = Text(report.encode(console.encoding, "backslashreplace").decode(console.encoding))
    for pattern, style in _STYLES.items():
        styled.highlight_regex(pattern, style)
    console.print(styled)


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(_USAGE)
