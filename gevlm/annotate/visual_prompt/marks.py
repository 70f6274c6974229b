"""Layout and drawing of non-overlapping object tags on a frame."""

import hashlib
import io
import json
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from gevlm.annotate.visual_prompt.anchors import AnchorsByTag
from gevlm.text.object_tags import format_tag_name

MAX_LONG_SIDE, MAX_SHORT_SIDE = 1024, 768  # in pixels: 4 GPT-4o tiles, where a full-size ScanNet frame takes 6
MARK_COLOR = (225, 0, 0)
# The (x, y) grid offsets at which a label is tried, nearest first.
_GRID_OFFSETS = np.array(
    sorted(np.mgrid[-30:31, -40:41].reshape(2, -1).T.tolist(), key=lambda offset: 2 * offset[0] ** 2 + offset[1] ** 2)
)
_NEAR_OFFSET_COUNT = 25  # tried first, since nearly every label fits at one of them


@dataclass(frozen=True, kw_only=True)
class Mark:
    tag_number: int
    anchor: tuple[float, float]  # the pixel (x, y) on the object
    label_box: tuple[int, int, int, int]  # left, top, right, bottom


def compute_image_size(width: int, height: int) -> tuple[int, int]:
    """Return the size at which a frame is sent to the model."""
    scale = min(1, MAX_LONG_SIDE / max(width, height), MAX_SHORT_SIDE / min(width, height))
    return round(width * scale), round(height * scale)


def layout_marks(
    anchors: AnchorsByTag, object_sizes: dict[int, Float[np.ndarray, " 2"]], image_size: tuple[int, int]
) -> list[Mark]:
    """Put each label at the free position nearest its anchor, smallest object first. Omit labels that do not fit.

    `object_sizes` has each object's width and height in pixels, by tag number.
    """
    marks: list[Mark] = []
    occupied_boxes = np.empty((0, 4))
    for tag_number in sorted(anchors, key=lambda tag_number: object_sizes[tag_number].sum()):
        anchor, label_size = anchors[tag_number], np.array(_render_label(tag_number, image_size[0]).size)
        preferred_corner = anchor - label_size / 2
        if object_sizes[tag_number][0] < 0.7 * label_size[0]:  # a centered label would cover the object
            preferred_corner[1] += label_size[1] * (-1.5 if anchor[1] > 2 * label_size[1] else 1.5)
        for offsets in (_GRID_OFFSETS[:_NEAR_OFFSET_COUNT], _GRID_OFFSETS):
            corners = preferred_corner + offsets * label_size[1] * [1.1, 0.55]
            corners = corners.round().clip(0, image_size - label_size)
            starts, ends = corners[:, None], corners[:, None] + label_size
            overlaps_on_axis = (starts < occupied_boxes[:, 2:]) & (ends > occupied_boxes[:, :2])
            if len(free_corners := corners[~overlaps_on_axis.all(-1).any(-1)]):
                box = np.concatenate([free_corners[0], free_corners[0] + label_size]).astype(int)
                marks.append(Mark(tag_number=tag_number, anchor=tuple(anchor.tolist()), label_box=tuple(box.tolist())))
                occupied_boxes = np.vstack([occupied_boxes, box])
                break
    return marks


def draw_marks(image: Image.Image, marks: list[Mark]) -> None:
    """Draw `marks` on `image` in place, with a leader line for each label that does not cover its anchor."""
    drawing = ImageDraw.Draw(image)
    for mark in marks:
        (x, y), (left, top, right, bottom) = mark.anchor, mark.label_box
        if not (left <= x <= right and top <= y <= bottom):
            drawing.line([(x, y), ((left + right) / 2, (top + bottom) / 2)], MARK_COLOR, width=2)
            drawing.circle((x, y), 4, MARK_COLOR, "white")
    for mark in marks:
        image.paste(_render_label(mark.tag_number, image.width), mark.label_box[:2])


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)  # chroma subsampling would blur the red text
    return buffer.getvalue()


def compute_marked_frame_digest(frame_digest: str, image_size: tuple[int, int], marks: list[Mark]) -> str:
    """Return the image's part of the cache key. It omits `Mark.label_box`, which depends on Pillow's font metrics."""
    anchors = sorted([int(mark.tag_number), *map(round, mark.anchor)] for mark in marks)
    return hashlib.sha256(json.dumps([frame_digest, image_size, anchors]).encode()).hexdigest()


@lru_cache(maxsize=2048)
def _render_label(tag_number: int, image_width: int) -> Image.Image:
    font_size = max(12, image_width // 56)
    font, text = ImageFont.load_default(font_size), format_tag_name(tag_number)
    label = Image.new("RGB", (round(font.getlength(text)) + 8, font_size + 4), "white")
    ImageDraw.Draw(label).text((label.width / 2, label.height / 2), text, MARK_COLOR, font, "mm", stroke_width=0.4)
    return label
