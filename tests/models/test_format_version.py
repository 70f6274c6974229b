"""Pins what saved models depend on but do not store, and the names under which they store the rest.

If one of these tests fails, models that users have saved would answer differently or fail to load. Either undo the
change, or increment `MODEL_FORMAT_VERSION`, add a migration, and add an entry to `DIGESTS`. Never edit an entry.
"""

import hashlib
import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from gevlm.models.migrations import MODEL_FORMAT_VERSION
from gevlm.models.object_attributes import compute_object_attributes
from gevlm.models.object_token import prompts
from gevlm.models.object_token.inputs import EXCLUDED_LABELS
from gevlm.models.object_token.relative_attributes import compute_relative_attributes
from gevlm.models.pointer.answer_vocabulary import list_name_forms
from gevlm.programs.spans import FLAGS, ROLES_BY_CATEGORY, TASKS
from gevlm.text.labels import get_label_aliases, normalize_label
from gevlm.text.synonyms import CANONICAL_LABELS, LABEL_ALIASES

DIGESTS = {
    2: {
        "label aliases": "131356dea31f9124",
        "object-token prompts": "4aa9f9ca09f708df",
        "object attributes": "18627116b224fadf",
        "pointer names": "fbdf23820578e41a",
        "object_token names": "97e3ceb45b445655",
    },
}
DIGESTS[3] = DIGESTS[2] | {"pointer names": "f75e635050ef90df", "object_token names": "8b0c2b7c9b38a6ba"}
DIGESTS[4] = DIGESTS[3] | {"tagger classes": "de16e88f6f33ae9c"}
DIGESTS[5] = DIGESTS[4] | {"pointer names": "30b7e8f41d3cd79f", "answering head": "c75b11056ff1748c"}
DIGESTS[6] = DIGESTS[5] | {"pointer names": "79d3adeaa4eafcf3", "object_token names": "7b224dd4647ce85e"}
DIGESTS[7] = DIGESTS[6] | {"object_token names": "d35827cf1ba97d62", "curriculum inputs": "16550418e5b025df"}


def assert_digest_is_pinned(name, value):
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
    assert digest == DIGESTS[MODEL_FORMAT_VERSION][name], f"{name} changed without a new model format version"


def test_label_aliases_are_pinned():
    labels = {*CANONICAL_LABELS, *LABEL_ALIASES, "Corner_Sofa", "unknown shelf", "paper towel", "shower door", "pallet"}
    assert_digest_is_pinned("label aliases", {label: get_label_aliases(normalize_label(label)) for label in labels})


def test_tagger_classes_are_pinned():
    assert_digest_is_pinned("tagger classes", [TASKS, list(ROLES_BY_CATEGORY.items()), FLAGS])


def test_object_token_prompts_are_pinned():
    task_prompts = [
        prompts.build_grounding_prompt("the chair!"),
        prompts.build_multi_target_prompt("the chairs"),
        prompts.build_question_prompt("What is it?", "I am at the desk."),
        prompts.build_caption_prompt(1),
        prompts.build_referring_caption_prompt(1),
        prompts.build_naming_prompt(1),
        prompts.build_tagging_prompt("the chair"),
    ]
    texts = [
        [prompts.CHAT_FRAME.preamble, prompts.CHAT_FRAME.after_objects, prompts.CHAT_FRAME.before_answer],
        [(prompt.instruction, prompt.parts) for prompt in task_prompts],
        [prompts.format_multi_target_answer(range(count)) for count in range(4)],
        prompts.format_sentence("four"),
        sorted(EXCLUDED_LABELS),
    ]
    assert_digest_is_pinned("object-token prompts", texts)


def test_object_attribute_columns_are_pinned(office_scene):
    """The scene has missing colors and scores, so that no two columns are equal."""
    colors, scores = office_scene.colors.astype(float), np.linspace(0.1, 1, len(office_scene))
    colors[0], scores[1] = np.nan, np.nan
    scene = replace(office_scene, colors=colors, scores=scores)
    attributes = compute_object_attributes(scene, np.arange(1, len(scene) + 1))
    weighted_sums = np.arange(1, len(scene) + 1) @ attributes.astype(float)
    rounded = np.rint(10 * weighted_sums).astype(int).tolist()
    assert len(set(rounded)) == len(rounded)
    assert_digest_is_pinned("object attributes", rounded)


def test_curriculum_inputs_are_pinned(office_scene):
    attributes = compute_relative_attributes(office_scene, office_scene.labels)
    rounded = np.rint(10 * np.arange(1, len(office_scene) + 1) @ attributes.astype(float)).astype(int).tolist()
    assert_digest_is_pinned("curriculum inputs", [asdict(prompts.COMPACT_FRAME), rounded])


def test_answering_head_names_are_pinned(create_model):
    head = create_model(answer_vocabulary={"literals": ["yes"], "prefixes": [""]}).readout.answering_head
    shapes = {name: tensor.shape for name, tensor in head.state_dict().items()}
    assert_digest_is_pinned("answering head", [shapes, list_name_forms("corner sofa")])


@pytest.mark.parametrize("architecture", ["pointer", "object_token"])
def test_config_defaults_and_tensor_names_are_pinned(create_model, architecture):
    model = create_model(architecture=architecture, feature_kind="test", feature_dim=4)
    shapes = {name: tensor.shape for name, tensor in model.readout.state_dict().items()}
    assert_digest_is_pinned(f"{architecture} names", [model.config.model_dump(exclude={"backbone"}), shapes])
