"""The inputs that the driver sends to workers."""

from dataclasses import dataclass

from gevlm.annotate.config import AnnotationRecipe
from gevlm.annotate.vlm.annotator import VlmConfig
from gevlm.annotate.vlm.parameters import RequestOptions
from gevlm.annotate.vlm.response_cache import ResponseCache
from gevlm.captures.capture import Capture
from gevlm.data.example import Example
from gevlm.data.scene import Scene


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """It must not contain the API key, since Ray can display the arguments of a stage."""

    recipe: AnnotationRecipe
    rating_fraction: float
    vlm: VlmConfig | None  # None for the geometric annotator
    cache: ResponseCache
    timeout: float  # of one request, in seconds
    request_options: RequestOptions


@dataclass(frozen=True, kw_only=True)
class SceneChunk:
    """A scene and some of its examples."""

    capture: Capture
    examples: list[Example]
    proposals: Scene | None = None  # None to tag the ground-truth objects
