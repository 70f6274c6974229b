"""Class-agnostic masks of a whole image, from a grid of point prompts to SAM or SAM 2."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, Sam2Config, Sam2Model, SamModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from gevlm.models.backbone import NO_HUB_KERNELS

_SAM_2_IMAGE_SIZE = 640  # instead of 1024, which costs three times as much
_GRID_SIZE = 32  # prompts along each side of the image
_PROMPT_BATCH_SIZE = 8
_MAX_PROMPTS = 192
_MIN_PREDICTED_IOU = 0.6
_MIN_STABILITY = 0.75  # the ratio of a mask's areas at the logit thresholds +1 and -1
_MIN_AREA_FRACTION = 0.0005
_MAX_AREA_FRACTION = 0.8
_MAX_DUPLICATE_IOU = 0.8


class Segmenter:
    """Masks may be nested: an object and its parts each have one."""

    def __init__(self, model_name: str) -> None:
        self._model = _load_model(model_name).to("cuda" if torch.cuda.is_available() else "cpu")
        self._image_size: int = self._model.config.prompt_encoder_config.image_size

    @torch.inference_mode()
    def segment_image(
        self, image: Image.Image, width: int, height: int
    ) -> tuple[Bool[np.ndarray, "masks height width"], list[float]]:
        """Return the masks at the given resolution, and their predicted IoUs."""
        pixels = np.asarray(image.resize((self._image_size,) * 2, Image.Resampling.BILINEAR)) / 255
        pixel_values = torch.tensor((pixels - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD, dtype=torch.float32)
        embeddings = self._model.get_image_embeddings(pixel_values.permute(2, 0, 1)[None].to(self._model.device))
        logits, scores = self._decode_grid(embeddings)
        indices = _suppress_duplicates(logits > 0, scores)
        masks = functional.interpolate(logits[indices, None], (height, width), mode="bilinear")[:, 0] > 0
        return masks.cpu().numpy(), scores[indices].tolist()

    def _decode_grid(self, embeddings: Any) -> tuple[Float[Tensor, "masks side side"], Float[Tensor, " masks"]]:
        """Prompt from coarse to fine, skipping each point that the smallest mask of an earlier prompt covers."""
        points = (_order_grid_points().to(self._model.device) + 0.5) / _GRID_SIZE
        logit_batches, score_batches = list[Tensor](), list[Tensor]()
        while len(points) and len(logit_batches) * _PROMPT_BATCH_SIZE < _MAX_PROMPTS:
            batch, points = points[:_PROMPT_BATCH_SIZE], points[_PROMPT_BATCH_SIZE:]
            output = self._model(image_embeddings=embeddings, input_points=batch[None, :, None] * self._image_size)
            logits, scores = output.pred_masks[0], output.iou_scores[0]  # three masks per prompt
            areas = (logits > 0).float().mean((2, 3))
            stabilities = (logits > 1).sum((2, 3)) / (logits > -1).sum((2, 3))
            is_valid = (scores >= _MIN_PREDICTED_IOU) & (stabilities >= _MIN_STABILITY)
            is_valid &= (areas >= _MIN_AREA_FRACTION) & (areas <= _MAX_AREA_FRACTION)
            logit_batches.append(logits[is_valid])
            score_batches.append(scores[is_valid])
            is_smallest = is_valid & (areas == areas.where(is_valid, 1).amin(1, keepdim=True))
            columns, rows = (points * logits.shape[-1]).long().T
            points = points[~(logits[is_smallest] > 0).any(0)[rows, columns]]
        return torch.cat(logit_batches), torch.cat(score_batches)


def _load_model(model_name: str) -> Any:
    if AutoConfig.from_pretrained(model_name).model_type == "sam":
        return SamModel.from_pretrained(model_name, **NO_HUB_KERNELS)
    config: Any = Sam2Config.from_pretrained(model_name)
    config.prompt_encoder_config.image_size = _SAM_2_IMAGE_SIZE
    config.vision_config.backbone_feature_sizes = [[_SAM_2_IMAGE_SIZE // stride] * 2 for stride in (4, 8, 16)]
    return Sam2Model.from_pretrained(model_name, config=config, **NO_HUB_KERNELS)


def _order_grid_points() -> Int[Tensor, "points 2"]:
    """Return the grid's (column, row) pairs in Bayer order, in which every prefix covers the image evenly."""
    ranks = torch.zeros((1, 1), dtype=torch.long)
    while len(ranks) < _GRID_SIZE:
        ranks = (4 * ranks).tile(2, 2) + torch.kron(torch.tensor([[0, 2], [3, 1]]), torch.ones_like(ranks))
    return torch.stack(torch.unravel_index(ranks.flatten().argsort(), ranks.shape), 1)


def _suppress_duplicates(masks: Bool[Tensor, "masks side side"], scores: Float[Tensor, " masks"]) -> list[int]:
    """Return the indices that non-maximum suppression keeps, by descending score."""
    rows = masks.flatten(1).float()
    intersections, areas = rows @ rows.T, rows.sum(1)
    is_duplicate = (intersections > _MAX_DUPLICATE_IOU * (areas[:, None] + areas - intersections)).cpu()
    kept_indices: list[int] = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not is_duplicate[index, kept_indices].any():
            kept_indices.append(index)
    return kept_indices
