"""Conversion of the answer classifier's output to a text."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from gevlm.data.deduplication import DeduplicatedScene
from gevlm.models.pointer.answer_vocabulary import list_name_forms
from gevlm.models.pointer.answering.classifier import AnswerOutput
from gevlm.models.pointer.answering.head import AnsweringHead
from gevlm.models.predictions import UNKNOWN_ANSWER, AnswerPrediction
from gevlm.text.answers import remove_color_words

_TOP_LITERALS, _TOP_LABELS, _TOP_PHRASINGS = 12, 5, 100
_CONSENSUS_TEXT_COUNT = 25
_EXACT_MATCH_WEIGHT = 0.25  # in the agreement of two answers; the rest is the F1 of their words


def decode_answer(head: AnsweringHead, output: AnswerOutput, deduplicated: DeduplicatedScene) -> AnswerPrediction:
    """Decode one question, whose rows of `output` are for equally probable positions of the speaker."""
    scene, probability_by_text, label_by_text = deduplicated.scene, defaultdict[str, float](float), dict[str, str]()
    has_colors = bool(np.isfinite(scene.colors).any())
    for text, label, probability in _iterate_answers(head, output, deduplicated.labels):
        text = text if has_colors else remove_color_words(text) or UNKNOWN_ANSWER
        probability_by_text[text] += probability
        if label:
            label_by_text.setdefault(text, label)
    text = select_consensus_text(probability_by_text)
    object_probs = output.focus_log_probs.exp().mean(0).cpu().numpy()
    if label := label_by_text.get(text):
        has_label = [label in scores for scores in deduplicated.label_scores]
        object_probs = output.named_object_log_probs.exp().mean(0).cpu().numpy() * has_label
    return AnswerPrediction(
        text=text,
        scene=scene,
        object_indices=[int(object_probs.argmax())],
        confidence=min(probability_by_text[text], 1),
        reason="the scene records no color" if text == UNKNOWN_ANSWER and not has_colors else None,
    )


def select_consensus_text(probability_by_text: Mapping[str, float]) -> str:
    """Return the text with the highest expected agreement with the true answer: minimum Bayes risk decoding.

    The mode would favor an answer with one phrasing over a more probable one that has many.
    """
    texts = heapq.nlargest(_CONSENSUS_TEXT_COUNT, probability_by_text, key=probability_by_text.__getitem__)
    word_sets = {text: set(text.split()) for text in texts}

    def compute_expected_agreement(text: str) -> float:
        words = word_sets[text]
        expected_f1 = sum(
            probability_by_text[other] * 2 * len(words & other_words) / (len(words) + len(other_words))
            for other, other_words in word_sets.items()
        )
        return _EXACT_MATCH_WEIGHT * probability_by_text[text] + (1 - _EXACT_MATCH_WEIGHT) * expected_f1

    return max(texts, key=compute_expected_agreement)


def _iterate_answers(
    head: AnsweringHead, output: AnswerOutput, labels: list[str]
) -> Iterator[tuple[str, str | None, float]]:
    """Yield the most probable ways to answer: a text, the label that it names, and a probability."""
    vocabulary, literal_probs = head.vocabulary, output.literal_log_probs.exp().mean(0).cpu().numpy()
    for index in np.argsort(-literal_probs, kind="stable")[:_TOP_LITERALS]:
        yield vocabulary.literals[index], None, float(literal_probs[index])
    label_probs = output.label_log_probs.exp() / len(output.label_log_probs)
    label_indices = label_probs.sum(0).topk(min(_TOP_LABELS, len(labels))).indices
    forms, prefixes = head.classifier.score_phrasings(output, label_indices.expand(len(label_probs), -1))
    joint_probs = torch.einsum("rl,rlf,rlp->lfp", label_probs[:, label_indices], forms.exp(), prefixes.exp()).cpu()
    probabilities, flat_indices = joint_probs.flatten().topk(min(_TOP_PHRASINGS, joint_probs.numel()))
    top_labels = [labels[index] for index in label_indices.tolist()]
    coordinates = np.transpose(np.unravel_index(flat_indices.numpy(), joint_probs.shape)).tolist()
    for probability, (rank, form_index, prefix_index) in zip(probabilities.tolist(), coordinates, strict=True):
        name = list_name_forms(top_labels[rank])[form_index]
        yield f"{vocabulary.prefixes[prefix_index]} {name}".lstrip(), top_labels[rank], probability
