"""The Python API of a trained model. Does not import Ray."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import torch
from pydantic import ValidationError

from gevlm.data.queries import DEFAULT_TOP, Answer, FoundObject, Query, QuestionAnswer, Viewpoint
from gevlm.data.scene import ObjectId, Scene
from gevlm.errors import InputError, format_validation_error
from gevlm.inference.answers import build_answer, build_best_object, build_question_answer
from gevlm.io.filesystem import Location
from gevlm.models.base import GroundingModel
from gevlm.models.predictions import has_question_form
from gevlm.models.registry import get_model_spec
from gevlm.models.scene_cache import SceneCache
from gevlm.models.serialization import ModelBundle, load_model
from gevlm.programs.interpreter import Interpreter
from gevlm.programs.predictor import InterpretingPredictor
from gevlm.thread_spinning import limit_thread_spinning

DEFAULT_CACHE_MB = 256


class Grounder:
    """Grounds descriptions, answers questions and captions objects, on a GPU if there is one.

    Headings (degrees) and positions are in the units and axes of the scene's file; see docs/conventions.md. A query
    that lacks an input that its text needs, or has one that the model would ignore, raises `InputError`. Passing
    `strict=False` skips that validation, as evaluation does in order to score every example; an object-token model
    still rejects a position.

    Args:
        bundle: The trained model.
        cache_mb: The memory limit of the cache of encoded scenes.

    Attributes:
        between_slices: An optional callback for cooperative scheduling. It runs on the caller's thread at the end of
            each time slice: a scene encoding, a batch or a decoding step. It may call this `Grounder` again.
    """

    def __init__(self, bundle: ModelBundle, cache_mb: float = DEFAULT_CACHE_MB) -> None:
        self.metadata = bundle.metadata
        self.scene_cache = SceneCache(cache_mb)
        self.between_slices: Callable[[], None] | None = None
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = bundle.model.to(device).eval()
        model.quantize_for_cpu()
        self._predictor = get_model_spec(model.config).build_predictor(
            model,
            bundle.tokenizer,
            self.scene_cache,
            trained_tasks=self.metadata.training.get("tasks", ()),
            yield_to_scheduler=self._yield_to_scheduler,
        )
        if bundle.interpreter_directory:
            interpreter = Interpreter.load(bundle.interpreter_directory, device, self.scene_cache)
            self._predictor = InterpretingPredictor(interpreter, self._predictor, self._yield_to_scheduler)

    @classmethod
    def load(cls, directory: Location, cache_mb: float = DEFAULT_CACHE_MB) -> Self:
        """Load a model directory by path or URL, or "builtin". On a GPU that supports bf16, the backbone uses it."""
        bundle = load_model(directory)
        if torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False):
            _cast_backbone(bundle.model, torch.bfloat16)
        return cls(bundle, cache_mb)

    def ground(
        self,
        scene: Scene,
        text: str,
        heading: float | None = None,
        top: int = DEFAULT_TOP,
        position: Sequence[float] | None = None,
    ) -> Answer:
        """Find the objects that `text` describes, given the speaker's `heading` and `position`."""
        query = Query.parse({"text": text, "heading": heading, "position": position})
        return self.ground_many(scene, [query], top)[0]

    def ground_many(
        self, scene: Scene, queries: Sequence[Query], top: int = DEFAULT_TOP, *, strict: bool = True
    ) -> list[Answer]:
        """Ground a batch of `queries` in one scene."""
        return self.ground_each([scene] * len(queries), queries, top, strict=strict)

    @torch.inference_mode()
    def ground_each(
        self, scenes: Sequence[Scene], queries: Sequence[Query], top: int = DEFAULT_TOP, *, strict: bool = True
    ) -> list[Answer]:
        """Ground `queries[i]` in `scenes[i]`, batching across scenes."""
        if top < 1:
            raise InputError(f"must be at least 1, not {top}", field="top")
        if len(scenes) != len(queries):
            raise InputError(f"scenes ({len(scenes)}) and queries ({len(queries)}) must have the same length")
        if strict:
            for query in queries:
                self._predictor.validate_query("ground", query)
        predictions = self._predictor.ground(self._prepare_scenes(scenes), queries)
        return [build_answer(prediction, query, top) for prediction, query in zip(predictions, queries, strict=True)]

    def ground_best_many(self, scene: Scene, queries: Sequence[Query]) -> list[FoundObject | None]:
        """Call `ground_best_each` for a batch of `queries` in one scene."""
        return self.ground_best_each([scene] * len(queries), queries)

    @torch.inference_mode()
    def ground_best_each(self, scenes: Sequence[Scene], queries: Sequence[Query]) -> list[FoundObject | None]:
        """Return the best object for `queries[i]` in `scenes[i]`, or None if the model outputs no object.

        Evaluation uses it, so it does not validate the queries.
        """
        predictions = self._predictor.ground(self._prepare_scenes(scenes), queries, best_only=True)
        return list(map(build_best_object, predictions, queries, strict=True))

    def ask(
        self,
        scene: Scene,
        text: str,
        heading: float | None = None,
        situation: str | None = None,
        position: Sequence[float] | None = None,
    ) -> str:
        """Return the text of `answer_question`."""
        return self.answer_question(scene, text, heading, situation, position).text

    def ask_many(self, scene: Scene, queries: Sequence[Query], *, strict: bool = True) -> list[str]:
        """Return the texts of `answer_questions`."""
        return [answer.text for answer in self.answer_questions(scene, queries, strict=strict)]

    @torch.inference_mode()
    def ask_best_many(self, scene: Scene, queries: Sequence[Query]) -> list[str]:
        """Like `ask_many`, but generate a guess wherever the interpreter would answer "unknown".

        Evaluation uses it, so it does not validate the queries.
        """
        return [answer.text for answer in self._predictor.answer(self._prepare_scene(scene), queries, best_only=True)]

    def answer_question(
        self,
        scene: Scene,
        text: str,
        heading: float | None = None,
        situation: str | None = None,
        position: Sequence[float] | None = None,
    ) -> QuestionAnswer:
        """Answer the question `text`. `situation` says where the speaker is, such as "I am sitting on the couch"."""
        query = Query.parse({"text": text, "heading": heading, "situation": situation, "position": position})
        return self.answer_questions(scene, [query])[0]

    @torch.inference_mode()
    def answer_questions(self, scene: Scene, queries: Sequence[Query], *, strict: bool = True) -> list[QuestionAnswer]:
        """Answer a batch of questions about one scene."""
        if strict:
            for query in queries:
                self._predictor.validate_query("ask", query)
        predictions = self._predictor.answer(self._prepare_scene(scene), queries)
        return list(map(build_question_answer, predictions, queries, strict=True))

    @torch.inference_mode()
    def detect_questions(self, scene: Scene, queries: Sequence[Query]) -> list[bool]:
        """Return whether each of `queries` is a question for `answer_questions`, as opposed to a text to ground."""
        if isinstance(self._predictor, InterpretingPredictor):
            return self._predictor.detect_questions(self._prepare_scene(scene), queries)
        return [has_question_form(query.text) for query in queries]

    def caption(self, scene: Scene, object_id: ObjectId, heading: float | None = None) -> str:
        """Describe the object `object_id`, as seen by a speaker with `heading`."""
        try:
            viewpoint = Viewpoint(heading=heading)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None
        return self.caption_many(scene, [object_id], [viewpoint])[0]

    @torch.inference_mode()
    def caption_many(
        self, scene: Scene, object_ids: Sequence[ObjectId], viewpoints: Sequence[Viewpoint | None] | None = None
    ) -> list[str]:
        """Describe a batch of objects of one scene, `object_ids[i]` as seen from `viewpoints[i]`."""
        viewpoints = viewpoints or [None] * len(object_ids)
        for viewpoint in filter(None, viewpoints):
            self._predictor.validate_viewpoint(viewpoint)
        object_indices = list(map(scene.get_object_index, object_ids))
        return self._predictor.caption(self._prepare_scene(scene), object_indices, viewpoints)

    def _yield_to_scheduler(self) -> None:
        limit_thread_spinning()
        if self.between_slices is not None:
            self.between_slices()

    def _prepare_scenes(self, scenes: Sequence[Scene]) -> list[Scene]:
        prepared_scenes = {scene: self._prepare_scene(scene) for scene in set(scenes)}
        return [prepared_scenes[scene] for scene in scenes]

    def _prepare_scene(self, scene: Scene) -> Scene:
        """Drop the scene's point features if the model takes none, and otherwise validate their kind and dimension."""
        limit_thread_spinning()  # every request starts here
        config = self.metadata.model
        if scene.features is None:
            return scene
        if config.feature_kind is None:
            return replace(scene, features=None)
        kind, dimension = scene.features.kind, scene.features.values.shape[1]
        if (kind, dimension) != (config.feature_kind, config.feature_dim):
            raise InputError(
                f"{scene.name} has {kind} features of dimension {dimension}, "
                f"and the model takes {config.feature_kind} features of dimension {config.feature_dim}"
            )
        return scene


def _cast_backbone(model: GroundingModel, dtype: torch.dtype) -> None:
    """Cast the backbone's weights in place. `Module.to` would also round the rotary frequencies, which are buffers."""
    for parameter in model.backbone.parameters():
        parameter.data = parameter.data.to(dtype)
    if model.untied_head is not None:
        model.untied_head = model.untied_head.to(dtype)
