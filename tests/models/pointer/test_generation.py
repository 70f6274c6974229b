import json
import random
from dataclasses import replace

import pytest
import torch

from gevlm import InputError, Query
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.models.pointer.inputs import GenerationSample, build_generation_inputs, build_pointer_inputs
from gevlm.models.pointer.utterance import Utterance
from gevlm.synthetic.questions import QuestionGenerator
from tests.support.helpers import OFFICE_CSV


def test_answers_trained_in_a_pack_are_generated_without_the_scene_prefix(create_model, tokenizer, office_scene):
    generator = QuestionGenerator(SpatialRelations(office_scene), None, random.Random(0))
    questions = [question for _ in range(12) if (question := generator.sample_question())][:5]
    samples = [
        GenerationSample(prompt=question.question, evidence=question.evidence, answer=question.answer)
        for question in questions
    ]
    inputs = build_pointer_inputs(merge_duplicate_boxes(office_scene), [Utterance("the desk")], tokenizer)
    inputs = replace(inputs, generation=build_generation_inputs(samples, tokenizer)).to("cpu")
    model = create_model()
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 2e-3)
    for _ in range(80):
        optimizer.zero_grad()
        (-model(inputs).answer_log_probs.sum()).backward()
        optimizer.step()

    prompts = build_generation_inputs([replace(sample, answer=None) for sample in samples], tokenizer)
    generated_texts = [tokenizer.decode(tokens).strip() for tokens in model.generate_tokens(prompts.to("cpu"))]
    assert generated_texts == [sample.answer for sample in samples]


def test_batched_questions_equal_single_questions(grounder, office_scene):
    queries = [Query(text="what is on the desk?"), Query(text="I am at the desk. What is behind me?", heading=40)]
    expected = [
        grounder.ask(office_scene, queries[0].text),
        grounder.ask(office_scene, "What is behind me?", heading=40, situation="I am at the desk."),
    ]
    assert grounder.ask_many(office_scene, queries) == expected


def test_ask_and_caption_commands_match_the_python_api(run_command, grounder, model_directory, office_scene):
    answer = json.loads(run_command("ask", model_directory, OFFICE_CSV, "why?", "--json"))
    assert answer == grounder.answer_question(office_scene, "why?").model_dump(mode="json")
    caption = json.loads(run_command("caption", model_directory, OFFICE_CSV, 12, "--json"))
    assert caption == {"text": grounder.caption(office_scene, 12)}


def test_unknown_object_id_and_empty_question_are_rejected(
    run_failing_command, grounder, model_directory, office_scene
):
    assert "no object with the id 99" in run_failing_command("caption", model_directory, OFFICE_CSV, 99)
    with pytest.raises(InputError, match="empty"):
        grounder.ask(office_scene, " ")
    with pytest.raises(InputError, match="no letter or digit"):
        grounder.ask(office_scene, "?")
