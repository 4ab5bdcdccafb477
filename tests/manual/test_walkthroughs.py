"""Follows each walk-through as a reader would, and holds the page to what is printed."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers import ROOT
from tests.manual.pages import DOCS, FENCED, ON_THE_CPU, assert_shows

COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class Reader:
    def __init__(self, clone):
        self.folder = clone

    def type(self, command):
        """What the terminal shows."""
        if command.startswith("cd "):
            self.folder = (self.folder / command.removeprefix("cd ")).resolve(strict=True)
            return ""
        environment = {
            **os.environ,
            **ON_THE_CPU,
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        return subprocess.run(
            command,
            shell=True,
            cwd=self.folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=180,
        ).stdout

    def edit(self, diff):
        old, new = ("".join(re.findall(rf"(?m)^\{sign}(.*\n)", diff)) for sign in "-+")
        (script,) = (path for path in self.folder.glob("*.py") if old in path.read_text())
        script.write_text(script.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["crash", "nan", "overnight", "faster", "choosing"])
def test_the_commands_print_what_the_page_shows(name, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data"))
    reader, outputs = Reader(tmp_path), 0
    for language, block in FENCED.findall((DOCS / f"{name}.md").read_text()):
        if language == "diff":
            reader.edit(block)
        for command, shown in COMMAND.findall(block):
            assert_shows(shown, reader.type(command))
            outputs += bool(shown)
    assert outputs
