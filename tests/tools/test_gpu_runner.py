"""`make gpu`'s runner, on stand-in stages."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT
from tools.gpu import command, process
from tools.gpu.runner import Stage


def stage(name, *cases, **options):
    worker = [sys.executable, "-u", "-m", "tests.tools.stand_in", *cases]
    return Stage(name, worker, environment={"PYTHONPATH": str(ROOT)}, **options)


@dataclass
class Done:
    status: int
    output: str
    folder: Path

    @property
    def ran(self):
        return re.findall(r"^running (\S+)", self.output.split("\nFAILED")[0], re.MULTILINE)

    def read(self, name):
        return (self.folder / name).read_text()

    def verdict(self, stage):
        return " ".join(re.findall(rf"^  {stage} .*", self.output, re.MULTILINE)[-1].split()[1:])

    def tally(self, stage):
        return re.sub(r" \d+ s\b", ":", self.verdict(stage))

    @property
    def left(self):
        words = shlex.split(self.output.splitlines()[-1])
        assert words[:2] == ["make", "gpu"]
        return dict(word.split("=") for word in words[2:])["STAGES"].split()


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    def run(stages, *arguments):
        folder = tmp_path / "results"
        status = command.main(lambda *_: stages, ["--results", str(folder), *arguments])
        return Done(status, capsys.readouterr().out, folder)

    monkeypatch.setattr(process, "GRACE_SECONDS", 0.5)
    return run


def test_stages_run_in_order_and_nothing_is_left(run):
    done = run([stage("a", "one", "skip"), stage("b", "two")])
    assert (done.status, done.ran) == (0, ["one", "skip", "two"])
    assert done.tally("a") == "passed: 1 passed, 1 skipped"
    assert done.output.endswith("No stage is left.\n")
    assert done.read("log.txt") == done.output and done.output.endswith(done.read("summary.txt"))


@pytest.mark.parametrize(
    ("case", "evidence"),
    [
        ("fail", "ValueError: the reason for fail"),
        ("kill", "device-side assert triggered"),
        ("crash", "in string_at"),
        ("hang", "in wait_forever"),
        ("deaf", "hung for 3 s"),
    ],
)
def test_a_bad_case_loses_only_itself(run, case, evidence):
    done = run([stage("a", "before", case, "after", case_seconds=3), stage("b", "later")])
    assert done.status == command.FAILED
    assert (done.tally("a"), done.tally("b")) == ("FAILED: 1 failed, 2 passed", "passed: 1 passed")
    assert done.read("failures.txt").startswith(f"FAILED a: {case}\n")
    assert evidence in done.read("failures.txt") and f"\n  a: {case}: " in done.read("summary.txt")


def test_workers_share_the_cases_and_run_each_once(run):
    cases = [f"case-{index}" for index in range(200)]
    done = run([stage("a", *cases, workers=3)])
    assert sorted(done.ran) == sorted(cases) and done.tally("a") == "passed: 200 passed"


def test_a_stage_that_keeps_dying_lets_the_others_go_first(run):
    done = run([stage("a", *(f"kill-{index}" for index in range(5))), stage("b", "later")])
    assert re.findall("^== (.*)", done.output, re.MULTILINE) == ["a", "b", "a"]
    assert done.tally("a") == "FAILED: 5 failed"


def test_the_deadline_keeps_what_was_found_and_names_what_is_left(run, tmp_path, monkeypatch):
    def clock():
        log = tmp_path / "results" / "log.txt"
        return 60 if log.exists() and "running hang" in log.read_text() else 0

    monkeypatch.setattr(command, "time", SimpleNamespace(monotonic=clock))
    build = stage("build", "built", is_needed=True)
    slow = stage("a", "fail", "measure", "hang", "last")
    done = run([build, slow, stage("b", "later")], "--minutes", "1")
    assert done.left == ["build", "a:2", "b"]
    assert done.tally("a") == "FAILED: 1 failed, 1 passed, 2 left"
    assert done.verdict("b") == "not started" and "in wait_forever" in done.output
    assert "the reason for fail" in done.read("failures.txt")
    assert json.loads(done.read("benchmarks.jsonl")) == {"stage": "a", "case": "measure"}
    assert "| measure | MISSED |" in done.read("summary.txt")

    mended = stage("a", "fail", "measure", "slow", "last")
    again = run([build, mended, stage("b", "later")], *done.left)
    assert (again.status, again.ran) == (0, ["built", "slow", "last", "later"])
    assert again.read("summary.txt").count("The run on the GPU") == 2
    assert len(list(again.folder.iterdir())) == 4


def test_a_signal_ends_the_run_like_the_deadline_which_is_no_pass(run):
    done = run([stage("a", "one", "interrupt"), stage("b", "later")])
    assert (done.status, done.left) == (command.UNFINISHED, ["a:1", "b"])
    assert done.tally("a") == "unfinished: 1 passed, 1 left"


def test_what_a_worker_started_ends_with_it(run):
    child = re.findall(r"child (\d+)", run([stage("a", "spawn")]).output)[0]
    # A process that has ended has no command line, even while it is a zombie.
    waited = f'while [ -n "$(tr -d "\\0" < /proc/{child}/cmdline)" ]; do sleep 0.05; done'
    subprocess.run(["sh", "-c", waited], timeout=20, capture_output=True)


def test_nothing_runs_after_a_failed_build(run):
    done = run([stage("build", "fail", is_needed=True), stage("a", "one")], "a", "build")
    assert (done.status, done.ran, done.left) == (command.FAILED, ["fail"], ["build", "a"])


@pytest.mark.parametrize(
    "broken",
    [
        Stage("a", ["a-tool-that-is-not-installed"]),
        Stage("a", [sys.executable, "-c", "import a_missing_package"], workers=2),
        Stage("a", [sys.executable, "-c", "pass"]),
        stage("a"),
    ],
    ids=["no tool", "no start", "no word", "no cases"],
)
def test_a_stage_that_runs_no_case_fails_once(run, broken):
    done = run([broken, stage("b", "later")])
    assert done.verdict("a").startswith("FAILED") and done.tally("b") == "passed: 1 passed"
    assert done.read("failures.txt").count("FAILED a: before its first case") == 1


def test_a_stage_that_shows_nothing_does_not_pass(run):
    done = run([Stage("a", [], "needs a card"), stage("b", "skip")], "--device", "cpu")
    assert (done.verdict("a"), done.tally("b")) == (
        "cannot run needs a card",
        "all skipped: 1 skipped",
    )
    assert "nothing ran on a GPU" in done.output and "passed" not in done.output


def test_a_wrapping_tool_fails_a_stage_by_its_status_or_by_its_output(run):
    clean = stage("a", "one")
    by_status = Stage(
        "a", ["sh", "-c", '"$@"; exit 1', "", *clean.command], "", 1, 60, clean.environment
    )
    done = run([by_status, stage("b", "Invalid-read", "interrupt", alarm="^running Invalid")])
    assert done.tally("a") == "FAILED: 1 passed" and done.verdict("b").startswith("FAILED")


def test_a_flood_of_output_leaves_room_for_later_stages(run):
    log = run([stage("a", "flood"), stage("b", "later")]).read("log.txt")
    assert len(log) < 1 << 20 and "left out" in log and "running later" in log


@pytest.mark.parametrize(
    "arguments", [["nothing"], ["a:x"], ["--minutes", "0"], ["--masks", "nowhere"], ["masks"]]
)
def test_bad_arguments_are_refused_before_anything_runs(run, arguments, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run([stage("a", "one")], *arguments)
    assert not (tmp_path / "results").exists()


def test_pytest_runs_only_the_gpus_tests_and_reports_each_at_once(run, tmp_path):
    (tmp_path / "test_broken.py").write_text("import a_missing_package")
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_on_the_cpu(): assert False\n"
        "@pytest.mark.gpu\n"
        "@pytest.mark.parametrize('n', range(5))\n"
        "def test_on_the_card(n):\n"
        "    if n == 1: os.abort()\n"
        "    if n == 2: pytest.skip()\n"
        "    assert n != 3\n"
    )
    source = (
        "import pytest, sys; from tools.gpu.pytest_cases import GpuTests; "
        "pytest.main(sys.argv[1:], [GpuTests(False, int)])"
    )
    environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = run([Stage("a", [sys.executable, "-c", source, str(tmp_path)], environment=environment)])
    assert done.tally("a") == "FAILED: 2 failed, 2 passed, 1 skipped"
    summary = done.read("summary.txt")
    assert "test_on_the_card[3]: E       assert 3 != 3" in summary
    assert re.search("collecting .*test_broken.py: .*a_missing_package", summary)
