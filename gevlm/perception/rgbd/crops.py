"""The thumbnail of an object."""

import io

from PIL import Image

from gevlm.perception.rgbd.mask_association import MaskView

_CROP_SIZE = 128  # in pixels
_CONTEXT_RATIO = 1.3  # of the crop's side to the mask's longer side
_PADDING_COLOR = (233, 236, 239)


def encode_crop(image: Image.Image, view: MaskView) -> bytes:
    """Return an upright, square JPEG of the part of the frame's `image` around the view's mask."""
    mask = Image.fromarray(view.frame.get_mask(view.mask_index))
    left, top, right, bottom = (image.width / mask.width * value for value in mask.getbbox() or (0, 0, *mask.size))
    side = _CONTEXT_RATIO * max(right - left, bottom - top)
    x, y = (left + right - side) / 2, (top + bottom - side) / 2
    crop = image.transform(
        (round(side),) * 2, Image.Transform.EXTENT, (x, y, x + side, y + side), fillcolor=_PADDING_COLOR
    )
    crop = crop.resize((_CROP_SIZE,) * 2).rotate(90 * view.frame.quarter_turns)
    crop.save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()
