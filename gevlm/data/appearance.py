"""What the objects of a scene look like: an image-text embedding and a crop of each."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

LOGIT_SCALE = 112.0  # converts a cosine to a logit; it is near SigLIP 2's learned scale


class EncoderId(NamedTuple):
    name: str  # a Hub id or a directory
    revision: str | None  # the Hub's commit hash


@dataclass(frozen=True, kw_only=True, eq=False)
class ObjectAppearances:
    encoder: EncoderId
    embeddings: Float[np.ndarray, "objects hidden"]  # unit vectors, in float16
    label_similarities: Float[np.ndarray, " objects"]  # the cosine to the best label, less that label's penalties
    crops: tuple[bytes, ...]  # JPEG files

    @cached_property
    def digest(self) -> str:
        parts = [repr(tuple(self.encoder)).encode(), self.embeddings.tobytes(), self.label_similarities.tobytes()]
        return hashlib.sha256(b"".join([*parts, *self.crops])).hexdigest()

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes + sum(map(len, self.crops))

    def select_objects(self, indices: Sequence[int]) -> Self:
        return replace(
            self,
            embeddings=self.embeddings[list(indices)],
            label_similarities=self.label_similarities[list(indices)],
            crops=tuple(self.crops[index] for index in indices),
        )
