"""Every guarded op. To add one, write its rule under `rules/` and give it a row here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from pyguard_kernels.guarding.rules import (
    class_losses,
    embeddings,
    indexing,
    other_losses,
    sampling,
    segments,
)
from pyguard_kernels.guarding.rules.forms import Form


@dataclass(frozen=True)
class Guarded:
    ops: str  # aten overloads, with spaces between them
    rule: Form
    valid: str = ""  # for the manual, which leaves out the rows that only back another one up
    written_as: str = ""  # where that is not the aten name
    # What torch raises for a bad value on the CPU. None where only its kernel can tell.
    cpu_error: type | None = RuntimeError
    # A loss that needed a stand-in is NaN: in that term if it has one for each value, or all of it.
    loss: Literal["", "by term", "whole"] = ""
    waits: bool = False  # an op that writes into its arguments waits in any case
    # More keyword arguments for the rule, about the Python function that called the op.
    as_written: Callable[..., dict[str, Any]] | None = None
    can_fuse: bool = False
    is_sharded: bool = False  # DTensor masks bad ids, so no rank's kernel would see them
    covers_inner_ops: bool = True
    is_backward: bool = False
    checks_derivative: bool = False  # the backward pass asks more of the values than forward did
    newer: str = ""  # more overloads, which older releases of torch lack

    @property
    def overloads(self) -> list[str]:
        return [*self.ops.split(), *filter(_is_in_torch, self.newer.split())]


def _is_in_torch(name: str) -> bool:
    packet, _, variant = name.partition(".")
    return hasattr(getattr(torch.ops.aten, packet, None), variant or "default")


# A backward kernel, which needs a stand-in wherever the forward one got one.
_backward = partial(Guarded, is_backward=True)
_class_loss = partial(Guarded, cpu_error=IndexError, loss="by term")
_grouped = partial(Guarded, checks_derivative=True)

_CLASS = "target: `[0, C)` or `ignore_index`"
_ALONG = "index: `[0, n)`"
_SUBSCRIPT = "each index: `[-n, n)`"
_BAG = "input: `[0, rows)`; offsets: start at 0, never fall, at most `len(input)`"
_GROUPS = "offs: never fall, within the split dimension, aligned to 16 bytes where CUDA needs it"

# fmt: off
TABLE = (
    _class_loss("cross_entropy_loss", class_losses.class_loss, _CLASS, "cross_entropy",
                can_fuse=True, is_sharded=True),
    _class_loss("nll_loss_nd", class_losses.class_loss, _CLASS, "nll_loss", is_sharded=True),
    _class_loss("nll_loss_forward nll_loss_forward.output nll_loss2d_forward "
                "nll_loss2d_forward.output", class_losses.nll_kernel, written_as="nll_loss"),
    _backward("nll_loss_backward nll_loss2d_backward", class_losses.nll_backward,
              written_as="nll_loss"),
    Guarded("binary_cross_entropy binary_cross_entropy.out", other_losses.binary_cross_entropy,
            "input and target: `[0, 1]`", loss="by term"),
    _backward("binary_cross_entropy_backward", other_losses.binary_cross_entropy_backward),
    Guarded("binary_cross_entropy_with_logits binary_cross_entropy_with_logits.out",
            other_losses.binary_cross_entropy_with_logits, "target: `[0, 1]`, or a warning"),
    Guarded("multi_margin_loss multi_margin_loss.out", other_losses.multi_margin,
            "target: `[0, C)`", loss="by term"),
    _backward("multi_margin_loss_backward", other_losses.multi_margin_backward),
    Guarded("multilabel_margin_loss multilabel_margin_loss.out", other_losses.multilabel_margin,
            "target: `[-1, C)`", loss="whole"),
    Guarded("multilabel_margin_loss_forward multilabel_margin_loss_forward.output",
            other_losses.multilabel_margin, written_as="multilabel_margin_loss", loss="whole"),
    _backward("multilabel_margin_loss_backward", other_losses.multilabel_margin_backward),
    Guarded("ctc_loss.IntList ctc_loss.Tensor", other_losses.ctc,
            "targets, up to each row's length: `[0, C)`", loss="whole"),
    Guarded("_ctc_loss _ctc_loss.Tensor _cudnn_ctc_loss _cudnn_ctc_loss.Tensor", other_losses.ctc,
            written_as="ctc_loss", loss="whole"),
    _backward("_ctc_loss_backward _ctc_loss_backward.Tensor", other_losses.ctc_backward,
              written_as="ctc_loss"),

    Guarded("embedding embedding.out", embeddings.embedding, "input: `[0, rows)`",
            cpu_error=None, is_sharded=True),
    _backward("embedding_backward embedding_dense_backward", embeddings.embedding_backward,
              written_as="embedding"),
    Guarded("embedding_renorm_", embeddings.renorm, "with `max_norm`, input: `[0, rows)`",
            "embedding", IndexError, as_written=embeddings.renorm_as_written),
    Guarded("embedding_bag embedding_bag.padding_idx", embeddings.embedding_bag, _BAG,
            as_written=embeddings.bags_as_written),
    Guarded("_embedding_bag _embedding_bag_forward_only", embeddings.embedding_bag,
            written_as="embedding_bag", as_written=embeddings.bags_as_written),
    _backward("_embedding_bag_backward", embeddings.embedding_bag_backward,
              written_as="embedding_bag"),
    _backward("_embedding_bag_per_sample_weights_backward", embeddings.per_sample_weights_backward,
              written_as="embedding_bag"),

    Guarded("index.Tensor index.Tensor_out", indexing.subscript, _SUBSCRIPT, cpu_error=IndexError),
    Guarded("index_put index_put.out", indexing.subscript, _SUBSCRIPT, cpu_error=IndexError),
    Guarded("index_put_ _index_put_impl_", indexing.subscript, _SUBSCRIPT, "index_put_",
            IndexError),
    Guarded("index_select index_select.out", indexing.along_dim, _ALONG, cpu_error=None),
    Guarded("gather gather.out", indexing.along_dim, _ALONG, is_sharded=True),
    Guarded("scatter.src scatter.value scatter.reduce scatter.value_reduce "
            "scatter.src_out scatter.value_out scatter.reduce_out scatter.value_reduce_out "
            "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce",
            indexing.along_dim, _ALONG),
    Guarded("scatter_add scatter_add.out scatter_add_", indexing.along_dim, _ALONG),
    Guarded("scatter_reduce.two scatter_reduce.two_out scatter_reduce_.two",
            indexing.along_dim, _ALONG),
    Guarded("index_add index_add.out index_add_", indexing.along_dim, _ALONG, cpu_error=None),
    Guarded("index_reduce index_reduce.out index_reduce_", indexing.along_dim, _ALONG,
            cpu_error=IndexError),
    Guarded("index_copy index_copy.out index_copy_", indexing.along_dim, _ALONG,
            cpu_error=IndexError),
    Guarded("index_fill.int_Scalar index_fill.int_Tensor index_fill.int_Scalar_out "
            "index_fill.int_Tensor_out index_fill_.int_Scalar index_fill_.int_Tensor",
            indexing.index_fill, "index: `[-n, n)`", cpu_error=IndexError),
    Guarded("take take.out put put.out put_", indexing.take_or_put, "index: `[-numel, numel)`",
            cpu_error=IndexError),
    # Whether a negative index wraps depends on the release, so gather has the last word.
    Guarded("take_along_dim take_along_dim.out", indexing.take_along_dim,
            "indices: `[-n, n)`, or `[0, numel)` without `dim`", covers_inner_ops=False),
    Guarded("one_hot", indexing.one_hot, "input: `[0, num_classes)`"),
    Guarded("max_unpool2d max_unpool2d.out max_unpool3d max_unpool3d.out", indexing.max_unpool,
            "indices: `[0, prod(output_size))`; 1-D too", as_written=indexing.unpool_as_written),
    Guarded("fractional_max_pool2d_backward fractional_max_pool2d_backward.grad_input",
            indexing.fractional_max_pool_backward, "indices: within the plane"),

    Guarded("multinomial multinomial.out", sampling.multinomial,
            "input: finite, at least 0, with a positive sum in each row"),
    Guarded("bernoulli bernoulli.out", sampling.bernoulli, "input: `[0, 1]`"),
    Guarded("bernoulli_.Tensor", sampling.bernoulli_into, "p: `[0, 1]`"),
    Guarded("poisson", sampling.poisson, "input: at least 0"),
    Guarded("normal.Tensor_Tensor normal.Tensor_Tensor_out normal.float_Tensor "
            "normal.float_Tensor_out", sampling.normal, "std: at least 0"),
    Guarded("_assert_async _assert_async.msg", sampling.assert_async, "input: not zero"),

    # It waits so that the mask is still there to find the first unfilled position in.
    Guarded("masked_scatter masked_scatter.out masked_scatter_", segments.masked_scatter,
            "mask: selects at most `source.numel()` elements", waits=True),
    _backward("masked_scatter_backward", segments.masked_scatter_backward),
    Guarded("repeat_interleave.Tensor", segments.repeat_interleave,
            "repeats: at least 0, with the sum `output_size`"),
    Guarded("bincount", segments.bincount, "input: at least 0"),
    Guarded("segment_reduce", segments.segment_reduce,
            "lengths: at least 0, with the sum n; offsets: never fall, in `[0, n]`"),
    _backward("_segment_reduce_backward", segments.segment_reduce_backward,
              written_as="segment_reduce"),
    _grouped("_grouped_mm", segments.grouped_mm(2), _GROUPS, newer="_grouped_mm.out"),
    _grouped("_scaled_grouped_mm", segments.grouped_mm(4), _GROUPS),
    _grouped("_scaled_grouped_mm_v2", segments.grouped_mm(8), _GROUPS,
             newer="_scaled_grouped_mm_v2.out"),
)
# fmt: on
