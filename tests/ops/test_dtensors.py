"""Every public function on DTensors, in one two-process job with gloo on loopback.

Each function in CASES runs on both ranks, and its outcome is one test.
"""

import contextlib
import datetime
import functools
import itertools
import json
import os
import time
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import pyguard_kernels as pg
from pyguard_kernels.runtime import backend
from tests import emulator
from tests.helpers import GLOO_LINGERS, report_of
from tests.ops.test_subclasses import Mask
from tests.segmentation.test_routes import LOSSES as SEGMENTATION
from tests.segmentation.test_routes import batch as segmentation_batch

pytestmark = pytest.mark.slow

CASES = {}
GOOD, BAD = torch.tensor([1, 9, -100, 7]), torch.tensor([1, 14, 3, 12])


def case(function):
    CASES[function.__name__] = function
    return function


def spread(mesh, t, placement=None):
    return distribute_tensor(t, mesh, [placement or Replicate()])


def outcome(function, x, *arguments, **options):
    x = x.detach().requires_grad_()
    result = function(x, *arguments, **options)
    placements, whole = result.placements, result.full_tensor()
    (gradient,) = torch.autograd.grad(whole.square().sum(), x)
    return (placements, gradient.placements), (whole, gradient.full_tensor())


def assert_as_torch(name, *arguments, **options):
    try:
        expected = outcome(getattr(F, name), *arguments, **options)
    except NotImplementedError:  # older releases cannot shard every loss
        assert torch.__version__ < (2, 13)
        return
    placements, values = outcome(getattr(pg, f"safe_{name}"), *arguments, **options)
    assert placements == expected[0]
    torch.testing.assert_close(values, expected[1])


def skip_unless_torch_shards(function, *arguments, **options):
    try:
        outcome(function, *arguments, **options)
    except NotImplementedError as error:
        assert torch.__version__ < (2, 13)
        pytest.skip(f"in this torch: {error}")


@contextlib.contextmanager
def emulated():
    real, backend.native = backend.native, emulator.modules()[0]
    try:
        yield
    finally:
        backend.native = real


def every_loss(mesh, placement):
    x, soft = (spread(mesh, torch.rand(4, 10), placement) for _ in range(2))
    labels = spread(mesh, GOOD, placement if placement == Shard(0) else None)
    weight = spread(mesh, torch.rand(10))
    for reduction, options in itertools.product(["none", "mean", "sum"], [{}, {"weight": weight}]):
        assert_as_torch("cross_entropy", x, labels, reduction=reduction, **options)
        assert_as_torch("cross_entropy", x, soft, reduction=reduction, **options)
        assert_as_torch("nll_loss", x, labels, reduction=reduction, **options)
        assert_as_torch("binary_cross_entropy", x, soft, reduction=reduction, **options)
        assert_as_torch("binary_cross_entropy_with_logits", x, soft, reduction=reduction, **options)


@case
def losses_are_torchs(mesh):
    for placement in Replicate(), Shard(0), Shard(1):
        every_loss(mesh, placement)


@case
def pending_losses_are_torchs(mesh):
    with emulated(), pg.deferred():
        losses_are_torchs(mesh)
        loss_parallel_is_torchs(mesh)


@case
def replicated_logits_are_fused(mesh):
    x = spread(mesh, torch.rand(4, 10)).requires_grad_()
    loss = pg.nn.CrossEntropyLoss()(x, spread(mesh, GOOD))
    assert "Fused" in loss.grad_fn.next_functions[0][0].name()
    assert report_of(pg.safe_cross_entropy, x, spread(mesh, BAD)).positions == [(1,), (3,)]


def spread_batch(mesh, logits, labels, placement):
    x = spread(mesh, logits.detach(), placement).requires_grad_()
    return x, spread(mesh, labels, placement if placement == Shard(0) else None)


def assert_as_plain(mesh, placements, names):
    logits, labels = segmentation_batch()
    for placement, name in itertools.product(placements, names):
        x, y = spread_batch(mesh, logits, labels, placement)
        loss, expected = SEGMENTATION[name](x, y).full_tensor(), SEGMENTATION[name](logits, labels)
        torch.testing.assert_close(loss, expected)
        gradient = torch.autograd.grad(loss, x)[0].full_tensor()
        torch.testing.assert_close(gradient, torch.autograd.grad(expected, logits)[0])


@case
def segmentation_losses_give_the_plain_results(mesh):
    assert_as_plain(mesh, [Replicate()], ["sigmoid dice", "sums", "focal"])
    assert_as_plain(mesh, [Replicate(), Shard(0), Shard(1)], ["dice"])


@case
def the_focal_loss_of_shards_is_the_plain_one(mesh):
    x = spread(mesh, torch.ones(2, 2), Shard(0))
    skip_unless_torch_shards(F.binary_cross_entropy_with_logits, x, x)
    assert_as_plain(mesh, [Shard(0), Shard(1)], ["focal"])


@case
def losses_that_use_torchs_resize_give_the_plain_results(mesh):
    """Shards do, and so does a replica with plain class weights."""
    x = spread(mesh, torch.ones(2, 2, 2, 2), Shard(0))
    skip_unless_torch_shards(F.interpolate, x, size=(4, 4), mode="bilinear")
    assert_as_plain(mesh, [Shard(0), Shard(1)], ["sigmoid dice", "sums"])
    assert_as_plain(mesh, [Replicate(), Shard(0), Shard(1)], ["upsample", "dice and cross entropy"])


@case
def the_confusion_matrix_is_the_plain_one(mesh):
    logits, labels = segmentation_batch()
    matrix = pg.confusion_matrix(logits, labels, upsample=True)
    for placement in Replicate(), Shard(0), Shard(1):
        x, y = spread_batch(mesh, logits, labels, placement)
        count = functools.partial(pg.confusion_matrix, x, y, upsample=True)
        assert torch.equal(count().to_local(), matrix)
        assert torch.equal(count(out=matrix.clone()), 2 * matrix)
        assert torch.equal(count(out=spread(mesh, matrix.clone())).to_local(), 2 * matrix)


@case
def loss_parallel_is_torchs(mesh):
    x = spread(mesh, torch.randn(4, 10), Shard(1))
    weights = [None, spread(mesh, torch.rand(10))]
    labels = [GOOD.abs() % 10, spread(mesh, GOOD.abs() % 10)]
    with loss_parallel():
        for target, weight, reduction in itertools.product(labels, weights, ["none", "mean"]):
            assert_as_torch("cross_entropy", x, target, weight, reduction=reduction)
        assert_as_torch("cross_entropy", x, GOOD)
        assert_as_torch(
            "cross_entropy", spread(mesh, torch.randn(2, 9, 2), Shard(1)), BAD.view(2, 2) % 9
        )


@case
def loss_parallel_is_checked_against_all_classes(mesh):
    x = spread(mesh, torch.randn(4, 10), Shard(1))
    with loss_parallel():
        for labels in BAD, spread(mesh, BAD):
            report = report_of(pg.safe_cross_entropy, x, labels)
            assert (report.name, report.values) == ("target", [14, 12])
            assert "input has 10 channels" in str(report)
            with pytest.raises(pg.GuardError), emulated(), pg.deferred():
                loss = pg.safe_cross_entropy(x, labels, reduction="none")
            assert loss.full_tensor().isnan().tolist() == [False, True, False, True]


@case
def a_nan_in_one_shard_fails_every_rank(mesh):
    logits = torch.randn(4, 10)
    logits[1, 7] = torch.nan
    with loss_parallel():
        report = report_of(pg.safe_cross_entropy, spread(mesh, logits, Shard(1)), GOOD)
    expected = [("loss", [()]), ("input (local shard)", [(1, 2)])][dist.get_rank()]
    assert (report.name, report.positions) == expected


def assert_held_without_a_hang(mesh, loss_of, target):
    x = spread(mesh, torch.rand(4, 10), Shard(0)).requires_grad_()
    with pytest.raises(pg.GuardError), pg.deferred(all_ranks=True):
        loss = loss_of(x, target).full_tensor()
        loss.backward()
    assert loss.isnan() and x.grad.full_tensor().isfinite().all()


@case
def a_bad_label_on_one_rank_is_held_without_a_hang(mesh):
    labels = spread(mesh, torch.tensor([0, 1, 2, 10]), Shard(0))
    assert_held_without_a_hang(mesh, pg.safe_cross_entropy, labels)


@case
def a_bad_target_on_one_rank_is_held_without_a_hang(mesh):
    soft = torch.rand(4, 10)
    soft[3, 0] = 2
    target = spread(mesh, soft, Shard(1))
    skip_unless_torch_shards(F.binary_cross_entropy_with_logits, target, target)
    assert_held_without_a_hang(mesh, pg.safe_binary_cross_entropy_with_logits, target)


@case
def loss_parallel_over_no_weight(mesh):
    x, weight = spread(mesh, torch.randn(4, 10), Shard(1)), spread(mesh, torch.arange(10.0))
    with loss_parallel(), pytest.warns(pg.GuardWarning, match="sum to 0"):
        loss = pg.safe_cross_entropy(x.requires_grad_(), torch.zeros(4).long(), weight)
        loss.backward()
    assert loss.full_tensor().isnan() and not x.grad.full_tensor().any()


@case
def loss_parallel_with_weights_and_stand_ins(mesh):
    logits, weight = torch.randn(4, 10, requires_grad=True), torch.rand(10)
    x = spread(mesh, logits.detach(), Shard(1)).requires_grad_()
    computed = []
    x.register_hook(computed.append)
    with loss_parallel(), emulated(), pg.deferred():
        with pytest.raises(pg.GuardError):
            pg.safe_cross_entropy(x, BAD, spread(mesh, weight)).backward()
        with pytest.raises(pg.GuardError):
            pg.safe_nll_loss(x.log_softmax(1), BAD, spread(mesh, weight)).backward()
    F.cross_entropy(logits, BAD.masked_fill(BAD > 9, -100), weight).backward()
    torch.testing.assert_close([grad.full_tensor() for grad in computed], [logits.grad] * 2)
    assert x.grad is None


@case
def loss_parallel_with_labels_of_a_subclass(mesh):
    logits = torch.randn(4, 10)
    with loss_parallel():
        loss = pg.safe_cross_entropy(spread(mesh, logits, Shard(1)), GOOD.as_subclass(Mask))
    torch.testing.assert_close(loss.full_tensor(), F.cross_entropy(logits, GOOD))
    with pytest.raises(TypeError, match="input must be a tensor"):
        pg.safe_cross_entropy(None, spread(mesh, GOOD))


@case
def sharded_tables(mesh):
    for style in RowwiseParallel(input_layouts=Replicate()), ColwiseParallel():
        theirs, ours = torch.nn.Embedding(10, 4), pg.nn.Embedding(10, 4)
        ours.load_state_dict(theirs.state_dict())
        results = []
        for table in theirs, ours:
            rows = parallelize_module(table, mesh, style)(GOOD.abs() % 10)
            results.append(
                (rows, torch.autograd.grad(rows.sin().sum(), table.weight)[0].full_tensor())
            )
        torch.testing.assert_close(*results)
        report = report_of(ours, BAD)
        assert report.values == [14, 12] and "the table has 10 rows" in str(report)
        with pytest.raises(pg.GuardError), emulated(), pg.deferred():
            assert ours(BAD).isfinite().all()


@case
def one_hot(mesh):
    ids = torch.tensor([[0, 1], [1, 0], [2, 4], [3, 1]])
    for placement in Replicate(), Shard(0), Shard(1):
        spread_ids = spread(mesh, ids, placement)
        planes = pg.safe_one_hot(spread_ids)
        assert planes.placements == (placement,)
        assert torch.equal(planes.full_tensor(), F.one_hot(ids))
        options = {"ignore_index": 1, "dim": 1, "dtype": torch.float32}
        planes = pg.safe_one_hot(spread_ids, 5, **options).full_tensor()
        torch.testing.assert_close(planes, pg.safe_one_hot(ids, 5, **options))
    assert report_of(pg.safe_one_hot, spread(mesh, ids), 4).positions == [(2, 1)]


@case
def checks_and_casts(mesh):
    t = spread(mesh, torch.tensor([0.0, 1.0, 1.0, 0.0]), Shard(0))
    assert pg.check_index(t, 2) is pg.check_probability(t) is pg.check_range(t, 0, 1) is t
    assert pg.check_finite(t) is pg.check_dtype(t, torch.float32) is pg.check_finite([t])[0] is t
    assert pg.safe_cast(t, torch.uint8).placements == t.placements
    assert report_of(pg.check_finite, {"w": 1 / t}).name == "w (local shard)"
    assert report_of(pg.safe_cast, t * 300, torch.uint8).values == [300]
    assert report_of(pg.check_dtype, t, torch.int64).kind == "dtype"


@case
def a_pending_sum_is_checked_by_its_total(mesh):
    def summing(*addends):
        return DTensor.from_local(torch.tensor([addends[dist.get_rank()]]), mesh, [Partial()])

    assert pg.check_probability(summing(-2.0, 2.5)).placements == (Partial(),)
    assert report_of(pg.check_probability, summing(0.75, 0.75)).values == [1.5]
    assert report_of(pg.check_finite, summing(3e38, 3e38)).count == 1


@case
def a_check_leaves_a_sharded_lookup_usable(mesh):
    table, ids = torch.rand(10, 4) + 1, GOOD.abs() % 10
    rows = F.embedding(spread(mesh, ids), spread(mesh, table, Shard(0)))
    assert torch.equal(pg.check_range(rows, 1, 2).full_tensor(), table[ids])


@case
def compiled(mesh):
    loss_of = torch.compile(pg.safe_cross_entropy, backend="aot_eager", fullgraph=True)
    for placement in Replicate(), Shard(0):
        x, labels = spread(mesh, torch.rand(4, 10), placement), spread(mesh, BAD % 10, placement)
        torch.testing.assert_close(
            outcome(loss_of, x, labels)[1], outcome(F.cross_entropy, x, labels)[1]
        )
        assert report_of(loss_of, x.requires_grad_(), spread(mesh, BAD, placement)).values[0] > 9


def run_every_case(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), world_size=2, rank=rank
    )
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    for name, function in CASES.items():
        torch.manual_seed(0)
        try:
            function(mesh)
            outcomes[name] = "passed", ""
        except pytest.skip.Exception as skipped:
            outcomes[name] = "skipped", skipped.msg
        except (Exception, pytest.fail.Exception):
            outcomes[name] = "failed", traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
    time.sleep(GLOO_LINGERS)


@pytest.fixture(scope="module")
def outcomes_by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    emulator.library()  # built once here, and not by both ranks at a time
    torch.multiprocessing.spawn(run_every_case, (folder,), nprocs=2)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(outcomes_by_rank, name):
    states, texts = zip(*(outcomes[name] for outcomes in outcomes_by_rank), strict=True)
    if states == ("skipped", "skipped"):
        pytest.skip(texts[0])
    assert states == ("passed", "passed"), "\n".join(texts)
