"""`pyguard run`, on real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pyguard_kernels
from tests.conftest import HAS_GPU
from tests.helpers import printed

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples" / "failures"
PACKAGE_FOLDER = str(Path(pyguard_kernels.__file__).parents[1])

PROBE = """
def is_guarded(*_):
    import torch
    try:
        torch.zeros(2)[torch.tensor([2])]
    except IndexError as error:
        return "GuardError" in type(error).__name__
"""


def invoke(*arguments):
    runner = pytest.importorskip("typer.testing").CliRunner()
    from pyguard_kernels.cli import app

    return runner.invoke(app, ["run", *arguments])


class _Launch(Exception):
    pass


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts what `pyguard run` would become, which saves loading torch twice."""
    monkeypatch.chdir(tmp_path)

    def hand_over(executable, arguments):
        raise _Launch(arguments, dict(os.environ))

    def start(*arguments, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "environ", {**os.environ, "PYTHONPATH": f"{tmp_path}:{PACKAGE_FOLDER}"}
            )
            patch.setattr(os, "execv", hand_over)
            patch.setattr(signal, "signal", lambda *_: None)
            command, environment = invoke(*arguments).exception.args
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    return start


@pytest.mark.parametrize(
    ("script", "says"),
    [
        ("label_past_last_class", ["loss = criterion(", "one past the last class", "subtract 1"]),
        ("padding_id_past_table", ["words (Embedding in Tagger)", "last valid id is 2746"]),
        ("probability_past_one", ["input[2] = 1.0000001", "clamp"]),
        ("uninitialised_index", ["shuffled = gallery[perm]", "-16..15", "uninitialised memory"]),
        ("wrong_label_dtype", ["target has dtype int32, expected int64", "lossless"]),
    ],
)
def test_each_example_is_diagnosed(start, script, says):
    path = EXAMPLES / f"{script}.py"
    assert "import pyguard" not in path.read_text()
    done = start(str(path))
    text = " ".join(done.stderr.partition("GuardError: ")[2].split())
    assert done.returncode == 1 and [words for words in says if words not in text] == []
    assert "Exception ignored" not in done.stderr


def test_the_program_has_the_process_to_itself(tmp_path):
    pytest.importorskip("typer")
    (tmp_path / "show.py").write_text(
        "import json, os, signal, sys\n"
        "print(json.dumps([sys.argv, __name__, sys.path, 'torch' in sys.modules]), flush=True)\n"
        "os.kill(os.getpid(), signal.SIGTERM)\n"
    )

    def run(*prefix):
        command = [sys.executable, *prefix, "show.py", "--fuse", "--", "-m", "--help", "a b"]
        environment = {**os.environ, "PYTHONPATH": PACKAGE_FOLDER}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, json.loads(done.stdout), done.stderr

    plain = run()
    assert plain[0] == -signal.SIGTERM
    assert run("-m", "pyguard_kernels", "run", "--watch") == plain


def test_a_module_its_status_and_the_users_own_sitecustomize(start):
    done = start(
        *("-m", "job", "7"),
        job="import sys, sitecustomize; print(sitecustomize.MINE); sys.exit(int(sys.argv[1]))",
        sitecustomize="MINE = 'kept'",
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "kept\n", "")


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--defered", "a.py"],
        ["no-such-command"],
        ["--skip-limit", "3", "a.py"],
        ["--skip-bad-batches", "--skip-limit", "0", "a.py"],
    ],
)
def test_a_usage_error(arguments):
    assert invoke(*arguments).exit_code == 2


def test_every_option_reaches_a_program_that_imports_us_first(start):
    job = """
        import pyguard_kernels as pg, torch
        from pyguard_kernels.runtime import pending
        loss = torch.nn.CrossEntropyLoss()(torch.ones(2, 3).requires_grad_(), torch.tensor([0, 1]))
        graphs = []
        torch.compile(lambda t: t + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
        print("Fused" in loss.grad_fn.name(), len(pending.ledger.current().blocks), len(graphs))
        try:
            torch.nn.Tanh()(torch.tensor(torch.nan)).item()
        except pg.GuardError as error:
            print(error.report.op)
    """
    done = start("--deferred", "--fuse", "--watch", "--keep-compiled", "job.py", job=job)
    assert (done.returncode, done.stdout.split(), done.stderr) == (
        0,
        ["True", "2", "1", "watch"],
        "",
    )


def test_a_compiled_segformer_trains_compiled_and_names_a_bad_label(start):
    pytest.importorskip("transformers")
    job = """
        import torch, transformers
        sizes = dict(depths=[1], hidden_sizes=[8], num_attention_heads=[1], num_encoder_blocks=1)
        config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=5)
        model = transformers.SegformerForSemanticSegmentation(config)
        compiled = torch.compile(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        images, masks = torch.randn(2, 3, 64, 64), torch.ones(2, 64, 64, dtype=torch.int64)
        for step in range(9):
            masks[1, 7, 9] = 5 if step == 8 else 255
            with torch.profiler.profile() as profile:
                loss = compiled(images, labels=masks).loss
            ops = {event.name for event in profile.events()}
            print(loss.item(), "aten::upsample_bilinear2d" in ops, "pyguard::guard" in ops)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    done = start("job.py", job=job)
    assert done.stdout, done.stderr
    losses, is_eager, is_checked = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert len(losses) == 8 and float(losses[-1]) < float(losses[0]), done.stderr
    assert (is_eager[-1], is_checked[-1]) == ("False", "True")
    text = done.stderr.partition("GuardError: ")[2]
    assert text.startswith("cross_entropy: 1 of 8,192") and "target[1, 7, 9] = 5" in text
    assert "modeling_segformer.py" in text and "loss = compiled(images, labels=masks)" in text


def test_a_deferred_failure_that_nothing_raised_fails_the_program(start):
    job = f"""
        import sys, torch
        sys.path.append({str(EXAMPLES.parents[1])!r})
        from pyguard_kernels.runtime import backend
        from tests import emulator
        backend.native, controls = emulator.modules()
        controls.reset(0)
        torch.zeros(2)[torch.tensor([2])]
        print("went on")
    """
    done = start("--deferred", "--watch", "job.py", job=job)
    assert done.returncode == 1 and done.stdout.endswith("went on\n")
    assert done.stderr.count("index[0] = 2") == 1 and "Traceback" not in done.stderr


def test_spawned_and_forked_loader_workers_inherit_it(start):
    job = """
        from torch.utils.data import DataLoader
        from probe import is_guarded
        if __name__ == "__main__":
            for how in ("spawn", "fork"):
                workers = dict(num_workers=1, multiprocessing_context=how)
                print(*DataLoader([0], collate_fn=is_guarded, **workers))
    """
    done = start("--deferred", "job.py", job=job, probe=PROBE)
    assert done.stdout.split() == ["True", "True"], done.stderr


@pytest.fixture
def loopback(monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", port)
    return port


def test_torchrun_ranks_inherit_it_and_are_named(start, loopback):
    job = """
        import os, torch
        label = torch.tensor([3 + int(os.environ["RANK"])])
        torch.nn.functional.cross_entropy(torch.zeros(1, 4), label)
    """
    address = "--master-addr", "127.0.0.1", "--master-port", loopback
    done = start("torchrun", "--nproc-per-node", "2", *address, "job.py", job=job)
    assert done.returncode == 1 and "target[0] = 4" in done.stderr
    assert "(rank 1 of 2)" in done.stderr and "(rank 0 of 2)" not in done.stderr


def test_lightnings_relaunched_ranks_inherit_it(start, loopback):
    pytest.importorskip("lightning")
    job = """
        from lightning.fabric import Fabric
        from probe import is_guarded
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        fabric.print(fabric.all_gather(int(is_guarded())).tolist())
        fabric.barrier()
    """
    done = start("job.py", job=job, probe=PROBE)
    assert printed(done) == ["[1, 1]"], done.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
def test_a_context_that_really_died_is_named(start):
    job = """
        import contextlib, torch, pyguard_kernels as pg
        table, ids = torch.zeros(2, device="cuda"), torch.tensor([2], device="cuda")
        pg.disable()
        with contextlib.suppress(RuntimeError):
            table[ids]
            torch.cuda.synchronize()
        pg.enable()
    """
    assert "the CUDA context was already dead" in start("job.py", job=job).stderr
