"""The query and answer types, shared by the Python API, the CLI and the HTTP API."""

from typing import Annotated, Any, Literal, Self, override

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gevlm.data.coordinate_frame import FrameName
from gevlm.data.example import validate_text
from gevlm.data.scene import MAX_COORDINATE, ObjectId
from gevlm.errors import InputError, format_validation_error
from gevlm.io.table_rows import is_valid_unicode, normalize_column_name

DEFAULT_TOP = 5


def _validate_text_field(text: str) -> str:
    try:
        return validate_text(text)
    except InputError as error:
        raise ValueError(str(error)) from None  # pydantic adds the field's name only to a ValueError


def _validate_unicode(text: str) -> str:
    if not is_valid_unicode(text):
        raise ValueError("not valid Unicode")
    return text


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Text = Annotated[str, AfterValidator(_validate_text_field)]
# Degrees in the horizontal plane of the scene's file. docs/conventions.md gives the axes for each up axis.
Heading = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_boolean)]
Position = Annotated[  # in the scene file's units and axes: all three coordinates, or the two horizontal ones
    tuple[Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE), BeforeValidator(_reject_boolean)], ...],
    Field(min_length=2, max_length=3),
]


class CaseInsensitiveModel(BaseModel):
    """Accepts keys in any letter case or word style, such as "Heading" or "sceneId". Ignores unknown keys."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        renamed = {normalize_column_name(str(key)): fields[key] for key in fields if key not in cls.model_fields}
        return renamed | fields


class Viewpoint(BaseModel):
    """The direction from which a scene is described.

    `heading` is in the file frame. The camera fields are in the scene frame, in meters, and take precedence over
    `heading`; only evaluation on a benchmark sets them.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    heading: Heading | None = None
    camera_rotation: tuple[float, ...] | None = None  # camera from world, 3 x 3 in row-major order
    camera_position: tuple[float, ...] | None = None


class Query(CaseInsensitiveModel):
    """A description or a question, with the speaker's pose."""

    text: Annotated[str, AfterValidator(validate_text)]
    heading: Heading | None = None
    position: Position | None = None
    scene_id: Annotated[str, AfterValidator(_validate_unicode)] | None = None
    situation: Text | None = None  # for a question: a sentence that says where the speaker is

    @classmethod
    def parse(cls, fields: Any) -> Self:
        """Validate the decoded JSON `fields`, raising `InputError` instead of pydantic's `ValidationError`."""
        if not isinstance(fields, dict):
            raise InputError('a query must be an object, such as {"text": "the red chair"}')
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None

    def get_viewpoint(self) -> Viewpoint:
        return Viewpoint(heading=self.heading)


class CameraQuery(Query):
    """A query with the camera pose that a benchmark recorded. `InferenceCapabilities` says what a model uses of it."""

    camera_rotation: tuple[float, ...]  # camera from world, 3 x 3 in row-major order
    camera_position: tuple[float, ...] | None = None

    @override
    def get_viewpoint(self) -> Viewpoint:
        return Viewpoint(
            heading=self.heading, camera_rotation=self.camera_rotation, camera_position=self.camera_position
        )


class FoundObject(BaseModel):
    """An object, in the ids, units and axes of the scene's file."""

    id: ObjectId
    label: str
    room: str | None = Field(default=None, exclude_if=lambda room: room is None)
    center: tuple[float, float, float]
    size: tuple[float, float, float]
    probability: float
    yaw: float = Field(default=0, exclude_if=lambda yaw: yaw == 0)  # degrees; omitted for an axis-aligned box
    # The unit vectors along which the three sizes are measured; omitted unless the file's axes are tilted.
    axes: list[tuple[float, float, float]] | None = Field(default=None, exclude_if=lambda axes: axes is None)
    # Horizontal, from the query's position to `center`; omitted without a position.
    distance: float | None = Field(default=None, exclude_if=lambda distance: distance is None)
    # Degrees, from -180 to 180: the speaker faces `center` at `heading + bearing`. Omitted without both.
    bearing: float | None = Field(default=None, exclude_if=lambda bearing: bearing is None)


class Answer(BaseModel):
    """The result of grounding one description."""

    objects: list[FoundObject]  # the top candidates, most probable first
    matches: list[ObjectId]  # the objects that the text refers to: none, one or several
    status: Literal["found", "none", "ambiguous"]
    reason: str | None = None  # why the status is not "found"
    landmarks: list[FoundObject]  # the objects relative to which the text locates the best candidate
    frame: FrameName = "file"  # of the centers and yaws: the scene's file, or one of a ScanNet scan's two frames


class QuestionAnswer(BaseModel):
    """The result of answering one question."""

    text: str
    objects: list[FoundObject]  # those that `text` is derived from; the probability of each is `confidence`
    confidence: float | None  # that the question was understood and grounded correctly; None if the model gives none
    reason: str | None = None  # why `text` is "unknown"
    frame: FrameName = "file"
