"""SigLIP's image and text towers, which embed image regions and phrases in one space. Each is loaded on first use."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from PIL import Image
from tokenizers import Tokenizer
from torch.nn import functional
from transformers import PreTrainedConfig

from gevlm.data.appearance import EncoderId
from gevlm.errors import InputError
from gevlm.models.backbone import NO_HUB_KERNELS, fetch_backbone
from gevlm.models.quantization import can_quantize, quantize_linear_layers

_PROMPT_TEMPLATE = "a photo of a {}."
_TILE_FRACTION = 0.5  # of the geometric mean of the image's sides
_MAX_TILE_STRIDE = 0.8  # of the tile's side
_MIN_PATCH_WEIGHT = 1e-7


class ImageTextEncoder:
    """Embeddings are unit vectors."""

    def __init__(self, encoder_id: EncoderId) -> None:
        self._directory, _ = fetch_backbone(encoder_id.name, encoder_id.revision, role="encoder")

    @torch.inference_mode()
    def embed_masks(
        self, image: Image.Image, masks: Bool[np.ndarray, "masks h w"]
    ) -> Float[np.ndarray, "masks hidden"]:
        """Embed regions of `image`. `masks` cover the whole image, at any resolution.

        Overlapping tiles are encoded once, and SigLIP's attention pooling is restricted to each mask's patches. Unlike
        a crop, a tile shows a small object in its context and at its own resolution.
        """
        model, boxes = self._image_tower, _compute_tile_boxes(*image.size)
        size, grid_size = model.config.image_size, model.config.image_size // model.config.patch_size
        tiles = np.array([image.resize((size, size), Image.Resampling.BICUBIC, box) for box in boxes])
        pixel_values = torch.from_numpy(tiles).to(model.device).permute(0, 3, 1, 2) / 127.5 - 1
        patches = model(pixel_values).last_hidden_state.flatten(0, 1)[None]
        mask_boxes = np.array(boxes) * np.tile(np.array(masks.shape[:0:-1]) / image.size, 2)
        mask_values = torch.from_numpy(masks).to(model.device, torch.float32)
        coverages = [
            functional.adaptive_avg_pool2d(mask_values[:, top:bottom, left:right], grid_size).flatten(1)
            for left, top, right, bottom in mask_boxes.round().astype(int)
        ]
        head, attention_bias = model.head, (torch.cat(coverages, 1) ** 2 + _MIN_PATCH_WEIGHT).log()
        pooled = head.attention(head.probe.expand(1, len(masks), -1), patches, patches, attn_mask=attention_bias)[0][0]
        return functional.normalize(pooled + head.mlp(head.layernorm(pooled))).cpu().numpy()

    @torch.inference_mode()
    def embed_phrases(self, phrases: Sequence[str]) -> Float[np.ndarray, "phrases hidden"]:
        encodings = self._tokenizer.encode_batch([_PROMPT_TEMPLATE.format(phrase.lower()) for phrase in phrases])
        input_ids = torch.tensor([encoding.ids for encoding in encodings], device=self._text_tower.device)
        return functional.normalize(self._text_tower(input_ids).pooler_output).cpu().numpy()

    @cached_property
    def _image_tower(self) -> Any:
        from transformers import SiglipVisionModel

        return self._load_tower(SiglipVisionModel)

    @cached_property
    def _text_tower(self) -> Any:
        from transformers import SiglipTextModel

        return self._load_tower(SiglipTextModel)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """SigLIP was trained on texts that are padded to its full length, with no attention mask."""
        tokenizer = Tokenizer.from_file(str(self._directory / "tokenizer.json"))
        length = self._text_tower.config.max_position_embeddings
        tokenizer.enable_truncation(length)
        # Only SigLIP 2's file has its padding token.
        pad_id = tokenizer.padding["pad_id"] if tokenizer.padding else tokenizer.token_to_id("</s>")
        tokenizer.enable_padding(pad_id=pad_id, length=length)
        return tokenizer

    def _load_tower(self, model_class: Any) -> Any:
        from transformers.utils import logging

        logging.set_verbosity_error()  # each tower reports the other's weights as unused
        logging.disable_progress_bar()
        model = model_class.from_pretrained(self._directory, **NO_HUB_KERNELS)
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        if can_quantize(next(model.parameters())):
            quantize_linear_layers(model.encoder)
        return model


def resolve_encoder(name: str) -> EncoderId:
    """Return the current revision of the Hub id or directory `name`, after checking that it is a SigLIP model."""
    directory, revision = fetch_backbone(name, weights=False, role="encoder")
    if (model_type := PreTrainedConfig.get_config_dict(directory)[0].get("model_type")) != "siglip":
        raise InputError(f"must be a fixed-resolution SigLIP model, but {name} is a {model_type}", field="encoder")
    return EncoderId(name, revision)


def _compute_tile_boxes(width: int, height: int) -> list[tuple[float, float, float, float]]:
    """Return the (left, top, right, bottom) of tiles that cover an image: 3 x 2 squares for an aspect ratio of 4:3."""
    side = _TILE_FRACTION * math.sqrt(width * height)

    def split_axis(length: int) -> list[tuple[float, float]]:
        tile_length = min(side, length)
        starts = np.linspace(0, length - tile_length, 1 + math.ceil((length - tile_length) / (_MAX_TILE_STRIDE * side)))
        return [(start, min(start + tile_length, length)) for start in starts.tolist()]

    return [(left, top, right, bottom) for left, right in split_axis(width) for top, bottom in split_axis(height)]
