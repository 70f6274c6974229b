"""Inference with the pointer model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import batched, compress
from typing import Literal

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.evidence import Evidence
from gevlm.data.floor_plan import may_have_multiple_rooms
from gevlm.data.queries import Query, Viewpoint
from gevlm.data.scene import Scene
from gevlm.data.score_filter import MIN_LABEL_SCORE, drop_low_scores
from gevlm.data.situation import split_situation
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.data.subscenes import crop_scene, fits_in_one_pass
from gevlm.models.pointer.answering.prediction import classify_questions
from gevlm.models.pointer.cached_scoring import CachedSceneScorer
from gevlm.models.pointer.inputs import GenerationSample, build_generation_inputs
from gevlm.models.pointer.label_scoring import LabelScorer
from gevlm.models.pointer.model import PointerModel
from gevlm.models.pointer.questions import Question, QuestionContext
from gevlm.models.pointer.room_selection import ground_from_position
from gevlm.models.pointer.shortlist import SceneScorer
from gevlm.models.pointer.stacked_scoring import StackedSceneScorer
from gevlm.models.pointer.tiling import ground_in_tiles
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import AnswerPrediction, Prediction
from gevlm.models.scene_cache import SceneCache
from gevlm.models.speaker_requirements import (
    find_required_inputs,
    find_required_question_inputs,
    reject_inputs,
    require_inputs,
)
from gevlm.models.tokenizer import TextTokenizer
from gevlm.synthetic.questions import CAPTION_PROMPT

_GENERATION_BATCH_SIZE, _QUESTION_BATCH_SIZE = 64, 16
_MAX_TILE_BATCH_TOKENS = 128  # bounds the time between `yield_to_scheduler` calls in a tiled scene
_STACKING_DEVICE_TYPES = frozenset({"cuda"})


class PointerPredictor:
    """The pointer model's `Predictor`. Calls `yield_to_scheduler` after each encoding, batch and decoding step."""

    def __init__(
        self,
        model: PointerModel,
        tokenizer: TextTokenizer,
        scene_cache: SceneCache,
        yield_to_scheduler: Callable[[], None],
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._yield_to_scheduler = yield_to_scheduler
        self._device = model.device
        self._cached_scorer = CachedSceneScorer(model, tokenizer, scene_cache, yield_to_scheduler)
        self._stacked_scorer = None
        if self._device.type in _STACKING_DEVICE_TYPES:
            self._stacked_scorer = StackedSceneScorer(model, tokenizer, scene_cache, yield_to_scheduler)

    def validate_query(self, task: Literal["ground", "ask"], query: Query) -> None:
        """Raise `InputError` if `query` lacks an input that its text needs, or has one that `task` would ignore."""
        if task == "ground":
            reject_inputs(query, ["situation"], "grounding")
            require_inputs(query, find_required_inputs(query.text))
        else:
            situation, question = split_situation(query.text)
            require_inputs(query, find_required_question_inputs(question, query, situation is not None))

    def validate_viewpoint(self, viewpoint: Viewpoint) -> None:
        """Raise `InputError` if `viewpoint` has a heading and no `camera_rotation`. Only evaluation sets the latter."""
        if viewpoint.camera_rotation is None:
            reject_inputs(viewpoint, ["heading"], "this model's captions, which are independent of the heading")

    def ground(self, scenes: Sequence[Scene], queries: Sequence[Query], best_only: bool = False) -> list[Prediction]:
        """Ground each query in its scene. `best_only` has no effect, because one pass scores all objects."""
        return self._ground_utterances(scenes, list(map(Utterance.from_query, scenes, queries, strict=True)))

    def answer(self, scene: Scene, queries: Sequence[Query], best_only: bool = False) -> list[AnswerPrediction]:
        questions = [Question.from_query(scene, query) for query in queries]
        if not (head := self._model.readout.answering_head):
            return self._generate_answers(scene, questions)
        classify = partial(classify_questions, head, self._model.embed_phrases, self._tokenizer)
        filtered_scene = drop_low_scores(scene) or scene
        if fits_in_one_pass(filtered_scene):
            batches = [(filtered_scene, batch) for batch in batched(questions, _QUESTION_BATCH_SIZE, strict=False)]
        else:
            batches = [(context.scene, (context.question,)) for context in self._ground_questions(scene, questions)]
        answers = []
        for batch_scene, batch in batches:
            answers += classify(batch_scene, batch)
            self._yield_to_scheduler()
        return answers

    def _generate_answers(self, scene: Scene, questions: Sequence[Question]) -> list[AnswerPrediction]:
        contexts, get_relations = self._ground_questions(scene, questions), lru_cache(maxsize=1)(SpatialRelations)
        texts = self._generate_texts([context.build_generation_sample(get_relations) for context in contexts])
        return [context.build_answer(text) for context, text in zip(contexts, texts, strict=True)]

    def _ground_questions(self, scene: Scene, questions: Sequence[Question]) -> list[QuestionContext]:
        pairs = [(question.utterance, question.situation) for question in questions]
        utterances = list(dict.fromkeys(utterance for pair in pairs for utterance in pair if utterance))
        predictions = dict(zip(utterances, self._ground_utterances([scene] * len(utterances), utterances), strict=True))
        return [
            QuestionContext.from_predictions(
                question, predictions[utterance], predictions[situation] if situation else None
            )
            for question, (utterance, situation) in zip(questions, pairs, strict=True)
        ]

    def caption(self, scene: Scene, object_indices: Sequence[int], viewpoints: Sequence[Viewpoint | None]) -> list[str]:
        """Caption each of `object_indices`. The captions are view-independent, so `viewpoints` is unused."""
        if fits_in_one_pass(scene):
            deduplicated = merge_duplicate_boxes(scene)
            scene, object_indices = deduplicated.scene, deduplicated.merged_indices[list(object_indices)].tolist()
        distinct_indices, get_relations = list(dict.fromkeys(object_indices)), lru_cache(maxsize=1)(SpatialRelations)
        crops = (crop_scene(scene, [index], scene.centers[[index]]) for index in distinct_indices)
        samples = [
            GenerationSample(prompt=CAPTION_PROMPT, evidence=Evidence(get_relations(subscene), tuple(indices)))
            for subscene, indices in crops
        ]
        caption_by_index = dict(zip(distinct_indices, self._generate_texts(samples), strict=True))
        return [caption_by_index[index] for index in object_indices]

    def _ground_utterances(self, scenes: Sequence[Scene], utterances: Sequence[Utterance]) -> list[Prediction]:
        """Batch the queries that need a single forward pass, and use room selection or tiling for the others."""
        filtered_by_scene = {scene: drop_low_scores(scene) for scene in set(scenes)}  # None if every score is low
        filtered_scenes = [filtered_by_scene[scene] or scene for scene in scenes]
        is_single_pass = [
            fits_in_one_pass(scene) and not (utterance.position and may_have_multiple_rooms(scene))
            for scene, utterance in zip(filtered_scenes, utterances, strict=True)
        ]
        ground = (self._stacked_scorer or self._cached_scorer).ground
        single_pass_predictions = iter(
            ground(list(compress(filtered_scenes, is_single_pass)), list(compress(utterances, is_single_pass)))
        )
        tiled_utterances = defaultdict[Scene, list[Utterance]](list)
        for scene, utterance in zip(filtered_scenes, utterances, strict=True):
            if not utterance.position and not fits_in_one_pass(scene):
                tiled_utterances[scene].append(utterance)
        scorer = self._create_scene_scorer(tiled_utterances)
        predictions = []
        for index, utterance in enumerate(utterances):
            if is_single_pass[index]:
                prediction = next(single_pass_predictions)
            elif utterance.position:
                prediction = ground_from_position(scorer, filtered_scenes[index], utterance)
            else:
                prediction = ground_in_tiles(scorer, filtered_scenes[index], utterance)
            if filtered_by_scene[scenes[index]] is None:
                # Every detector score is below `MIN_LABEL_SCORE`. Scale the probabilities below that value too.
                probabilities = prediction.probabilities * MIN_LABEL_SCORE
                prediction = replace(prediction, probabilities=probabilities, match_indices=[], status="none")
            predictions.append(prediction)
        return predictions

    def _create_scene_scorer(self, tiled_utterances: Mapping[Scene, Sequence[Utterance]]) -> SceneScorer:
        """Return the scorer of one `_ground_utterances` call. Only on a CPU does it filter tiles by `screening.py`."""
        label_scorer = LabelScorer(
            self._model, self._tokenizer, self._cached_scorer, self._yield_to_scheduler, tiled_utterances
        )
        if self._stacked_scorer:
            return SceneScorer(ground=self._stacked_scorer.ground, score_labels=label_scorer.score_labels)
        return SceneScorer(
            ground=partial(self._cached_scorer.ground, max_tokens=_MAX_TILE_BATCH_TOKENS),
            score_labels=label_scorer.score_labels,
            build_screener=self._cached_scorer.build_screener,
        )

    def _generate_texts(self, samples: Sequence[GenerationSample]) -> list[str]:
        token_lists = []
        for batch in batched(samples, _GENERATION_BATCH_SIZE, strict=False):
            inputs = build_generation_inputs(batch, self._tokenizer).to(self._device)
            token_lists += self._model.generate_tokens(inputs, on_step=self._yield_to_scheduler)
        return [self._tokenizer.decode(tokens).strip() for tokens in token_lists]
