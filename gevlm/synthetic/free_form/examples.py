"""Generation of a scene's free-form training examples."""

import math
import random

import numpy as np

from gevlm.data.example import VIEW_LABEL_SUBSET, Example
from gevlm.data.pose import Pose
from gevlm.data.scene import Scene
from gevlm.geometry.cameras import make_level_rotation
from gevlm.synthetic.descriptions import MAX_LANDMARKS
from gevlm.synthetic.free_form.planning import DescriptionPlan, DescriptionPlanner
from gevlm.synthetic.free_form.room import ObjectValues, SpeakerRoom
from gevlm.synthetic.free_form.writing import DescriptionWriter

_LISTING_PROBABILITY = 0.13
_MAX_USUAL_PEERS = 6  # an object whose label is more frequent is rarely a target
_ATTEMPTS_PER_EXAMPLE = 4


def generate_free_form_examples(
    scene: Scene, facing_headings: ObjectValues, max_count: int, rng: random.Random
) -> list[Example]:
    """Generate up to `max_count` true descriptions that need no speaker pose. Some also match other objects.

    `facing_headings` has the direction of each object's front in the scene frame, or NaN if it has none.
    """
    room = SpeakerRoom(scene, facing_headings)
    examples: dict[str, Example] = {}
    for _ in range(_ATTEMPTS_PER_EXAMPLE * max_count):
        if len(examples) == max_count:
            break
        is_listing = rng.random() < _LISTING_PROBABILITY
        if (plan := sample_plan(room, is_listing, rng)) is None:
            continue
        text, landmark_indices = DescriptionWriter(room, plan, is_listing, rng).write_text()
        if len(landmark_indices) > MAX_LANDMARKS or text in examples:
            continue
        room_heading = plan.viewpoint.room_heading if plan.viewpoint else rng.uniform(-math.pi, math.pi)
        distractor_subset = "multiple" if room.same_category[plan.target_index].sum() > 1 else "unique"
        examples[text] = Example(
            key=f"{scene.name}-{len(examples)}",
            scene_id=scene.name,
            text=text,
            target=str(scene.ids[plan.target_index]),
            target_name=room.labels[plan.target_index],
            landmarks=tuple(str(scene.ids[index]) for index in landmark_indices),
            camera_pose=Pose(rotation=make_level_rotation(room_heading + room.room.yaw_in_scene)),
            subsets=(distractor_subset, VIEW_LABEL_SUBSET) if plan.viewpoint else (distractor_subset,),
        )
    return list(examples.values())


def sample_plan(room: SpeakerRoom, is_listing: bool, rng: random.Random) -> DescriptionPlan | None:
    """Sample a target and plan its description. Only a listing may describe an object without distractors."""
    peer_counts = room.same_label.sum(1)
    weights = room.is_describable * np.where(peer_counts > _MAX_USUAL_PEERS, 0.8 / peer_counts, peer_counts**-0.5)
    weights = weights * np.where(peer_counts > 1, 1, 0.4 if is_listing else 0)
    if not weights.any():
        return None
    target_index = rng.choices(range(len(weights)), weights.tolist())[0]
    planner, peers = DescriptionPlanner(room, target_index, rng), room.same_label[target_index]
    return planner.plan_listing(peers) if is_listing else planner.plan_identification(peers)
