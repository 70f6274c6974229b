"""Runs a causal model once on the tokens with which several packed texts begin, such as "this is a".

Those tokens have equal hidden states. The merged sequence length is data-dependent, which prevents `vmap` and
static-shape compilation, so only the CPU path uses this.
"""

from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from gevlm.models.packed_backbone import PackedInputs


def merge_shared_prefixes(
    inputs: PackedInputs, start_index: int, token_ids: Int[Tensor, " text_tokens"], lengths: Int[Tensor, " texts"]
) -> tuple[PackedInputs, Int[Tensor, " tokens"]]:
    """Remove each token whose text, up to and including that token, is a prefix of an earlier text.

    Args:
        inputs: One pack, without a cache. All of its texts must attend to the same tokens outside themselves.
        start_index: The index in `inputs` of the first text's first token.
        token_ids: The texts, concatenated.
        lengths: The token count of each text.

    Returns:
        The remaining inputs, and for each original token the index of the remaining token that represents it.
    """
    source_indices = list(range(len(inputs.positions)))
    trie: dict[tuple[int, int], int] = {}  # from the index of the preceding token and a token id, to a token's index
    index = start_index
    for text in token_ids.split(lengths.tolist()):
        parent_index = -1
        for token_id in text.tolist():
            parent_index = source_indices[index] = trie.setdefault((parent_index, token_id), index)
            index += 1
    kept_indices, merged_indices = torch.tensor(source_indices).unique(return_inverse=True)
    rows = inputs.attention_mask[kept_indices]
    attention_mask = rows.new_zeros(len(rows), len(rows)).index_add_(1, merged_indices, rows)
    per_token_fields = {
        name: values.index_select(0, kept_indices)
        for name in ("embeddings", "positions", "learned_embeddings", "label_counts")
        if (values := getattr(inputs, name)) is not None
    }
    return replace(inputs, attention_mask=attention_mask, **per_token_fields), merged_indices
