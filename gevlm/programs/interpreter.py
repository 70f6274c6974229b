"""Conversion of queries to programs that are ready to evaluate, with a trained tagger and label matcher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from gevlm.data.queries import Query
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.models.interpreter_files import MATCHER_FILE, TAGGER_FILE, VOCABULARY_FILE
from gevlm.models.pointer.mentioned_objects import find_mentioned_objects
from gevlm.models.pointer.utterance import Utterance, transform_poses_to_room
from gevlm.models.scene_cache import SceneCache
from gevlm.programs.appearance_executor import AppearanceExecutor
from gevlm.programs.appearance_index import AppearanceIndex
from gevlm.programs.captions import DEFAULT_WEIGHTS, CaptionWeights, read_caption_weights
from gevlm.programs.compiler import WordingError, compile_program
from gevlm.programs.encoder import count_trained_layers, load_trained_weights
from gevlm.programs.executor import Executor
from gevlm.programs.lexicon import Lexicon
from gevlm.programs.matcher import LabelMatcher
from gevlm.programs.name_index import CachingNameScorer, NameScorer, normalize_phrase
from gevlm.programs.program import Program
from gevlm.programs.room_resolution import resolve_rooms
from gevlm.programs.scene_index import SceneIndex
from gevlm.programs.spans import TaggedText
from gevlm.programs.tagger import Tagger
from gevlm.programs.vocabulary import LabelClassifier, Vocabulary

_MIN_SINGLE_NAME_PROBABILITY = 0.6
_MIN_CLEAR_PURPOSE_LOGIT = -1.0


class TextTagger(Protocol):
    def tag(self, texts: Sequence[str]) -> list[list[TaggedText]]: ...


@dataclass(frozen=True, kw_only=True)
class Interpretation:
    program: Program | WordingError
    executor: Executor


class Interpreter:
    def __init__(
        self,
        tagger: TextTagger,
        scorer: NameScorer,
        vocabulary: Vocabulary,
        scene_cache: SceneCache | None = None,
        caption_weights: CaptionWeights = DEFAULT_WEIGHTS,
    ) -> None:
        self.caption_weights = caption_weights
        self._tagger, self._scorer = tagger, scorer
        self._lexicon = Lexicon(vocabulary.synonym_sets, vocabulary.hypernyms, vocabulary.learned_names)
        self._label_classifier = LabelClassifier(vocabulary, scorer, self._lexicon)
        self._scene_cache = scene_cache or SceneCache(0)

    @classmethod
    def load(cls, directory: Path, device: str = "cpu", scene_cache: SceneCache | None = None) -> Self:
        """Load the `INTERPRETER_FILES` in `directory`."""
        try:
            vocabulary = Vocabulary.model_validate_json((directory / VOCABULARY_FILE).read_bytes())
            caption_weights = read_caption_weights(directory)
            tagger, matcher = Tagger(directory, count_trained_layers(directory / TAGGER_FILE)), LabelMatcher(directory)
            load_trained_weights(tagger, directory / TAGGER_FILE)
            load_trained_weights(matcher, directory / MATCHER_FILE)
        except Exception as error:  # tokenizers raises a plain Exception
            raise InputError(f"{directory}: the interpreter's files are damaged ({type(error).__name__})") from None
        tagger.encoder.move_backbone(device)
        matcher.encoder.move_backbone(device)
        return cls(tagger, CachingNameScorer(matcher), vocabulary, scene_cache, caption_weights)

    def interpret(self, scenes: Sequence[Scene], queries: Sequence[Query]) -> list[Interpretation]:
        """Parse `queries[i]` for `scenes[i]`."""
        index_by_scene = {scene: self._get_scene_index(scene) for scene in set(scenes)}
        parse_lists = self._tagger.tag([query.text for query in queries])
        # Each call of the encoder has a high fixed cost.
        names = [name for index in index_by_scene.values() for name in (*index.labels.names, *index.rooms.names)]
        self._scorer.prefetch_texts([*names, *(name for parses in parse_lists for name in _list_names(parses[0]))])
        return [
            Interpretation(
                program=_select_program(parses, index),
                executor=_build_executor(index, query),
            )
            for index, query, parses in zip(map(index_by_scene.__getitem__, scenes), queries, parse_lists, strict=True)
        ]

    def _get_scene_index(self, scene: Scene) -> SceneIndex:
        build_index = partial(SceneIndex, scene, self._scorer, self._lexicon, self._label_classifier)
        return self._scene_cache.get_or_compute((SceneIndex, scene.compute_cache_key()), build_index)


def _list_names(parse: TaggedText) -> list[str]:
    """Return the normalized phrases of `parse` that its program will match to labels."""
    spans = [span for span in parse.spans if span.category == "entity" and "any" not in span.flags]
    return list(filter(None, (normalize_phrase(parse.get_phrase(span)) for span in spans)))


def _select_program(parses: Sequence[TaggedText], index: SceneIndex) -> Program | WordingError:
    """Return the first parse whose target is in the scene, or else the first parse."""
    programs = list[Program]()
    for parse in parses:
        try:
            program = compile_program(parse)
        except WordingError as error:
            return programs[0] if programs else error
        target = resolve_rooms(program.target, index.labels, index.rooms)
        programs.append(replace(program, target=target))
        probability = min(1, sum(item.probability for item in programs))
        if target.phrase_type == "any":
            return replace(programs[-1], probability=probability)
        match = index.labels.match_phrase(target.phrase, target.phrase_type == "purpose")
        is_weak_need = parse.task == "need" and match.logit < _MIN_CLEAR_PURPOSE_LOGIT
        if is_weak_need and find_mentioned_objects(index.scene, parse.text).groups:  # "make a beeline for the couch"
            return WordingError("it names an object, but has the form of a need that nothing clearly serves")
        if match.is_found:
            if len(parse.spans) == 1 and target.phrase_type == "name":  # the scene confirms the only span
                probability = max(probability, _MIN_SINGLE_NAME_PROBABILITY)
            return replace(programs[-1], probability=probability)
    return programs[0]


def _build_executor(index: SceneIndex, query: Query) -> Executor:
    (heading,), (position,) = transform_poses_to_room(index.scene, [Utterance.from_query(index.scene, query)])
    create_executor = (
        partial(AppearanceExecutor, appearances=index.labels) if isinstance(index.labels, AppearanceIndex) else Executor
    )
    return create_executor(
        index=index,
        position=None if query.position is None else np.pad(position, (0, 1)),
        heading=None if query.heading is None else float(heading),
    )
