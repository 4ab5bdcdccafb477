"""Masks and files for the tests."""

import numpy as np
from PIL import Image


def stripes(values, shape=(8, 12), dtype=np.uint8):
    """A mask in which `values` repeat along each row."""
    return np.resize(np.array(values, dtype), shape[-1]) + np.zeros(shape, dtype)


def with_pixel(mask, position, value):
    mask = mask.copy()
    mask[position] = value
    return mask


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)
    return path


def save_all(folder, *masks):
    for number, mask in enumerate(masks):
        save(folder / f"{number:03}.png", mask)
    return folder


def causes(result):
    return [finding.cause for finding in result.findings]


def finding(result, cause):
    (match,) = (finding for finding in result.findings if finding.cause == cause)
    return match
