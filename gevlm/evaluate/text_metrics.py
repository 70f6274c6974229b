"""BLEU, METEOR, ROUGE-L and CIDEr, through pycocoevalcap."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Float
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

NO_JAVA_NOTE = (
    "Java is not installed, so METEOR is absent, and the other text metrics use a regular-expression tokenizer instead "
    "of Stanford's PTBTokenizer, which changes them slightly."
)


@dataclass(frozen=True, kw_only=True)
class TextScore:
    """The value of one metric, multiplied by 100."""

    corpus: float
    per_item: Float[np.ndarray, " predictions"]


@cache
def has_java() -> bool:
    """Return whether `java` runs. On macOS it can be a stub that only offers to install Java."""
    return (
        shutil.which("java") is not None and subprocess.run(["java", "-version"], capture_output=True).returncode == 0
    )


def tokenize_texts(texts: Sequence[str]) -> list[str]:
    """Return each of `texts` as space-separated lowercase tokens, without punctuation."""
    if not has_java():
        return [" ".join(re.findall(r"n't|'\w+|\w+?(?=n't)|\w+(?:-\w+)*", text.lower())) for text in texts]
    # PTBTokenizer reads one text per line, so remove line breaks. It drops trailing empty lines, so append a sentinel.
    lines = [{"caption": " ".join(text.split())} for text in [*texts, "end"]]
    return list(PTBTokenizer().tokenize({0: lines})[0][:-1])


class TextScorer:
    """Computes all text metrics, and reuses one METEOR process, which takes seconds to start."""

    def compute_scores(
        self, predictions: Sequence[str], references: Sequence[Sequence[str]]
    ) -> dict[str, TextScore | None]:
        """Score texts that are already tokenized. METEOR is None without Java.

        CIDEr takes its document frequencies from `references`, so scores of separate calls cannot be averaged.
        """
        prediction_by_index = {index: [text] for index, text in enumerate(predictions)}
        # "|||" is the field separator of the METEOR process.
        references_by_index = {
            index: [text.replace("|||", "") for text in texts] for index, texts in enumerate(references)
        }
        arguments = (references_by_index, prediction_by_index)
        bleu_results = zip(*Bleu(4).compute_score(*arguments, verbose=0), strict=True)
        scores: dict[str, TextScore | None] = {
            f"bleu{order}": _to_text_score(*result) for order, result in enumerate(bleu_results, 1)
        }
        scores["meteor"] = _to_text_score(*self._meteor.compute_score(*arguments)) if self._meteor else None
        scores["rouge_l"] = _to_text_score(*Rouge().compute_score(*arguments))
        scores["cider"] = _to_text_score(*Cider().compute_score(*arguments))
        return scores

    def compute_corpus_metrics(
        self, predictions: Sequence[str], references: Sequence[Sequence[str]]
    ) -> dict[str, float | None]:
        """Tokenize the texts, and return the corpus-level score of each metric."""
        tokenized_texts = iter(tokenize_texts([*predictions, *chain.from_iterable(references)]))
        tokenized_predictions = [next(tokenized_texts) for _ in predictions]
        tokenized_references = [[next(tokenized_texts) for _ in texts] for texts in references]
        scores = self.compute_scores(tokenized_predictions, tokenized_references)
        return {name: None if score is None else round(score.corpus, 2) for name, score in scores.items()}

    @cached_property
    def _meteor(self) -> Any:
        return Meteor() if has_java() else None


def _to_text_score(corpus_score: float, item_scores: Sequence[float]) -> TextScore:
    return TextScore(corpus=100 * float(corpus_score), per_item=100 * np.array(item_scores))
