"""What a name says about what it holds: a folder's, a key's or an array's."""

import re

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LABELS = re.compile(r"label|lbl|mask|seg|ann|anno|annot|annotation|segmentation|target|gt|truth|y")
_INPUTS = re.compile(r"image|img|im|photo|volume|vol|scan|ct|mri?|input|pixel|data|x")


def is_label_name(name: str) -> bool:
    """Such as "labelsTr", "gt_semantic_seg" or "SegmentationClass"."""
    return _has_word(name, _LABELS)


def is_input_name(name: str) -> bool:
    """Such as "imagesTr", "pixel_values" or "leftImg8bit"."""
    return _has_word(name, _INPUTS) and not is_label_name(name)


def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word.lower().removesuffix("s")) for word in _WORDS.findall(name))
