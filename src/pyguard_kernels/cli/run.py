"""`pyguard run`: starts a program with the guard on, in it and in every Python child."""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

# Everything from the program's name on is the program's own, whatever it looks like.
CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}

_STARTUP = Path(__file__).parent / "startup"


def run(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM",
            help="train.py, -m package.train or a command such as torchrun, and its arguments.",
        ),
    ],
    deferred: Annotated[
        bool, typer.Option("--deferred", help="Do not wait for the GPU at each check.")
    ] = False,
    fuse: Annotated[
        bool, typer.Option("--fuse", help="Send cross_entropy to the faster fused kernel.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Name the op and the line that make a NaN.")
    ] = False,
    skip_bad_batches: Annotated[
        bool, typer.Option("--skip-bad-batches", help="Log and drop each step that met a failure.")
    ] = False,
    skip_limit: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Stop at the Nth dropped step in a row, not the 10th."
        ),
    ] = None,
    keep_compiled: Annotated[
        bool, typer.Option("--keep-compiled", help="Put no checks into compiled code.")
    ] = False,
) -> None:
    """Run a program unchanged, with every op that can assert checked."""
    if skip_limit is not None and not skip_bad_batches:
        raise typer.BadParameter("--skip-limit needs --skip-bad-batches")
    executable, arguments = _resolve(program)
    flags = {"deferred": deferred, "fuse": fuse, "watch": watch, "keep-compiled": keep_compiled}
    flags["skip-bad-batches"] = skip_bad_batches
    os.environ["PYGUARD_RUN"] = ",".join(name for name, is_set in flags.items() if is_set)
    os.environ["PYGUARD_RUN_SKIP_LIMIT"] = str(skip_limit or "")
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = f"{_STARTUP}{os.pathsep}{inherited}" if inherited else str(_STARTUP)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    # The program takes this process over, so its signals and its exit status are its own.
    try:
        os.execv(executable, arguments)
    except OSError as error:
        raise typer.BadParameter(f"cannot run {program[0]}: {error.strerror}") from None


def _resolve(program: list[str]) -> tuple[str, list[str]]:
    first = program[0]
    if first.startswith("-") and not first.startswith("-m"):
        raise typer.BadParameter(f"no such option: {first}")
    if not first.startswith("-m") and not first.endswith(".py"):
        # This environment's commands come first: they are the ones that can import the guard.
        folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if command := shutil.which(first, path=folders):
            return command, [command, *program[1:]]
        if not os.path.exists(first):
            raise typer.BadParameter(f"{first} is neither a file nor a command")
    return sys.executable, [sys.executable, *program]
