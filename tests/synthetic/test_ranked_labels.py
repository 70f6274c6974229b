import random
from collections import Counter

import numpy as np

from gevlm.data.scene import RANK_SCORES
from gevlm.synthetic.detector_noise import LabelConfusionModel, simulate_ranked_labels
from gevlm.synthetic.rooms import generate_room
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label


def test_true_label_is_usually_first_and_sometimes_absent():
    rng, rank_counts = random.Random(0), Counter()
    scenes = [generate_room(rng) for _ in range(30)]
    confusion_model = LabelConfusionModel(scenes)
    for scene in scenes:
        relabeled = simulate_ranked_labels(scene, confusion_model, rng)
        np.testing.assert_array_equal(relabeled.centers, scene.centers)
        for label, top_label, others in zip(scene.labels, relabeled.labels, relabeled.other_labels, strict=True):
            ranking, label = [top_label, *dict(others)], normalize_label(label)
            assert len(set(ranking)) == len(RANK_SCORES) and tuple(dict(others).values()) == RANK_SCORES[1:]
            if label not in STRUCTURAL_LABELS:
                rank_counts[ranking.index(label) if label in ranking else None] += 1
    assert 0.6 < rank_counts[0] / rank_counts.total() < 0.8
    assert rank_counts[1] > rank_counts[None] > rank_counts[4] > 0


def test_scene_with_one_label_keeps_it():
    scene = generate_room(random.Random(0))
    scene = scene.select_objects([scene.labels.index("door")])
    assert simulate_ranked_labels(scene, LabelConfusionModel([scene]), random.Random(0)).labels == ("door",)
