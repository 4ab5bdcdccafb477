"""The reports for tensors whose shapes do not fit each other. Each rule reads shapes alone."""

import math

from pyguard_kernels.diagnosis.evidence import Where
from pyguard_kernels.diagnosis.message import compose
from pyguard_kernels.diagnosis.report import Report

Shape = tuple[int, ...]


def explain_class_target_shape(
    op: str, logits: Shape, target: Shape, where: Where, resizes: bool = False
) -> Report:
    """For class ids whose shape is not that of the logits without the class dimension.

    With `resizes`, the logits would have taken any sizes that the target has.
    """
    logits, target = tuple(logits), tuple(target)
    described = logits
    if resizes and len(target) >= (count := len(logits) - 2):
        has_channels_last = len(target) == len(logits) and target[-1] in (1, 3, 4, logits[1])
        has_channels_last = has_channels_last and target[1] not in (1, logits[1])
        logits = (*logits[:2], *(target[1:-1] if has_channels_last else target[-count:]))
    expected, given = _without_classes(logits), target
    exact = (_extra_dimension, _one_hot, _colour_mask, _classes_last, _flattened, _no_batch)
    hints = [hint for rule in exact if (hint := rule(logits, target))]
    if op != "nll_loss" and len(target) == len(logits) > 2 and target[2:] != logits[2:]:
        target = _without(target, 1) if target[1] in (1, logits[1]) else target  # its sizes differ
    hints = hints or [
        hint for rule in (_other_batch, _other_size) if (hint := rule(logits, target))
    ]
    report = Report("shape", op, "target", hints=hints)
    layout = "classes in dimension 1" if len(logits) > 1 else "one score for each class"
    headline = f"target has shape {given}, expected {expected}"
    return compose(report, headline, [("input", f"{described}, {layout}")], where)


def explain_shape(op: str, name: str, shape: Shape, expected: Shape, where: Where) -> Report:
    """For a `weight`, `pos_weight` or elementwise `target` that does not match or broadcast."""
    shape, expected = tuple(shape), tuple(expected)
    if name == "target":
        hint = _elementwise_target(shape, expected)
    elif op.startswith("binary_"):
        hint = _broadcast_weight(name, shape, expected)
    else:
        hint = _class_weight(name, shape, expected)
    report = Report("shape", op, name, hints=[hint] if hint else [])
    return compose(report, f"{name} has shape {shape}, expected {expected}", [], where)


def _without(shape: Shape, dim: int) -> Shape:
    return shape[:dim] + shape[dim + 1 :]


def _without_classes(logits: Shape) -> Shape:
    return _without(logits, 1) if len(logits) > 1 else ()


def _dimension_of_one(longer: Shape, shorter: Shape) -> int | None:
    """The dimension of size 1 that `longer` has over `shorter`. The batch is the last resort."""
    dims = [*range(1, len(longer)), 0] if longer else []
    return next((d for d in dims if longer[d] == 1 and _without(longer, d) == shorter), None)


def _extra_dimension(logits: Shape, target: Shape) -> str | None:
    dim = _dimension_of_one(target, _without_classes(logits))
    if dim is None:
        return None
    return f"use target.squeeze({dim}). A bare squeeze() would also drop a batch of one."


def _one_hot(logits: Shape, target: Shape) -> str | None:
    if len(logits) < 2 or logits[1] == 1:
        return None
    if target == logits:
        dim = 1
    elif target == (*_without_classes(logits), logits[1]):
        dim = -1
    else:
        return None
    return f"target has an entry for each class. If it is one-hot, use target.argmax({dim})."


def _colour_mask(logits: Shape, target: Shape) -> str | None:
    if len(logits) != 4 or len(target) != 4:
        return None
    expected = _without_classes(logits)
    if not any(target[dim] in (3, 4) and _without(target, dim) == expected for dim in (1, 3)):
        return None
    return (
        "target looks like an RGB image: map each colour to a class id. Taking one channel is "
        "right only when the channels are equal."
    )


def _classes_last(logits: Shape, target: Shape) -> str | None:
    if len(logits) < 3 or logits[:-1] != target:
        return None
    move = "transpose(1, 2)" if len(logits) == 3 else "movedim(-1, 1)"
    return f"input has its classes last, and the loss wants them in dimension 1: use input.{move}."


def _flattened(logits: Shape, target: Shape) -> str | None:
    if len(logits) == 2 and sum(size > 1 for size in target) > 1 and math.prod(target) == logits[0]:
        return "input was flattened and target was not: use target.reshape(-1)."
    expected = _without_classes(logits)
    if len(logits) > 2 and target == (math.prod(expected),):
        return f"target was flattened and input was not: use target.reshape{expected}."
    return None


def _no_batch(logits: Shape, target: Shape) -> str | None:
    if len(logits) == 1 and target == logits:
        return (
            "a 1-D input is the class scores of one sample. For one score a sample, use "
            "binary_cross_entropy_with_logits; otherwise give the model an output for each class."
        )
    if len(logits) > 1 and logits[0] == 1 and target == logits[2:]:
        return "target has lost its batch of one, as after a bare squeeze(): use target[None]."
    return None


def _other_batch(logits: Shape, target: Shape) -> str | None:
    if len(target) != len(logits) - 1 or not target or target[1:] != logits[2:]:
        return None
    return (
        f"input has a batch of {logits[0]} and target a batch of {target[0]}. Look for a "
        "view(-1, ...) that changed the batch size, or labels from another batch."
    )


def _other_size(logits: Shape, target: Shape) -> str | None:
    if len(logits) < 3 or len(target) != len(logits) - 1 or target[0] != logits[0]:
        return None
    if len(logits) == 3:
        if abs(logits[1] - target[1]) == 1 or abs(logits[2] - target[1]) == 1:
            return "the lengths differ by one: shift the logits and the labels alike."
        return None
    if target[1:] == logits[:1:-1]:
        return "height and width are swapped: Pillow and OpenCV take sizes as (width, height)."
    return (
        f"input is {logits[2:]} in size and target {target[1:]}: pass upsample=True to "
        "pg.safe_cross_entropy, pg.safe_dice_loss or pg.confusion_matrix. Otherwise resize the "
        f"logits with F.interpolate(input, size={target[1:]}), or the mask with nearest."
    )


def _elementwise_target(target: Shape, scores: Shape) -> str | None:
    if (dim := _dimension_of_one(scores, target)) is not None:
        return f"input has one more dimension, of size 1: use target.unsqueeze({dim})."
    if (dim := _dimension_of_one(target, scores)) is not None:
        return f"target has one more dimension, of size 1: use target.squeeze({dim})."
    if len(scores) < 2 or target not in (_without(scores, 1), (scores[0], 1, *scores[2:])):
        return None
    return (
        f"input has {scores[1]} scores for each target value. If target holds class ids, use "
        "cross_entropy, or one-hot encode it."
    )


def _broadcast_weight(name: str, weight: Shape, scores: Shape) -> str | None:
    if len(scores) < 3 or weight != scores[1:2]:
        return None
    per_channel = (*weight, *[1] * (len(scores) - 2))
    return f"{name} broadcasts from the last dimension. For one a channel, use .view{per_channel}."


def _class_weight(name: str, weight: Shape, expected: Shape) -> str | None:
    if name != "weight" or len(expected) != 1:
        return None
    if math.prod(weight) == expected[0]:
        return "weight must be 1-D: use weight.flatten()."
    return (
        f"weight needs one entry for each of the {expected[0]} classes of input, even for a class "
        "that is ignored or never occurs."
    )
