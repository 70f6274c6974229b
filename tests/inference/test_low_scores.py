"""Labels whose detector score is below `MIN_LABEL_SCORE` are ignored."""

from dataclasses import replace

import numpy as np

LOW_SCORE = 0.0001


def test_low_scored_label_gives_the_same_answer_as_an_absent_label(grounder, office_scene):
    object_count = len(office_scene)
    scene = replace(office_scene, scores=np.full(object_count, 0.9))
    expected = grounder.ground(scene, "the toilet")

    scene_with_duplicates = replace(
        office_scene.select_objects([*range(object_count)] * 2),
        ids=(*office_scene.ids, *range(100, 100 + object_count)),
        labels=(*office_scene.labels, *["toilet"] * object_count),
        scores=np.repeat([0.9, LOW_SCORE], object_count),
    )
    assert grounder.ground(scene_with_duplicates, "the toilet") == expected

    def ground_with_secondary_label(score):
        return grounder.ground(replace(scene, other_labels=((("toilet", score),),) * object_count), "the toilet")

    assert ground_with_secondary_label(LOW_SCORE) == expected
    assert ground_with_secondary_label(0.3) != expected


def test_scene_with_only_low_scores_gives_status_none(grounder, office_scene):
    scene = replace(office_scene, scores=np.full(len(office_scene), LOW_SCORE))
    for label in sorted(set(office_scene.labels)):
        answer = grounder.ground(scene, f"the {label}")
        assert (answer.status, answer.matches) == ("none", []), label
