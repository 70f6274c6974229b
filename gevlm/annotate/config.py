"""The configuration of an annotation run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from gevlm.config_validation import PositiveFiniteFloat, validate_fields
from gevlm.errors import InputError, Option

MAX_CONCURRENCY = 4096
_MODEL_ONLY_FIELDS = ("base_url", "key_file", "prompt", "rating_prompt", "price", "max_output_tokens", "extra_body")

_Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True)
class AnnotationRecipe:
    min_target_iou: float  # for matching a proposal to the ground-truth target
    merge_duplicate_boxes: bool
    require_visible_target: bool  # skip frames in which the target is occluded
    # Move each mark onto its object, omit barely visible objects, and reject tags that are not marked in the frame.
    refine_marks: bool


RECIPES = {
    "default": AnnotationRecipe(
        min_target_iou=0.5, merge_duplicate_boxes=True, require_visible_target=True, refine_marks=True
    ),
    "paper": AnnotationRecipe(
        min_target_iou=0.75, merge_duplicate_boxes=False, require_visible_target=False, refine_marks=False
    ),
}


@dataclass(frozen=True, kw_only=True)
class AnnotateConfig:
    """Insert an object id after each object mention in a dataset's descriptions. Rerun to resume."""

    store: str | None = None
    """The store that contains the dataset. By default, rooms are generated in the cache directory."""
    dataset: str = "generated/train"
    """The dataset and split to annotate, such as scanrefer/train."""
    objects: str = "annotated"
    """The object set whose ids are used, such as detected."""
    recipe: Literal["default", "paper"] = "default"
    """The paper's recipe keeps duplicate proposals, and uses the nearest frame even if the target is occluded."""
    frames: Path | None = None
    """A directory with a .sens file or a frame directory per scene, if the frames are not stored with the scans."""
    name: str | None = None
    """The output dataset's name, without the split. By default, a name such as scanrefer-by-gpt-6.2-sol."""
    replace: bool = False
    """Let a complete run replace an earlier result that has more descriptions."""
    limit: PositiveInt | None = None
    """The maximum number of descriptions to annotate, from the start of the dataset."""
    rate: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The fraction of annotations to rate from 1 to 5. With a model, each rating is a second request."""
    model: str | None = None
    """A vision-language model, such as gpt-6.2-sol. By default, the geometric annotator is used."""
    base_url: str | None = None
    """The URL of an OpenAI-compatible API. By default OPENAI_BASE_URL, or else OpenAI's."""
    key_file: Path | None = None
    """A file that contains the API key. By default, the key is read from OPENAI_API_KEY."""
    prompt: Path | None = None
    """A text file with a custom system prompt for annotation requests."""
    rating_prompt: Path | None = None
    """A text file with a custom system prompt for rating requests."""
    max_output_tokens: PositiveInt | None = None
    """A fixed output limit per request, including reasoning. By default it adapts, up to 16,384."""
    extra_body: str | None = None
    """A JSON object of fields to add to each request, such as {"reasoning_effort": "low"}. Null omits a field."""
    dry_run: bool = False
    """Estimate the tokens and the cost without sending requests."""
    max_cost: PositiveFiniteFloat | None = None
    """The budget of this run, in dollars."""
    price: tuple[_Dollars, _Dollars] | None = None
    """Dollars per million input tokens and per million output tokens."""
    requests_per_minute: PositiveFiniteFloat = 500
    """The request rate limit, shared by all workers."""
    tokens_per_minute: PositiveFiniteFloat | None = None
    """The token rate limit, shared by all workers."""
    concurrency: Annotated[int, Field(gt=0, le=MAX_CONCURRENCY)] = 256
    """The maximum number of concurrent requests. Lower it for a small local server."""
    timeout: PositiveFiniteFloat = 600
    """The timeout of one request, in seconds."""

    def __post_init__(self) -> None:
        validate_fields(self)
        for field_name in _MODEL_ONLY_FIELDS:
            if getattr(self, field_name) and not self.model:
                raise InputError([Option(field_name), " requires ", Option("model")])
        if self.frames and not self.frames.is_dir():
            raise InputError(f"{self.frames} is not a directory", field="frames")
