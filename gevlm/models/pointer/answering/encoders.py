"""The encoders of texts and objects that the answer classifier and the speaker localizer share.

They read only the backbone's input embeddings, so a text costs a small fraction of a grounding query.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gevlm.models.layers import build_mlp, to_additive_mask
from gevlm.models.object_attributes import ATTRIBUTE_COUNT
from gevlm.models.pointer.inputs import SceneInputs
from gevlm.models.pointer.pair_features import compute_horizontal_extents
from gevlm.models.pointer.question_inputs import PosedTextInputs
from gevlm.models.pointer.scene_features import compute_label_weights

HIDDEN_SIZE = 96
_HEAD_COUNT = 4
_LAYER_COUNT = 2

# Maps token ids, which are padded with -1, to one unit vector per phrase.
type PhraseEmbedder = Callable[[Int[Tensor, "phrases tokens"]], Float[Tensor, "phrases backbone_hidden"]]


@dataclass(frozen=True, kw_only=True)
class EncodedObjects:
    states: Float[Tensor, "objects hidden"]
    label_weights: Float[Tensor, "objects labels"]  # each row sums to 1, or to 0 for padding
    scores: Float[Tensor, " objects"]  # the detector's; 0 for padding
    centers: Float[Tensor, "objects 2"]
    half_extents: Float[Tensor, "objects 2"]


@dataclass(frozen=True, kw_only=True)
class EncodedTexts:
    sentence_states: Float[Tensor, "texts hidden"]
    mention_states: Float[Tensor, "texts mentions hidden"]
    mention_matches: Float[Tensor, "texts mentions objects"]  # 0 where the mention does not name the object

    def select_texts(self, indices: Int[Tensor, " selected"]) -> Self:
        return type(self)(**{name: tensor[indices] for name, tensor in vars(self).items()})


class _TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv_projection = nn.Sequential(nn.LayerNorm(HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE))
        self.attention_output = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(HIDDEN_SIZE), build_mlp(HIDDEN_SIZE, 2 * HIDDEN_SIZE, HIDDEN_SIZE)
        )

    def forward(
        self, states: Float[Tensor, "texts words hidden"], bias: Float[Tensor, "texts heads words words"]
    ) -> Float[Tensor, "texts words hidden"]:
        query, key, value = self.qkv_projection(states).unflatten(-1, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        states = states + self.attention_output(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class SharedEncoder(nn.Module):
    def __init__(self, backbone_hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.word_projection = nn.Linear(backbone_hidden_size, HIDDEN_SIZE)
        self.marker_embeddings = nn.Parameter(0.5 * torch.randn(2, HIDDEN_SIZE))  # of the sentence and of a mention
        self.layers = nn.ModuleList(_TransformerLayer() for _ in range(_LAYER_COUNT))
        self.output_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.dropout = nn.Dropout(dropout)
        self.object_mlp = build_mlp(HIDDEN_SIZE + ATTRIBUTE_COUNT, 2 * HIDDEN_SIZE, HIDDEN_SIZE)

    def encode_objects(self, scene: SceneInputs[Tensor], embed_phrases: PhraseEmbedder) -> EncodedObjects:
        label_weights = compute_label_weights(scene)
        label_tokens = scene.labels.name_tokens[scene.labels.name_indices[:, 1]]
        label_states = label_weights @ self._project_phrases(label_tokens, embed_phrases)
        return EncodedObjects(
            states=label_states + self.object_mlp(torch.cat([label_states, scene.attributes], -1)),
            label_weights=label_weights,
            scores=scene.label_scores.amax(1),
            centers=scene.centers[:, :2],
            half_extents=compute_horizontal_extents(scene.sizes, scene.yaws) / 2,
        )

    def encode_texts(
        self, texts: PosedTextInputs[Tensor], objects: EncodedObjects, embed_phrases: PhraseEmbedder
    ) -> EncodedTexts:
        """Run a transformer on the words, after a first token that represents the sentence."""
        sentence_marker, mention_marker = self.marker_embeddings
        states = self._project_phrases(texts.word_tokens, embed_phrases)[texts.word_indices]
        states = self.dropout(states + texts.is_mention_word[..., None] * mention_marker)
        states = torch.cat([sentence_marker.expand(len(states), 1, -1), states], 1)
        key_mask = nn.functional.pad(texts.word_indices >= 0, (1, 0), value=True)
        bias = _compute_position_bias(states) + to_additive_mask(key_mask, states.dtype)[:, None, None]
        for layer in self.layers:
            states = layer(states, bias)
        rows = torch.arange(len(states), device=states.device)[:, None]
        selected_states = self.output_norm(states[rows, nn.functional.pad(texts.mention_word_indices + 1, (1, 0))])
        return EncodedTexts(
            sentence_states=selected_states[:, 0],
            mention_states=selected_states[:, 1:],
            mention_matches=texts.mention_matches @ objects.label_weights.T,
        )

    def _project_phrases(
        self, tokens: Int[Tensor, "phrases tokens"], embed_phrases: PhraseEmbedder
    ) -> Float[Tensor, "phrases hidden"]:
        embeddings = embed_phrases(tokens)
        return self.word_projection(embeddings * embeddings.shape[-1] ** 0.5)


def _compute_position_bias(states: Float[Tensor, "texts words hidden"]) -> Float[Tensor, "heads words words"]:
    """Penalize distance linearly. Two heads prefer the nearby earlier words, and two the later ones."""
    positions = torch.arange(states.shape[1], device=states.device)
    offsets = positions - positions[:, None]
    earlier_costs, later_costs = (6 * offsets).maximum(-offsets), (-6 * offsets).maximum(offsets)
    return -torch.stack([earlier_costs / 2, later_costs / 2, earlier_costs / 12, later_costs / 12])
