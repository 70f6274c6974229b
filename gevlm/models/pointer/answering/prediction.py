"""Inference with the answering head."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.scene import Scene
from gevlm.models.pointer.answering.classifier import SpeakerPoses
from gevlm.models.pointer.answering.decoding import decode_answer
from gevlm.models.pointer.answering.encoders import PhraseEmbedder
from gevlm.models.pointer.answering.head import AnsweringHead
from gevlm.models.pointer.inputs import build_scene_inputs
from gevlm.models.pointer.pair_features import compute_pair_geometry
from gevlm.models.pointer.question_inputs import build_posed_text_inputs
from gevlm.models.pointer.questions import Question
from gevlm.models.predictions import AnswerPrediction
from gevlm.models.tokenizer import TextTokenizer

_POSITION_SAMPLE_COUNT = 6
_POSITION_TEMPERATURE = 2 / 3  # undoes the blur of the localizer's training targets


def classify_questions(
    head: AnsweringHead, embed: PhraseEmbedder, tokenizer: TextTokenizer, scene: Scene, questions: Sequence[Question]
) -> list[AnswerPrediction]:
    """Answer `questions` about a scene that fits in one pass, averaging over the speaker's probable positions."""
    deduplicated, device = merge_duplicate_boxes(scene), head.encoder.marker_embeddings.device
    scene_inputs = build_scene_inputs(deduplicated, tokenizer).to(device)
    objects = head.encoder.encode_objects(scene_inputs, embed)
    inputs = build_posed_text_inputs(deduplicated, [question.utterance for question in questions], tokenizer).to(device)
    # A heading alone implies the room's center.
    position_samples = list(inputs.positions.where(inputs.positions.isfinite(), 0 * inputs.headings[:, None])[:, None])
    situation_by_row = {
        row: question.situation
        for row, question in enumerate(questions)
        if question.situation and question.situation.position is None
    }
    if situation_by_row:
        situations = build_posed_text_inputs(deduplicated, list(situation_by_row.values()), tokenizer).to(device)
        cell_centers, cell_log_probs = head.locate_speakers(scene_inputs, situations, objects, embed)
        for row, cell_indices in zip(situation_by_row, _sample_cells(cell_log_probs), strict=True):
            position_samples[row] = cell_centers[cell_indices]

    sample_counts = list(map(len, position_samples))
    rows = torch.repeat_interleave(torch.tensor(sample_counts, device=device))
    texts = head.encoder.encode_texts(inputs, objects, embed).select_texts(rows)
    poses = SpeakerPoses(headings=inputs.headings[rows], positions=torch.cat(position_samples))
    output = head.classifier(poses, texts, objects, compute_pair_geometry(scene_inputs))
    return [
        decode_answer(head, output.select_questions(slice(start, end)), deduplicated)
        for start, end in pairwise(accumulate(sample_counts, initial=0))
    ]


def _sample_cells(log_probs: Float[Tensor, "situations cells"]) -> Int[Tensor, "situations samples"]:
    """Return the cells at evenly spaced quantiles, so that the result is deterministic."""
    quantiles = (torch.arange(_POSITION_SAMPLE_COUNT, device=log_probs.device) + 0.5) / _POSITION_SAMPLE_COUNT
    cumulative_probs = (log_probs / _POSITION_TEMPERATURE).softmax(-1).cumsum(-1)
    return (cumulative_probs[:, None] < quantiles[:, None]).sum(-1)
