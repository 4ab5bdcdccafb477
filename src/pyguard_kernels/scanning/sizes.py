"""Whether an image and its mask have one size, when either may have channels."""

from pyguard_kernels.scanning.readers.mask import Shape

_MOST_COLOUR_CHANNELS = 4


def are_alike(image: Shape, mask: Shape) -> bool:
    image, mask = _squeezed(image), _squeezed(mask)
    if len(image) > len(mask):  # channels, or frames and channels, at either end
        return mask in (image[-len(mask) :], image[: len(mask)]) or not mask
    planes = [image]
    if len(image) > 2:
        planes += [image[1:]] * (image[0] <= _MOST_COLOUR_CHANNELS)
        planes += [image[:-1]] * (image[-1] <= _MOST_COLOUR_CHANNELS)
    # A mask may have a band for each class or object.
    return any(plane in (mask, mask[1:], mask[:-1]) for plane in planes)


def is_scaled_down(image: Shape, mask: Shape) -> bool:
    """By one whole factor, as for a model whose output is smaller than its input."""
    (height, width), (rows, columns) = image[-2:], mask[-2:]
    return height % rows == 0 and height > rows and width == height // rows * columns


def show_size(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
