"""Saved weights depend on the order and scaling of the parameter-free features, so their values are pinned."""

import numpy as np
import pytest
import torch

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.evidence import Evidence
from gevlm.data.situation import SpeakerPose
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.models.pointer.heads import compute_speaker_features
from gevlm.models.pointer.inputs import GenerationSample, build_generation_inputs, build_pointer_inputs
from gevlm.models.pointer.pair_features import compute_pair_geometry, compute_view_geometry
from gevlm.models.pointer.utterance import Utterance

HEADING, POSITION = 0.7, (1, 2)


def compute_checksum(features):
    """Weight each element differently, so that reordering changes the result."""
    values = np.asarray(features, float).ravel()
    return values @ np.sin(np.arange(1, len(values) + 1))


def test_features_equal_those_of_the_first_release(office_scene, tokenizer):
    utterances = [Utterance("the chair", heading=HEADING, position=POSITION)]
    inputs = build_pointer_inputs(merge_duplicate_boxes(office_scene), utterances, tokenizer).to("cpu")
    pairs = compute_pair_geometry(inputs.scene)
    views = compute_view_geometry(inputs.scene, pairs, torch.tensor([HEADING]))
    relations = SpatialRelations(office_scene)
    evidence = Evidence(relations, (4, 5, 8), SpeakerPose.from_situation(relations, None, HEADING, POSITION))
    generation = build_generation_inputs([GenerationSample(prompt="where?", evidence=evidence)], tokenizer)
    features = {
        "invariant_pair": pairs.features.movedim(0, -1),
        "view_object": views.object_features,
        "view_pair": views.pair_features.movedim(0, -1),
        "neighbor_weights": views.neighbor_weights.movedim(0, 2),
        "orderings": views.orderings.transpose(1, 3),
        "speaker": compute_speaker_features(inputs.scene, inputs.queries, torch.ones(1, len(office_scene))),
        "evidence_slots": generation.slot_features,
        "evidence_summary": generation.summary_features,
    }
    expected = {
        "invariant_pair": -8.093,
        "view_object": -0.397,
        "view_pair": -2.903,
        "neighbor_weights": -2.025,
        "orderings": -17.03,
        "speaker": 2.153,
        "evidence_slots": 8.224,
        "evidence_summary": 3.996,
    }
    assert {name: compute_checksum(values) for name, values in features.items()} == pytest.approx(expected, abs=2e-3)
