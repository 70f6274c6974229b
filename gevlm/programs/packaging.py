"""Assembly of the interpreter's files for a newly trained model."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from gevlm.data.example import Example
from gevlm.data.queries import Query
from gevlm.data.scene import Scene
from gevlm.models.interpreter_files import (
    CAPTION_WEIGHTS_FILE,
    ENCODER_FILES,
    INTERPRETER_WEIGHTS_DIRECTORY,
    MATCHER_FILE,
    TAGGER_FILE,
    VOCABULARY_FILE,
)
from gevlm.programs.caption_fitting import fit_caption_weights
from gevlm.programs.captions import DEFAULT_WEIGHTS, read_caption_weights
from gevlm.programs.compiler import WordingError
from gevlm.programs.encoder import fetch_encoder
from gevlm.programs.interpreter import Interpreter
from gevlm.programs.name_index import normalize_phrase
from gevlm.programs.training_text import read_object_types
from gevlm.programs.vocabulary import Vocabulary, build_vocabulary
from gevlm.text.labels import normalize_label

_CAPTION_DATASETS = ("scanrefer/", "scan2cap/")  # the others have commands, questions or generated text
_MAX_NAME_EXAMPLES = 5000  # bounds the time of an export


def write_interpreter_files(
    directory: Path, scenes: Mapping[str, Scene], user_examples: Sequence[Example] = (), parent: Path | None = None
) -> None:
    """Write `INTERPRETER_FILES` to `directory`.

    Args:
        scenes: The training scenes, by id.
        user_examples: Descriptions with one target, from which the user's own names for labels are learned.
        parent: The interpreter of the model that was fine-tuned, if it has one.
    """
    for name in ENCODER_FILES:
        shutil.copyfile((parent or fetch_encoder()) / name, directory / name)
    for name in (TAGGER_FILE, MATCHER_FILE):
        shutil.copyfile((parent or INTERPRETER_WEIGHTS_DIRECTORY) / name, directory / name)
    vocabulary = build_vocabulary(scenes.values())
    types = read_object_types() + read_object_types("rooms.psv")
    vocabulary.synonym_sets = [list(item.names) for item in types]
    vocabulary.hypernyms = {item.names[0]: list(item.hypernyms) for item in types}
    if user_examples:
        (directory / VOCABULARY_FILE).write_text(vocabulary.model_dump_json(), encoding="utf-8")
        examples = user_examples[:: 1 + len(user_examples) // _MAX_NAME_EXAMPLES]
        vocabulary.learned_names = _learn_names(Interpreter.load(directory), scenes, examples)
    if parent:
        vocabulary = vocabulary.merge_parent(Vocabulary.model_validate_json((parent / VOCABULARY_FILE).read_bytes()))
    (directory / VOCABULARY_FILE).write_text(vocabulary.model_dump_json(), encoding="utf-8")


def write_caption_weights(
    directory: Path, scenes: Mapping[str, Scene], datasets: Mapping[str, Sequence[Example]], parent: Path | None = None
) -> None:
    """Fit the weights of `parent`, or the defaults, to `datasets`. Write them unless they equal the defaults."""
    examples = [item for name in datasets if name.startswith(_CAPTION_DATASETS) for item in datasets[name]]
    weights = fit_caption_weights(scenes, examples, read_caption_weights(parent) if parent else DEFAULT_WEIGHTS)
    if weights != DEFAULT_WEIGHTS:
        (directory / CAPTION_WEIGHTS_FILE).write_text(json.dumps(weights), encoding="utf-8")


def _learn_names(
    interpreter: Interpreter, scenes: Mapping[str, Scene], examples: Sequence[Example]
) -> dict[str, list[str]]:
    """Pair each target phrase that would not match its object with that object's label."""
    labels_by_phrase = defaultdict[str, set[str]](set)
    example_scenes = [scenes[example.scene_id] for example in examples]
    interpretations = interpreter.interpret(example_scenes, [Query(text=example.text) for example in examples])
    for example, scene, interpretation in zip(examples, example_scenes, interpretations, strict=True):
        program, index = interpretation.program, interpretation.executor.index
        if isinstance(program, WordingError) or program.target.phrase_type != "name":
            continue
        phrase, label = program.target.phrase, normalize_label(scene.labels[scene.get_object_index(example.target)])
        costs = index.labels.match_phrase(phrase).costs
        matched_labels = {
            normalize_label(item) for item, cost in zip(index.scene.labels, costs, strict=True) if cost == 0
        }
        # A phrase that is another object's label is more likely a landmark that was parsed as the target.
        if label not in matched_labels and not index.labels.has_name(phrase):
            labels_by_phrase[normalize_phrase(phrase)].add(normalize_phrase(label))
    return {phrase: sorted(labels) for phrase, labels in sorted(labels_by_phrase.items())}
