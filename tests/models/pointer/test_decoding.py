import numpy as np
import pytest

from gevlm.models.pointer.decoding import build_prediction


@pytest.mark.parametrize(
    ("cardinality_probabilities", "expected_matches", "expected_status"),
    [([0.6, 0.3, 0.1], [], "none"), ([0.1, 0.8, 0.1], [1, 0], "ambiguous"), ([0.1, 0.1, 0.8], [1, 2], "found")],
)
def test_cardinality_selects_status_and_matches(
    office_scene, cardinality_probabilities, expected_matches, expected_status
):
    prediction = build_prediction(
        office_scene.select_objects([0, 1, 2]),
        target_probabilities=np.array([0.4, 0.6, 0]),
        cardinality_probabilities=np.array(cardinality_probabilities),
        match_probabilities=np.array([0.1, 0.9, 0.8]),
        # The second slot is gated off, and the third refers to the target.
        landmark_probabilities=np.array([[0.1, 0, 0.7], [0.4, 0, 0], [0, 0.9, 0]]),
    )
    assert (prediction.match_indices, prediction.status) == (expected_matches, expected_status)
    assert (prediction.best_index, prediction.landmark_probabilities) == (1, {2: 0.7})
    assert prediction.probabilities.max() <= 1 - cardinality_probabilities[0]
