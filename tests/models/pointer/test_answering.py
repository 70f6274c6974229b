"""The answering head: its vocabulary, its batched paths, and that it learns from questions and situations."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gevlm import Grounder, Query, Store
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.geometry.cameras import make_level_rotation
from gevlm.io.filesystem import Directory
from gevlm.models.lora import merge_lora_weights
from gevlm.models.metadata import ModelMetadata
from gevlm.models.pointer import answer_vocabulary
from gevlm.models.pointer.answer_vocabulary import (
    AnswerVocabulary,
    build_answer_vocabulary,
    list_name_forms,
    parse_named_answers,
)
from gevlm.models.pointer.answering.decoding import select_consensus_text
from gevlm.models.pointer.answering.sampler import QuestionSampler
from gevlm.models.pointer.dataset import PointerDataset
from gevlm.models.pointer.inputs import build_scene_inputs
from gevlm.models.pointer.pair_features import compute_pair_geometry
from gevlm.models.pointer.spec import PointerSpec
from gevlm.models.serialization import ModelBundle, save_model
from gevlm.text.answers import remove_color_words
from gevlm.thread_spinning import limit_thread_spinning
from gevlm.training_data.augmentation import mirror_scene
from gevlm.training_data.corpus import load_corpus
from tests.support.scene_joining import join_scenes_in_grid
from tests.support.training_steps import compute_loss_and_gradients, record_step

SPEC = PointerSpec()
VOCABULARY = AnswerVocabulary(literals=("left", "right", "green"), prefixes=("", "on", "black"))


def sample_example(scene, rng):
    """Sample a speaker next to an object, who asks on which side another object is."""
    anchor_index, target_index = rng.sample([i for i, x in enumerate(scene.labels) if scene.labels.count(x) == 1], 2)
    heading, position = rng.uniform(-math.pi, math.pi), scene.centers[anchor_index]
    x, y, _ = scene.centers[target_index] - position
    return Example(
        key=str(rng.random()),
        scene_id=scene.name,
        task="answer",
        text=f"where is the {scene.labels[target_index]}?",
        answers=("left" if math.sin(math.atan2(y, x) - heading) > 0 else "right",),
        situations=(f"i am next to the {scene.labels[anchor_index]}.",),
        speaker_pose=Pose(rotation=make_level_rotation(heading)),
        camera_pose=Pose(position=position),
    )


def list_unsituated_examples(scene):
    pairs = [("what color is the couch?", "Green"), ("where is the monitor?", "on the desk")]
    pairs.append(("what is in front of the desk?", "black chair"))
    return [
        Example(key=text, scene_id=scene.name, task="answer", text=text, answers=(answer,)) for text, answer in pairs
    ]


@pytest.fixture(scope="module")
def grounder(create_model, tokenizer, office_scene, tmp_path_factory):
    """A saved and reloaded model whose answering head was trained on the office and its mirror image."""
    model, rng = create_model(answer_vocabulary=VOCABULARY, dropout=0), random.Random(0)
    head = model.readout.answering_head
    torch.manual_seed(0)
    head.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    optimizer = torch.optim.Adam(head.parameters(), 2e-3, fused=True)
    for step in range(120):
        limit_thread_spinning()
        scene = mirror_scene(office_scene) if step % 2 else office_scene
        examples = [sample_example(office_scene, rng) for _ in range(12)] + list_unsituated_examples(office_scene)
        candidates = merge_duplicate_boxes(scene)
        sampler = QuestionSampler(scene, is_mirrored=bool(step % 2), rng=rng)
        batch = sampler.sample_batch(examples, candidates, candidates.merged_indices, VOCABULARY, tokenizer)
        inputs = build_scene_inputs(candidates, tokenizer).to("cpu")
        optimizer.zero_grad()
        head(inputs, compute_pair_geometry(inputs), batch.to("cpu"), model.embed_phrases).total.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimizer.step()
    metadata = ModelMetadata(recipe="small", model=model.config, training={})
    directory = tmp_path_factory.mktemp("answering") / "model"
    bundle = ModelBundle(model=merge_lora_weights(model), tokenizer=tokenizer, metadata=metadata)
    save_model(bundle, Directory.from_location(directory))
    return Grounder.load(directory)


@pytest.fixture(scope="module")
def packs(store_directory, tokenizer):
    """Packs with questions and situations, with only questions, and with neither."""
    corpus, rng = load_corpus(Store(store_directory)), random.Random(0)
    examples = [sample_example(scene, rng) for scene in corpus.scenes.values() for _ in range(3)]
    unsituated = [item for scene in corpus.scenes.values() for item in list_unsituated_examples(scene)]
    return [
        PointerDataset(
            replace(corpus, datasets=corpus.datasets | {"sqa3d/train": questions}),
            tokenizer,
            pack_tokens=128,
            seed=0,
            answer_vocabulary=VOCABULARY,
        )[index]
        for index, questions in enumerate([examples + unsituated, unsituated, []], 4)
    ]


def test_every_name_form_is_parsed_after_any_prefix():
    labels = ["office chair", "sofa", "shelf"]
    for label_index, label in enumerate(labels):
        for form_index, name in enumerate(list_name_forms(label)):
            for prefix in ("", "on top of"):
                (parse,) = parse_named_answers(f"{prefix} {name}".strip(), labels)[:1]
                assert (parse.label_index, parse.prefix) == (label_index, prefix)
                assert form_index in parse.form_indices
    assert parse_named_answers("armchair", labels) == []


def test_vocabulary_has_the_frequent_literals_and_prefixes(office_scene, monkeypatch):
    examples, scenes = 3 * list_unsituated_examples(office_scene), {office_scene.name: office_scene}
    examples.append(replace(examples[0], answers=("a rare answer",)))
    assert build_answer_vocabulary(examples, scenes) is None
    monkeypatch.setattr(answer_vocabulary, "MIN_ANSWER_COUNT", 9)
    expected = AnswerVocabulary(literals=("green",), prefixes=("", "black", "on"))
    assert build_answer_vocabulary(examples, scenes) == expected


def test_stacked_loss_and_gradients_equal_those_of_single_packs(create_model, packs, monkeypatch):
    for name in ("relu", "relu_"):  # at ReLU's discontinuity, a rounding difference would change the gradient
        monkeypatch.setattr(torch.Tensor, name, lambda tensor: torch.nn.functional.softplus(tensor, beta=20))
    batches = [pack.inputs.question_batch for pack in packs]
    assert [batch and len(batch.situations.headings) for batch in batches] == [3, 0, None]
    model = create_model(dropout=0, answer_vocabulary=VOCABULARY).train()
    expected_loss, expected_gradients = compute_loss_and_gradients(model, packs)
    loss, gradients = compute_loss_and_gradients(model, [SPEC.collate_packs(model.config, packs)])
    assert_close(loss, expected_loss, atol=0, rtol=1e-5)
    for name in [name for name in expected_gradients if "answering_head" in name]:
        expected = expected_gradients[name]
        assert (gradients[name] - expected).norm() <= 1e-4 * expected.norm() + 1e-4, name


def test_stacked_step_does_not_synchronize_with_the_host(create_model, packs):
    model = create_model(answer_vocabulary=VOCABULARY).train()
    assert record_step(model, packs[:2]).synchronizing_operators == []


@pytest.mark.cluster
def test_stacked_step_compiles_to_one_graph(create_model, packs):
    model = create_model(dropout=0, answer_vocabulary=VOCABULARY).train()
    micro_batch = SPEC.collate_packs(model.config, packs).to("cpu")
    loss = torch.compile(SPEC.compute_loss, backend="eager", fullgraph=True, dynamic=False)(model, micro_batch, 0.03)
    assert_close(vars(loss), vars(SPEC.compute_loss(model, micro_batch, 0.03)))


@pytest.mark.parametrize("has_position", [True, False])
def test_side_is_learned_from_a_position_or_a_situation(grounder, office_scene, has_position):
    rng = random.Random(1)
    examples = [sample_example(office_scene, rng) for _ in range(40)]
    queries = [
        Query(
            text=example.text,
            heading=math.degrees(example.speaker_pose.heading),
            position=tuple(example.camera_pose.position) if has_position else None,
            situation=None if has_position else example.situations[0],
        )
        for example in examples
    ]
    answers = grounder.ask_many(office_scene, queries)
    assert np.mean([answer in example.answers for answer, example in zip(answers, examples, strict=True)]) > 0.8
    assert [grounder.ask_many(office_scene, [query])[0] for query in queries[:5]] == answers[:5]


def test_named_answer_gives_its_object(grounder, office_scene):
    answer = grounder.answer_question(office_scene, "where is the monitor?")
    assert (answer.text, [item.label for item in answer.objects]) == ("on desk", ["desk"])
    assert 0.5 < answer.confidence <= 1


def test_scene_without_colors_gets_no_color(grounder, office_scene):
    questions = [Query(text="what color is the couch?"), Query(text="what is in front of the desk?")]
    assert grounder.ask_many(office_scene, questions) == ["green", "black chair"]
    scene = replace(office_scene, colors=np.full((len(office_scene), 3), np.nan))
    unknown, named = grounder.answer_questions(scene, questions)
    assert (unknown.text, unknown.reason, named.text) == ("unknown", "the scene records no color", "chair")
    assert remove_color_words("dark brown and white colored table") == "table"


def test_scenes_of_one_object_and_of_many_rooms_are_answered(grounder, office_scene):
    for scene in (office_scene.select_objects([11]), join_scenes_in_grid([office_scene] * 12, 0.2)):
        answer = grounder.answer_question(scene, "what color is the couch?", 0, "i am next to the couch.")
        assert answer.text and answer.objects[0].id in scene.ids


def test_decoding_pools_the_phrasings_of_one_answer():
    assert select_consensus_text({"desk": 0.3, "chair": 0.25, "brown chair": 0.25, "office chair": 0.2}) == "chair"
    assert select_consensus_text({"left": 0.4, "right": 0.35, "behind": 0.25}) == "left"
