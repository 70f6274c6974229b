"""Each loss term against a value computed by hand, for one query in a scene of two chairs, a desk and a lamp."""

from dataclasses import replace
from math import exp, log
from types import SimpleNamespace

import pytest
import torch

from gevlm.models.pointer import loss
from gevlm.models.pointer.grounding_output import GroundingOutput
from gevlm.models.pointer.inputs import LANDMARK_SLOT_COUNT, Cardinality, PointerTargets
from gevlm.models.pointer.model import PointerModelOutput
from gevlm.models.training_tasks import TRAINING_TASKS

CHAIR, OTHER_CHAIR, DESK, LAMP = OBJECTS = range(4)
SCENE = SimpleNamespace(
    centers=torch.tensor([[0.0, 0, 0], [1, 0, 0], [50, 0, 0], [0, 50, 0]]),
    label_scores=torch.tensor([[1.0, 0, 0], [0.9, 0.2, 0], [0, 1, 0], [0, 0, 1]]),
    object_mask=None,
)
OUTPUT = GroundingOutput(
    object_log_probs=torch.tensor([[0.2, 0.5, 0.25, 0.05]]).log(),
    view_log_probs=torch.tensor([[[0.1, 0.2, 0.3, 0.4], [0.6, 0.25, 0.1, 0.05], [0.25] * 4, [0.25] * 4]]).log().mT,
    mention_log_probs=torch.tensor(
        [[[0.3, 0.4, 0.2, 0.1], [0.05, 0.05, 0.1, 0.8], [0.1, 0.1, 0.7, 0.1], [0.4, 0.4, 0.1, 0.1]]]
    ).log(),
    landmark_gate_logits=torch.tensor([[0.9, 0.6, 0.3]]).logit(),
    landmark_log_probs=torch.zeros(1, LANDMARK_SLOT_COUNT, len(OBJECTS)),
    cardinality_log_probs=torch.tensor([[0.1, 0.6, 0.3]]).log(),
    match_logits=torch.tensor([[0.7, 0.8, 0.1, 0.4]]).logit(),
)


def build_targets(target_indices, *, landmarks=(), views=range(4), has_all_targets=False, has_all_landmarks=False):
    landmark_groups = [*landmarks, *[()] * (LANDMARK_SLOT_COUNT - len(landmarks))]
    return PointerTargets(
        target_indices=torch.tensor([min(target_indices, default=0)]),
        cardinalities=torch.tensor([min(len(target_indices), int(Cardinality.MULTIPLE))]),
        target_mask=torch.tensor([[index in target_indices for index in OBJECTS]]),
        has_all_targets=torch.tensor([has_all_targets]),
        landmark_mask=torch.tensor([[[index in group for index in OBJECTS] for group in landmark_groups]]),
        has_all_landmarks=torch.tensor([has_all_landmarks]),
        view_mask=torch.tensor([[view in views for view in range(4)]]),
    )


def assert_loss_equals(actual, expected):
    assert actual.item() == pytest.approx(expected, abs=1e-5)


def test_target_loss_spreads_the_label_by_distance_in_units_of_two_meters():
    neighbor_weight = exp(-1) / (1 + exp(-1))  # 1 m away, at temperature 0.5
    expected = -(1 - neighbor_weight) * log(0.2) - neighbor_weight * log(0.5)
    assert_loss_equals(loss.compute_target_loss(OUTPUT, SCENE, build_targets([CHAIR]), 0.5), expected)


@pytest.mark.parametrize(("target_indices", "expected"), [([], 0), ([DESK], -log(0.25)), ([CHAIR, DESK], 0)])
def test_target_loss_applies_only_to_single_target_queries(target_indices, expected):
    assert_loss_equals(loss.compute_target_loss(OUTPUT, SCENE, build_targets(target_indices), 0), expected)


@pytest.mark.parametrize(("target_indices", "expected"), [([], 0), ([CHAIR], -log(0.7)), ([DESK, LAMP], -log(0.3))])
def test_target_mention_loss_accepts_any_object_with_a_target_label(target_indices, expected):
    assert_loss_equals(loss.compute_target_mention_loss(OUTPUT, SCENE, build_targets(target_indices)), expected)


@pytest.mark.parametrize(
    ("target_index", "views", "expected"),
    [(CHAIR, [0], -log(0.1)), (OTHER_CHAIR, [0, 1], -log(0.85)), (CHAIR, range(4), 0)],
)
def test_view_loss_sums_the_accepted_views_given_the_target(target_index, views, expected):
    assert_loss_equals(loss.compute_view_loss(OUTPUT, build_targets([target_index], views=views)), expected)


@pytest.mark.parametrize(
    ("landmarks", "has_all_landmarks", "expected"),
    [
        pytest.param([], False, 0, id="unknown landmarks leave the gates unsupervised"),
        pytest.param([], True, -log(0.1 * 0.4 * 0.7), id="no landmark closes every gate"),
        pytest.param([[LAMP]], False, -log(0.8 * 0.9), id="one landmark"),
        pytest.param([[LAMP]], True, -log(0.8 * 0.9) - log(0.4 * 0.7), id="only one landmark"),
        pytest.param([[DESK, LAMP]], False, -log(0.9 * 0.9), id="either of two referents"),
        pytest.param([[DESK], [LAMP]], False, -log(0.7 * 0.6) - log(0.8 * 0.9), id="slots are reassigned"),
        pytest.param([[CHAIR]], False, -log(0.05 * 0.9), id="a near-tie keeps the mention order"),
    ],
)
def test_landmark_loss_assigns_each_mention_to_one_slot(landmarks, has_all_landmarks, expected):
    targets = build_targets([OTHER_CHAIR], landmarks=landmarks, has_all_landmarks=has_all_landmarks)
    assert_loss_equals(loss.compute_landmark_loss(OUTPUT, targets), expected)


@pytest.mark.parametrize(("target_indices", "probability"), [([], 0.1), ([DESK], 0.6), ([CHAIR, DESK, LAMP], 0.3)])
def test_cardinality_loss_is_the_nll_of_the_target_count(target_indices, probability):
    assert_loss_equals(loss.compute_cardinality_loss(OUTPUT, build_targets(target_indices)), -log(probability))


@pytest.mark.parametrize(("has_all_targets", "expected"), [(True, -log(0.7 * 0.2 * 0.9 * 0.6)), (False, 0)])
def test_match_loss_needs_all_targets_to_be_known(has_all_targets, expected):
    targets = build_targets([CHAIR], has_all_targets=has_all_targets)
    assert_loss_equals(loss.compute_match_loss(OUTPUT, targets), expected)


@pytest.mark.parametrize(("target_indices", "expected"), [([], 0), ([CHAIR], 0), ([CHAIR, DESK], -log(0.2 * 0.25) / 2)])
def test_multi_target_loss_averages_over_the_targets(target_indices, expected):
    assert_loss_equals(loss.compute_multi_target_loss(OUTPUT, build_targets(target_indices)), expected)


@pytest.mark.parametrize(
    ("target_indices", "none_probability", "expected"),
    [([OTHER_CHAIR], 0.8, 1), ([CHAIR], 0.1, 0), ([CHAIR, OTHER_CHAIR], 0.1, 1), ([], 0.8, 1), ([], 0.1, 0)],
)
def test_correct_count_uses_the_top_object_or_the_none_class(target_indices, none_probability, expected):
    output = replace(
        OUTPUT, cardinality_log_probs=torch.tensor([[none_probability, 0.9 - none_probability, 0.1]]).log()
    )
    assert loss.check_predictions(output, build_targets(target_indices)).sum() == expected


@pytest.mark.parametrize(
    ("target_indices", "task", "expected"),
    [([OTHER_CHAIR], "ground", [1, 1, 1 / 4]), ([CHAIR, DESK], "find", [1, 0, 2 / 4]), ([], "find", [1, 0, 1 / 3])],
)
def test_query_is_scored_under_its_task_with_its_chance_accuracy(target_indices, task, expected):
    task_sums = loss.score_tasks(OUTPUT, SCENE, build_targets(target_indices))
    assert task_sums[TRAINING_TASKS.index(task)].tolist() == task_sums.sum(0).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("target_indices", "target_loss", "cardinality_loss", "match_and_multi_target_loss"),
    [
        ([CHAIR], -log(0.2), -log(0.6), -log(0.7 * 0.2 * 0.9 * 0.6)),
        ([CHAIR, OTHER_CHAIR], 0, -log(0.3), -log(0.7 * 0.8 * 0.9 * 0.6) - log(0.2 * 0.5) / 2),
    ],
)
@pytest.mark.parametrize("answer_log_probs", [None, [-1.0, -0.5]])
def test_total_is_the_weighted_sum_of_the_terms(
    target_indices, target_loss, cardinality_loss, match_and_multi_target_loss, answer_log_probs
):
    targets = build_targets(target_indices, landmarks=[[LAMP]], views=[0], has_all_targets=True)
    output = PointerModelOutput(grounding=OUTPUT, answer_log_probs=answer_log_probs and torch.tensor(answer_log_probs))
    actual = loss.compute_pointer_loss(
        output, SimpleNamespace(scene=SCENE, is_stacked=False), targets, dace_temperature=0
    )
    auxiliary_loss = -log(0.7) - log(0.1) - log(0.8 * 0.9)
    generation_loss = -sum(answer_log_probs or [])
    expected = target_loss + cardinality_loss + 0.3 * (auxiliary_loss + match_and_multi_target_loss) + generation_loss
    assert_loss_equals(actual.total, expected)
    assert_loss_equals(actual.dace, target_loss)
