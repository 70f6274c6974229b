import math
import random
from dataclasses import replace

import numpy as np
import pytest

from gevlm import Scene
from gevlm.geometry.cameras import make_level_rotation
from gevlm.models.object_token.comparisons import ComparisonSampler
from gevlm.models.object_token.relative_attributes import ATTRIBUTE_MARGINS, compute_relative_attributes
from tests.support.helpers import transform_scene

COLUMNS = ("object_id", "label", "x", "y", "z", "size_x", "size_y", "size_z", "red", "green", "blue")
ROWS = [
    (0, "box", 0.5, 0.5, 0.5, 1, 1, 1, 20, 20, 20),
    (1, "Box_2", 3, 3, 1.5, 0.3, 0.3, 0.3, 230, 230, 230),
    (2, "door", 1.5, 0.05, 1, 1, 0.1, 2, 99, 99, 99),
    (3, "floor", 3, 3, 0, 6, 6, 0.02, 99, 99, 99),
]
SCENE = Scene.from_rows([dict(zip(COLUMNS, row, strict=True)) for row in ROWS])


def sample_comparisons(scene=SCENE, **options):
    sampler = ComparisonSampler(scene=scene, object_indices=[0, 1, 2], rng=random.Random(0), wording_count=1, **options)
    samples = sampler.sample_attribute_comparisons(99) + sampler.sample_distance_comparisons(99)
    return {sample.prompt.parts[0]: sample.answer[0] for sample in samples}


def test_each_comparison_describes_its_answer():
    assert sample_comparisons() == {
        **{f"the {adjective} box.": 0 for adjective in ("largest", "tallest", "bottom", "darker", "corner")},
        **{f"the {adjective} box.": 1 for adjective in ("smallest", "shortest", "top", "lighter", "middle")},
        "the box near the door.": 0,
        "the box far from the door.": 1,
    }


@pytest.mark.parametrize(("heading", "left_index"), [(90, 0), (0, 1)])
def test_left_and_right_follow_the_camera(heading, left_index):
    answers = sample_comparisons(camera_rotation=make_level_rotation(math.radians(heading)))
    assert (answers["the left box."], answers["the right box."]) == (left_index, 1 - left_index)


def test_similar_or_missing_values_are_not_compared():
    sizes, colors = SCENE.sizes.copy(), SCENE.colors.astype(float)
    sizes[1], colors[0] = 0.95, np.nan
    adjectives = {text.split()[1] for text in sample_comparisons(replace(SCENE, sizes=sizes, colors=colors))}
    assert adjectives == {"top", "bottom", "corner", "middle", "box"}


def test_relative_attributes_compare_only_objects_with_one_label():
    labels = ["box", "box", "door", "floor"]
    attributes = compute_relative_attributes(SCENE, labels)
    assert np.sign(attributes).tolist() == [[1, 1, -1, -1, 1], [-1, -1, 1, 1, -1], [0] * 5, [0] * 5]
    assert compute_relative_attributes(transform_scene(SCENE, 0.7, (5, 9, 2)), labels) == pytest.approx(attributes)

    colors = SCENE.colors.astype(float)
    colors[0] = np.nan
    brightness_column = list(ATTRIBUTE_MARGINS).index("brightness")
    assert not compute_relative_attributes(replace(SCENE, colors=colors), labels)[:, brightness_column].any()
