"""What torch accepts but is almost surely a mistake, each beside the sound use that is like it."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions

pytestmark = pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")


def warnings_of(step, calls=8, action="always", **options):
    with warnings.catch_warnings(record=True) as seen, pg.guard(**options):
        warnings.simplefilter(action, pg.GuardWarning)
        for _ in range(calls):
            step()
    return [" ".join(str(w.message).split()) for w in seen if w.category is pg.GuardWarning]


def _segment(classes, mask, **options):
    return F.cross_entropy(torch.randn(1, classes, 2, 2), tensor([mask]), **options)


def _with_logits(target, **options):
    return F.binary_cross_entropy_with_logits(tensor([-3.0, 3.0]), tensor(target), **options)


def _ids_in_bytes(values):
    return tensor([10.0, 20.0, 30.0])[tensor(values, dtype=torch.uint8)]


MISTAKES = {
    "all ignored": (
        lambda: F.cross_entropy(torch.zeros(3, 4), torch.full((3,), -100)),
        ["all 3 target values equal ignore_index=-100", "0/0", "truncation"],
    ),
    "foreground ignored": (
        lambda: _segment(2, [[0, 255], [0, 255]], ignore_index=255),
        ["only 0 and the ignored 255", "target[0, 0, 1]", "map 255 to 1", "reducing the zero"],
    ),
    "mask divided by 255": (
        lambda: _segment(4, [[0, 0], [0, 0]]),
        ["0 everywhere", "4 classes", "ToTensor"],
    ),
    "ids in uint8": (lambda: _ids_in_bytes([2, 0, 1]), ["read as a mask", "[0] = 2", ".long()"]),
    "normalised target": (lambda: _with_logits([-1.0, 1]), ["[0] = -1.0", "normalise", "no lower"]),
    "target in bytes": (lambda: _with_logits([0.0, 255]), ["[1] = 255.0", "divide by 255"]),
    "ids in one column": (
        lambda: F.cross_entropy(torch.randn(3, 1), tensor([[0.0], [2], [1]])),
        ["read as probabilities", "target[1, 0] = 2.0", "always 0", "int64"],
    ),
    "ids in one dimension": (
        lambda: F.cross_entropy(torch.randn(3), tensor([0.0, 2, 1])),
        ["read as probabilities", "batch is taken for the classes"],
    ),
    "binary labels in one dimension": (
        lambda: F.cross_entropy(torch.randn(3), tensor([0.0, 1, 1])),
        ["do not sum to 1", "binary_cross_entropy_with_logits"],
    ),
    "softmax twice": (
        lambda: F.cross_entropy((30 * torch.eye(4)).softmax(1), torch.arange(4)),
        ["each row sums to 1", "pass the logits", "0.744 for C=4"],
    ),
    "softmax twice, in bfloat16 masks": (
        lambda: F.cross_entropy(
            torch.randn(2, 150, 3, 3).bfloat16().softmax(1), torch.randint(150, (2, 3, 3))
        ),
        ["C=150"],
    ),
    "too few to draw": (
        lambda: torch.multinomial(tensor([[1.0, 1, 1], [0, 1, 0]]), 2),
        ["input[1] has 1 weight", "replacement=True"],
    ),
}

SOUND = {
    "all ignored, summed": lambda: F.cross_entropy(
        torch.zeros(3, 4), torch.full((3,), -100), reduction="sum"
    ),
    "NaN logits": lambda: F.cross_entropy(torch.full((2, 4), torch.nan), tensor([-100, 1])),
    "void beside both classes": lambda: _segment(2, [[0, 255], [1, 255]], ignore_index=255),
    "patches of background": lambda: F.cross_entropy(
        torch.randn(1, 4, 2, 2, 2), torch.zeros(1, 2, 2, 2).long()
    ),
    "sorted classes": lambda: F.cross_entropy(torch.randn(3, 4), tensor([0, 0, 0])),
    "mask in uint8": lambda: _ids_in_bytes([1, 0, 1]),
    "0/255 mask in uint8": lambda: _ids_in_bytes([255, 0, 255]),
    "void masked afterwards": lambda: _with_logits([0.0, 255], reduction="none"),
    "void with no weight": lambda: _with_logits([0.0, 255], weight=tensor([1.0, 0])),
    "rounding in a soft target": lambda: _with_logits([0.0, 1.0000001]),
    "soft targets": lambda: F.cross_entropy(torch.randn(3, 4), torch.randn(3, 4).softmax(1)),
    "log_softmax twice": lambda: F.cross_entropy(torch.randn(4, 4).log_softmax(1), torch.arange(4)),
    "one row like a softmax": lambda: F.cross_entropy(tensor([[0.5, 0.5], [2, 0]]), tensor([0, 1])),
    "draws with replacement": lambda: torch.multinomial(tensor([0.0, 1, 0]), 2, replacement=True),
}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gives_one_warning_for_its_site(name, device, fuse):
    mistake, says = MISTAKES[name]
    # The fused loss warns for itself, and leaves its repeats to Python's filter.
    action = "default" if fuse and name == "all ignored" else "always"
    with torch.device(device):
        (text,) = warnings_of(mistake, action=action, fuse=fuse)
    assert f"--> {__file__}:" in text
    assert [words for words in says if words not in text] == []


@pytest.mark.parametrize("name", SOUND)
def test_sound_use_gives_none(name, device):
    with torch.device(device):
        assert warnings_of(SOUND[name]) == []


def test_each_site_warns_for_itself():
    def two_sites():
        F.binary_cross_entropy_with_logits(torch.zeros(1), tensor([2.0]))
        F.binary_cross_entropy_with_logits(torch.zeros(1), tensor([2.0]))

    assert len(warnings_of(two_sites)) == 2


def test_activations_are_looked_at_only_in_the_first_calls():
    logits = [torch.randn(4, 4)] * suspicions.FIRST_CALLS + [torch.eye(4)]
    assert warnings_of(lambda: F.cross_entropy(logits.pop(0), torch.arange(4)), len(logits)) == []


def test_a_batch_that_is_all_ignored_is_noticed_at_any_time():
    labels = [torch.arange(4)] * 20 + [torch.full((4,), -100)]
    assert len(warnings_of(lambda: F.cross_entropy(torch.randn(4, 4), labels.pop(0)), 21)) == 1


def test_empty_masks_are_fine_once_a_class_has_occurred():
    masks = [[[0, 0], [0, 0]], [[0, 1], [0, 0]], *[[[0, 255], [0, 0]]] * 6]
    assert warnings_of(lambda: _segment(2, masks.pop(0), ignore_index=255)) == []


def test_a_deferred_verdict_still_warns(emulator):
    assert len(warnings_of(MISTAKES["all ignored"][0], deferred=True)) == 1


@pytest.mark.parametrize(
    "name", ["foreground ignored", "mask divided by 255", "softmax twice", "ids in one column"]
)
def test_the_safe_loss_warns_alike_under_the_guard_only(name, monkeypatch):
    step, words = MISTAKES[name]
    if name == "ids in one column":  # the safe loss refuses a target above 1

        def step():
            return F.cross_entropy(torch.randn(3, 1), tensor([[0.0], [1], [1]]))

        words = ["read as probabilities"]
    (fused,) = warnings_of(step, fuse=True)
    monkeypatch.setattr(F, "cross_entropy", _as_safe(F.cross_entropy))
    (safe,) = warnings_of(step)
    assert all(word in safe and word in fused for word in words)
    suspicions.forget()
    with warnings.catch_warnings():
        warnings.simplefilter("error", pg.GuardWarning)
        for _ in range(8):
            step()


def _as_safe(original):
    def loss(*args, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(F, "cross_entropy", original)
            return pg.safe_cross_entropy(*args, **options)

    return loss


@pytest.mark.parametrize(
    "loss",
    [
        lambda mask: pg.safe_nll_loss(torch.randn(1, 2, 2, 2), mask, ignore_index=255),
        lambda mask: pg.nn.CrossEntropyLoss(ignore_index=255)(torch.randn(1, 2, 2, 2), mask),
        lambda mask: pg.safe_cross_entropy(
            torch.randn(1, 2, 1, 1), mask, ignore_index=255, upsample=True
        ),
    ],
)
def test_every_safe_class_loss_warns_of_an_ignored_foreground(loss):
    lost, sound = (tensor([[[0, 255], [label, 255]]], dtype=torch.uint8) for label in (0, 1))
    assert not warnings_of(lambda: loss(sound))
    suspicions.forget()
    (message,) = warnings_of(lambda: loss(lost))
    assert "only 0 and the ignored 255" in message
