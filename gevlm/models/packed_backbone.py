"""Running a decoder on packed sequences, with KV caching and text generation. All architectures share this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import DynamicCache

from gevlm.models.attention import ATTENTION_IMPLEMENTATION, BlockMask
from gevlm.models.generation import BeamSearch, GenerationConfig
from gevlm.models.quantization import can_quantize, quantize_linear_layers
from gevlm.models.segment_attention import SegmentMask

PAD_TO_MULTIPLE = 32  # oneDNN compiles a bf16 kernel per shape, so padding bounds the number of distinct lengths
_LLAMA_LAYER_MODULES = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_HIDDEN_STATE_RMS = 4.0  # typical of the hidden states after the frozen layers


@dataclass(frozen=True, kw_only=True)
class PackedInputs:
    """Several sequences concatenated along one token axis. The `keys` axis is the cached tokens, then `tokens`.

    Without a cache, the inputs may have a leading axis of packs, which are processed independently.

    Attributes:
        embeddings: The input embeddings.
        positions: Each token's position within its sequence.
        attention_mask: True where the row's token attends to the column's.
        learned_embeddings: Added to the hidden states after the frozen layers, so that those need no backward pass.
        label_counts: For an object token, the number of objects with its label; 0 for a text token. Object tokens
            skip the frozen layers. -log(label_count) is added to their attention logits, so that many objects of one
            label together receive the attention of a single token.
        output_indices: The tokens whose hidden states are returned; None for all. Only for inputs without a pack axis.
        key_indices: Divides the tokens into consecutive blocks of one size, and lists the keys that each block may
            attend to. `attention_mask` then has shape `[blocks * block_size, block_keys]`, and its rows beyond the
            token count are padding. Only for inputs without a pack axis, cache or frozen layers.
    """

    embeddings: Float[Tensor, "*packs tokens hidden"]
    positions: Int[Tensor, "*packs tokens"]
    attention_mask: Bool[Tensor, "*packs queries keys"]
    learned_embeddings: Float[Tensor, "*packs tokens hidden"] | None = None
    label_counts: Int[Tensor, "*packs keys"] | None = None
    output_indices: Int[Tensor, " outputs"] | None = None
    key_indices: Int[Tensor, "blocks block_keys"] | None = None

    def truncate(self, token_count: int) -> PackedInputs:
        """Return the first `token_count` tokens of uncached inputs, without the optional fields."""
        return PackedInputs(
            embeddings=self.embeddings[:token_count],
            positions=self.positions[:token_count],
            attention_mask=self.attention_mask[:token_count, :token_count],
        )


@dataclass(frozen=True, kw_only=True)
class PrefixKvCache:
    """The keys and values of a scene's tokens at each layer. No later token changes them.

    Object tokens skip the first `frozen_layer_count` layers, so those layers hold fewer than `token_count` tokens.
    """

    token_count: int
    layers: list[tuple[Float[Tensor, "1 kv_heads tokens head_dim"], Float[Tensor, "1 kv_heads tokens head_dim"]]]


# Maps each beam's hidden state, prompt index and last token id (-1 at the first step) to its next-token logits.
type NextTokenLogits = Callable[
    [Float[Tensor, "beams hidden"], Int[Tensor, " beams"], Int[Tensor, " beams"]], Float[Tensor, "beams vocabulary"]
]


class PackedBackbone(nn.Module):
    """Runs the layers of a transformers decoder on `PackedInputs`, with block attention.

    Args:
        backbone: The decoder without its LM head, optionally wrapped by peft.
        untied_head: The LM head's weight, or None if it is tied to the input embeddings.
        frozen_layer_count: The number of leading layers that object tokens skip.
    """

    untied_head: Tensor | None

    def __init__(
        self, backbone: Any, untied_head: Float[Tensor, "vocabulary hidden"] | None, frozen_layer_count: int = 0
    ) -> None:
        super().__init__()
        self.backbone, self.frozen_layer_count = backbone, frozen_layer_count
        self._is_quantized = False
        self._frozen_bos: tuple[Tensor, Any] | None = None  # its output of the frozen layers, and their KV cache
        backbone.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        self.register_buffer("untied_head", untied_head, persistent=False)
        eos_token_ids = backbone.config.eos_token_id
        self.bos_token_id: int = backbone.config.bos_token_id or 0
        self.eos_token_id: int = (eos_token_ids[0] if isinstance(eos_token_ids, list) else eos_token_ids) or 0

    @property
    def token_embeddings(self) -> Float[Tensor, "vocabulary hidden"]:
        return self.backbone.get_input_embeddings().weight

    @property
    def lm_head_weight(self) -> Float[Tensor, "vocabulary hidden"]:
        return self.token_embeddings if self.untied_head is None else self.untied_head

    @property
    def device(self) -> torch.device:
        return self.token_embeddings.device

    def autocast(self) -> torch.autocast:
        """Return a context that autocasts to the backbone's dtype. It is disabled for float32."""
        dtype = self.token_embeddings.dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)

    def quantize_layers(self) -> None:
        """Run the decoder's linear layers in int8, if the device supports that. LoRA's adapters stay in float32."""
        if can_quantize(self.token_embeddings):
            quantize_linear_layers(self.backbone.layers)
            self._is_quantized = True

    def embed_tokens(self, token_ids: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape hidden"]:
        """Look up `token_ids`. Negative ids, which are padding or placeholders, get the embedding of id 0."""
        return self.backbone.get_input_embeddings()(token_ids.clamp(min=0))

    def compute_mean_embedding(self, token_ids: Int[Tensor, "*batch tokens"]) -> Float[Tensor, "*batch hidden"]:
        """Average the embeddings over the last axis of `token_ids`, which is padded with -1."""
        is_token = (token_ids >= 0)[..., None]
        return (self.embed_tokens(token_ids) * is_token).sum(-2) / is_token.sum(-2).clamp(min=1)

    def compute_hidden_states(
        self, inputs: PackedInputs, cache: DynamicCache | None = None
    ) -> Float[Tensor, "*packs tokens hidden"]:
        """Run all layers and the final norm. The keys and values of `inputs` are appended to `cache`."""
        if self.frozen_layer_count:
            inputs = replace(inputs, embeddings=self._run_frozen_layers(replace(inputs, output_indices=None), cache))
        layer_indices = range(self.frozen_layer_count, len(self.backbone.layers))
        return self.backbone.norm(self._run_layers(layer_indices, inputs, cache))

    def prefill_cache(self, inputs: PackedInputs) -> tuple[Float[Tensor, "tokens hidden"], PrefixKvCache]:
        """Return the hidden states and the KV cache of a prefix."""
        cache: Any = DynamicCache()
        hidden_states = self.compute_hidden_states(inputs, cache)
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        return hidden_states, PrefixKvCache(token_count=len(inputs.embeddings), layers=layers)

    @staticmethod
    def concatenate_cached_prefixes(
        batch: Sequence[tuple[PrefixKvCache, PackedInputs]],
    ) -> tuple[PackedInputs, DynamicCache]:
        """Combine several scenes into one forward pass.

        Args:
            batch: For each scene, the cache of its prefix, and its full inputs, which start with that prefix.

        Returns:
            The tokens that follow the prefixes, and one cache that holds all the prefixes.
        """
        cache = DynamicCache()
        for layer_index, layer_caches in enumerate(zip(*(prefix.layers for prefix, _ in batch), strict=True)):
            keys, values = (torch.cat(tensors, -2) for tensors in zip(*layer_caches, strict=True))
            cache.update(keys, values, layer_index)
        embeddings, positions, prefix_masks, suffix_masks, prefix_label_counts = [], [], [], [], []
        for prefix, inputs in batch:
            start = prefix.token_count
            embeddings.append(inputs.embeddings[start:])
            positions.append(inputs.positions[start:])
            prefix_masks.append(inputs.attention_mask[start:, :start])
            suffix_masks.append(inputs.attention_mask[start:, start:])
            if inputs.label_counts is not None:
                prefix_label_counts.append(inputs.label_counts[:start])
        attention_mask = torch.cat([torch.block_diag(*prefix_masks), torch.block_diag(*suffix_masks)], 1)
        label_counts = None
        if prefix_label_counts:
            label_counts = nn.functional.pad(torch.cat(prefix_label_counts), (0, len(attention_mask)))
        suffixes = PackedInputs(
            embeddings=torch.cat(embeddings),
            positions=torch.cat(positions),
            attention_mask=attention_mask,
            label_counts=label_counts,
        )
        return suffixes, cache

    def run_beam_search(
        self,
        inputs: PackedInputs,
        cache: DynamicCache,
        last_token_indices: Int[Tensor, " prompts"],
        compute_logits: NextTokenLogits,
        generation_config: GenerationConfig,
    ) -> list[list[int]]:
        """Generate a continuation of each prompt, which ends at its entry of `last_token_indices` in `inputs`.

        Beams are branches in the attention mask, so `cache` is only appended to and never reordered.

        Returns:
            The token ids generated for each prompt, without EOS.
        """
        device = last_token_indices.device
        search = BeamSearch(len(last_token_indices), self.eos_token_id, generation_config)
        hidden_states = self.compute_hidden_states(inputs, cache)[last_token_indices]
        positions, attention_mask = inputs.positions[last_token_indices], inputs.attention_mask[last_token_indices]
        token_ids = torch.full_like(last_token_indices, -1)
        while True:
            prompt_indices = torch.tensor([beam.prompt_index for beam in search.active_beams], device=device)
            search.advance(compute_logits(hidden_states, prompt_indices, token_ids).log_softmax(-1))
            if not (beams := search.active_beams):
                return search.get_best_sequences()
            parent_indices = [beam.parent_index for beam in beams]
            token_ids = torch.tensor([beam.token_ids[-1] for beam in beams], device=device)
            positions = positions[parent_indices] + 1
            self_mask = torch.eye(len(beams), dtype=torch.bool, device=device)
            attention_mask = torch.cat([attention_mask[parent_indices], self_mask], 1)
            step_inputs = PackedInputs(
                embeddings=self.embed_tokens(token_ids), positions=positions, attention_mask=attention_mask
            )
            hidden_states = self.compute_hidden_states(step_inputs, cache)

    def _run_frozen_layers(
        self, inputs: PackedInputs, cache: DynamicCache | None
    ) -> Float[Tensor, "*packs tokens hidden"]:
        """Run text tokens through the frozen layers, rescale object tokens, and add `learned_embeddings`."""
        embeddings, mask = inputs.embeddings, inputs.attention_mask
        layer_indices = range(self.frozen_layer_count)
        is_text_key = torch.ones_like(mask[..., 0, :]) if inputs.label_counts is None else inputs.label_counts == 0
        is_text = is_text_key[..., -embeddings.shape[-2] :]
        hidden_states = _HIDDEN_STATE_RMS * nn.functional.rms_norm(embeddings, embeddings.shape[-1:])
        if mask.ndim > 2:  # a batch needs static shapes, so its object tokens are masked instead of removed
            text_inputs = replace(inputs, attention_mask=mask & is_text_key[:, None], label_counts=None)
            text_states = self._run_layers(layer_indices, text_inputs, cache)
            hidden_states = text_states.where(is_text[..., None], hidden_states.to(text_states.dtype))
        else:
            text_inputs = PackedInputs(
                embeddings=embeddings[is_text],
                positions=inputs.positions[is_text],
                attention_mask=mask[is_text][:, is_text_key],
            )
            if self._is_quantized and cache is not None and text_inputs.attention_mask.numel() == 1:
                text_states = self._run_frozen_layers_on_bos(text_inputs, cache)
            else:
                text_states = self._run_layers(layer_indices, text_inputs, cache)
            hidden_states = hidden_states.to(text_states.dtype).index_put((is_text,), text_states)
        if inputs.learned_embeddings is None:
            return hidden_states
        # The norm of a hidden state grows with depth, so the learned term is scaled by each state's RMS.
        return hidden_states + inputs.learned_embeddings * hidden_states.square().mean(-1, keepdim=True).sqrt()

    def _run_frozen_layers_on_bos(self, bos_inputs: PackedInputs, cache: DynamicCache) -> Float[Tensor, "1 hidden"]:
        """Process BOS, the only text token of a scene's prefix. The result is memoized, as int8 layers never change."""
        if self._frozen_bos is None:
            bos_cache: Any = DynamicCache()
            self._frozen_bos = self._run_layers(range(self.frozen_layer_count), bos_inputs, bos_cache), bos_cache
        for layer_index, layer_cache in enumerate(self._frozen_bos[1].layers):
            cache.update(layer_cache.keys, layer_cache.values, layer_index)
        return self._frozen_bos[0]

    def _run_layers(
        self, layer_indices: range, inputs: PackedInputs, cache: DynamicCache | None
    ) -> Float[Tensor, "*packs tokens hidden"]:
        hidden_states, positions, attention_mask = inputs.embeddings, inputs.positions, inputs.attention_mask
        token_count, dtype, pad = positions.shape[-1], self.token_embeddings.dtype, nn.functional.pad
        is_paddable = cache is None and inputs.key_indices is None
        if is_paddable and dtype != torch.float32 and (padding := -token_count % PAD_TO_MULTIPLE):
            hidden_states, positions = pad(hidden_states, (0, 0, 0, padding)), pad(positions, (0, padding))
            attention_mask = pad(attention_mask, (0, padding, 0, padding))
            attention_mask[..., token_count:, 0].fill_(True)  # no row may be fully masked
        key_bias = None
        if (label_counts := inputs.label_counts) is not None:
            key_bias = pad(-label_counts.clamp(min=1).log(), (0, attention_mask.shape[-1] - label_counts.shape[-1]))
        hidden_states = hidden_states.to(dtype).reshape(-1, *hidden_states.shape[-2:])
        block_mask: BlockMask | SegmentMask
        if inputs.key_indices is not None:
            block_mask = BlockMask.from_block_keys(inputs.key_indices, attention_mask, dtype)
        elif self._is_quantized and not self.training and attention_mask.ndim == 2:
            block_mask = SegmentMask.from_dense(attention_mask, dtype, key_bias)
        else:
            block_mask = BlockMask.from_dense(attention_mask, dtype, key_bias)
        position_embeddings = self.backbone.rotary_emb(hidden_states, torch.atleast_2d(positions))
        attention_arguments = {
            "position_embeddings": position_embeddings,
            "attention_mask": None,
            "block_mask": block_mask,
            "cache": cache,
        }
        *layers, last_layer = (self.backbone.layers[index] for index in layer_indices)
        for layer in layers:
            hidden_states = layer(hidden_states, **attention_arguments)
        if inputs.output_indices is not None:
            return _run_layer_for_outputs(last_layer, hidden_states, inputs.output_indices, attention_arguments)
        return last_layer(hidden_states, **attention_arguments)[:, :token_count].reshape(inputs.embeddings.shape)


def _run_layer_for_outputs(
    layer: Any,
    hidden_states: Float[Tensor, "1 tokens hidden"],
    output_indices: Int[Tensor, " outputs"],
    attention_arguments: dict[str, Any],
) -> Float[Tensor, "outputs hidden"]:
    """Return the output of `layer` at `output_indices`. A Llama-like layer skips its MLP for the other tokens."""
    if {name for name, _ in layer.named_children()} != _LLAMA_LAYER_MODULES:
        return layer(hidden_states, **attention_arguments)[0, output_indices]
    attended = layer.self_attn(layer.input_layernorm(hidden_states), **attention_arguments)[0]
    hidden_states = hidden_states[0, output_indices] + attended[0, output_indices]
    return hidden_states + layer.mlp(layer.post_attention_layernorm(hidden_states))
