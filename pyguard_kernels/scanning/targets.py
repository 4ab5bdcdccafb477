"""Takes the labels out of a sample or a batch, whatever holds them."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image

from pyguard_kernels.scanning import readers

Target: TypeAlias = str | int | Callable[[Any], Any] | None

_USUAL_KEYS = ("labels", "label", "mask", "masks", "target", "targets", "seg", "segmentation")


class NoSuchTarget(ValueError):
    """`target=` does not fit the sample."""


def pick(sample: Any, target: Target) -> Any:
    if callable(target):
        return target(sample)
    key = _usual_place(sample) if target is None else target
    if key is None:
        return sample
    try:
        return sample[key]
    except (LookupError, TypeError):
        raise NoSuchTarget(f"scan: target={key!r} is not in {_describe(sample)}") from None


def as_mask(labels: Any) -> readers.Mask:
    if isinstance(labels, Image.Image):
        return readers.from_image(labels)
    return readers.from_array(_as_array(labels))


def _as_array(labels: Any) -> Any:
    if isinstance(labels, torch.Tensor):
        return (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
    if not isinstance(labels, (list, tuple)) or _is_flat(labels):
        return np.asarray(labels)
    parts = [_as_array(part) for part in labels]
    if len({part.shape for part in parts}) == 1:
        return np.stack(parts)
    return np.concatenate([part.ravel() for part in parts if part.size] or [[]])


def _is_flat(sequence: Any) -> bool:
    return not sequence or (isinstance(sequence[0], Number) and isinstance(sequence[-1], Number))


def _usual_place(sample: Any) -> str | int | None:
    """None if the sample is nothing but labels. It does not guess between two places."""
    places: list[Any]
    if isinstance(sample, Mapping):
        places = [key for key in sample if len(sample) == 1 or key in _USUAL_KEYS]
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
