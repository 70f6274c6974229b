"""The choice between grounding and answering that POST /v1/classify makes."""

from gevlm import Grounder
from gevlm.data.queries import Query

QUESTIONS = [
    "how many chairs are there",
    "what color is the couch?",
    "is there a plant",
    "I am sitting on the couch. What is on my left?",
]
COMMANDS = ["the chair on the left", "can you find the mug?", "I need somewhere to sit", "hello"]


def assert_questions_are_detected(grounder, scene, questions):
    texts = questions + COMMANDS
    detections = grounder.detect_questions(scene, [Query(text=text) for text in texts])
    assert [text for text, is_question in zip(texts, detections, strict=True) if is_question] == questions


def test_interpreter_detects_questions_by_their_parse(interpreting_model_directory, office_scene):
    assert_questions_are_detected(Grounder.load(interpreting_model_directory), office_scene, [*QUESTIONS, "any lamps?"])


def test_model_without_interpreter_detects_questions_by_their_first_words(grounder, office_scene):
    assert_questions_are_detected(grounder, office_scene, QUESTIONS)
