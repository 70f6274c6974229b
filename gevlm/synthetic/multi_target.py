"""Generation of zero-target and multi-target descriptions, as in Multi3DRefer."""

import math
import random
from dataclasses import dataclass

import numpy as np

from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import ObjectMask, RelationMask, SpatialRelations
from gevlm.geometry.cameras import make_level_rotation
from gevlm.synthetic.description_templates import compose_request, compose_statements
from gevlm.synthetic.descriptions import sample_clause, sample_description, sample_label_alias, sample_target
from gevlm.synthetic.rare_labels import RARE_LABELS
from gevlm.text.labels import is_same_category, pluralize_noun
from gevlm.text.synonyms import LABEL_ALIASES

# Independent of the room specs, because a resumed run must sample the same packs.
_OTHER_LABELS = ("clock", "dishwasher")
_KNOWN_LABELS = sorted({*RARE_LABELS, *LABEL_ALIASES, *_OTHER_LABELS})
_ADJECTIVES = ("black", "white", "brown", "blue", "red", "gray", "large", "small", "old", "wooden", "tall", "round")
_PLURAL_TEMPLATES = (
    *("the {}", "the {}", "the {}", "all the {}", "all {}", "{}", "find the {}", "all of the {}"),
    *("these are the {}", "show me the {}", "select all the {}", "where are the {}", "there are {}", "any {}"),
)
_MAX_GROUP_NEXT_TO_GAP = 0.4  # meters
# Beyond this gap to the landmark, in meters, the relation is unambiguously false.
_MIN_UNRELATED_GAPS = {"on": 0.4, "next to": 1.0}


@dataclass(frozen=True, kw_only=True)
class MultiTargetDescription:
    text: str
    target_indices: tuple[int, ...] = ()
    landmark_indices: tuple[int, ...] = ()
    has_distractors: bool = False  # there is no target, but the scene has objects of the named category
    is_view_dependent: bool = False


@dataclass(frozen=True, kw_only=True)
class ObjectGroup:
    """All objects that match `plural_noun` and `clause`."""

    plural_noun: str
    clause: str = ""  # such as "on the desk"; empty for the whole category
    object_indices: tuple[int, ...] = ()
    landmark_indices: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class _Category:
    name: str
    members: ObjectMask


def generate_multi_target_examples(scene: Scene, max_count: int, rng: random.Random) -> list[Example]:
    """Generate up to `max_count` descriptions, cycling through zero, one and several targets."""
    relations, examples = SpatialRelations(scene), dict[str, Example]()
    for attempt in range(20 * max_count):
        if len(examples) == max_count:
            break
        heading = rng.uniform(-math.pi, math.pi)
        cardinality = (len(examples) + attempt // 200) % 3  # 2 means several; skip one that the scene cannot produce
        if cardinality == 0:
            description = sample_zero_target_description(relations, rng)
        elif cardinality == 1:
            description = _sample_single_target_description(relations, heading, rng)
        else:
            description = sample_plural_description(relations, rng)
        if description and min(len(description.target_indices), 2) == cardinality and description.text not in examples:
            rotation = make_level_rotation(heading)
            examples[description.text] = Example(
                key=f"{scene.name}-{len(examples)}",
                scene_id=scene.name,
                text=description.text,
                camera_pose=Pose(rotation=None if description.is_view_dependent else rotation),
                speaker_pose=Pose(rotation=rotation if description.is_view_dependent else None),
                subsets=(_get_multi3drefer_subset(relations, description),),
                task="find",
                targets=tuple(str(scene.ids[index]) for index in description.target_indices),
            )
    return list(examples.values())


def is_label_absent(label: str, relations: SpatialRelations) -> bool:
    """Return whether no scene label has the category of `label`, or contains a word of it or of its aliases."""
    words = {word.removesuffix("s") for name in (label, *LABEL_ALIASES.get(label, ())) for word in name.split()}
    return not any(
        is_same_category(label, scene_label) or any(word in scene_label for word in words)
        for scene_label in set(relations.labels)
    )


def sample_absent_label(relations: SpatialRelations, rng: random.Random) -> str | None:
    """Sample five labels, and return the first that is absent from the scene."""
    return next((label for label in rng.sample(_KNOWN_LABELS, 5) if is_label_absent(label, relations)), None)


def sample_zero_target_description(relations: SpatialRelations, rng: random.Random) -> MultiTargetDescription | None:
    """Sample a description of an absent category, or of a present category at a false location."""
    if (distractor_index := sample_target(relations, rng)) is None:
        return None
    distractors = relations.same_category[distractor_index]
    landmark_candidates = np.flatnonzero(relations.is_describable & ~distractors).tolist()
    landmark_index = rng.choice(landmark_candidates or [distractor_index])
    relation = rng.choice(["on", "next to", "next to", "under", "above"])
    if is_category_absent := rng.random() < 0.5:
        if (label := sample_absent_label(relations, rng)) is None:
            return None
        noun, has_clause = sample_label_alias(label, rng), bool(landmark_candidates) and rng.random() < 0.45
        noun_phrase = f"{rng.choice(_ADJECTIVES)} {noun}" if rng.random() < 0.3 else noun
    elif landmark_candidates and _find_unrelated_objects(relations, "next to", landmark_index)[distractors].all():
        noun_phrase = noun = sample_label_alias(relations.labels[distractor_index], rng)
        has_clause = True
    else:
        return None
    landmark_indices = (landmark_index,) if has_clause else ()
    clauses = [sample_clause(relations, relation, landmark_indices, distractor_index, rng)] if has_clause else []
    if rng.random() < 0.15:
        text = rng.choice(_PLURAL_TEMPLATES).format(" ".join([pluralize_noun(noun_phrase), *clauses]))
    elif rng.random() < 0.3:
        text = compose_statements(noun_phrase, noun, clauses, [], rng)
    else:
        text = compose_request(noun_phrase, clauses, [], rng)
    return MultiTargetDescription(text=text, landmark_indices=landmark_indices, has_distractors=not is_category_absent)


def sample_object_group(relations: SpatialRelations, rng: random.Random) -> ObjectGroup | None:
    """Sample a category, or its members on or next to a landmark. Return None if the membership is ambiguous."""
    if (member_index := sample_target(relations, rng)) is None:
        return None
    if (category := _find_unambiguous_category(relations, member_index)) is None:
        return None
    plural_noun = pluralize_noun(category.name)
    relation = "on" if relations.is_on[member_index].any() else "next to"
    mask: RelationMask = relations.is_on if relation == "on" else relations.compute_beside_mask(_MAX_GROUP_NEXT_TO_GAP)
    is_landmark = mask[member_index] & relations.is_describable & ~relations.same_category[member_index]
    if not is_landmark.any() or rng.random() < 0.45:
        return ObjectGroup(plural_noun=plural_noun, object_indices=tuple(np.flatnonzero(category.members).tolist()))

    landmark_index = rng.choice(np.flatnonzero(is_landmark).tolist())
    is_related = mask[:, relations.same_category[landmark_index]].any(1)
    if not (is_related | _find_unrelated_objects(relations, relation, landmark_index))[category.members].all():
        return None
    is_table = relations.labels[landmark_index].endswith(("table", "desk"))
    if is_table and category.name.endswith(("chair", "stool")) and rng.random() < 0.6:
        relation = "around"
    return ObjectGroup(
        plural_noun=plural_noun,
        clause=sample_clause(relations, relation, (landmark_index,), member_index, rng),
        object_indices=tuple(np.flatnonzero(category.members & is_related).tolist()),
        landmark_indices=(landmark_index,),
    )


def sample_plural_description(relations: SpatialRelations, rng: random.Random) -> MultiTargetDescription | None:
    """Sample a description of an `ObjectGroup`, such as "all the chairs around the table"."""
    if (group := sample_object_group(relations, rng)) is None:
        return None
    text = rng.choice(_PLURAL_TEMPLATES).format(f"{group.plural_noun} {group.clause}".strip())
    return MultiTargetDescription(
        text=text + rng.choice(["", "", "."]),
        target_indices=group.object_indices,
        landmark_indices=group.landmark_indices,
    )


def _sample_single_target_description(
    relations: SpatialRelations, heading: float, rng: random.Random
) -> MultiTargetDescription | None:
    if (target_index := sample_target(relations, rng)) is None:
        return None
    if (description := sample_description(relations, target_index, heading, rng)) is None:
        return None
    return MultiTargetDescription(
        text=description.text, target_indices=(target_index,), is_view_dependent=description.is_view_dependent
    )


def _find_unambiguous_category(relations: SpatialRelations, object_index: int) -> _Category | None:
    """Return the category named by the object's head noun or full label, unless a non-member could have that name."""
    label = relations.labels[object_index]
    for name in (label.rsplit(" ", 1)[-1], label):
        if (name in LABEL_ALIASES or name == label) and not name.endswith("s"):
            members = np.array([f" {other}".endswith(f" {name}") for other in relations.labels])
            may_match = np.array([is_same_category(name, other) or other.endswith(name) for other in relations.labels])
            if not (may_match & ~members).any():
                return _Category(name=name, members=members)
    return None


def _find_unrelated_objects(relations: SpatialRelations, relation: str, landmark_index: int) -> ObjectMask:
    """Return a mask of the objects that are too far for `relation` from every object of the landmark's category."""
    return relations.gaps[:, relations.same_category[landmark_index]].min(1) > _MIN_UNRELATED_GAPS[relation]


def _get_multi3drefer_subset(relations: SpatialRelations, description: MultiTargetDescription) -> str:
    """Return `eval_type`: zero (zt), single (st) or multiple (mt) targets, with or without distractors."""
    if len(description.target_indices) > 1:
        return "mt"
    if description.target_indices:
        return "st_w_d" if relations.same_category[description.target_indices[0]].sum() > 1 else "st_wo_d"
    return "zt_w_d" if description.has_distractors else "zt_wo_d"
