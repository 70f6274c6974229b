import json
import math
import random

import numpy as np
import pytest

from gevlm import InputError, Scene
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.geometry.boxes import rotate_about_z
from gevlm.synthetic.descriptions import sample_description, sample_position, sample_target
from gevlm.synthetic.rooms import generate_room
from tests.support.helpers import INPUT_DIRECTORY, OFFICE_CSV, assert_same_answer, get_probabilities, transform_scene

DIRECTION_TEXT = "the chair behind me"
DISTANCE_TEXT = "the chair nearest me"


def test_position_affects_the_answer_and_is_invariant_to_a_rigid_transform(grounder, office_scene):
    def compute_probabilities(scene, heading, position):
        return get_probabilities(grounder.ground(scene, DIRECTION_TEXT, heading, top=len(scene), position=position))

    expected = compute_probabilities(office_scene, 30, (1, 2))
    assert compute_probabilities(office_scene, 30, (4, 1)) != pytest.approx(expected, abs=1e-3)
    transformed_scene = transform_scene(office_scene, math.radians(50), (1000, 1000, 1000))
    transformed_position = rotate_about_z(np.array([1, 2, 0]), math.radians(50)) + 1000
    assert compute_probabilities(transformed_scene, 30 + 50, transformed_position) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("file_name", "options", "position"),
    [
        ("millimetres.csv", {"units": "mm"}, (1000, 2000)),
        ("y-up.csv", {"up": "y"}, (1, 1.6, -2)),
        ("y-up.csv", {"up": "y"}, (1, -2)),
    ],
)
def test_position_uses_the_units_and_axes_of_the_file(grounder, file_name, options, position):
    expected = grounder.ground(Scene.read(INPUT_DIRECTORY / "room.csv"), DIRECTION_TEXT, 0, position=(1, 2))
    actual = grounder.ground(Scene.read(INPUT_DIRECTORY / file_name, **options), DIRECTION_TEXT, 0, position=position)
    assert get_probabilities(actual) == pytest.approx(get_probabilities(expected), abs=2e-5)


@pytest.mark.parametrize("position", [(1,), (1, 2, 3, 4), (math.nan, 0), (True, 0), "here", (1000, 2000)])
def test_invalid_position_is_rejected(grounder, office_scene, position):
    with pytest.raises(InputError, match="position"):
        grounder.ground(office_scene, DIRECTION_TEXT, 0, position=position)


def test_ground_command_accepts_a_position(run_command, grounder, model_directory, office_scene):
    output = run_command("ground", model_directory, OFFICE_CSV, DISTANCE_TEXT, "--position", -0.5, 2, "--json")
    expected = grounder.ground(office_scene, DISTANCE_TEXT, position=(-0.5, 2))
    assert_same_answer(json.loads(output), expected.model_dump(mode="json"))


def test_invalid_position_in_a_query_file_fails_only_its_line(
    run_failing_command, grounder, model_directory, office_scene, tmp_path
):
    input_path, output_path = tmp_path / "queries.jsonl", tmp_path / "answers.jsonl"
    lines = [json.dumps({"text": DISTANCE_TEXT, "position": position}) for position in ([900, 0], [-0.5, 2], [1, 1])]
    input_path.write_text("\n".join(lines))
    assert "1 of 3" in run_failing_command(
        "ground", model_directory, OFFICE_CSV, "--queries", input_path, "--out", output_path
    )
    expected = grounder.ground(office_scene, DISTANCE_TEXT, position=(-0.5, 2))
    assert_same_answer(json.loads(output_path.read_text().splitlines()[1]), expected.model_dump(mode="json"))


def test_speaker_relative_descriptions_are_true_of_the_boxes():
    rng, checked_relations = random.Random(0), set()
    for _ in range(40):
        relations = SpatialRelations(scene := generate_room(rng))
        for _ in range(20):
            target_index = sample_target(relations, rng)
            heading, position = rng.uniform(0, 6), sample_position(relations, rng)
            if not (description := sample_description(relations, target_index, heading, rng, position=position)):
                continue
            ahead, left, _ = rotate_about_z(scene.centers - position, -heading).T
            distances, is_peer = np.hypot(ahead, left), relations.same_category[target_index]
            mask_by_relation = {
                "ahead of me": ahead > 0,
                "behind me": ahead < 0,
                "on my left": left > 0,
                "on my right": left < 0,
                "nearest me": distances == distances[is_peer].min(),
                "farthest from me": distances == distances[is_peer].max(),
                "next to me": (np.abs(scene.centers - position) - scene.sizes / 2)[:, :2].max(1) < 0.6,
            }
            relation = description.predicates[0].relation
            assert mask_by_relation[relation][target_index], description.text
            checked_relations.add(relation)
    assert checked_relations == mask_by_relation.keys()
