"""Matches masks to images by their names. Of an image, only the header is read."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pyguard_kernels.scanning import readers
from pyguard_kernels.scanning.sizes import are_alike, show_size
from pyguard_kernels.scanning.sources import Flaw, Unreadable
from pyguard_kernels.scanning.walk import Walk

_IMAGE_ENDING = re.compile(r"(_\d{4}|[_.-](leftImg8bit|image|img|sat|rgb))$", re.IGNORECASE)
_MASK_ENDING = re.compile(
    r"(_gt(Fine|Coarse)_\w+|[_.-](masks?|labels?|lbl|seg|segmentation|gt|L))$", re.IGNORECASE
)


def under_any(folders: Sequence[str]) -> Callable[[str], bool]:
    prefixes = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
    return lambda path: bool(prefixes) and (os.path.abspath(path) + os.sep).startswith(prefixes)


class Images:
    def __init__(self, folders: Sequence[str], masks: Walk) -> None:
        self._masks, self._walk = masks, Walk(folders)
        mask_paths = [found for found in masks.files() if isinstance(found, str)]
        self._mask_folders = set(map(masks.folders_below_root, mask_paths))
        own = set(map(_place, mask_paths))
        found = list(self._walk.files())
        paths = [entry for entry in found if isinstance(entry, str) and _place(entry) not in own]
        if not paths:
            raise FileNotFoundError(
                f"scan: no images found in {', '.join(map(repr, folders))}. Where images and masks "
                "share a folder, pick the masks with --glob."
            )
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_case: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._by_stem[_stem(path)].append(path)
            self._by_case[_IMAGE_ENDING.sub("", _stem(path))].append(path)
        paired = {image for mask in mask_paths for image in self._partners(mask)}
        self.unpaired = [Flaw(path, "image_without_mask") for path in paths if path not in paired]
        closed = (entry for entry in found if isinstance(entry, Unreadable))
        self.unpaired += [Flaw(folder, "unreadable_image", cause) for folder, cause in closed]

    def flaws_of(self, mask: str, was_read: bool) -> Iterator[Flaw]:
        partners = self._partners(mask)
        if not partners:
            yield Flaw(mask, "mask_without_image")
        for image in partners if was_read else ():
            try:
                size, own = readers.shape_of(image), readers.shape_of(mask)
            except Exception as error:
                yield Flaw(image, "unreadable_image", Unreadable.because_of(image, error).cause)
                continue
            if not are_alike(size, own):
                detail = f"{show_size(own)}, but {image} is {show_size(size)}"
                yield Flaw(mask, "different_sizes", detail)

    def _partners(self, mask: str) -> list[str]:
        stem = _stem(mask)
        case = _MASK_ENDING.sub("", stem)
        folders = self._masks.folders_below_root(mask)
        for images, key in ((self._by_stem, stem), (self._by_stem, case), (self._by_case, case)):
            if nearest := self._nearest(images.get(key, []), folders):
                return nearest
        return []

    def _nearest(self, images: list[str], folders: tuple[str, ...]) -> list[str]:
        """A stem may recur in train/ and val/. An image belongs to the folder that mirrors it."""
        shared = {}
        for image in images:
            own = self._walk.folders_below_root(image)
            if own == folders or own not in self._mask_folders:
                shared[image] = own == folders, len({*own} & {*folders})
        return [image for image, score in shared.items() if score == max(shared.values())]


def _stem(path: str) -> str:
    return os.path.basename(path)[: -len(readers.suffix_of(path) or "")]


def _place(path: str) -> Path:
    """The same for any spelling of a path. The file itself may be a link to another's data."""
    return Path(path).parent.resolve() / Path(path).name
