import math
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from gevlm.data.example import VIEW_LABEL_SUBSET
from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.models.pointer.grounding_sampler import GroundingSampler
from gevlm.synthetic.free_form.examples import generate_free_form_examples, sample_plan
from gevlm.synthetic.free_form.grammar import expand_rule, load_rules
from gevlm.synthetic.free_form.room import SpeakerRoom
from gevlm.synthetic.rooms import generate_furnished_room
from gevlm.training_data.augmentation import mirror_scene
from gevlm.training_data.text_mirroring import TextMirror


@pytest.fixture(scope="module")
def rooms():
    rng = random.Random(0)
    return [generate_furnished_room(rng) for _ in range(30)]


@pytest.fixture(scope="module")
def plans(rooms):
    """Pairs of a room and a plan that identifies its target."""
    rng, speaker_rooms = random.Random(0), [SpeakerRoom(room.scene, room.facing_headings) for room in rooms]
    return [(room, plan) for room in speaker_rooms for _ in range(40) if (plan := sample_plan(room, False, rng))]


@pytest.fixture(scope="module")
def examples(rooms):
    rng = random.Random(0)
    return [
        (room.scene, example)
        for room in rooms
        for example in generate_free_form_examples(room.scene, room.facing_headings, 30, rng)
    ]


def make_picture_wall():
    """Return a room with three pictures on its +y wall, whose ids increase to the right of a viewer who faces them."""
    return Scene(
        name="wall",
        ids=tuple(range(4)),
        labels=("picture", "picture", "picture", "floor"),
        centers=np.array([[-1, 2, 1.5], [0, 2, 1.5], [1, 2, 1.5], [0, 0, 0]]),
        sizes=np.array([[0.5, 0.04, 0.5]] * 3 + [[6, 4, 0.02]]),
        yaws=np.zeros(4),
        colors=np.full((4, 3), np.nan),
        scores=np.full(4, np.nan),
    )


def test_every_rule_expands_without_leftover_syntax():
    rng = random.Random(0)
    for name in load_rules():
        for _ in range(30):
            text = expand_rule(name, rng, "x", "y", noun="n", nouns="ns", count="two", remaining="one", bare="b")
            assert not re.search(r"[(){}<>|*\[\]A-Z]", text), name


def test_statements_are_true_of_the_target_and_exclude_all_objects_with_its_label(plans):
    for room, plan in plans:
        candidates = room.same_label[plan.target_index]
        for statement in plan.statements:
            candidates = candidates & statement.remaining_candidates
        assert np.flatnonzero(candidates).tolist() == [plan.target_index]
        assert (plan.viewpoint is not None) == any(item.predicate.is_view_dependent for item in plan.statements)


def test_superlatives_agree_with_the_raw_boxes(plans):
    checked_counts = Counter()
    for room, plan in plans:
        centers, sizes = room.scene.centers, room.scene.sizes
        heading = plan.viewpoint.room_heading + room.room.yaw_in_scene if plan.viewpoint else 0
        rightward = centers @ [math.sin(heading), -math.cos(heading), 0]
        keys = {
            "rightmost": rightward,
            "leftmost": -rightward,
            "at back": centers @ [math.cos(heading), math.sin(heading), 0],
            "tallest": sizes[:, 2],
            "highest": centers[:, 2] - sizes[:, 2] / 4,
            "smallest": -np.sort(sizes + 0.03)[:, 1:].prod(1),
        }
        for statement in plan.statements:
            if (relation := statement.predicate.relation) in keys and not statement.is_negated:
                assert np.where(statement.candidates, keys[relation], -np.inf).argmax() == plan.target_index
                checked_counts[relation] += 1
    assert checked_counts.keys() == keys.keys()


def test_implied_view_faces_the_wall_behind_the_group():
    examples = generate_free_form_examples(make_picture_wall(), np.full(4, np.nan), 300, random.Random(0))
    checked_count = 0
    for example in examples:
        if VIEW_LABEL_SUBSET in example.subsets:
            assert example.camera_pose.heading == pytest.approx(math.pi / 2)
        if not example.landmarks and (side := re.search(r"(left|right)most", example.text)):
            assert example.target == {"left": "0", "right": "2"}[side[1]], example.text
            checked_count += 1
    assert checked_count


def test_examples_are_varied_and_need_no_speaker_pose(examples):
    texts = [example.text for _, example in examples]
    assert len(set(texts)) > 0.95 * len(texts)
    assert not [text for text in texts if re.search(r"[{}@]|  |\.\.", text)]
    for _, example in examples:
        assert example.speaker_pose.rotation is None and example.speaker_pose.position is None
        assert len(example.landmarks) <= 3


def test_nearly_all_texts_can_be_mirrored(examples):
    results = [TextMirror(scene.labels).mirror_example(example) for scene, example in examples]
    assert results.count(None) < 0.02 * len(results)


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_sampler_uses_the_camera_heading_as_a_view_label_only_for_view_dependent_examples(is_mirrored):
    scene = make_picture_wall()
    example = next(
        example
        for example in generate_free_form_examples(scene, np.full(4, np.nan), 50, random.Random(0))
        if VIEW_LABEL_SUBSET in example.subsets
    )
    sampler = GroundingSampler(
        SpatialRelations(mirror_scene(scene) if is_mirrored else scene),
        examples=[replace(example, text="the first picture"), replace(example, text="the other picture", subsets=())],
        weights=[1, 1],
        negative_examples=[],
        is_mirrored=is_mirrored,
        rng=random.Random(0),
    )
    samples = {sample.text: sample for sample in sampler}
    assert samples["the first picture"].view_label_heading == pytest.approx(math.pi / 2)
    assert samples["the first picture"].input_heading is None
    assert samples["the other picture"].view_label_heading is None


def test_scene_without_describable_objects_has_no_examples():
    scene = make_picture_wall().select_objects([3])
    assert generate_free_form_examples(scene, np.full(1, np.nan), 5, random.Random(0)) == []
