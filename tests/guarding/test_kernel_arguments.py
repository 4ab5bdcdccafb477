"""In no mode does a guarded op, or its backward pass, give a kernel what CUDA's cannot take."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import pyguard_kernels as pg
from pyguard_kernels.guarding import state, suspicions
from pyguard_kernels.guarding.compiled import graph_op
from pyguard_kernels.guarding.rules import embeddings
from pyguard_kernels.runtime import backend
from tests.guarding import oracle
from tests.guarding.trials import OVERLOADS, Trial, trials
from tests.helpers import flush_until_graphs_are_released

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyguard_kernels.GuardWarning"),
    pytest.mark.filterwarnings("ignore:.*(deprecated|beta|was resized|deterministic|[Ss]parse)"),
]


@pytest.fixture(scope="module", autouse=True)
def met():
    with oracle.beneath_the_guard() as names:
        yield names


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(state, "has_stood_in", False)
    monkeypatch.setattr(suspicions, "FIRST_CALLS", 0)  # those wait, and so hide a late verdict


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


AROUND = {
    "plain": contextlib.nullcontext,
    "dispatch mode": Watching,
    "inference_mode": torch.inference_mode,
    "deterministic": deterministic,
}


@pytest.fixture(params=["default", "deferred", "held", "captured", "fuse"])
def mode(request, emulator, monkeypatch):
    """Opens the guard. A failure has been raised by the time that the block ends."""
    pool = []  # a real graph's memory pool keeps the tensors that its replays read
    scan = backend.native.scan
    monkeypatch.setattr(backend.native, "scan", lambda *args: pool.append(args) or scan(*args))

    @contextlib.contextmanager
    def captured():
        pg.check_index(torch.zeros(1), 1)  # the extension learns of the device
        graph = emulator.begin_capture()
        try:
            yield
        finally:
            emulator.end_capture()
            emulator.replay(graph)
            emulator.destroy_graph(graph)
            try:
                pg.flush()
            finally:
                flush_until_graphs_are_released()

    inner = {
        "deferred": pg.deferred,
        "fuse": pg.deferred,
        "held": lambda: pg.deferred(all_ranks=True),
        "captured": captured,
    }.get(request.param, contextlib.nullcontext)

    @contextlib.contextmanager
    def block():
        with pg.guard(fuse=request.param == "fuse"), inner():
            yield

    return block


def is_refused(mode, run):
    try:
        with mode():
            run()
    except pg.GuardError:
        return True
    return False


def is_unfit(run):
    try:
        run()
    except oracle.Unfit:
        return True
    except (RuntimeError, IndexError):  # a composite op has refused it on the host
        return True
    return False


def some_of_each_kind(name):
    """Three bad samples and a good one, as the oracle and torch judge them with the guard off."""
    wanted = {True: 3, False: 1}
    for trial in trials(name, 80):
        is_bad = trial.sample.get("is_bad") or is_unfit(trial.run)
        if wanted[is_bad]:
            wanted[is_bad] -= 1
            yield trial, is_bad
        if not any(wanted.values()):
            return
    raise AssertionError(f"too few samples of {name}")


@pytest.fixture(scope="module")
def samples(met):
    return [entry for name in OVERLOADS for entry in some_of_each_kind(name)]


# Beneath a mode or a transform, torch judges or wraps these ids before any kernel sees them.
SETTLED_BY_TORCH = ("one_hot", "take_along_dim")


@pytest.mark.exhaustive
@pytest.mark.parametrize("around", AROUND)
def test_every_overload(mode, around, samples):
    for trial, is_bad in samples:
        if around == "dispatch mode" and trial.name.startswith(SETTLED_BY_TORCH):
            continue

        def run(trial=trial):
            with AROUND[around]():
                trial.run(backward=around != "inference_mode")

        assert is_refused(mode, run) == is_bad, (trial.name, trial.sample)


@pytest.mark.exhaustive
def test_every_overload_under_torch_func(mode, samples):
    for trial, is_bad in samples:
        is_supported = not trial.has_out and trial.name != "ctc_loss.IntList"
        if is_supported and not trial.name.startswith(SETTLED_BY_TORCH):
            assert is_refused(mode, trial.run_transformed) == is_bad, (trial.name, trial.sample)


# Torch runs these outside its graphs, drops them, or does not compile them for float32 on a CPU.
NOT_IN_GRAPHS = ("ctc_loss", "_ctc_loss", "bincount", "_grouped_mm")
IN_GRAPHS = [
    name
    for name in OVERLOADS
    if not (name.startswith(NOT_IN_GRAPHS) or name == "_assert_async" or Trial(name, 0).has_out)
]


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", IN_GRAPHS)
def test_every_overload_in_a_compiled_graph(name, emulator, samples, monkeypatch):
    trial = next(trial for trial, is_bad in samples if is_bad and trial.name == name)
    checks, used = [], graph_op._used
    monkeypatch.setattr(graph_op, "_used", lambda *args: checks.append(args) or used(*args))

    def compiled(op):
        return torch.compile(lambda **arguments: op(**arguments), backend="aot_eager")

    def report(**how):
        with pytest.raises(pg.GuardError) as caught, pg.guard(), pg.deferred(all_ranks=True):
            trial.run(backward=True, **how)
        return repr(caught.value.report)

    assert report(through=compiled) == report()
    assert checks, "the op was left out of the graph"


def second_derivative(loss, x):
    (first,) = torch.autograd.grad(loss.exp().sum(), x, create_graph=True)
    first.square().sum().backward()


OFFSETS = torch.tensor([0, 1])
# Each takes a (4, 4) float tensor and three ids, which must be in 0..3.
PROGRAMS = {
    "max_norm": lambda x, ids: F.embedding(ids, x, max_norm=0.1).sum().backward(),
    "bag, max_norm": lambda x, ids: F.embedding_bag(ids, x, OFFSETS, 0.1).sum().backward(),
    "2-D bag, max_norm": lambda x, ids: F.embedding_bag(ids[None], x, None, 0.1).sum().backward(),
    "sparse": lambda x, ids: F.embedding(ids, x, sparse=True).sum().backward(),
    "sparse bag": lambda x, ids: F.embedding_bag(ids, x, OFFSETS, sparse=True).sum().backward(),
    "weighted bag": lambda x, ids: (
        F.embedding_bag(ids, x, OFFSETS, mode="sum", per_sample_weights=x[0, :3]).sum().backward()
    ),
    "smoothed, weighted": lambda x, ids: F.cross_entropy(
        x[:3], ids, torch.ones(4), label_smoothing=0.1
    ).backward(),
    "loss, twice": lambda x, ids: second_derivative(F.cross_entropy(x[:3], ids), x),
    "lookup, twice": lambda x, ids: second_derivative(F.embedding(ids, x), x),
    "per-sample gradients": lambda x, ids: torch.vmap(torch.func.grad(F.cross_entropy))(x[:3], ids),
    "forward mode": lambda x, ids: torch.func.jvp(lambda t: F.nll_loss(t, ids), (x[:3],), (x[:3],)),
}


@pytest.mark.parametrize("around", ["plain", "dispatch mode"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_of_several_ops_changes_no_weight(mode, around, program):
    for last in (3, -1, -4, -5, 4, 2**32 + 1):
        x = torch.ones(4, 4, requires_grad=True)

        def run(x=x, last=last):
            with AROUND[around]():
                PROGRAMS[program](x, torch.tensor([0, 1, last]))

        assert is_refused(mode, run) == (last != 3)
        assert last == 3 or x.eq(1).all()


def test_bad_offsets_stop_max_norm_too(mode):
    table = torch.ones(4, 4)
    with pytest.raises(pg.GuardError, match=r"^embedding_bag: .* offsets"), mode():
        F.embedding_bag(torch.tensor([0, 1]), table, torch.tensor([0, 3]), max_norm=0.1)
    assert table.eq(1).all()


def test_a_bad_op_in_place_changes_nothing(mode, samples):
    for trial, is_bad in samples:
        if is_bad and trial.name.partition(".")[0].endswith("_"):
            arguments = trial.arguments()
            assert is_refused(mode, lambda t=trial, a=arguments: t.op(**a))
            assert torch.equal(arguments["self"], trial.sample["self"]), trial.name


def test_an_empty_table_has_no_stand_in(mode):
    assert is_refused(mode, lambda: F.embedding(torch.tensor([0]), torch.ones(0, 2)))


def test_backward_is_safe_after_the_error_has_been_caught(emulator):
    table = torch.ones(4, 2, requires_grad=True)
    with pg.guard():
        with pytest.raises(pg.GuardError), pg.deferred():
            rows = F.embedding(torch.tensor([4]), table)
        rows.sum().backward()


def test_the_oracle_sees_a_rule_that_lets_negative_ids_into_max_norm(monkeypatch):
    monkeypatch.setattr(embeddings, "_rows", lambda count: (-count, count - 1, ""))
    with pg.guard(), pytest.raises(oracle.Unfit, match="embedding_renorm_"):
        F.embedding(torch.tensor([-1]), torch.ones(4, 2), max_norm=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OVERLOADS)
def test_what_the_guard_accepts_may_run_unguarded_on_a_card(name):
    """The tests of the rules do that, for the results to compare with."""
    for trial in trials(name, 25):
        if not is_refused(pg.guard, trial.run):
            trial.run(backward=True)


def test_the_samples_reach_every_kernel_that_the_oracle_knows(met, samples):
    for trial, is_bad in samples:
        if not is_bad:
            trial.run(backward=True)
    for program in PROGRAMS.values():
        program(torch.ones(4, 4, requires_grad=True), torch.tensor([0, 1, 3]))
    assert met == {name.partition(".")[0] for names in oracle.NEEDS for name in names.split()}
