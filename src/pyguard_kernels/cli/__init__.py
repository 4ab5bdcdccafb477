"""The `pyguard` command. Each subcommand is one function in a module of its own."""

import typer

from pyguard_kernels.cli import info, run, scan, selftest

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # a traceback from the user's script stays as Python prints it
)
app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)
app.command()(scan.scan)
app.command()(info.info)
app.command()(selftest.selftest)


@app.callback()
def _about() -> None:
    """Find the value behind PyTorch's "device-side assert triggered"."""


def main() -> None:
    app(prog_name="pyguard")
