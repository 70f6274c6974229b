"""Tokenization. Does not import torch."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int
from tokenizers import Tokenizer

from gevlm.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
_CLOSING_PUNCTUATION = (".", ",", "?", "]")


class TextTokenizer:
    """A picklable tokenizer that normalizes its input and never produces special tokens.

    Attributes:
        encode: Returns the token ids of a lowercased text. The result is cached, so it must not be modified.
    """

    def __init__(self, tokenizer_json: str) -> None:
        self.tokenizer_json = tokenizer_json
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # "</s>" in user text is tokenized as ordinary characters
        # A leading space gives the first word the token that it has elsewhere. SentencePiece adds the space itself.
        self._prefix = "" if self._encode_raw("the") == self._encode_raw("in the")[-1:] else " "
        self.encode = lru_cache(maxsize=4096)(self._encode_lowercase)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        path = directory / TOKENIZER_FILE
        try:
            return cls(path.read_text(encoding="utf-8"))
        except Exception as error:  # tokenizers raises the base class
            raise InputError(f"{path}: not a valid tokenizer ({error})") from None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return TextTokenizer, (self.tokenizer_json,)

    def encode_cased(self, text: str) -> list[int]:
        """Tokenize `text` with its case preserved. Text that starts with closing punctuation gets no leading space."""
        if not (normalized := " ".join(unicodedata.normalize("NFKC", text).split())):
            return []
        return self._encode_raw(
            normalized if normalized.startswith(_CLOSING_PUNCTUATION) else self._prefix + normalized
        )

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids))

    def _encode_lowercase(self, text: str) -> list[int]:
        return self._encode_raw(self._prefix + " ".join(unicodedata.normalize("NFKC", text).lower().split()))

    def _encode_raw(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def pad_token_ids(sequences: Sequence[Sequence[int]]) -> Int[np.ndarray, "sequences tokens"]:
    """Stack `sequences`, right-padded with -1 to a common length of at least 1."""
    padded = np.full((len(sequences), max(1, *map(len, sequences))), -1)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
