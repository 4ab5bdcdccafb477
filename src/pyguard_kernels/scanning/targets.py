"""Takes the labels out of a sample or a batch, whatever holds them."""

import operator
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image

from pyguard_kernels.scanning.readers.images import from_image
from pyguard_kernels.scanning.readers.mask import Mask, from_array
from pyguard_kernels.scanning.values import Array

Target: TypeAlias = str | int | Callable[[Any], Any] | None

# A later row counts only where no key of an earlier one is there.
_USUAL_KEYS = (
    ("labels", "label", "mask", "masks", "target", "targets", "seg", "segmentation"),
    ("annotation", "annotations", "segmentation_map", "segmentation_mask", "gt_semantic_seg"),
    ("label_ids", "objects", "gt", "y"),
)
# Beside boxes, masks and outlines show where each object is, and these say what it is.
_BOX_KEYS = ("boxes", "bbox", "bboxes")
_CLASS_KEYS = ("labels", "label", "class_labels", "category_id", "category", "cls", "classes")


class NoSuchTarget(ValueError):
    """`target=` does not fit the sample."""


def pick(sample: Any, target: Target) -> Any:
    if callable(target):
        return target(sample)
    key = _usual_place(sample) if target is None else target
    try:
        labels = sample if key is None else sample[key]
    except (LookupError, TypeError):
        raise NoSuchTarget(f"scan: target={key!r} is not in {_describe(sample)}") from None
    return _unpacked(labels)


def _unpacked(labels: Any) -> Any:
    """Detection keeps them in a dict, or in a dict for each object or each sample of a batch."""
    if isinstance(labels, Mapping):
        return pick(labels, None)
    if isinstance(labels, (list, tuple)) and not _is_flat(labels):
        parts = [_unpacked(entry) for entry in labels]
        return labels if all(map(operator.is_, parts, labels)) else parts
    return labels


def as_mask(labels: Any) -> Mask:
    if isinstance(labels, Image.Image):
        return from_image(labels)
    numbers = as_numbers(labels)
    return from_array(numbers[:, 0] if _is_box_table(numbers) else numbers)


def _is_box_table(rows: Array) -> bool:
    """YOLO's rows: a class, then a centre and a size as shares of the image."""
    if rows.ndim != 2 or rows.shape[1] != 5 or rows.dtype.kind != "f":
        return False
    boxes = rows[:, 1:]
    are_shares = ((boxes >= 0) & (boxes <= 1)).all() and (boxes[:, 2:] > 0).all()
    return bool(are_shares and (boxes % 1).any())


def as_numbers(labels: Any) -> Array:
    if isinstance(labels, torch.Tensor):
        return (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
    if not isinstance(labels, (list, tuple)) or _is_flat(labels):
        return np.asarray(labels)
    parts = [as_numbers(part) for part in labels]
    if len({part.shape for part in parts}) == 1:
        return np.stack(parts)
    return np.concatenate([part.ravel() for part in parts if part.size] or [np.empty(0)])


def _is_flat(sequence: Any) -> bool:
    return not sequence or (isinstance(sequence[0], Number) and isinstance(sequence[-1], Number))


def _usual_place(sample: Any) -> str | int | None:
    """None if the sample is nothing but labels. It does not guess between two places."""
    places: list[Any]
    if isinstance(sample, Mapping):
        rows = (_CLASS_KEYS,) * any(key in sample for key in _BOX_KEYS) + _USUAL_KEYS
        found = ([key for key in sample if len(sample) == 1 or key in row] for row in rows)
        places = next(filter(None, found), [])
    elif not _is_record(sample):
        return None
    elif len(sample) <= 2:
        return len(sample) - 1
    else:
        places = [place for place in range(1, len(sample)) if not _is_text(sample[place])]
    if len(places) != 1:
        raise NoSuchTarget(f"scan: pass target= to say where the labels are in {_describe(sample)}")
    return places[0]  # type: ignore[no-any-return]


def _is_record(sample: Any) -> bool:
    """Such as (image, mask), as opposed to a list of tokens or of rows."""
    if isinstance(sample, tuple):
        return len(sample) == 2 or not _is_flat(sample)
    if not isinstance(sample, list) or _is_flat(sample):
        return False
    return not all(isinstance(row, list) for row in sample)


def _is_text(item: Any) -> bool:
    """A name, or a batch of them."""
    first = item[0] if isinstance(item, (list, tuple)) and item else item
    return isinstance(first, str)


def _describe(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"a sample with the keys {list(sample)}"
    length = f" of {len(sample)} items" if isinstance(sample, (list, tuple)) else ""
    return f"a sample that is a {type(sample).__name__}{length}"
