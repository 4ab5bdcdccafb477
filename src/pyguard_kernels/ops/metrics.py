"""`confusion_matrix` and `iou`."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, WHOLE, Rule
from pyguard_kernels.diagnosis.shapes import explain_shape
from pyguard_kernels.ops import fusing, masks, tensor_types
from pyguard_kernels.ops.fused import FusedOp, Operands, Outputs
from pyguard_kernels.ops.fused_segmentation import ARGMAX, IDS, Scoring
from pyguard_kernels.ops.labels import ClassRules, label_rule
from pyguard_kernels.runtime import arguments, backend, kinds, shards
from pyguard_kernels.runtime.checked import already_checked
from pyguard_kernels.runtime.dispatch import enforce
from pyguard_kernels.runtime.failures import as_error
from pyguard_kernels.runtime.site import locate
from pyguard_kernels.runtime.verdicts import Result

_OP = "confusion_matrix"


def confusion_matrix(
    input: Tensor,
    target: Tensor,
    num_classes: int | None = None,
    *,
    ignore_index: int | None = -100,
    upsample: bool = False,
    align_corners: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Counts how often each true class was predicted as each class, and checks the labels.

    The result is int64 (C, C), with a row for each true class and a column for each predicted one.
    `target` holds class ids shaped (N, ...) or (N, 1, ...). Positions where it is `ignore_index`
    are left out, and any other id that is not a class raises `GuardError`.

    `input` holds logits shaped (N, C, ...), which `upsample` and `align_corners` resize as in
    `safe_cross_entropy`. It may hold predicted ids instead, and `num_classes` or `out` then gives
    C. With `out`, the counts are added to that matrix, and a batch that fails adds nothing.

    >>> logits = torch.tensor([[2.0, 0.0], [2.0, 0.0], [0.0, 2.0]])
    >>> matrix = pg.confusion_matrix(logits, torch.tensor([0, 1, 1]))
    >>> matrix
    tensor([[1, 0],
            [1, 1]])
    >>> pg.confusion_matrix(torch.tensor([1, 1]), torch.tensor([1, 1]), out=matrix)
    tensor([[1, 0],
            [1, 3]])
    """
    fusing.require_tensors(_OP, input=input, target=target, out=out)
    rest = num_classes, ignore_index, upsample, align_corners
    if num_classes is None and out is not None and out.dim() and _holds_ids(input, target):
        rest = out.size()[0], *rest[1:]
    if tensor_types.can_unwrap(input, target):
        matrix = tensor_types.on_plain_operands(_count, input, target, *rest)
    else:
        matrix = _count(input, target, *rest)
    if out is None:
        return shards.replicated_beside(matrix, input)  # type: ignore[no-any-return]
    if out.dtype != torch.int64 or out.size() != matrix.size():
        raise ValueError(
            f"{_OP}: out must be int64 {tuple(matrix.shape)}, and is "
            f"{kinds.dtype_name(out.dtype)} {tuple(out.shape)}"
        )
    return out.add_(shards.replicated_beside(shards.local(matrix), out))


def _count(
    input: Tensor,
    target: Tensor,
    num_classes: int | None,
    ignore_index: int | None,
    upsample: bool,
    align_corners: bool,
) -> Tensor:
    is_ids = _holds_ids(input, target)
    if is_ids:
        _require_same_places(input, target, upsample)
        if (classes := num_classes) is None:
            raise ValueError(
                f"{_OP}: input holds predicted ids, so num_classes must be given{_if_logits(input)}"
            )
    else:
        masks.is_dense(_OP, input, target, upsample, False)
        classes = input.size()[1]
        if num_classes not in (None, classes):
            raise ValueError(
                f"{_OP}: num_classes is {num_classes}, but input has {classes} channels"
            )
    if (classes := arguments.integer(classes, _OP, "num_classes")) < 1:
        raise ValueError(f"{_OP}: num_classes must be positive, and is {classes}")
    if ignore_index is not None:
        ignore_index = arguments.integer(ignore_index, _OP, "ignore_index")
    options = CountOptions(IDS if is_ids else ARGMAX, classes, ignore_index, bool(align_corners))
    matrix, poison = _counts((input.detach(), target.detach()), options)[:2]
    return matrix.masked_fill(poison.isnan(), 0)  # the failure may still be pending


def iou(matrix: Tensor) -> Tensor:
    """Returns each class's intersection over union, from the result of `confusion_matrix`.

    A class that was neither true nor predicted gets NaN, so take the mean with `nanmean`.

    >>> scores = pg.iou(torch.tensor([[1, 0, 0], [1, 3, 0], [0, 0, 0]]))
    >>> scores
    tensor([0.5000, 0.7500,    nan])
    >>> scores.nanmean()
    tensor(0.6250)
    """
    kinds.require_tensor(matrix, "iou", "matrix")
    if matrix.dim() != 2 or matrix.size()[0] != matrix.size()[1]:
        raise ValueError(f"iou: matrix must be (C, C), and has shape {tuple(matrix.shape)}")
    hits = matrix.diagonal()
    return hits / (matrix.sum(0) + matrix.sum(1) - hits)


def _holds_ids(input: Tensor, target: Tensor) -> bool:
    if not input.is_floating_point() or input.dim() < 2 or input.size()[1] == 1:
        return True
    return input.size() == target.size() or input.dim() < target.dim()


def _if_logits(ids: Tensor) -> str:
    """For floats, which their shape alone has made ids."""
    if not ids.is_floating_point() or ids.dim() < 2:
        return ""
    if ids.size()[1] == 1:
        return "; if its one channel holds logits, pass input > 0"
    return "; if it holds logits, target must hold class ids, with no dimension for the classes"


def _require_same_places(ids: Tensor, target: Tensor, upsample: bool) -> None:
    if upsample:
        raise ValueError(f"{_OP}: upsample needs logits, and input holds predicted ids")
    shorter, longer = (ids, target) if ids.dim() < target.dim() else (target, ids)
    has_channel = longer.dim() == shorter.dim() + 1 > 1 and longer.size()[1] == 1
    if (longer[:, 0] if has_channel else longer).size() != shorter.size() or not ids.dim():
        raise as_error(
            [explain_shape(_OP, "target", tuple(target.shape), tuple(ids.shape), locate())]
        )


class CountOptions(NamedTuple):
    head: int
    classes: int
    ignore_index: int | None
    align_corners: bool


class FusedCounts(FusedOp[CountOptions]):
    """Its results are the matrix, and a number that is NaN if the batch failed."""

    name, operands, options, results = _OP, "Tensor input, Tensor target", CountOptions, 2

    def allocate(self, operands: Operands, options: CountOptions) -> Outputs:
        input = operands[0]
        matrix = fusing.new_empty(input, (options.classes, options.classes), dtype=torch.int64)
        return matrix, fusing.new_empty(input, (), dtype=torch.float32)

    def forward(self, operands: Operands, outputs: Outputs, options: CountOptions) -> Result | None:
        (input, target), (matrix, poison) = operands, outputs
        real = fusing.real_dtype(input.dtype)
        return backend.native.segmentation_forward(
            input,
            target,
            None,
            Scoring(*options[:3], align_corners=options.align_corners),
            fusing.new_empty(input, (backend.native.saved_header_size,), dtype=real),
            poison,
            None,
            matrix.zero_(),
            None,
            fusing.lender(input),
        )

    def rules(self, operands: Operands, options: CountOptions) -> ClassRules:
        of_target = label_rule(_OP, options.classes, options.ignore_index)
        of_input = Rule(FINITE, 0, 0, None, _OP, "input")
        if options.head == IDS:
            origin = kinds.describe_size("num_classes={}", options.classes)
            of_target = of_target._replace(origin=origin)
            as_ids = origin and origin + _if_logits(operands[0])
            of_input = Rule(WHOLE, 0, options.classes - 1, None, _OP, "input", "label", as_ids)
        return ClassRules(of_target, of_input, of_input, of_input)

    def portable(self, operands: Operands, options: CountOptions) -> Outputs:
        (input, target), classes = map(shards.whole, operands), options.classes
        of_target, of_input, *_ = self.rules(operands, options)
        target = enforce(target, of_target)
        counted, is_bad = masks.judged(target, of_target)
        if options.head == IDS:
            input = input if input.is_floating_point() else input.long()
            predicted = enforce(input.where(counted.reshape(input.size()), 0), of_input)
            is_unknown = masks.judged(predicted, of_input)[1]
        else:
            real = fusing.real_dtype(input.dtype)
            logits = masks.resized(
                input.to(real), masks.sizes_of(input, target), options.align_corners
            )
            predicted, is_unknown = logits.argmax(1), logits.isnan().any(1)
            is_unknown = is_unknown & counted.reshape(is_unknown.size())
            enforce(input.masked_fill(~is_unknown.any(), 0), of_input)
        cells = target.long().flatten() * classes + predicted.long().flatten()
        counted = counted.flatten() & ~is_unknown.flatten()
        matrix = cells.new_zeros(classes * classes)
        matrix = already_checked(matrix.index_add, 0, cells.where(counted, 0), counted.long())
        has_failed = is_bad.any() | is_unknown.any()
        return matrix.view(classes, classes), torch.where(has_failed, torch.nan, 0.0)


_counts = FusedCounts()
