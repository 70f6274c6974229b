"""The segmenter and the image-text encoder, on tiny random models of the real architectures."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

from gevlm import InputError
from gevlm.models import image_text_encoder
from gevlm.models.image_text_encoder import ImageTextEncoder, _compute_tile_boxes, resolve_encoder
from gevlm.perception.rgbd.detectors import load_detector

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype="u1")).resize((400, 300))


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("siglip")
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text_config = tower | {"vocab_size": 4, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.SiglipConfig(
        text_config=text_config, vision_config=tower | {"image_size": 32, "patch_size": 8}
    )
    transformers.SiglipModel(config).save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "mug": 2, "photo": 3}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


@pytest.mark.parametrize(("is_quantized", "min_cosine"), [(False, 0.99999), (True, 0.99)])
@torch.inference_mode()
def test_embeddings_equal_those_of_the_plain_model(encoder_directory, monkeypatch, is_quantized, min_cosine):
    if not is_quantized:
        monkeypatch.setattr(image_text_encoder, "can_quantize", lambda _: False)
    encoder, model = (
        ImageTextEncoder(resolve_encoder(str(encoder_directory))),
        transformers.SiglipModel.from_pretrained(encoder_directory),
    )
    expected = model.text_model(torch.tensor([[0, 3, 0, 0, 2, 0] + [1] * 58])).pooler_output
    assert encoder.embed_phrases(["Mug"])[0] @ functional.normalize(expected)[0].numpy() > min_cosine

    # One mask has every patch of every tile. The other has the first patch, which only the first tile shows.
    masks = np.zeros((2, 300, 400), bool)
    masks[0], masks[1, :40, :40] = True, True
    processor = transformers.SiglipImageProcessorPil(do_resize=False)
    tiles = [IMAGE.resize((32, 32), Image.Resampling.BICUBIC, box) for box in _compute_tile_boxes(400, 300)]
    patches = model.vision_model(**processor(tiles, return_tensors="pt")).last_hidden_state.flatten(0, 1)[None]
    expected = torch.cat([model.vision_model.head(patches), model.vision_model.head(patches[:, :1])])
    assert ((encoder.embed_masks(IMAGE, masks) * functional.normalize(expected).numpy()).sum(1) > min_cosine).all()


@pytest.mark.parametrize("size", [(640, 480), (480, 640), (1920, 1080), (50, 50), (900, 20)])
def test_tiles_cover_the_image(size):
    is_covered = np.zeros(size, bool)
    for left, top, right, bottom in np.round(boxes := _compute_tile_boxes(*size)).astype(int):
        is_covered[left:right, top:bottom] = True
    assert (is_covered.all(), len(boxes) <= 17, (np.array(boxes)[:, 2:] <= size).all()) == (True, True, True)


def test_encoder_must_be_siglip(backbone_directory):
    with pytest.raises(InputError, match="encoder: must be a fixed-resolution SigLIP model"):
        resolve_encoder(str(backbone_directory))


@pytest.mark.parametrize("predicted_iou_bias", [10, -10])
def test_segmenter_returns_distinct_downscaled_masks_with_embeddings(tmp_path, encoder_directory, predicted_iou_bias):
    torch.manual_seed(0)
    config = transformers.SamConfig(
        vision_config={"hidden_size": 16, "output_channels": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        | {"image_size": 64, "num_pos_feats": 16, "mlp_dim": 16, "initializer_range": 0.3},
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 16, "num_attention_heads": 1},
        initializer_range=0.5,
    )
    model = transformers.SamModel(config)
    model.mask_decoder.iou_prediction_head.proj_out.weight.data.zero_()
    model.mask_decoder.iou_prediction_head.proj_out.bias.data.fill_(predicted_iou_bias)
    model.save_pretrained(tmp_path)
    detections = load_detector(str(tmp_path), resolve_encoder(str(encoder_directory)))(IMAGE)
    shapes = {(detection.mask.shape, detection.embedding.shape) for detection in detections}
    assert shapes == ({((240, 320), (32,))} if predicted_iou_bias > 0 else set())
    assert len({detection.mask.tobytes() for detection in detections}) == len(detections)
