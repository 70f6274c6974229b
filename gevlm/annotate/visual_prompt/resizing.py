"""Resizing of a frame to the size at which it is sent to the model."""

from PIL import Image

_SAMPLES_PER_AXIS = 2


def resize_bilinear(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize `image` for anchors and format 1 cache keys. A different filter would invalidate cached responses."""
    return image.resize(size, Image.Resampling.BILINEAR)


def resize_supersampled(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Average 2 x 2 nearest-neighbor samples per pixel, which takes half the time of `resize_bilinear`.

    Fall back to `resize_bilinear` unless `image` is downscaled by at most 2, since the samples would skip pixels.
    """
    sample_width, sample_height = _SAMPLES_PER_AXIS * size[0], _SAMPLES_PER_AXIS * size[1]
    if not (size[0] < image.width <= sample_width and size[1] < image.height <= sample_height):
        return resize_bilinear(image, size)
    return image.resize((sample_width, sample_height), Image.Resampling.NEAREST).reduce(_SAMPLES_PER_AXIS)
