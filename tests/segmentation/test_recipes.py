"""The recipes of docs/segmentation.md, as printed there, against the libraries that they name."""

import datetime
import functools
import importlib.util
import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import pyguard_kernels as pg
from tests.helpers import GLOO_LINGERS, ROOT, import_monai
from tests.manual.pages import examples_of
from tests.segmentation.inputs import VOID, one_hot, resize


@functools.cache
def recipes():
    names = {}
    with torch.random.fork_rng([]):
        exec("\n".join(examples_of(ROOT / "docs" / "segmentation.md")), names)
    return names


def assert_same_loss(ours, theirs, logits, target):
    def outcome(loss):
        x = logits.clone().requires_grad_()
        value = loss(x, target).as_subclass(torch.Tensor)
        return value, torch.autograd.grad(value, x)[0].as_subclass(torch.Tensor) * x.numel()

    torch.testing.assert_close(outcome(ours), outcome(theirs))


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
def test_segformer_with_trainer(accumulation, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    masks = torch.randint(5, (12, 64, 64))
    masks[torch.rand(masks.shape) < 0.2] = VOID
    data = [{"pixel_values": torch.randn(3, 64, 64), "labels": mask} for mask in masks]
    config = transformers.SegformerConfig(
        num_labels=5,
        depths=[1] * 4,
        hidden_sizes=[8] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=8,
    )

    def train(**options):
        torch.manual_seed(0)
        model = transformers.SegformerForSemanticSegmentation(config)
        # The model takes keywords, so Trainer thinks that it divides its own loss by the step's.
        model.accepts_loss_kwargs = False
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=accumulation,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            logging_steps=1,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, **options)
        trainer.train()
        curve = [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history[:-1]]
        assert len(curve) == 6 // accumulation
        return torch.tensor(curve), model.state_dict(), trainer.evaluate(data)["eval_loss"]

    ours = train(compute_loss_func=recipes()["segformer_loss"])
    torch.testing.assert_close(ours, train(), rtol=1e-3, atol=1e-4)


def test_monais_dice_ce_loss():
    monai = import_monai()
    logits, labels = torch.randn(2, 4, 6, 7, 8), torch.randint(4, (2, 1, 6, 7, 8)).float()
    logits, labels = monai.data.MetaTensor(logits), monai.data.MetaTensor(labels)
    theirs = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True, include_background=False)
    assert_same_loss(recipes()["dice_ce"], theirs, logits, labels)
    theirs = monai.losses.DiceCELoss(sigmoid=True, squared_pred=True, batch=True, lambda_ce=0.5)
    assert_same_loss(recipes()["binary_dice_ce"], theirs, logits[:, :1], labels.clamp(max=1))


IGNORED = 4


def nnunet_on_one_rank(outputs, labels):
    """What DDP descends: the mean of the ranks' cross entropies, less the whole batch's Dice."""
    logits, ids = torch.cat(outputs), torch.cat(labels)[:, 0].long()
    p, y = logits.softmax(1) * (ids != IGNORED)[:, None], one_hot(ids, 4)
    hits, sizes = (t.sum((0, 2, 3, 4))[1:] for t in (p * y, p + y))
    dice = ((2 * hits + 1e-5) / (sizes + 1e-5)).mean()
    entropies = [
        F.cross_entropy(x, y[:, 0].long(), ignore_index=IGNORED) if (y != IGNORED).any() else 0
        for x, y in zip(outputs, labels, strict=True)
    ]
    return [entropy - dice for entropy in entropies]


def compare_with_nnunet(rank, folder, use_the_library):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), world_size=2, rank=rank
    )
    warnings.simplefilter("ignore", pg.GuardWarning)  # of the batch that is all ignored
    torch.manual_seed(0)
    model = torch.nn.Conv3d(2, 4, 1)
    images = torch.randn(2, 3, 2, 5, 6, 7)
    labels = torch.randint(IGNORED + 1, (2, 3, 1, 5, 6, 7), dtype=torch.int16)
    alone = torch.nn.Conv3d(2, 4, 1)
    alone.load_state_dict(model.state_dict())
    model = torch.nn.parallel.DistributedDataParallel(model)

    def outcome(module, loss, descended):
        module.zero_grad()
        descended.backward()
        return loss.float(), [parameter.grad for parameter in module.parameters()]

    for _ in "with labels on both ranks", "with none on the second":
        loss = recipes()["nnunet_loss"](model(images[rank]), labels[rank], IGNORED)
        ours = outcome(model, loss, loss)
        if use_the_library:
            from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
            from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss as Dice

            options = {"batch_dice": True, "do_bg": False, "smooth": 1e-5, "ddp": True}
            theirs = DC_and_CE_loss(options, {}, ignore_label=IGNORED, dice_class=Dice)
            loss = theirs(model(images[rank]), labels[rank])
            expected = outcome(model, loss, loss)
        else:
            losses = nnunet_on_one_rank([*map(alone, images)], [*labels])
            expected = outcome(alone, losses[rank], sum(losses) / 2)
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-6)
        labels[1] = IGNORED
    dist.destroy_process_group()
    time.sleep(GLOO_LINGERS)


@pytest.mark.slow
def test_nnunets_loss_over_two_ranks(tmp_path):
    """nnU-Net would choose the torch that is installed, so without it its formula is the peer."""
    has_library = importlib.util.find_spec("nnunetv2") is not None
    torch.multiprocessing.spawn(compare_with_nnunet, (tmp_path, has_library), nprocs=2)


def test_tversky_and_jaccard():
    losses = import_monai().losses
    batch = torch.randn(2, 4, 9, 11), torch.randint(4, (2, 1, 9, 11))
    theirs = losses.TverskyLoss(to_onehot_y=True, softmax=True, alpha=0.3, beta=0.7)
    assert_same_loss(recipes()["tversky_loss"], theirs, *batch)
    theirs = losses.DiceLoss(to_onehot_y=True, softmax=True, jaccard=True)
    assert_same_loss(recipes()["jaccard_loss"], theirs, *batch)


def test_mean_iou_over_a_validation_set():
    metrics = pytest.importorskip("torchmetrics.classification")
    model = torch.nn.Conv2d(3, 6, 4, stride=4).double()
    model.bias.data[5] = -100  # never predicted, and in no mask
    theirs, batches = metrics.MulticlassJaccardIndex(6, ignore_index=VOID), []
    for size in (32, 40), (37, 29), (16, 16):
        images = torch.randn(2, 3, *size).double()
        logits = resize(model(images), size)
        masks = (logits + 0.3 * torch.randn_like(logits)).argmax(1).to(torch.uint8)
        masks[:, :3] = VOID
        theirs.update(logits, masks.long())
        batches.append((images, masks))
    assert 0.1 < theirs.compute() < 0.9
    torch.testing.assert_close(recipes()["mean_iou"](model, batches, 6, "cpu"), theirs.compute())
