"""Request and response bodies. Their docstrings appear in the OpenAPI schema."""

import operator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StrictInt, StrictStr, WithJsonSchema, model_validator

from gevlm.data.coordinate_frame import AngleUnits, Handedness, ScanFrame, Units, UpAxis
from gevlm.data.queries import (
    DEFAULT_TOP,
    Answer,
    CaseInsensitiveModel,
    Heading,
    Position,
    Query,
    QuestionAnswer,
    Text,
    Viewpoint,
)
from gevlm.data.scene import MAX_OBJECTS, ObjectId
from gevlm.readers.object_columns import (
    CENTER_COLUMNS,
    COLOR_COLUMNS,
    MAX_LABEL_CHARACTERS,
    MAX_ROOM_CHARACTERS,
    REQUIRED_COLUMNS,
    SIZE_COLUMNS,
)

MAX_ID_CHARACTERS = 200


def _build_number_schema(**bounds: float) -> dict[str, Any]:
    return {"type": "number", **bounds}


# For the OpenAPI schema only. `parse_scene_records` validates the rows.
_ROW_SCHEMA = {
    "type": "object",
    "required": list(REQUIRED_COLUMNS),
    "properties": {"object_id": {"type": ["integer", "string"]}}
    | {"label": {"type": "string", "minLength": 1, "maxLength": MAX_LABEL_CHARACTERS}}
    | {"room": {"type": ["string", "number", "null"], "maxLength": MAX_ROOM_CHARACTERS}}
    | dict.fromkeys((*CENTER_COLUMNS, "yaw"), _build_number_schema())
    | dict.fromkeys(SIZE_COLUMNS, _build_number_schema(minimum=0))
    | dict.fromkeys(COLOR_COLUMNS, _build_number_schema(minimum=0, maximum=255))
    | {"score": _build_number_schema(minimum=0, maximum=1)},
}
ObjectRows = Annotated[
    list[Annotated[dict[str, Any], WithJsonSchema(_ROW_SCHEMA)]], Field(min_length=1, max_length=MAX_OBJECTS)
]
Point = tuple[float, float, float]
Notes = Annotated[list[str], Field(exclude_if=operator.not_, description="Lists any input that was ignored")]


class TableConventions(CaseInsensitiveModel):
    """The length units, axes and angle units of a table. Each is optional."""

    units: Units | None = None
    up: UpAxis | None = None
    handedness: Handedness | None = None
    angles: AngleUnits | None = None
    up_vector: str | None = Field(
        default=None,
        description="The exact up direction of a tilted scene, such as 0,0.6,0.8",
        exclude_if=lambda up_vector: up_vector is None,
    )

    def get_table_conventions(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TableConventions.model_fields}


class FileOptions(TableConventions):
    name: str = Field(default="table.csv", max_length=MAX_ID_CHARACTERS)
    columns: str | None = Field(default=None, description="A table's headings, such as label=Type,x=East")
    labels: str | None = Field(default=None, description="Class names, such as 0=bed,1=table or sunrgbd")


class SceneTable(TableConventions):
    scene_id: str | None = Field(default=None, max_length=MAX_ID_CHARACTERS)
    objects: ObjectRows


class SceneRequest(TableConventions):
    """Has either the `scene_id` of a stored scene, or inline `objects`."""

    scene_id: str | None = Field(default=None, max_length=MAX_ID_CHARACTERS)
    objects: ObjectRows | None = None
    frame: ScanFrame | None = None
    heading: Heading | None = None

    @model_validator(mode="after")
    def _validate_scene_fields(self) -> Self:
        if (self.scene_id is None) == (self.objects is None):
            raise ValueError("specify either scene_id or objects")
        if self.objects is None and (names := [name for name, value in self.get_table_conventions().items() if value]):
            raise ValueError(f"{names[0]} requires objects, and cannot be used with scene_id")
        if self.objects is not None and self.frame:
            raise ValueError("frame requires the scene_id of a ScanNet scan, and cannot be used with objects")
        return self


class GroundRequest(SceneRequest):
    text: Text
    position: Position | None = None
    top: StrictInt = Field(default=DEFAULT_TOP, ge=1)

    def to_query(self) -> Query:
        return Query(text=self.text, heading=self.heading, position=self.position)


class AskRequest(SceneRequest):
    text: Text
    position: Position | None = None
    situation: Text | None = None

    def to_query(self) -> Query:
        return Query(text=self.text, heading=self.heading, position=self.position, situation=self.situation)


class ClassifyRequest(SceneRequest):
    text: Text

    def to_query(self) -> Query:
        return Query(text=self.text)


class CaptionRequest(SceneRequest):
    object_id: StrictInt | StrictStr

    def to_viewpoint(self) -> Viewpoint:
        return Viewpoint(heading=self.heading)


class GroundResponse(Answer):
    notes: Notes


class AskResponse(QuestionAnswer):
    notes: Notes


class ClassifyResponse(BaseModel):
    task: Literal["ground", "ask"]
    notes: Notes


class TextResponse(BaseModel):
    text: str
    notes: Notes


class SceneSummary(BaseModel):
    scene_id: str
    object_count: int
    uploaded: bool


class UploadResponse(SceneSummary):
    notes: Notes


class SceneList(BaseModel):
    scenes: list[SceneSummary]


class StoredScene(SceneTable):
    """A scene in its original units and axes. It is a valid body for PUT."""

    scene_id: str


class Box(BaseModel):
    id: ObjectId
    label: str
    room: str | None = Field(default=None, exclude_if=lambda room: room is None)
    center: Point
    size: Point
    yaw: float  # radians
    color: Point | None
    crop: str | None = Field(default=None, exclude_if=lambda crop: crop is None, description="A JPEG file, in Base64")


class SceneView(BaseModel):
    """A scene for rendering: in metres, with z up and the origin at the center of the floor."""

    uploaded: bool
    boxes: list[Box]
    points: list[float]  # flattened (x, y, z) triples
    point_colors: list[int]  # flattened (red, green, blue) triples
    origin_in_file: Point  # with `axes_in_file`, converts a point of this view to a query's `position`
    axes_in_file: tuple[Point, Point, Point]
    units: Units  # of the file
    handedness: Handedness  # of the file; if "left", a query's `heading` is the negative of the view's


class StatusResponse(BaseModel):
    status: str


class FieldReference(BaseModel):
    name: str
    value: Any = None


class ErrorResponse(BaseModel):
    error: str
    parts: list[str | FieldReference] = Field(
        default=[], description="`error`, split at the request fields that it names. Omitted if it names none"
    )
