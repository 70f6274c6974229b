"""Inference tasks, and their execution in batches in which a failed task does not affect the others."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from gevlm.data.queries import Answer, Query, QuestionAnswer, Viewpoint
from gevlm.data.scene import ObjectId
from gevlm.inference.failure_isolation import run_isolating_failures
from serve_app.serialized_scene import SerializedScene

if TYPE_CHECKING:  # the ingress imports this module, and must not import torch
    from gevlm.inference.grounder import Grounder

type InferenceResult = Answer | QuestionAnswer | str | bool | Exception


@dataclass(frozen=True, kw_only=True)
class InferenceTask(ABC):
    scene: SerializedScene

    def get_group_key(self) -> Hashable:
        """Return a key that is equal for tasks that `run_group` can process together."""
        return type(self), self.scene.key

    @classmethod
    @abstractmethod
    def run_group(cls, grounder: Grounder, tasks: Sequence[Any]) -> Sequence[InferenceResult]:
        """Return the result of each of `tasks`, which have this class and one group key."""


@dataclass(frozen=True, kw_only=True)
class GroundingTask(InferenceTask):
    query: Query
    top: int

    def get_group_key(self) -> Hashable:
        return type(self)  # unlike text generation, grounding is batched across scenes

    @classmethod
    def run_group(cls, grounder: Grounder, tasks: Sequence[Self]) -> list[Answer]:
        serialized_scenes = {task.scene.key: task.scene for task in tasks}
        scenes = {key: scene.deserialize() for key, scene in serialized_scenes.items()}
        max_top = max(task.top for task in tasks)
        answers = grounder.ground_each(
            [scenes[task.scene.key] for task in tasks], [task.query for task in tasks], max_top
        )
        return [
            answer.model_copy(update={"objects": answer.objects[: task.top]})
            for answer, task in zip(answers, tasks, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class QuestionTask(InferenceTask):
    query: Query

    @classmethod
    def run_group(cls, grounder: Grounder, tasks: Sequence[Self]) -> list[QuestionAnswer]:
        return grounder.answer_questions(tasks[0].scene.deserialize(), [task.query for task in tasks])


@dataclass(frozen=True, kw_only=True)
class QuestionDetectionTask(InferenceTask):
    query: Query

    @classmethod
    def run_group(cls, grounder: Grounder, tasks: Sequence[Self]) -> list[bool]:
        return grounder.detect_questions(tasks[0].scene.deserialize(), [task.query for task in tasks])


@dataclass(frozen=True, kw_only=True)
class CaptionTask(InferenceTask):
    object_id: ObjectId
    viewpoint: Viewpoint

    @classmethod
    def run_group(cls, grounder: Grounder, tasks: Sequence[Self]) -> list[str]:
        object_ids, viewpoints = [task.object_id for task in tasks], [task.viewpoint for task in tasks]
        return grounder.caption_many(tasks[0].scene.deserialize(), object_ids, viewpoints)


def run_inference_batch(grounder: Grounder, tasks: Sequence[InferenceTask]) -> list[InferenceResult]:
    """Return the result of each task, or the exception that it raised, in the order of `tasks`."""
    indices_by_group = defaultdict(list)
    for index, task in enumerate(tasks):
        indices_by_group[task.get_group_key()].append(index)
    results: dict[int, InferenceResult] = {}
    for indices in indices_by_group.values():
        group = [tasks[index] for index in indices]
        group_results = run_isolating_failures(partial(group[0].run_group, grounder), group, Exception)
        results.update(zip(indices, group_results, strict=True))
    return [results[index] for index in range(len(tasks))]
