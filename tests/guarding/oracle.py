"""What torch's CUDA kernels need of their arguments, enforced in front of the CPU kernels.

The CPU kernels forgive much that kills a CUDA context or corrupts memory there. This is written
from torch's sources in plain Python, and shares nothing with the guard's table or rules.
"""

import contextlib
import itertools
import math
import warnings
from types import SimpleNamespace

import torch

from pyguard_kernels.guarding import eager, overrides


class Unfit(AssertionError):
    """A CUDA kernel would have asserted on this call, or gone out of bounds."""


def values(t):
    return t.detach().reshape(-1).tolist()


def within(t, low, end, also=None):
    return all(low <= value < end or value == also for value in values(t))


def size_along(t, dim):
    return t.shape[dim] if t.dim() else 1


def are_probabilities(*tensors):
    return all(0 <= value <= 1 for t in tensors for value in values(t))


def are_boundaries(row, end):
    return all(a <= b for a, b in itertools.pairwise([0, *row, end]))


def rows_of(t):
    return t.reshape(-1, t.shape[-1]).tolist()


def class_labels(a):
    return within(a.target, 0, a.self.shape[min(a.self.dim() - 1, 1)], also=a.ignore_index)


def ctc_labels(a):
    lengths = torch.as_tensor(a.target_lengths).tolist()
    if a.targets.dim() == 1:
        return within(a.targets[: sum(lengths)], 0, a.log_probs.shape[-1])
    used = zip(a.targets, lengths, strict=True)
    return all(within(row[:length], 0, a.log_probs.shape[-1]) for row, length in used)


def bags(a, rows):
    offsets = values(a.offsets)
    starts_right = offsets[:1] in ([], [0])
    return within(a.indices, 0, rows) and starts_right and are_boundaries(offsets, len(a.indices))


def subscript(a):
    dim, verdicts = 0, []
    for index in a.indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not index.count_nonzero() and (is_mask or not index.numel()):
            return True  # nothing is selected
        if index is not None and not is_mask:
            verdicts.append(within(index, -a.self.shape[dim], a.self.shape[dim]))
        dim += index.dim() if is_mask else 1
    return all(verdicts)


def weights_to_draw_by(a):
    return all(
        all(0 <= value < math.inf for value in row) and sum(row) > 0 for row in rows_of(a.self)
    )


def repeats(a):
    return within(a.repeats, 0, math.inf) and a.output_size in (None, sum(values(a.repeats)))


def segments(a, may_fall_short):
    size = a.data.shape[a.axis]
    if a.offsets is not None:
        return all(are_boundaries(row, size) for row in rows_of(a.offsets))
    totals = [sum(row) for row in rows_of(a.lengths)]
    fit = all(total == size or (may_fall_short and total < size) for total in totals)
    return fit and within(a.lengths, 0, math.inf)


def groups(a):
    sizes = {(2, 2): a.self.shape[-1], (2, 3): a.self.shape[0], (3, 2): a.mat2.shape[-1]}
    return a.offs is None or are_boundaries(values(a.offs), sizes[a.self.dim(), a.mat2.dim()])


def along(a):
    return within(a.index, 0, size_along(a.self, a.dim))


def fits_source(mask, shape, available):
    return sum(values(mask.expand(torch.broadcast_shapes(mask.shape, shape)))) <= available


# Every overload of each op that has these arguments is held to its line.
NEEDS = {
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward": class_labels,
    "binary_cross_entropy": lambda a: are_probabilities(a.self, a.target),
    "multi_margin_loss multi_margin_loss_backward": lambda a: within(
        a.target, 0, size_along(a.self, -1)
    ),
    "multilabel_margin_loss_forward multilabel_margin_loss_backward": lambda a: within(
        a.target, -1, size_along(a.self, -1)
    ),
    "_ctc_loss _ctc_loss_backward": ctc_labels,
    "embedding": lambda a: within(a.indices, 0, len(a.weight)),
    "embedding_dense_backward": lambda a: within(a.indices, 0, a.num_weights),
    # Torch 2.11's kernel does not wrap a negative id, as the CPU's does.
    "embedding_renorm_": lambda a: within(a.indices, 0, len(a.self)),
    "_embedding_bag _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward": (
        lambda a: bags(a, len(a.weight))
    ),
    "_embedding_bag_backward": lambda a: bags(a, a.num_weights),
    # Deterministic mode sends some of these to index_put_, where a negative index would wrap.
    "index_select gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ "
    "index_add index_add_ index_reduce index_reduce_ index_copy index_copy_": along,
    "index_fill index_fill_": lambda a: within(
        a.index, -size_along(a.self, a.dim), size_along(a.self, a.dim)
    ),
    "index index_put index_put_ _index_put_impl_": subscript,
    "take put put_": lambda a: within(a.index, -a.self.numel(), a.self.numel()),
    "multinomial": weights_to_draw_by,
    "bernoulli.default bernoulli.out": lambda a: are_probabilities(a.self),
    "bernoulli_.Tensor": lambda a: are_probabilities(a.p),
    "poisson": lambda a: all(rate >= 0 for rate in values(a.self)),
    "normal.Tensor_Tensor normal.Tensor_Tensor_out normal.float_Tensor normal.float_Tensor_out": (
        lambda a: all(std >= 0 for std in values(a.std))
    ),
    "masked_scatter masked_scatter_": lambda a: fits_source(a.mask, a.self.shape, a.source.numel()),
    "masked_scatter_backward": lambda a: fits_source(
        a.mask, a.grad_output.shape, math.prod(a.sizes)
    ),
    "repeat_interleave.Tensor": repeats,
    "bincount": lambda a: within(a.self, 0, math.inf),
    "max_unpool2d max_unpool3d": lambda a: within(a.indices, 0, math.prod(a.output_size)),
    "fractional_max_pool2d_backward": lambda a: within(a.indices, 0, math.prod(a.self.shape[-2:])),
    "segment_reduce": lambda a: segments(a, a.unsafe),
    "_segment_reduce_backward": lambda a: segments(a, may_fall_short=True),
    "_assert_async": lambda a: bool(a.self),
    "_grouped_mm": groups,
    # What a sparse gradient is made by. It checks nothing, and adding it goes out of bounds.
    "embedding_sparse_backward": lambda a: within(a.indices, 0, a.num_weights),
}


def _overloads():
    for names, is_fit in NEEDS.items():
        for name in names.split():
            packet, _, only = name.partition(".")
            packet = getattr(torch.ops.aten, packet)
            for variant in [only] if only else packet.overloads():
                op = getattr(packet, variant)
                if torch._C._dispatch_has_kernel(op.name()):  # TorchScript has overloads of its own
                    yield op, is_fit


def _in_front_of(kernel, op, is_fit, met):
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}

    def checked(keys, *args, **kwargs):
        given = dict(zip(defaults, args, strict=False))
        arguments = SimpleNamespace(**{**defaults, **given, **kwargs})
        met.add(op.overloadpacket.__name__)
        if not is_fit(arguments):
            raise Unfit(f"{op} was given {arguments}")
        return kernel.call_boxed(keys, *args, **kwargs)

    return checked


def _uninstall_the_guard():
    overrides.install()._destroy()
    overrides.install.cache_clear()


@contextlib.contextmanager
def beneath_the_guard():
    """Yields the names of the kernels that have been called. The guard installs itself on top."""
    _uninstall_the_guard()
    library, met = torch.library.Library("aten", "IMPL"), set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, is_fit in _overloads():
            is_composite = op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
            key = "CompositeImplicitAutograd" if is_composite else "CPU"
            checked = _in_front_of(torch.library.get_kernel(op, "CPU"), op, is_fit, met)
            library.impl(op, checked, key, with_keyset=True, allow_override=True)
    # Only for a CPU tensor does the guard ask torch what it raises, and these stand for CUDA ones.
    ask, eager.class_raised_by = eager.class_raised_by, lambda *_: RuntimeError
    try:
        yield met
    finally:
        eager.class_raised_by = ask
        _uninstall_the_guard()
        library._destroy()
