"""Every public function on tensor subclasses: torch's values, types and metadata."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import pyguard_kernels as pg
from tests.helpers import import_monai, report_of


class Mask(Tensor):
    """As torchvision's tv_tensors: results are plain, except those of a few copying ops."""

    KEEP_TYPE = (Tensor.clone, Tensor.to, Tensor.detach, Tensor.requires_grad_)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func in cls.KEEP_TYPE and isinstance(args[0], cls):
            return result if isinstance(result, cls) else result.as_subclass(cls)
        return result.as_subclass(Tensor) if isinstance(result, cls) else result

    @property
    def shape(self):
        with torch._C.DisableTorchFunctionSubclass():
            return super().shape


class Bare(Tensor):
    pass


def meta_tensor(t):
    data = import_monai().data
    return data.MetaTensor(t, affine=2 * torch.eye(4), meta={"case": f"of {t.dtype}"})


def meta_batch(t):
    wrapped = meta_tensor(t)
    wrapped.is_batch = True
    return wrapped


KINDS = {
    "MetaTensor": meta_tensor,
    "MetaTensor batch": meta_batch,
    "tv_tensor": lambda t: t.as_subclass(Mask),
    "bare": lambda t: t.as_subclass(Bare),
}


@pytest.fixture(params=KINDS)
def wrap(request):
    return KINDS[request.param]


def labels():
    return torch.randint(3, (2, 4, 5))


def soft():
    return torch.rand(2, 3, 4, 5)


# The function, its module, its target, the shape of its weight, and whether it is fused.
LOSSES = {
    "labels": ("cross_entropy", "CrossEntropyLoss", labels, (3,), True),
    "probabilities": ("cross_entropy", "CrossEntropyLoss", soft, (3,), False),
    "nll": ("nll_loss", "NLLLoss", labels, (3,), False),
    "bce": ("binary_cross_entropy", "BCELoss", soft, (4, 5), True),
    "bce with logits": ("binary_cross_entropy_with_logits", "BCEWithLogitsLoss", soft, (5,), True),
}


def assert_same(ours, torchs):
    assert type(ours) is type(torchs)
    torch.testing.assert_close(ours.as_subclass(Tensor), torchs.as_subclass(Tensor))
    if hasattr(torchs, "meta"):
        assert (ours.meta["case"], ours.is_batch) == (torchs.meta["case"], torchs.is_batch)
        assert torch.equal(ours.affine, torchs.affine)


def is_fused(loss):
    node = loss.grad_fn
    while "Alias" in node.name():
        node = node.next_functions[0][0]
    return "Fused" in node.name() or "pyguard" in node.name()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("wrapped", ["input", "target", "weight", "input target weight"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_torchs(wrap, name, wrapped, reduction):
    function, module, make_target, weight_shape, fuses = LOSSES[name]
    given = {"input": soft(), "target": make_target(), "weight": torch.rand(weight_shape)}
    x, target, weight = (wrap(t) if key in wrapped else t for key, t in given.items())
    x.requires_grad_()

    def outcome(loss):
        return loss, torch.autograd.grad(loss, x, wrap(torch.ones(loss.shape)))[0]

    expected = outcome(getattr(F, function)(x, target, weight, reduction=reduction))
    for loss in (
        getattr(pg, f"safe_{function}")(x, target, weight, reduction=reduction),
        getattr(pg.nn, module)(weight, reduction=reduction)(x, target),
    ):
        assert is_fused(loss) == fuses
        for ours, torchs in zip(outcome(loss), expected, strict=True):
            assert_same(ours, torchs)


@pytest.mark.parametrize("name", LOSSES)
def test_a_failure_names_the_callers_line(wrap, name, emulator):
    function, _, make_target, _, _ = LOSSES[name]
    target = make_target()
    target.view(-1)[7] = 9
    with pytest.raises(pg.GuardError) as caught, pg.deferred():
        loss = getattr(pg, f"safe_{function}")(wrap(soft()), wrap(target))
    assert caught.value.report.values == [9] and (name == "probabilities" or loss.isnan())
    assert str(caught.value).count("-->") == 1 and "loss = getattr(pg" in str(caught.value)


def test_lookups_are_torchs(wrap):
    ids, table = wrap(labels()), torch.rand(3, 2)
    assert_same(pg.safe_one_hot(ids), F.one_hot(ids))
    assert_same(pg.safe_one_hot(ids, 3, ignore_index=255), F.one_hot(ids, 3))
    assert_same(pg.safe_embedding(ids, table), F.embedding(ids, table))
    assert_same(pg.safe_embedding(ids.byte(), wrap(table)), F.embedding(ids, wrap(table)))
    assert_same(pg.nn.Embedding.from_pretrained(table)(ids), F.embedding(ids, table))
    assert report_of(pg.safe_one_hot, ids, 2).values[0] == 2
    assert report_of(pg.safe_embedding, ids, table[:2]).values[0] == 2


CHECKS = {
    "check_index": lambda t: pg.check_index(t, 2),
    "check_range": lambda t: pg.check_range(t, 0, 1),
    "check_probability": pg.check_probability,
    "check_finite": pg.check_finite,
    "check_finite, list": lambda t: pg.check_finite([torch.ones(1), t])[1],
    "check_finite, dict": lambda t: pg.check_finite({"image": t})["image"],
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_returns_its_argument_or_reports(wrap, name, backend):
    good, bad = (wrap(backend.put(torch.tensor([[0, 1], [last, 1]]))) for last in (0.0, torch.inf))
    assert CHECKS[name](good) is good
    assert report_of(CHECKS[name], bad).positions == [(1, 0)]


def test_casts(wrap):
    t = wrap(torch.tensor([1.0, 300.0]))
    assert pg.check_dtype(t, torch.float32) is t
    assert_same(pg.safe_cast(t, torch.int16), t.to(torch.int16))
    assert report_of(pg.safe_cast, t, torch.uint8).values == [300]
    assert "300" in str(report_of(pg.check_dtype, t, torch.uint8))


def test_the_guard_fuses_too(wrap):
    x, target = wrap(soft()).requires_grad_(), wrap(labels())
    expected = F.cross_entropy(x, target)
    with pg.guard(fuse=True):
        loss = F.cross_entropy(x, target)
    assert is_fused(loss)
    assert_same(loss, expected)
    assert_same(*(torch.autograd.grad(value, x)[0] for value in (loss, expected)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["labels", "bce with logits"])
def test_compiled(wrap, name):
    """Through Dynamo alone: AOTAutograd refuses these types, with torch's own losses too."""
    torch.compiler.reset()
    function, _, make_target, _, _ = LOSSES[name]
    x, target = soft().requires_grad_(), wrap(make_target())
    is_whole = not hasattr(target, "meta")  # Dynamo cannot trace a MetaTensor
    compiled = torch.compile(getattr(pg, f"safe_{function}"), backend="eager", fullgraph=is_whole)
    losses = compiled(x, target), getattr(F, function)(x, target)
    assert_same(*losses)
    assert_same(*(torch.autograd.grad(loss, x)[0] for loss in losses))
    assert report_of(compiled, x, wrap(target + 3)).name == "target"


def test_a_subclass_that_replaces_the_loss_keeps_its_own_and_is_checked():
    class Tempered(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.cross_entropy:
                args = args[0].as_subclass(Tensor) / 2, args[1]
            elif func is F.nll_loss:
                return torch.tensor(7.0)
            return super().__torch_function__(func, types, args, kwargs)

    x, target = soft().as_subclass(Tempered), labels()
    assert_same(pg.safe_cross_entropy(x, target.short()), F.cross_entropy(x, target))
    assert pg.safe_nll_loss(x, target) == 7
    assert report_of(pg.safe_nll_loss, x, target + 3).count == target.numel()


def test_a_monai_network_trains_on_its_loaders_batches():
    monai = import_monai()
    samples = [
        {"image": meta_tensor(torch.randn(1, 8, 8, 8)), "label": meta_tensor(torch.rand(8, 8, 8))}
        for _ in range(2)
    ]
    (batch,) = monai.data.DataLoader(monai.data.Dataset(samples), batch_size=2)
    model = monai.networks.nets.UNet(3, 1, 3, channels=(4, 8), strides=(2,))
    losses = [
        criterion(model(batch["image"]), (batch["label"] * 3).long())
        for criterion in (pg.nn.CrossEntropyLoss(), torch.nn.CrossEntropyLoss())
    ]
    assert_same(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.parameters()) for loss in losses))
