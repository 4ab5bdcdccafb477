"""Random logits and masks, and plain float64 torch for what is computed from them."""

import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.helpers import FLOATS, embedded
from tests.ops.reference import loss_and_gradient

LABEL_DTYPES = [torch.int64, torch.uint8, torch.int16, torch.int32, torch.float32, torch.bfloat16]
VOID = 255


@st.composite
def batches(draw, resized, dims=(1, 2, 2, 3), most_classes=40):
    """Logits of any dtype and layout, and int64 labels of which some are VOID."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    count = draw(st.sampled_from(dims))
    lengths = {0: [], 1: [1, 5, 70, 300], 2: [1, 2, 5, 9, 17, 33], 3: [1, 2, 3, 7]}[count]
    sizes = [draw(st.sampled_from(lengths)) for _ in range(count)]
    classes = draw(st.sampled_from([n for n in (1, 2, 3, 7, 8, 19, 40) if n <= most_classes]))
    shape = [draw(st.integers(1, 3)), classes, *sizes]
    if resized:
        factors = [0.4, 1, 1.5, 2, 4, 4, 6.3] if count < 3 else [0.5, 1, 2, 4.2]
        sizes = [max(round(size * draw(st.sampled_from(factors))), 1) for size in sizes]
    if math.prod([*shape[:2], *sizes]) > 200_000:
        shape[:2] = 1, min(classes, 3)
    values = (torch.randn(shape) * 3).to(draw(st.sampled_from(FLOATS)))
    order = draw(st.just(list(range(len(shape)))) | st.permutations(range(len(shape))))
    logits = embedded(values, order, draw(st.sampled_from([1, 1, 2])), 1, math.nan)
    labels = torch.randint(shape[1], (shape[0], *sizes))
    labels[torch.rand(labels.shape) < draw(st.sampled_from([0, 0.3]))] = VOID
    labels.view(-1)[0] = 0
    return logits, labels


@st.composite
def stored(draw, labels):
    """The same labels, in any dtype and layout, and perhaps with a channel."""
    labels = labels.unsqueeze(1) if draw(st.booleans()) else labels
    order = draw(st.just(list(range(labels.dim()))) | st.permutations(range(labels.dim())))
    return embedded(labels.to(draw(st.sampled_from(LABEL_DTYPES))), order, poison=99)


def resize(x, sizes, align_corners=False):
    if x.shape[2:] == tuple(sizes):
        return x
    mode = {1: "linear", 2: "bilinear", 3: "trilinear"}[len(sizes)]
    return F.interpolate(x, tuple(sizes), mode=mode, align_corners=align_corners)


def one_hot(labels, classes):
    """With zeros at VOID."""
    return torch.stack([labels == c for c in range(classes)], 1).double()


def assert_matches(backend, ours, exact, logits, shape=(), least=None):
    """`ours` and its gradient, to a rounding, and float32's error at their scale."""
    upstream = torch.randint(64, 128, shape).double()
    results = loss_and_gradient(ours, backend.put(logits), upstream)
    truths = loss_and_gradient(exact, logits.double().contiguous(), upstream)
    arithmetic = 1e-12 if logits.dtype == torch.float64 else 3e-6
    floors = 1, least or 64 / logits.numel()
    for result, truth, floor in zip(results, truths, floors, strict=True):
        info = torch.finfo(result.dtype)
        scale = max(float(truth.abs().max()), floor)
        # Past the dtype's range, Inf is the right answer.
        truth = truth.where(truth.abs() <= info.max, truth.to(result.dtype).double())
        atol = arithmetic * scale + info.tiny * info.eps
        torch.testing.assert_close(result.double(), truth, rtol=info.eps, atol=atol)
