"""Merging the shared prefixes of a pack's texts changes neither the loss nor the gradients."""

import pytest
import torch
from torch.testing import assert_close

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.models.packed_backbone import PackedInputs
from gevlm.models.pointer import model as pointer_model
from gevlm.models.pointer.dataset import build_training_pack
from gevlm.models.pointer.grounding_sampler import GroundingSample
from gevlm.models.prefix_sharing import merge_shared_prefixes
from tests.support.training_steps import compute_loss_and_gradients


def test_only_tokens_with_an_equal_prefix_are_merged():
    token_ids, lengths = torch.tensor([5, 6, 7, 5, 6, 8, 6, 7, 5, 6, 7]), torch.tensor([3, 2, 3, 3])
    inputs = PackedInputs(
        embeddings=torch.arange(13.0)[:, None], positions=torch.arange(13), attention_mask=torch.eye(13, dtype=bool)
    )
    merged_inputs, merged_indices = merge_shared_prefixes(inputs, 1, token_ids, lengths)
    assert merged_inputs.positions.tolist() == [0, 1, 2, 3, 6, 7, 8, 12]
    assert merged_indices.tolist() == [0, 1, 2, 3, 1, 2, 4, 5, 6, 1, 2, 3, 7]


@pytest.mark.parametrize("lora_layers", [1, None])
def test_loss_and_gradients_equal_those_without_merging(
    create_model, office_scene, tokenizer, monkeypatch, lora_layers
):
    texts = ["the chair by the desk", "a lamp", "the chair", "the chair by the door", "a lamp", "the desk by the desk"]
    samples = [GroundingSample(text=text, target_indices=(index,)) for index, text in enumerate(texts)]
    candidates = merge_duplicate_boxes(office_scene)
    pack = build_training_pack(candidates, samples, candidates.merged_indices, tokenizer)
    model, token_counts = create_model(lora_layers=lora_layers), []
    model.backbone.norm.register_forward_hook(lambda _module, _inputs, output: token_counts.append(len(output)))

    loss, gradients = compute_loss_and_gradients(model, [pack])
    monkeypatch.setattr(
        pointer_model, "merge_shared_prefixes", lambda inputs, *_: (inputs, torch.arange(len(inputs.positions)))
    )
    expected_loss, expected_gradients = compute_loss_and_gradients(model, [pack])
    assert token_counts[0] <= token_counts[1] - 9
    assert_close(loss, expected_loss, atol=0, rtol=1e-5)
    assert_close(gradients, expected_gradients, atol=1e-3, rtol=1e-3)
