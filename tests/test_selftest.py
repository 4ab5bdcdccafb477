"""`pyguard selftest` passes on sound kernels, and on nothing else."""

import re

import pytest
import torch
from typer.testing import CliRunner

import pyguard_kernels as pg
from pyguard_kernels import _native
from pyguard_kernels.cli import app
from pyguard_kernels.cli import selftest as command
from pyguard_kernels.selftest import runner
from pyguard_kernels.selftest.expect import Case, Mismatch, expect_close

FAMILIES = list(runner.FAMILIES)


def selftest(*arguments):
    return CliRunner().invoke(app, ["selftest", *arguments], catch_exceptions=False)


def on_the_cpu():
    return selftest("--device", "cpu", "--no-timings")


@pytest.fixture
def only(monkeypatch):
    def keep(*names):
        monkeypatch.setattr(runner, "FAMILIES", {name: runner.FAMILIES[name] for name in names})

    return keep


def passed_families(output):
    return re.findall(r"^  (.*?) +passed \d+ cases", output, re.MULTILINE)


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_tests_and_times_the_cpu(monkeypatch):
    monkeypatch.setattr(command, "accelerators", list)
    done = selftest()
    assert done.exit_code == 0, done.output
    assert passed_families(done.output) == FAMILIES
    assert "only the CPU is tested" in done.output and torch.__version__ in done.output
    assert len(re.findall(r"\d ms +[\d.]+ ms", done.output)) == 4


@pytest.mark.slow
def test_the_cuda_source_passes_in_the_emulator(emulator):
    done = on_the_cpu()
    assert done.exit_code == 0, done.output
    assert passed_families(done.output) == FAMILIES and emulator.calls("launch") > 1000


def blind_to_the_last_element(real):
    return lambda t, rule: real(t[:-1], rule)


def reading_past_the_end(real):
    def scan(t, rule):
        return real(t.as_strided((len(t) + 1,), (1,)) if t.storage_offset() else t, rule)

    return scan


def blind_past_one_launch(real):
    return lambda tensors, results: real(tensors[:96], results)


def declining(real):
    def forward(*arguments):
        raise _native.Unreadable("declined")

    return forward


def missing_a_count(real):
    def forward(*arguments):
        result = real(*arguments)
        arguments[7][-1, -1] -= 1
        return result

    return forward


def with_a_wrong_output(place):
    def broken(real):
        def call(*arguments):
            result = real(*arguments)
            if (t := arguments[place]) is not None:
                t[(-1,) * t.dim()] += t.abs().max() / 1000
            return result

        return call

    return broken


BREAKS = [
    ("checks, integers", "scan", blind_to_the_last_element, "were missed"),
    ("checks, floats", "scan", reading_past_the_end, "GuardError"),
    ("checks, lists", "scan_finite_list", blind_past_one_launch, "were missed"),
    ("cross entropy, planes", "cross_entropy_backward", with_a_wrong_output(-1), "gradient["),
    ("cross entropy, short rows", "cross_entropy_forward", declining, "did not run"),
    ("BCE, flat", "pointwise_backward", with_a_wrong_output(-1), "gradient[36, 138]"),
    ("cross entropy, resized", "segmentation_forward", with_a_wrong_output(8), "gradient["),
    ("cross entropy, resized", "segmentation_backward", with_a_wrong_output(7), "gradient["),
    ("overlap sums, softmax", "segmentation_forward", with_a_wrong_output(6), "loss[3, "),
    ("overlap sums, sigmoid, resized", "segmentation_forward", declining, "did not run"),
    ("focal loss", "pointwise_backward", with_a_wrong_output(-1), "gradient["),
    ("confusion matrix", "segmentation_forward", missing_a_count, "the first wrong cell"),
]


@pytest.mark.parametrize(("family", "function", "broken", "words"), BREAKS)
def test_a_broken_kernel_fails_it(family, function, broken, words, only, monkeypatch):
    only(family, "checks, whole floats")
    monkeypatch.setattr(_native, function, broken(getattr(_native, function)))
    done = on_the_cpu()
    assert done.exit_code == 1 and "selftest: cpu FAILED" in done.output
    assert re.search(rf"FAILED {family}: .*{re.escape(words)}", done.output)
    assert re.search(r"checks, whole floats +(passed|FAILED)", done.output)


@pytest.mark.parametrize("field", ["count", "positions"])
def test_a_wrong_description_fails_it(field, only, monkeypatch):
    def scan(t, rule, real=_native.scan):
        findings = real(t, rule)
        if findings:
            findings[field] = findings[field] + 1 if field == "count" else findings[field][::-1]
        return findings

    only("checks, floats")
    monkeypatch.setattr(_native, "scan", scan)
    done = on_the_cpu()
    assert done.exit_code == 1 and ": got " in done.output


def test_nan_is_never_close():
    with pytest.raises(Mismatch, match=r"loss\[1\]: got nan"):
        expect_close("loss", torch.tensor([1, torch.nan]), torch.ones(2, dtype=torch.float64))


def test_a_card_that_cannot_load_the_kernels_does_not_pass(emulator):
    emulator.lack_kernels()
    done = on_the_cpu()
    assert done.exit_code == 3 and "no kernel image" in done.output
    assert "cpu NOT TESTED" in done.output and "passed" not in done.output


def test_a_device_without_kernels_does_not_pass_and_the_next_is_still_tested(only, monkeypatch):
    only("checks, whole floats")
    monkeypatch.setattr(command, "accelerators", lambda: [torch.device("meta")])
    done = selftest("--no-timings")
    assert done.exit_code == 3 and "selftest: meta NOT TESTED, cpu passed" in done.output


def test_a_dead_context_is_blamed_on_one_case(emulator, monkeypatch):
    def crash(device):
        emulator.crash("an illegal memory access")
        pg.check_finite(torch.zeros(1))

    fatal = {"fatal": lambda: iter([Case("this one", crash)])}
    monkeypatch.setattr(runner, "FAMILIES", fatal | runner.FAMILIES)
    done = on_the_cpu()
    assert done.exit_code == 1 and "nothing more ran" in done.output
    assert re.findall(r"FAILED (.*): RuntimeError.*illegal", done.output) == ["fatal: this one"]


def test_a_device_that_is_not_there_is_a_usage_error():
    done = selftest("--device", "cuda:99")
    assert done.exit_code == 2 and "torch sees no 'cuda:99'" in done.output
