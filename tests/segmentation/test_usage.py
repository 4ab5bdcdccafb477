"""The segmentation ops among a program's other parts, and what a newcomer's mistakes are told."""

import copy
import inspect
import math
import pickle
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from tests.helpers import report_of
from tests.ops.test_subclasses import KINDS
from tests.segmentation.test_routes import LOSSES, batch, eagerly

RESIZING = [pg.safe_cross_entropy, pg.safe_dice_loss, pg.overlap_sums, pg.confusion_matrix]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LOSSES)
def test_subclasses_give_plain_results(name, kind):
    x, y = batch()
    loss, gradient = eagerly(LOSSES[name], KINDS[kind](x.detach()).requires_grad_(), KINDS[kind](y))
    assert type(loss) is torch.Tensor
    ours = loss, gradient.as_subclass(torch.Tensor)
    torch.testing.assert_close(ours, eagerly(LOSSES[name], x, y))


@pytest.mark.parametrize("kind", KINDS)
def test_out_is_checked_and_gives_the_classes_beside_subclasses(kind):
    ids = KINDS[kind](torch.tensor([[0, 2, 2]]))
    out = torch.zeros(3, 3, dtype=torch.int64)
    assert pg.confusion_matrix(ids, ids, out=out) is out and out.diagonal().tolist() == [1, 0, 2]
    with pytest.raises(ValueError, match=r"out must be int64 \(3, 3\), and is float32"):
        pg.confusion_matrix(ids, ids, out=out.float())


@pytest.mark.parametrize("name", LOSSES)
def test_checkpointing_vmap_and_meta_tensors(name):
    (x, y), loss = batch(), LOSSES[name]
    expected = eagerly(loss, x, y)
    recomputed = partial(checkpoint, loss, use_reentrant=False)
    torch.testing.assert_close(eagerly(recomputed, x, y), expected)
    mapped = torch.vmap(loss)(torch.stack([2 * x, x]), torch.stack([y.flip(0), y]))
    torch.testing.assert_close(mapped[1], expected[0])
    if name not in ("upsample", "dice and cross entropy"):  # whose weights are on the CPU
        assert eagerly(loss, x.to("meta"), y.to("meta"))[1].shape == x.shape


def test_a_dense_target_gets_its_gradient_through_every_sum():
    x, y = torch.randn(2, 3, 4).double(), torch.rand(2, 3, 4).double().requires_grad_()
    sums = partial(pg.overlap_sums, x, activation="sigmoid")
    assert torch.autograd.gradcheck(lambda y: sums(y).intersection / sums(y).target, [y])


@pytest.mark.parametrize("options", [{}, {"squared": True}, {"activation": "sigmoid"}])
def test_no_smoothing_is_the_limit_of_a_little(options):
    x, y = torch.randn(3, 4, 6).double(), torch.randint(2, (3, 6))
    x[:, 3], y[0] = -1e4, -100  # a class that is never predicted, and a sample with no label
    none, little = (partial(pg.safe_dice_loss, smooth=s, **options) for s in (0, 1e-30))
    torch.testing.assert_close(eagerly(none, x.requires_grad_(), y), eagerly(little, x, y))


def test_an_infinite_option_is_refused():
    x, y = torch.randn(2, 3), torch.tensor([0, 1])
    for op, option in (
        (pg.safe_dice_loss, "smooth"),
        (pg.safe_dice_loss, "cross_entropy"),
        (pg.safe_sigmoid_focal_loss, "gamma"),
    ):
        with pytest.raises(ValueError, match="finite"):
            op(x, y, **{option: math.inf})


@pytest.mark.parametrize("op", RESIZING)
def test_mistakes_with_upsample(op):
    x, y = batch()
    for wrong in "nearest", 2, (8, 10):
        with pytest.raises(TypeError, match="upsample must be True or False"):
            op(x, y, upsample=wrong)
    for operands in (x, y[:, :0]), (x[:, :, :0], y):
        with pytest.raises(ValueError, match="one is empty"):
            op(*operands, upsample=True)
    for wrong, advice in (y[:1], "a batch of 1"), (y[..., None], "squeeze("):
        message = str(report_of(op, x, wrong, upsample=True))
        assert "expected (2, 8, 10)" in message and advice in message
        assert "input: (2, 3, 4, 5)" in message
    planes = y[:, None].expand(-1, 3, -1, -1)
    assert "argmax(1)" in report_of(op, x, planes, upsample=True).hints[0]


def test_logits_that_are_read_as_ids_say_so():
    x = torch.randn(2, 3, 4, 5)
    for logits, advice in (x[:, :1], "pass input > 0"), (x, "target must hold class ids"):
        with pytest.raises(ValueError, match=advice):
            pg.confusion_matrix(logits, logits > 0)
        assert advice in str(report_of(pg.confusion_matrix, logits, logits > 0, 2))


def test_the_module_has_the_functions_options_as_attributes():
    options = inspect.getfullargspec(pg.nn.DiceLoss.__init__).kwonlydefaults
    assert options == pg.safe_dice_loss.__kwdefaults__
    module, (x, y) = pg.nn.DiceLoss(upsample=True), batch()
    module.cross_entropy = 0.5
    assert module(x, y) == pg.safe_dice_loss(x, y, upsample=True, cross_entropy=0.5)
    assert repr(module) == "DiceLoss(cross_entropy=0.5, upsample=True)"


@pytest.mark.parametrize("kind", [pg.nn.CrossEntropyLoss, partial(pg.nn.DiceLoss, cross_entropy=1)])
def test_modules_are_pickled_and_copied(kind):
    module, (x, y) = kind(weight=torch.rand(3), upsample=True, align_corners=True), batch()
    for twin in pickle.loads(pickle.dumps(module)), copy.deepcopy(module):
        assert twin(x, y) == module(x, y) and [*twin.state_dict()] == ["weight"]
