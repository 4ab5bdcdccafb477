"""Checks what a sample holds besides its labels: for NaN and Inf, and for the size of its image."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, Rule
from pyguard_kernels.diagnosis.numbers import show, show_element
from pyguard_kernels.runtime.reading import find_offenders
from pyguard_kernels.scanning.names import is_input_name
from pyguard_kernels.scanning.readers.mask import Shape
from pyguard_kernels.scanning.sizes import are_alike, is_scaled_down, show_size
from pyguard_kernels.scanning.sources import Flaw, Source
from pyguard_kernels.scanning.targets import as_numbers

Inputs = list[tuple[str, Any]]  # each with its name

_IS_FINITE = Rule(FINITE, 0, 0, None, "scan", "input")
_IS_FINITE_OR_MASKED = Rule(RANGE, -math.inf, sys.float_info.max, None, "scan", "input")
_IN_A_LIST = re.compile(r"(sample\[.*\])\[(\d+)\]")  # as collation leaves images of many sizes
_LEAST_SIDE = 8  # narrower labels are tables, such as boxes


def inputs_of(sample: Any, labels: Any, name: str = "sample") -> Inputs:
    if sample is labels or "meta" in name:  # a file's header has NaN for what it leaves unset
        return []
    if isinstance(sample, (torch.Tensor, np.ndarray, Image.Image, float, np.floating)):
        return [(name, sample)]
    if isinstance(sample, list) and (types := set(map(type, sample))) <= {int, float}:
        return [(name, np.array(sample))] if float in types else []
    if not isinstance(sample, (Mapping, list, tuple)):
        return []
    items = sample.items() if isinstance(sample, Mapping) else enumerate(sample)
    return [found for key, item in items for found in inputs_of(item, labels, f"{name}[{key!r}]")]


def taken_apart(inputs: Inputs, count: int, is_stacked: bool) -> tuple[list[Inputs], Inputs]:
    """Each sample's share of a batch's inputs, and those that are no one sample's."""
    shares: list[Inputs] = [[] for _ in range(count)]
    rest = []
    names = {name for name, _ in inputs}
    for name, value in inputs:
        listed = None if is_stacked else _IN_A_LIST.fullmatch(name)
        if listed and [f"{listed[1]}[{n}]" in names for n in (count - 1, count)] == [True, False]:
            shares[int(listed[2])].append((listed[1], value))
        elif tuple(getattr(value, "shape", ())[:1]) == (count,):
            for share, row in zip(shares, value, strict=True):
                share.append((name, row))
        else:
            rest.append((name, value))
    return shares, rest


def flaws_of(source: Source, inputs: Inputs, labels: Shape | None) -> Iterator[Flaw]:
    for name, value in inputs:
        if detail := _nonfinite(name, value):
            yield Flaw(source, "nonfinite_inputs", detail)
            break
    image = _image_among(inputs)
    if not image or not labels or not _is_plane(labels):
        return
    differ_in_channels = len(image) > 2 and image[1:] == labels[1:]
    if not differ_in_channels and not are_alike(image, labels):
        cause = "scaled_masks" if is_scaled_down(image, labels) else "different_sizes"
        yield Flaw(source, cause, f"the mask is {show_size(labels)}, the image {show_size(image)}")


def _nonfinite(name: str, value: Any) -> str | None:
    if isinstance(value, Image.Image) and value.mode != "F":
        return None
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        value = value.to_sparse().coalesce().values()
    numbers = as_numbers(value)
    if numbers.dtype.kind not in "fc":
        return None
    is_additive_mask = "mask" in name or "bias" in name
    facts = find_offenders(
        abs(numbers) if numbers.dtype.kind == "c" else numbers,
        _IS_FINITE_OR_MASKED if is_additive_mask else _IS_FINITE,
    )
    if facts is None:
        return None
    more = f", and {facts.count - 1:,} more" * (facts.count > 1)
    return f"{show_element(name, facts.positions[0])} = {show(facts.values[0])}{more}"


def _image_among(inputs: Inputs) -> Shape | None:
    """The first item of a tuple, or an entry that is named as an image."""
    for name, value in inputs:
        if name.startswith("sample[0]") or is_input_name(name):
            shape = value.size[::-1] if isinstance(value, Image.Image) else tuple(np.shape(value))
            if _is_plane(shape):
                return shape
    return None


def _is_plane(shape: Shape) -> bool:
    return sum(size >= _LEAST_SIDE for size in shape) >= 2
