import random

import numpy as np

from gevlm.synthetic.detector_noise import LabelConfusionModel, simulate_proposals
from gevlm.synthetic.rooms import generate_room
from gevlm.text.labels import STRUCTURAL_LABELS
from tests.support.helpers import transform_scene


def test_simulated_proposals_have_scores_and_are_in_scene_frame():
    scene = transform_scene(generate_room(random.Random(1)), 0.7, (100, -40, 3))
    proposals = simulate_proposals(scene, LabelConfusionModel([scene]), random.Random(0))
    assert STRUCTURAL_LABELS.isdisjoint(proposals.labels)
    assert ((proposals.scores > 0) & (proposals.scores <= 1)).all()
    nearest_distances = np.linalg.norm(proposals.centers[:, None] - scene.centers, axis=-1).min(1)
    assert 0.1 < (nearest_distances < 1e-9).mean() < 0.9
