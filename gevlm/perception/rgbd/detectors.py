"""2D instance detection: class-agnostic with SAM, or labelled with a transformers pipeline."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from gevlm.data.appearance import EncoderId
from gevlm.errors import InputError, Option

DEFAULT_DETECTOR = "facebook/sam2.1-hiera-tiny"
SMALL_DETECTOR = "facebook/detr-resnet-50"
MASK_GENERATION = "mask-generation"  # the task of a class-agnostic model
_SAM_MODEL_TYPES = ("sam", "sam2", "sam2_video")
_MAX_UNLABELLED_MASK_SIZE = 320  # in pixels
MIN_DETECTION_SCORE = 0.5


@dataclass(frozen=True, kw_only=True)
class Detection:
    label: str  # empty for a class-agnostic model
    score: float
    mask: Bool[np.ndarray, "height width"]  # at the color image's resolution if it has a label, or else downscaled
    is_box: bool = False  # `mask` is a filled bounding box, so it includes background
    embedding: Float[np.ndarray, " hidden"] | None = None  # of a mask with no label


type Detector = Callable[[Image.Image], list[Detection]]


def resolve_pipeline_task(model_name: str) -> str:
    """Return the transformers pipeline task of a Hub id or directory. Only its config is read.

    Raises:
        InputError: If the model is unavailable or unsupported.
    """
    from transformers import AutoConfig
    from transformers.utils import logging

    logging.set_verbosity_error()  # SAM 2's config has a deprecated field
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"detector {model_name} is not a model directory, and could not be downloaded ({type(error).__name__})",
            hint=["pass another, such as ", Option("detector", SMALL_DETECTOR)],
        ) from None
    if config.model_type in _SAM_MODEL_TYPES:
        return MASK_GENERATION
    architectures = " ".join(config.architectures or ())
    if "timm" in getattr(getattr(config, "backbone_config", None), "model_type", "") and not find_spec("timm"):
        raise InputError(f"detector {model_name} requires timm", hint="run `pip install '.[rgbd]'` in gevlm's checkout")
    if "Segmentation" in architectures and "Semantic" not in architectures:
        return "image-segmentation"
    if "ObjectDetection" in architectures and not hasattr(config, "text_config"):
        return "object-detection"
    raise InputError(
        f"must detect instances without a text prompt, but {model_name} is a {architectures or config.model_type}",
        field="detector",
    )


def load_detector(model_name: str, encoder_id: EncoderId | None = None) -> Detector:
    """`encoder_id` is the model that embeds the masks of a `MASK_GENERATION` model, and is None for any other."""
    from transformers import pipeline

    from gevlm.models.backbone import NO_HUB_KERNELS

    task: Any = resolve_pipeline_task(model_name)
    try:
        if encoder_id:
            return _load_segmenter(model_name, encoder_id)
        predict = pipeline(task, model_name, model_kwargs=dict(NO_HUB_KERNELS))
    except (ImportError, OSError, ValueError) as error:
        raise InputError(
            f"detector {model_name} could not be loaded ({error})", hint="check that gevlm's rgbd extra is installed"
        ) from None
    return lambda image: [_parse_prediction(output, image) for output in predict(image, threshold=MIN_DETECTION_SCORE)]


def detect_upright(detector: Detector, image: Image.Image, quarter_turns: int) -> list[Detection]:
    """Run `detector` on `image` rotated counterclockwise by `quarter_turns`, and rotate its masks back."""
    detections = detector(image.rotate(90 * quarter_turns, expand=True))
    return [replace(detection, mask=np.rot90(detection.mask, -quarter_turns)) for detection in detections]


def _load_segmenter(model_name: str, encoder_id: EncoderId) -> Detector:
    from gevlm.models.image_text_encoder import ImageTextEncoder
    from gevlm.perception.rgbd.segmenter import Segmenter

    segmenter, encoder = Segmenter(model_name), ImageTextEncoder(encoder_id)

    def detect_masks(image: Image.Image) -> list[Detection]:
        scale = min(1, _MAX_UNLABELLED_MASK_SIZE / max(image.size))
        masks, scores = segmenter.segment_image(image, math.ceil(scale * image.width), math.ceil(scale * image.height))
        if not scores:
            return []
        embeddings = encoder.embed_masks(image, masks).astype(np.float16)
        return [
            Detection(label="", score=score, mask=mask, embedding=embedding)
            for score, mask, embedding in zip(scores, masks, embeddings, strict=True)
        ]

    return detect_masks


def _parse_prediction(prediction: dict[str, Any], image: Image.Image) -> Detection:
    label = prediction["label"].split(",")[0].strip()  # an ADE20K label is a list of synonyms
    if "mask" in prediction:
        return Detection(label=label, score=prediction["score"], mask=np.asarray(prediction["mask"]) > 0)
    box = {side: max(coordinate, 0) for side, coordinate in prediction["box"].items()}
    mask = np.zeros(image.size[::-1], bool)
    mask[box["ymin"] : box["ymax"], box["xmin"] : box["xmax"]] = True
    return Detection(label=label, score=prediction["score"], mask=mask, is_box=True)
