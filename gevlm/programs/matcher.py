"""The network that decides whether a phrase refers to a label: by meaning, by spelling or by sound."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from jellyfish import metaphone
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist
from torch import Tensor, nn
from torch.nn import functional

from gevlm.programs.encoder import TextEncoder

_SPELLING_FEATURE_COUNT = 10
_PHRASE_FEATURE_COUNT = 4
_HIDDEN_SIZE = 48
_COSINE_SCALE = 15.0


class LabelMatcher(nn.Module):
    """Phrases and labels are lowercase and not blank."""

    def __init__(self, encoder_directory: Path) -> None:
        super().__init__()
        self.encoder = TextEncoder(encoder_directory)
        # A similar spelling is evidence only if the phrase is not itself the name of another object.
        self.phrase_projection = nn.Linear(self.encoder.hidden_size, _PHRASE_FEATURE_COUNT)
        self.correction = nn.Sequential(
            nn.Linear(2 + _PHRASE_FEATURE_COUNT + _SPELLING_FEATURE_COUNT, _HIDDEN_SIZE),
            nn.GELU(),
            nn.Linear(_HIDDEN_SIZE, 1),
        )

    def embed(self, texts: Sequence[str]) -> Float[Tensor, "texts hidden"]:
        """Return unit vectors."""
        text_states = self.encoder.encode_packed(self.encoder.tokenize(texts))
        return functional.normalize(torch.stack([states.sum(0) for states in text_states]))

    def forward(
        self,
        phrases: Sequence[str],
        phrase_embeddings: Float[Tensor, "phrases hidden"],
        is_purpose: Sequence[bool],
        labels: Sequence[str],
        label_embeddings: Float[Tensor, "labels hidden"],
    ) -> Float[Tensor, "phrases labels"]:
        """Return the logit that each phrase refers to each label."""
        cosines = phrase_embeddings @ label_embeddings.T
        purpose_flags = torch.tensor(is_purpose, dtype=cosines.dtype)[:, None]
        phrase_features = torch.cat([purpose_flags, self.phrase_projection(phrase_embeddings)], 1)[:, None]
        spelling_features = torch.from_numpy(_compute_spelling_features(phrases, labels))
        features = [cosines[..., None], phrase_features.expand(-1, len(labels), -1), spelling_features]
        return _COSINE_SCALE * (cosines - 0.65 + self.correction(torch.cat(features, -1))[..., 0] / 3)


def _compute_spelling_features(
    phrases: Sequence[str], labels: Sequence[str]
) -> Float[np.ndarray, "phrases labels features"]:
    def compare(first: Sequence[str], second: Sequence[str]) -> np.ndarray:
        return cdist(first, second, scorer=OSA.normalized_similarity, dtype=np.float32)

    phrase_words, label_words = [phrase.split() for phrase in phrases], [label.split() for label in labels]
    phrase_counts, label_counts = np.array(list(map(len, phrase_words))), np.array(list(map(len, label_words)))
    phrase_ends, label_ends = phrase_counts.cumsum(), label_counts.cumsum()
    phrase_starts, label_starts = phrase_ends - phrase_counts, label_ends - label_counts
    word_similarities = compare(" ".join(phrases).split(), " ".join(labels).split())
    # Each is the similarity of the worst-matched word of one side to its best match on the other side.
    phrase_coverage = np.minimum.reduceat(np.maximum.reduceat(word_similarities, label_starts, 1), phrase_starts, 0)
    label_coverage = np.minimum.reduceat(np.maximum.reduceat(word_similarities, phrase_starts, 0), label_starts, 1)
    similarities = compare(list(map("".join, phrase_words)), list(map("".join, label_words)))
    sound_similarities = compare(list(map(_transcribe_text, phrases)), list(map(_transcribe_text, labels)))
    head_noun_similarities = word_similarities[np.ix_(phrase_ends - 1, label_ends - 1)]
    features = [similarities, similarities**4, head_noun_similarities**2, phrase_coverage**2, label_coverage**2]
    features += [np.sign(phrase_counts[:, None] - label_counts), similarities == 1]
    features += [sound_similarities**2, sound_similarities == 1]
    features.append(np.broadcast_to([[min(len(phrase), 12) / 12] for phrase in phrases], similarities.shape))
    return np.stack(features, -1, dtype=np.float32)


@lru_cache(maxsize=4096)
def _transcribe_text(text: str) -> str:
    """Return the Metaphone code of `text`. A word without one, such as a number, is kept."""
    return "".join(metaphone(word) or word for word in text.split())
