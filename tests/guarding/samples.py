"""Random arguments for every guarded op, a third of them with a value at or just past a bound.

A sample maps the names in an aten schema to values. Where CPU torch is silent on bad values, or
may crash on them, its "is_bad" entry gives the verdict and torch is not asked.
"""

import math
import random

import torch

NAN, INF = math.nan, math.inf


class Sampler(random.Random):
    def size(self, most=4):
        return 0 if self.random() < 0.04 else self.randint(1, most)

    def shape(self, *dims):
        return [self.size() for _ in range(self.choice(dims))]

    def floats(self, shape):
        return torch.rand(shape) + 0.1

    def planted(self, t, suspects):
        if t.numel() and self.random() < 0.5:
            t.view(-1)[self.randrange(t.numel())] = self.choice(suspects)
        return t

    def ids(self, shape, n, int32=False):
        t = torch.randint(max(n, 1), shape)
        t = self.planted(t, [-n - 1, -n, -1, n - 1, n, n + 7, -100, 2**31 - 1])
        return t.int() if int32 and self.random() < 0.3 else t

    def unit(self, shape):
        return self.planted(torch.rand(shape), [0, 1, -0.0, -1e-7, 1 + 2e-7, NAN, 3])

    def offsets(self, count, n):
        t = torch.randint(n + 1, (count,)).sort().values
        return self.planted(t, [-1, 0, n, n + 1])

    def along(self):
        shape = self.shape(1, 2, 3)
        dim = self.randrange(-len(shape), len(shape))
        return shape, dim, {"self": self.floats(shape), "dim": dim}


def _in_order(offsets, n):
    values = offsets.tolist()
    return values == sorted(values) and all(0 <= value <= n for value in values)


def _outside(t, low, end):
    return bool(((t < low) | (t >= end)).any())


def class_loss(r, name):
    spatial = {"nll_loss_forward": 0, "nll_loss2d_forward": 2}.get(name, r.randrange(4))
    batch, classes, rest = r.size(), r.randint(1, 4), [r.randint(1, 3) for _ in range(spatial)]
    target = r.ids([batch, *rest], classes)
    return {
        "self": r.floats([batch, classes, *rest]),
        "target": target.clamp(0, 99).byte() if not spatial and r.random() < 0.2 else target,
        "weight": r.floats([classes]) if r.random() < 0.3 else None,
        "reduction": r.randrange(3),
        "ignore_index": r.choice([-100, -1, classes]),
    }


def binary_cross_entropy(r, name):
    shape = r.shape(0, 1, 2)
    sample = {"self": r.unit(shape), "target": r.unit(shape), "reduction": r.randrange(3)}
    return {**sample, "out_shape": shape}  # this op does not resize its output


def multi_margin(r, name):
    batch, classes = r.randint(1, 4), r.randint(1, 4)
    shape = [batch, classes] if "multilabel" in name else [batch]
    return {"self": r.floats([batch, classes]), "target": r.ids(shape, classes), "reduction": 1}


def ctc(r, name):
    batch, classes = r.randint(1, 3), r.randint(2, 4)
    lengths = torch.randint(4, (batch,))
    padded = r.ids([batch, 3], classes)
    used = padded[torch.arange(3) < lengths[:, None]]
    return {
        "log_probs": r.floats([8, batch, classes]).log_softmax(2),
        "targets": r.choice([padded, used]),
        "input_lengths": torch.full((batch,), 8),
        "target_lengths": lengths,
        "is_bad": _outside(used, 0, classes),
    }


def embedding(r, name):
    rows = r.size()
    table = r.floats([rows, r.randint(1, 3)])
    ids = r.ids(r.shape(0, 1, 2), rows, int32=True)
    sample = {"weight": table, "self": table, "indices": ids, "max_norm": 0.5, "norm_type": 2.0}
    # The CPU's max_norm pass counts a negative id from the end. CUDA's writes before the table.
    is_unsafe = name == "embedding_renorm_" and _outside(ids, 0, rows)
    return {**sample, "is_bad": True} if is_unsafe else sample


def embedding_bag(r, name):
    rows, count = r.randint(1, 4), r.randint(1, 6)
    ids, offsets = r.ids([count], rows), r.offsets(r.randint(1, 3), count)
    offsets[0] = r.random() < 0.1
    return {
        "weight": r.floats([rows, 2]),
        "indices": ids,
        "offsets": offsets,
        "scale_grad_by_freq": False,
        "mode": r.randrange(3),
        "sparse": False,
        "per_sample_weights": None,
        "include_last_offset": False,
        **({"padding_idx": None} if name == "embedding_bag" else {}),
        "is_bad": _outside(ids, 0, rows) or bool(offsets[0]) or not _in_order(offsets, count),
    }


def subscript(r, name):
    shape = r.shape(1, 2, 3)
    count, indices = r.size(), []
    for size in shape[: r.randint(1, len(shape))]:
        indices.append(r.ids(r.choice([[count], [1], [2, 1]]), size, int32=True))
    if len(indices) > 1 and r.random() < 0.5:
        is_mask = r.random() < 0.5
        indices[0] = torch.arange(shape[0]) == r.randint(-1, 1) if is_mask else None
    return {"self": r.floats(shape), "indices": indices, "values": torch.tensor(2.0)}


def slices(r, name):
    shape, dim, sample = r.along()
    index = r.ids([r.size()], shape[dim], int32="copy" not in name and "fill" not in name)
    shape[dim] = len(index)
    return {**sample, "index": index, "source": r.floats(shape), "reduce": "amax", "value": 2.0}


def elements(r, name):
    shape, dim, sample = r.along()
    index_shape = [r.randint(min(size, 1), size) for size in shape]
    index_shape[dim] = r.size()
    index = r.ids(index_shape, shape[dim], int32=True)
    reduce = "amax" if "reduce" in name else "add"
    return {**sample, "index": index, "src": r.floats(index_shape), "value": 2.0, "reduce": reduce}


def take_or_put(r, name):
    t = r.floats(r.shape(0, 1, 2))
    index = r.ids(r.shape(0, 1, 2), t.numel())
    return {"self": t, "index": index, "source": r.floats(index.shape)}


def take_along_dim(r, name):
    t = r.floats([r.randint(1, 4), r.randint(1, 4)])
    if r.random() < 0.5:
        return {"self": t, "indices": r.ids([3], t.numel())}
    indices, size = r.ids([len(t), 2], t.shape[1]), t.shape[1]
    sample = {"self": t, "indices": indices, "dim": 1}
    return {**sample, "is_bad": True} if _outside(indices, -size, size) else sample


def one_hot(r, name):
    classes = r.randint(1, 4)
    ids = r.ids([r.randint(1, 3)] * r.randrange(3), classes)
    return {"self": ids.clamp(max=99), "num_classes": r.choice([classes, classes, -1])}


def max_unpool(r, name):
    dims = 3 if "3d" in name else 2
    shape, size = [1, r.randint(1, 2), *[r.randint(1, 2)] * dims], [r.randint(2, 4)] * dims
    indices = r.ids(shape, math.prod(size))
    steps = {"stride": [2] * 3, "padding": [0] * 3}
    return {"self": torch.ones(shape), "indices": indices, "output_size": size, **steps}


def fractional_max_pool(r, name):
    indices = r.ids([1, 2, 2, 2], 20)
    return {
        "grad_output": r.floats([1, 2, 2, 2]),
        "self": r.floats([1, 2, 4, 5]),
        "kernel_size": [2, 2],
        "output_size": [2, 2],
        "indices": indices,
        "is_bad": _outside(indices, 0, 20),
    }


def multinomial(r, name):
    weights = r.floats([r.randint(1, 3) for _ in range(r.randint(1, 2))])
    weights = r.planted(weights, [0, 0, 0, -0.0, -1e-9, NAN, INF])
    replacement = r.random() < 0.5
    return {"self": weights, "num_samples": 1 + replacement, "replacement": replacement}


def bernoulli(r, name):
    p = r.unit(r.shape(0, 1, 2))
    return {"self": torch.zeros_like(p) if name == "bernoulli_" else p, "p": p}


def rates(r, name):
    t = r.unit(r.shape(1, 2))
    return {"self": t, "std": t, "mean": torch.zeros_like(t)}


def assertion(r, name):
    value = r.choice([0, 1, 0.5, -0.0, NAN, True, False, 0j, 1j])
    return {"self": torch.tensor(value), "assert_msg": "as expected"}


def masked_scatter(r, name):
    shape = r.shape(1, 2, 3)
    mask = torch.rand([r.choice([1, size]) for size in shape]) < 0.6
    count = max(int(mask.expand(shape).sum()) + r.randint(-1, 1), 0)
    return {"self": r.floats(shape), "mask": mask, "source": r.floats([count])}


def counts(r, name):
    t = r.planted(torch.randint(3, (r.size(),)), [-1, 0])
    total = max(int(t.sum()) + r.choice([0, 0, 0, 1, -1]), 0)
    sample = {"self": t, "repeats": t, "output_size": r.choice([None, total])}
    # Given output_size, the CPU kernel may write out of bounds before it reaches a negative count.
    return {**sample, "is_bad": True} if _outside(t, 0, 3) else sample


def segment_reduce(r, name):
    n = r.randint(1, 6)
    sample = {"data": r.floats([n, 2]), "reduce": "sum"}
    if r.random() < 0.5:
        offsets = r.offsets(3, n)
        return {**sample, "offsets": offsets, "is_bad": not _in_order(offsets, n)}
    first = r.randint(-1, n)
    return {**sample, "lengths": torch.tensor([first, n - first + r.choice([0, 0, 1, -1])])}


def grouped_mm(r, name):
    offs = r.offsets(2, 4) * 8
    left, right = r.choice([([32, 8], [2, 8, 8]), ([2, 8, 8], [8, 32]), ([8, 32], [32, 8])])
    is_bad = not _in_order(offs, 32)
    if not is_bad:
        offs[-1] = 32  # what lies beyond is left unwritten
    return {"self": r.floats(left), "mat2": r.floats(right), "offs": offs.int(), "is_bad": is_bad}


_SAMPLES = {
    class_loss: "cross_entropy_loss nll_loss_nd nll_loss_forward nll_loss2d_forward",
    binary_cross_entropy: "binary_cross_entropy",
    multi_margin: "multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward",
    ctc: "ctc_loss _ctc_loss",
    embedding: "embedding embedding_renorm_",
    embedding_bag: "embedding_bag _embedding_bag _embedding_bag_forward_only",
    subscript: "index index_put index_put_ _index_put_impl_",
    slices: "index_select index_add index_add_ index_reduce index_reduce_ index_copy index_copy_ "
    "index_fill index_fill_",
    elements: "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_",
    take_or_put: "take put put_",
    take_along_dim: "take_along_dim",
    one_hot: "one_hot",
    max_unpool: "max_unpool2d max_unpool3d",
    fractional_max_pool: "fractional_max_pool2d_backward",
    multinomial: "multinomial",
    bernoulli: "bernoulli bernoulli_",
    rates: "poisson normal",
    assertion: "_assert_async",
    masked_scatter: "masked_scatter masked_scatter_",
    counts: "repeat_interleave bincount",
    segment_reduce: "segment_reduce",
    grouped_mm: "_grouped_mm",
}
SAMPLERS = {name: sampler for sampler, names in _SAMPLES.items() for name in names.split()}
