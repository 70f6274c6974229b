"""The `Predictor` of a model with an interpreter. docs/programs.md says which queries each part answers."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Literal

import numpy as np

from gevlm.data.floor_plan import find_room_objects, may_have_multiple_rooms
from gevlm.data.queries import Query, Viewpoint
from gevlm.data.scene import Scene
from gevlm.data.situation import split_situation
from gevlm.models.predictions import AnswerPrediction, Prediction, Predictor
from gevlm.programs.answers import compute_answer
from gevlm.programs.appearance_index import AppearanceIndex
from gevlm.programs.appearance_ranking import rerank_by_appearance
from gevlm.programs.captions import compose_captions
from gevlm.programs.commands import CommandResult, evaluate_command
from gevlm.programs.compiler import WordingError
from gevlm.programs.interpreter import Interpretation, Interpreter
from gevlm.programs.program import COMMAND_TASKS, Program
from gevlm.programs.verification import build_prediction, verify_prediction

_BATCH_SIZE = 64  # queries between `yield_to_scheduler` calls


class InterpretingPredictor:
    """Answers exactly what a program can express, and otherwise verifies the prediction of `model_predictor`."""

    def __init__(
        self, interpreter: Interpreter, model_predictor: Predictor, yield_to_scheduler: Callable[[], None]
    ) -> None:
        self._interpreter, self._model_predictor = interpreter, model_predictor
        self._yield_to_scheduler = yield_to_scheduler

    def validate_query(self, task: Literal["ground", "ask"], query: Query) -> None:
        self._model_predictor.validate_query(task, query)

    def validate_viewpoint(self, viewpoint: Viewpoint) -> None:
        self._model_predictor.validate_viewpoint(viewpoint)

    def ground(self, scenes: Sequence[Scene], queries: Sequence[Query], best_only: bool = False) -> list[Prediction]:
        interpretations = self._interpret_queries(scenes, queries)
        results = list(map(self._evaluate_command, interpretations, queries, strict=True))
        indexes = [interpretation.executor.index for interpretation in interpretations]
        model_rows = [row for row, result in enumerate(results) if result.verdict != "found"]
        model_predictions = iter(
            self._model_predictor.ground(
                [indexes[row].model_scene for row in model_rows], [queries[row] for row in model_rows]
            )
        )
        return [
            build_prediction(result, interpretation.executor.index.scene)
            if result.verdict == "found"
            else _check_model_prediction(next(model_predictions), result, interpretation, query.text)
            for result, interpretation, query in zip(results, interpretations, queries, strict=True)
        ]

    def answer(self, scene: Scene, queries: Sequence[Query], best_only: bool = False) -> list[AnswerPrediction]:
        questions = [query.model_copy(update={"text": split_situation(query.text)[1]}) for query in queries]
        interpretations, answers = self._interpret_queries([scene] * len(queries), questions), []
        for question, interpretation in zip(questions, interpretations, strict=True):
            program, executor = interpretation.program, interpretation.executor
            answers.append(
                None if isinstance(program, WordingError) else compute_answer(executor, program, question.text)
            )
            self._yield_to_scheduler()
        if best_only:
            answers = [answer if answer and not answer.reason else None for answer in answers]
        open_queries = [query for query, answer in zip(queries, answers, strict=True) if answer is None]
        generated_answers = iter(self._model_predictor.answer(scene, open_queries))
        return [answer or next(generated_answers) for answer in answers]

    def caption(self, scene: Scene, object_indices: Sequence[int], viewpoints: Sequence[Viewpoint | None]) -> list[str]:
        return compose_captions(scene, object_indices, self._interpreter.caption_weights)

    def detect_questions(self, scene: Scene, queries: Sequence[Query]) -> list[bool]:
        """Return whether each text is parsed as a question. One that is not understood counts as a command."""
        sentences = [query.model_copy(update={"text": split_situation(query.text)[1]}) for query in queries]
        programs = (item.program for item in self._interpret_queries([scene] * len(queries), sentences))
        return [not isinstance(item, WordingError) and item.task not in COMMAND_TASKS for item in programs]

    def _interpret_queries(self, scenes: Sequence[Scene], queries: Sequence[Query]) -> list[Interpretation]:
        interpretations = []
        for rows in batched(range(len(queries)), _BATCH_SIZE, strict=False):
            interpretations += self._interpreter.interpret(
                [scenes[row] for row in rows], [queries[row] for row in rows]
            )
            self._yield_to_scheduler()
        return interpretations

    def _evaluate_command(self, interpretation: Interpretation, query: Query) -> CommandResult:
        if isinstance(interpretation.program, WordingError):
            reason = f"the wording was not understood: {interpretation.program}"
            return CommandResult(verdict="unparsed", indices=np.empty(0, int), reason=reason)
        scene, speaker_room = interpretation.executor.index.scene, None
        if query.position is not None and may_have_multiple_rooms(scene):
            speaker_room = find_room_objects(scene, scene.convert_position_from_file(query.position))
            self._yield_to_scheduler()
        return evaluate_command(interpretation.program, interpretation.executor, speaker_room)


def _check_model_prediction(
    prediction: Prediction, result: CommandResult, interpretation: Interpretation, text: str
) -> Prediction:
    program, index = interpretation.program, interpretation.executor.index
    prediction = index.map_prediction(prediction)
    if isinstance(index.labels, AppearanceIndex) and isinstance(program, Program) and len(result.indices):
        target = program.target
        if target.phrase_type == "name" and not target.is_plural:
            prediction = rerank_by_appearance(prediction, result.indices, target, text, index.labels)
    return verify_prediction(prediction, result, text)
