"""Writes 64 small images and their masks under data/. Two of the masks have a wrong label."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0]], np.uint8)
BADLY_ANNOTATED = (17, 42)

random = np.random.RandomState(0)
for number in range(64):
    mask = random.randint(len(COLOURS), size=(4, 4)).repeat(8, 0).repeat(8, 1).astype(np.uint8)
    image = COLOURS[mask]
    if number in BADLY_ANNOTATED:
        mask[20, 11:14] = 33
    for folder, pixels in (("data/images", image), ("data/masks", mask)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"{folder}/{number:02}.png")
