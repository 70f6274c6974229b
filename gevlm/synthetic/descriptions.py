"""Generation of referring expressions from a scene's boxes, with known target, landmarks and heading."""

import math
import random
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gevlm.data.example import SPEAKER_POSITION_SUBSET, Example
from gevlm.data.pose import Pose
from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.geometry.boxes import rotate_about_z
from gevlm.geometry.cameras import make_level_rotation
from gevlm.synthetic.affordances import AFFORDANCE_TEMPLATES, AFFORDANCES
from gevlm.synthetic.description_templates import (
    FACING_TEMPLATES,
    LOOSE_CLOSEST_TEMPLATES,
    RELATION_TEMPLATES,
    add_indefinite_article,
    compose_request,
    compose_statements,
    get_color_name,
)
from gevlm.synthetic.predicates import PredicateSampler, SpatialPredicate
from gevlm.text.synonyms import LABEL_ALIASES

MAX_LANDMARKS = 3
_MAX_PREDICATES = 3
_MAX_PREDICATE_ATTEMPTS = 8


@dataclass(frozen=True, kw_only=True)
class Description:
    text: str
    target_index: int
    landmark_indices: tuple[int, ...] = ()
    predicates: tuple[SpatialPredicate, ...] = ()
    states_viewpoint: bool = False  # the text starts with a phrase such as "facing the window"
    is_unique: bool = False  # the text is known to match no other object

    @property
    def is_view_dependent(self) -> bool:
        return any(predicate.is_view_dependent for predicate in self.predicates)


def generate_grounding_examples(
    scene: Scene, max_count: int, rng: random.Random, with_speaker_positions: bool = False
) -> list[Example]:
    """Generate up to `max_count` unambiguous descriptions. The speaker's pose is independent of the target."""
    relations = SpatialRelations(scene)
    examples: dict[tuple[str, int], Example] = {}
    for _ in range(8 * max_count):
        target_index, heading = sample_target(relations, rng), rng.uniform(-math.pi, math.pi)
        if target_index is None or len(examples) == max_count:
            break
        position = sample_position(relations, rng) if with_speaker_positions else None
        description = sample_description(relations, target_index, heading, rng, position=position)
        if description is None or (description.text, target_index) in examples:
            continue
        rotation = make_level_rotation(heading)
        distractor_subset = "multiple" if relations.same_category[target_index].sum() > 1 else "unique"
        examples[description.text, target_index] = Example(
            key=f"{scene.name}-{len(examples)}",
            scene_id=scene.name,
            text=description.text,
            target=str(scene.ids[target_index]),
            target_name=relations.labels[target_index],
            landmarks=tuple(str(scene.ids[index]) for index in description.landmark_indices),
            camera_pose=Pose(rotation=None if description.is_view_dependent else rotation),
            speaker_pose=Pose(rotation=rotation if description.is_view_dependent else None, position=position),
            subsets=(distractor_subset, SPEAKER_POSITION_SUBSET) if with_speaker_positions else (distractor_subset,),
        )
    return list(examples.values())


def sample_target(relations: SpatialRelations, rng: random.Random) -> int | None:
    """Sample the index of a describable object, with a higher weight if it has same-category distractors."""
    category_sizes = relations.same_category.sum(1)
    weights = relations.is_describable * np.where(category_sizes > 1, 3 / np.sqrt(category_sizes), 0.7)
    return rng.choices(range(len(weights)), weights.tolist())[0] if weights.any() else None


def sample_position(relations: SpatialRelations, rng: random.Random) -> Float[np.ndarray, "3"]:
    """Sample a point on the floor uniformly, and return it in the scene frame."""
    room = relations.room
    room_position = np.array([*(rng.uniform(-0.9, 0.9) * half_extent for half_extent in room.half_extent), 0])
    return room.origin + rotate_about_z(room_position, room.yaw_in_scene)


def sample_natural_heading(relations: SpatialRelations, target_index: int, rng: random.Random) -> float:
    """Sample a heading in the scene frame, in radians, that roughly faces the wall behind the target."""
    room, noise = relations.room, [rng.gauss(0, 0.25), rng.gauss(0, 0.25)]
    wall_distance_x, wall_distance_y = room.wall_gaps[target_index] + noise + 0.4 * room.extents[target_index, :2]
    x, y = room.centers[target_index, :2]
    room_heading = (0 if x > 0 else math.pi) if wall_distance_x < wall_distance_y else math.copysign(math.pi / 2, y)
    return room.yaw_in_scene + room_heading + rng.gauss(0, 0.15)


def sample_description(
    relations: SpatialRelations,
    target_index: int,
    heading: float,
    rng: random.Random,
    *,
    noun_phrase: str | None = None,
    allow_ambiguous: bool = False,
    may_state_viewpoint: bool = False,
    position: Float[np.ndarray, "3"] | None = None,
) -> Description | None:
    """Sample a description of one object. Return None if the sampled predicates do not identify it.

    Args:
        relations: The scene's spatial relations.
        target_index: The object to describe.
        heading: The speaker's heading in the scene frame, in radians.
        rng: The source of randomness.
        noun_phrase: Replaces the generated adjectives and noun.
        allow_ambiguous: Accept a true description that also matches other objects, as many human-written ones do.
        may_state_viewpoint: Allow a prefix such as "facing the window" on a view-dependent description.
        position: The speaker's position in the scene frame. If set, the first predicate is relative to it.
    """
    sampler = PredicateSampler(relations, target_index, heading, rng, position)
    if (predicates := _sample_predicates(sampler, rng, allow_ambiguous)) is None:
        return None
    noun = sample_label_alias(relations.labels[target_index], rng)
    adjectives, clauses, sentences = [], [], []
    for predicate in predicates:
        templates = RELATION_TEMPLATES[predicate.relation]
        phrases = [sample_landmark_phrase(relations, index, target_index, rng) for index in predicate.landmark_indices]
        adjective_probability = 0.8 if len(templates.clauses) == 1 else 0.3
        if templates.adjectives and noun_phrase is None and rng.random() < adjective_probability:
            adjectives.append(rng.choice(templates.adjectives))
        elif templates.sentences and rng.random() < 0.25:
            sentences.append(rng.choice(templates.sentences).format(*phrases, noun=noun))
        else:
            clauses.append(rng.choice(templates.clauses).format(*phrases))
    color = get_color_name(relations.scene.colors[target_index]) if noun_phrase is None else None
    if color and rng.random() < 0.3:
        adjectives.append(color)
    elif color and rng.random() < 0.12:
        sentences.append(rng.choice([f"it is {color}", f"the {noun} is {color} in color"]))

    noun_phrase = noun_phrase or " ".join([*adjectives, noun])
    if rng.random() < (0.9 if allow_ambiguous else 0.25):
        text = compose_statements(noun_phrase, noun, clauses, sentences, rng)
    else:
        text = compose_request(noun_phrase, clauses, sentences, rng) + rng.choice(["", "", "."])

    landmark_indices = tuple(index for predicate in predicates for index in predicate.landmark_indices)
    is_view_dependent = any(predicate.is_view_dependent for predicate in predicates)
    can_state_viewpoint = may_state_viewpoint and is_view_dependent and len(landmark_indices) < MAX_LANDMARKS
    faced_index = sampler.sample_faced_landmark() if can_state_viewpoint else None
    if faced_index is not None:
        template = rng.choice(FACING_TEMPLATES)
        text = template.format(f"the {sample_label_alias(relations.labels[faced_index], rng)}") + text
        landmark_indices = (faced_index, *landmark_indices)
    return Description(
        text=text,
        target_index=target_index,
        landmark_indices=landmark_indices,
        predicates=tuple(predicates),
        states_viewpoint=faced_index is not None,
        is_unique=not allow_ambiguous,
    )


def sample_distance_description(
    relations: SpatialRelations, target_index: int, rng: random.Random
) -> Description | None:
    """Sample a "closest" or "farthest" description that uses the scene's labels verbatim.

    The target is ranked only among objects with an equal label, so `table` ignores a `coffee table`, which the text
    may therefore also match.
    """
    if (predicate := PredicateSampler(relations, target_index, 0, rng).sample_distance_predicate()) is None:
        return None
    is_loose = predicate.relation == "closest" and rng.random() < 0.5
    template = rng.choice(LOOSE_CLOSEST_TEMPLATES if is_loose else RELATION_TEMPLATES[predicate.relation].clauses)
    clause = template.format(f"the {relations.labels[predicate.landmark_indices[0]]}")
    return Description(
        text=compose_request(relations.labels[target_index], [clause], [], rng),
        target_index=target_index,
        landmark_indices=predicate.landmark_indices,
        predicates=(predicate,),
    )


def sample_affordance_description(relations: SpatialRelations, target_index: int, rng: random.Random) -> Description:
    """Sample a possibly ambiguous description by function, such as "something to sit on near the window"."""
    text = rng.choice(AFFORDANCE_TEMPLATES).format(AFFORDANCES[relations.labels[target_index]])
    sampler = PredicateSampler(relations, target_index, 0, rng)
    for _ in range(2):
        if predicate := sampler.sample_predicate(sampler.same_category, allow_view_dependent=False):
            clause = sample_clause(relations, predicate.relation, predicate.landmark_indices, target_index, rng)
            return Description(
                text=f"{text} {clause}",
                target_index=target_index,
                landmark_indices=predicate.landmark_indices,
                predicates=(predicate,),
            )
    return Description(text=text, target_index=target_index)


def sample_label_alias(label: str, rng: random.Random) -> str:
    """Return one of the aliases of `label` with probability 0.3, and otherwise `label`."""
    return rng.choice(LABEL_ALIASES[label]) if label in LABEL_ALIASES and rng.random() < 0.3 else label


def sample_landmark_phrase(
    relations: SpatialRelations, landmark_index: int, target_index: int, rng: random.Random
) -> str:
    """Sample a noun phrase with a determiner, such as "the brown desk" or "another chair"."""
    phrase = sample_label_alias(relations.labels[landmark_index], rng)
    if rng.random() < 0.2 and (color := get_color_name(relations.scene.colors[landmark_index])):
        phrase = f"{color} {phrase}"
    if relations.same_category[target_index, landmark_index]:
        return f"another {phrase}"
    return f"the {phrase}" if rng.random() < 0.7 or phrase.endswith("s") else add_indefinite_article(phrase)


def sample_clause(
    relations: SpatialRelations, relation: str, landmark_indices: tuple[int, ...], target_index: int, rng: random.Random
) -> str:
    """Sample a clause that states `relation`, such as "next to the desk"."""
    template = rng.choice(RELATION_TEMPLATES[relation].clauses)
    return template.format(*(sample_landmark_phrase(relations, index, target_index, rng) for index in landmark_indices))


def _sample_predicates(
    sampler: PredicateSampler, rng: random.Random, allow_ambiguous: bool
) -> list[SpatialPredicate] | None:
    """Add predicates, each of which filters the remaining candidates, until only the target is left."""
    candidates, allow_view_dependent = sampler.same_category, rng.random() < 0.7
    min_count = rng.choice([1, 1, 2, 2, 3] if allow_ambiguous else [0, 1, 1, 1, 1, 2])
    predicates: list[SpatialPredicate] = []
    if sampler.has_position:
        if (predicate := sampler.sample_egocentric_predicate(candidates)) is None:
            return None
        predicates, candidates, min_count = [predicate], candidates & predicate.matches, min(min_count, 1)
    for _ in range(_MAX_PREDICATE_ATTEMPTS):
        is_complete = len(predicates) >= min_count and (allow_ambiguous or candidates.sum() == 1)
        if is_complete or len(predicates) == _MAX_PREDICATES:
            break
        if sampler.has_position and rng.random() < 0.3:
            predicate = sampler.sample_egocentric_predicate(candidates)
        else:
            predicate = sampler.sample_predicate(candidates, allow_view_dependent)
        if predicate is None or any(_shares_relation_or_landmark(predicate, earlier) for earlier in predicates):
            continue
        if sum(len(other.landmark_indices) for other in (predicate, *predicates)) > MAX_LANDMARKS:
            continue
        remaining_candidates = candidates & predicate.matches
        is_uninformative = candidates.sum() > 1 and remaining_candidates.sum() == candidates.sum()
        if not is_uninformative or (allow_ambiguous and rng.random() < 0.5):
            predicates.append(predicate)
            candidates = remaining_candidates
    return predicates if candidates.sum() == 1 or (allow_ambiguous and predicates) else None


def _shares_relation_or_landmark(first: SpatialPredicate, second: SpatialPredicate) -> bool:
    return first.relation == second.relation or not set(first.landmark_indices).isdisjoint(second.landmark_indices)
