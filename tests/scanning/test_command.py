import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from pyguard_kernels.cli import app
from tests.scanning.masks import save, save_all, stripes


def pyguard_scan(*arguments):
    return CliRunner().invoke(app, ["scan", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def binary(tmp_path):
    return save_all(tmp_path / "masks", stripes([0, 255]), stripes([0]))


def test_bad_labels_come_with_a_command_that_passes(binary):
    run = pyguard_scan(binary, "--num-classes", 2)
    assert run.exit_code == 1
    assert "000.png: 255 (48x), first at [0, 1]" in run.stdout and "foreground" in run.stdout
    flags = run.stdout.split("try: ")[1].split()
    assert flags == ["--num-classes", "2", "--map", "255:1"]
    assert pyguard_scan(binary, *flags).exit_code == 0


def test_every_option(tmp_path):
    save_all(tmp_path, stripes([0, 1, 2, 8, 9]))
    save(tmp_path / "other.bmp", stripes([77]))
    flags = (
        "--num-classes 2 --reduce-zero-label --map 7:-1,8:0 --ignore-index 255 --ignore-index -1"
    )
    run = pyguard_scan(tmp_path, *flags.split(), "--glob", "*.png", "--workers", 2, "--json")
    assert run.exit_code == 0
    assert json.loads(run.stdout)["histogram"] == {"-1": 16, "0": 40, "1": 16, "255": 24}


def test_json_lists_every_bad_file_and_the_terminal_the_worst(tmp_path):
    save_all(tmp_path, *[stripes([0, 5])] * 30)
    report = json.loads(pyguard_scan(tmp_path, "--num-classes", 2, "--json").stdout)
    assert len(report["bad"]) == 30 and not report["ok"]
    assert report["bad"][0]["values"] == {"5": 48} and report["bad"][0]["first_position"] == [0, 1]
    assert "and 10 more" in pyguard_scan(tmp_path, "--num-classes", 2).stdout


def test_an_unreadable_file_fails_the_scan(binary):
    assert pyguard_scan(binary).exit_code == 0
    (binary / "broken.png").write_bytes(b"not an image")
    run = pyguard_scan(binary)
    assert run.exit_code == 1 and "broken.png" in run.stdout


@pytest.mark.parametrize(
    "flags",
    [
        "--num-classes 0",
        "--map 255",
        "--map 1:2,1:3",
        "--workers 0",
        "--glob *.tif",
        "--html {0}/nowhere/report.html",
        "--html {0}/000.png",
        "{0}/typo",
    ],
)
def test_usage_errors(binary, flags):
    run = pyguard_scan(binary, *(flag.format(binary) for flag in flags.split()))
    assert run.exit_code == 2 and run.stderr and not run.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
def test_file_names_stay_text(tmp_path):
    for name in (
        "[bold red]a[red] :smile:",
        "\x1b[2Jb\nerror: c",
        os.fsdecode(b"caf\xe9"),
        "маска",
    ):
        save(tmp_path / f"{name}.png", stripes([0, 5]))
    run = pyguard_scan(tmp_path, "--num-classes", 2, "--html", tmp_path / "report.html")
    for shown in ("[bold red]a[red] :smile:", r"\x1b[2Jb\nerror: c", r"caf\udce9", "маска"):
        assert f"{shown}.png" in run.stdout
    assert "\x1b" not in run.stdout


@pytest.mark.slow
def test_a_terminal_shows_progress_and_ctrl_c_prints_what_was_found(tmp_path):
    first = save(tmp_path / "0.png", np.full((2000, 2000), 5, np.uint8))
    for number in range(1, 3000):
        (tmp_path / f"{number}.png").hardlink_to(first)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pyguard_kernels", "scan", tmp_path, "--num-classes", "2"]
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=environment,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # background jobs ignore it
    ) as process:
        shown = b""
        while not re.search(rb"[1-9]\d*/3000", shown):
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=60)[0]
    os.close(ours), os.close(theirs)
    assert process.returncode == 130 and "interrupted after" in printed and "first at" in printed


@pytest.mark.slow
def test_importing_the_package_imports_none_of_this():
    code = (
        "import sys, torch; before = set(sys.modules); import pyguard_kernels; "
        "print(*(set(sys.modules) - before))"
    )
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pyguard_kernels" in added
    assert not {"typer", "rich", "PIL", "jinja2", "pyguard_kernels.scanning"} & set(added)
