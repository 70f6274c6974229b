import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gevlm import Store
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.geometry.cameras import make_level_rotation
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.object_token.curriculum import (
    GROWTH_START_STEP,
    LOOKUP_OBJECT_COUNT,
    LOOKUP_STEP_COUNT,
    RAMP_STEP_COUNT,
    REHEARSAL_INTERVAL,
    CurriculumDataset,
)
from gevlm.models.object_token.initialization import initialize_readout
from gevlm.models.object_token.inputs import ID_TOKEN_OFFSET, OBJECT_PLACEHOLDER, select_prompt_objects
from gevlm.models.registry import get_model_spec
from gevlm.models.training_tasks import TRAINING_TASKS
from gevlm.training_data.corpus import Corpus, load_corpus

CONFIG = ObjectTokenConfig(backbone="")
STAGE_INDICES = (0, LOOKUP_STEP_COUNT, GROWTH_START_STEP, RAMP_STEP_COUNT - 1, RAMP_STEP_COUNT)


@pytest.fixture
def build_dataset(office_scene, tokenizer):
    """A function from the fields of examples about the office's first chair to their dataset."""
    target, scenes = str(office_scene.ids[office_scene.labels.index("chair")]), {"office": office_scene}

    def build(example_fields, config=CONFIG, skip_ramp=False):
        defaults = {"key": "", "scene_id": "office", "text": "the chair by the window", "target": target}
        datasets = {"custom/train": [Example(**defaults | fields) for fields in example_fields]}
        corpus = Corpus(
            scenes=scenes,
            datasets=datasets,
            object_set="annotated",
            candidate_scenes=scenes,
            landmark_example_counts={},
            digest="",
        )
        return CurriculumDataset(corpus, config, tokenizer, 20, seed=0, skip_ramp=skip_ramp)

    return build


def decode_labels(pack, tokenizer):
    return [tokenizer.decode(row[row >= 0].tolist()).strip() for row in pack.inputs.label_token_ids[0]]


def list_objects(pack):
    return pack.inputs.object_token_indices[pack.inputs.token_ids == OBJECT_PLACEHOLDER].tolist()


def test_pack_depends_only_on_the_seed_and_its_index(store_directory, tokenizer):
    dataset = CurriculumDataset(load_corpus(Store(store_directory)), CONFIG, tokenizer, 20, seed=0)
    copy = pickle.loads(pickle.dumps(dataset))
    packs = {index: dataset[index] for index in STAGE_INDICES}
    for index in reversed(STAGE_INDICES):
        assert_close(vars(copy[index].inputs), vars(packs[index].inputs), rtol=0, atol=0)
        assert_close(vars(copy[index].targets), vars(packs[index].targets), rtol=0, atol=0)


def test_stage_depends_on_the_step_whatever_the_batch_size(store_directory, tokenizer):
    dataset = CurriculumDataset(load_corpus(Store(store_directory)), CONFIG, tokenizer, 20, seed=0, packs_per_step=3)
    indices, task_index = (3 * GROWTH_START_STEP - 1, 3 * GROWTH_START_STEP), TRAINING_TASKS.index("ground")
    assert [task_index in dataset[index].targets.task_indices for index in indices] == [False, True]


@pytest.mark.parametrize(("compact_prompt", "answer_cue"), [(False, ". ASSISTANT:"), (True, " :")])
def test_lookup_answers_are_the_ids_of_the_named_labels(build_dataset, tokenizer, compact_prompt, answer_cue):
    pack = build_dataset([{}], CONFIG.with_changes(compact_prompt=compact_prompt))[0]
    labels, targets = decode_labels(pack, tokenizer), pack.targets
    assert sorted(targets.token_ids - ID_TOKEN_OFFSET) == sorted(list_objects(pack))
    for output_index, token_id in zip(pack.inputs.output_indices, targets.token_ids, strict=True):
        expected = tokenizer.encode_cased(f"the {labels[token_id - ID_TOKEN_OFFSET]}{answer_cue}")
        assert pack.inputs.token_ids[: output_index + 1][-len(expected) :].tolist() == expected
    assert set(targets.task_indices) == {TRAINING_TASKS.index("lookup")}
    assert set(targets.chance_accuracies) == {np.float32(1 / LOOKUP_OBJECT_COUNT)}


@pytest.mark.parametrize(("id_follows_object", "id_offset"), [(False, -1), (True, 1)])
def test_each_id_is_adjacent_to_its_object(build_dataset, id_follows_object, id_offset):
    pack = build_dataset([{}], CONFIG.with_changes(id_follows_object=id_follows_object))[0]
    id_indices = np.flatnonzero(pack.inputs.token_ids == OBJECT_PLACEHOLDER) + id_offset
    assert (pack.inputs.token_ids[id_indices] - ID_TOKEN_OFFSET).tolist() == list_objects(pack)


def test_subscene_keeps_distractors_and_landmarks_and_grows(build_dataset, office_scene, tokenizer):
    dataset, full_count = build_dataset([{}]), len(select_prompt_objects(office_scene, CONFIG))
    for index in range(GROWTH_START_STEP, GROWTH_START_STEP + 2):
        pack = dataset[index]
        labels, listed_indices = decode_labels(pack, tokenizer), list_objects(pack)
        assert len(listed_indices) == LOOKUP_OBJECT_COUNT < full_count
        assert {index for index, label in enumerate(labels) if label in ("chair", "window")} <= set(listed_indices)
        assert labels[pack.targets.token_ids[0] - ID_TOKEN_OFFSET] == "chair"
        assert np.isinf(pack.targets.distances[0]).sum() == full_count - LOOKUP_OBJECT_COUNT
    assert len(list_objects(dataset[RAMP_STEP_COUNT])) == full_count
    assert len(list_objects(build_dataset([{}], skip_ramp=True)[0])) == full_count


def test_comparison_steps_use_the_lowest_ids_and_recur_after_the_ramp(store_directory, tokenizer):
    corpus = load_corpus(Store(store_directory))
    dataset, rehearsal_step = CurriculumDataset(corpus, CONFIG, tokenizer, 20, 0), REHEARSAL_INTERVAL * RAMP_STEP_COUNT
    for pack in (dataset[LOOKUP_STEP_COUNT], dataset[rehearsal_step]):
        tasks = {TRAINING_TASKS[index] for index in pack.targets.task_indices}
        assert "compare" in tasks <= {"compare", "lookup"}
        assert sorted(list_objects(pack)) == list(range(len(list_objects(pack))))
        assert len(pack.inputs.view_centers) == 1
    fine_tuning_pack = CurriculumDataset(corpus, CONFIG, tokenizer, 20, 0, skip_ramp=True)[rehearsal_step]
    assert TRAINING_TASKS.index("compare") not in fine_tuning_pack.targets.task_indices


def test_ids_change_between_packs_in_prompts_and_answers(build_dataset, office_scene, tokenizer):
    chair_ids = tuple(
        str(office_scene.ids[index]) for index, label in enumerate(office_scene.labels) if label == "chair"
    )
    dataset = build_dataset([{"task": "name", "text": "chair"}, {"task": "find", "targets": chair_ids}], skip_ramp=True)
    id_sets = set()
    for pack in map(dataset.__getitem__, range(4)):
        token_ids = pack.inputs.token_ids[pack.inputs.prefix_length :]
        object_indices = token_ids[token_ids >= ID_TOKEN_OFFSET] - ID_TOKEN_OFFSET
        assert len(object_indices) == 2 + len(chair_ids)
        assert {decode_labels(pack, tokenizer)[index] for index in object_indices} == {"chair"}
        id_sets.add(frozenset(object_indices))
    assert len(id_sets) == 4


@pytest.mark.parametrize(("coordinates", "view_count"), [("rotated", 2), ("world", 1), ("camera", 4)])
def test_cameras_of_one_heading_sector_share_a_view(build_dataset, coordinates, view_count):
    fields = [{"camera_pose": Pose(rotation=make_level_rotation(math.radians(angle)))} for angle in (-30, 40, 170, 200)]
    pack = build_dataset(fields, CONFIG.with_changes(coordinates=coordinates), skip_ramp=True)[0]
    assert len(pack.inputs.view_centers) == view_count


def test_every_stage_has_a_finite_loss_and_scores_its_tasks(build_dataset, create_model):
    model = create_model(architecture="object_token", compact_prompt=True, relative_attributes=True)
    dataset = build_dataset([{}, {"task": "caption"}], model.config)
    spec, packs = get_model_spec(model.config), [dataset[index] for index in STAGE_INDICES]
    loss = spec.compute_loss(model, spec.collate_packs(model.config, packs).to("cpu"), 0.03)
    query_counts = dict(zip(TRAINING_TASKS, loss.task_sums[:, 0].tolist(), strict=True))
    assert loss.total.isfinite()
    assert {task for task, count in query_counts.items() if count} == {"ground", "lookup", "compare", "caption"}
    assert sum(query_counts.values()) == sum(pack.targets.query_count for pack in packs)


def test_initial_vcpe_encodes_each_object_by_its_own_position(create_model, tokenizer):
    model = create_model(architecture="object_token")
    initialize_readout(model, tokenizer)
    centers = torch.cartesian_prod(*[torch.linspace(0, 1, 4)] * 2, torch.tensor([0.5]))[None]
    encodings = model.readout.vcpe.encode(centers)[0]
    assert_close(encodings[:3], model.readout.vcpe.encode(centers[:, :3])[0], atol=0.02, rtol=0)
    assert (torch.cdist(encodings[:1], encodings[:4])[0].diff() > 0).all()


def test_id_rows_start_from_distinct_proper_nouns(create_model, tokenizer, monkeypatch):
    model = create_model(architecture="object_token", object_tokens=3)
    texts = {10: " Paris", 11: " Table", 12: " table", 13: " Bruno", 14: " Kyoto", 15: "Ing"}
    token_ids_by_text = {text: [token_id] for token_id, text in texts.items()}
    monkeypatch.setattr(tokenizer, "decode", lambda token_ids: texts.get(token_ids[0], ""))
    monkeypatch.setattr(tokenizer, "encode_cased", token_ids_by_text.get)
    initialize_readout(model, tokenizer)
    is_equal = (model.readout.id_embeddings[:, None] == model.token_embeddings).all(-1)
    assert sorted(is_equal.nonzero()[:, 1].tolist()) == [10, 13, 14]
