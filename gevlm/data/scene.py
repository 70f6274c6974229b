"""`Scene`, the representation that every source of labeled 3D boxes is converted to."""

import hashlib
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypedDict, Unpack

import numpy as np
from jaxtyping import Float, Int

from gevlm.data.appearance import ObjectAppearances
from gevlm.data.coordinate_frame import AngleUnits, FileFrame, Handedness, Units, UpAxis
from gevlm.errors import InputError
from gevlm.geometry.room_frame import RoomFrame
from gevlm.io.filesystem import Location

ObjectId = int | str
OtherLabels = tuple[tuple[str, float], ...]  # (label, score) pairs; a score may be NaN
ColumnHeadings = str | Mapping[str, str]
ClassNames = str | Path | Sequence[str] | Mapping[int, str]
RANK_SCORES = (0.8, 0.2, 0.08, 0.04, 0.02)  # of a classifier's top five labels, if it gives no scores

MAX_OBJECTS = 5000
MAX_COORDINATE = 1e12
MAX_SPEAKER_DISTANCE = 50  # meters from the nearest object


class ObjectFeatures(NamedTuple):
    """Per-object embeddings from a point cloud encoder."""

    kind: str  # the encoder, such as "uni3d-g"
    values: Float[np.ndarray, "objects features"]  # float32; NaN for an object with too few points

    @property
    def missing_count(self) -> int:
        return int(np.isnan(self.values[:, 0]).sum())


class ConventionOptions(TypedDict, total=False):
    """A file's coordinate conventions. One that is omitted or None has its default, and is checked for plausibility."""

    units: Units | None
    up: UpAxis | None
    handedness: Handedness | None
    angles: AngleUnits | None
    up_vector: str | None


class SceneLoader(Protocol):
    """The implementation of `Scene.read` and `Scene.from_rows`.

    `gevlm.readers` depends on this module, so the implementation is resolved by name on first use.
    """

    def load_file(
        self,
        path: Path,
        scene_id: str | None,
        *,
        columns: ColumnHeadings | None = None,
        labels: ClassNames | None = None,
        **conventions: Unpack[ConventionOptions],
    ) -> Scene: ...

    def load_rows(self, rows: list[dict[str, Any]], **conventions: Unpack[ConventionOptions]) -> Scene: ...


@dataclass(frozen=True, eq=False)
class Scene:
    """Labeled boxes in meters, with z up."""

    name: str  # the scene id, which `Example.scene_id` and `Query.scene_id` refer to
    ids: tuple[ObjectId, ...]
    labels: tuple[str, ...]
    centers: Float[np.ndarray, "objects 3"]
    sizes: Float[np.ndarray, "objects 3"]  # full extents along each box's local axes
    yaws: Float[np.ndarray, " objects"]  # radians
    colors: Float[np.ndarray, "objects 3"]  # 0 to 255; NaN if unknown
    scores: Float[np.ndarray, " objects"]  # 0 to 1; NaN if unknown
    file_frame: FileFrame = field(default_factory=FileFrame)
    features: ObjectFeatures | None = None
    other_labels: tuple[OtherLabels, ...] | None = None  # per object, its lower-ranked labels
    rooms: tuple[str | None, ...] | None = None  # per object, the name of its room; None if the source names no rooms
    appearances: ObjectAppearances | None = None  # of a scene from RGB-D frames

    @classmethod
    def read(
        cls,
        path: Location,
        scene_id: str | None = None,
        *,
        units: Units | None = None,
        up: UpAxis | None = None,
        handedness: Handedness | None = None,
        angles: AngleUnits | None = None,
        columns: ColumnHeadings | None = None,
        labels: ClassNames | None = None,
    ) -> Scene:
        """Read a table, or another tool's boxes. `scene_id` selects from a multi-scene table.

        `columns` maps standard column names to a table's headings, and `labels` names numeric classes.
        """
        conventions = ConventionOptions(units=units, up=up, handedness=handedness, angles=angles)
        return _get_loader().load_file(Path(path), scene_id, columns=columns, labels=labels, **conventions)

    @classmethod
    def from_rows(
        cls,
        rows: list[dict[str, Any]],
        *,
        units: Units | None = None,
        up: UpAxis | None = None,
        handedness: Handedness | None = None,
        angles: AngleUnits | None = None,
    ) -> Scene:
        """Build a scene from the rows of an object table."""
        return _get_loader().load_rows(rows, units=units, up=up, handedness=handedness, angles=angles)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def room_frame(self) -> RoomFrame:
        return RoomFrame.from_boxes(self.centers, self.sizes, self.yaws)

    @cached_property
    def index_by_id(self) -> dict[str, int]:
        """Each object's index, keyed by `str(object_id)`."""
        return {str(object_id): index for index, object_id in enumerate(self.ids)}

    def get_object_index(self, object_id: ObjectId) -> int:
        if str(object_id) not in self.index_by_id:
            raise InputError(f"{self.name} has no object with the id {object_id}")
        return self.index_by_id[str(object_id)]

    def get_room(self, index: int) -> str | None:
        return self.rooms[index] if self.rooms else None

    def convert_position_from_file(self, position: Sequence[float]) -> tuple[float, ...]:
        """Convert a speaker's `position` to the scene frame.

        Raises:
            InputError: If it is over `MAX_SPEAKER_DISTANCE` from every object, which indicates a wrong frame.
        """
        scene_position = self.file_frame.convert_position_from_file(position)
        room_position = self.room_frame.transform_to_room(np.array(scene_position))
        if (distance := self.room_frame.compute_horizontal_gaps(room_position).min()) > MAX_SPEAKER_DISTANCE:
            raise InputError(
                f"it is {distance:,.0f} m from the nearest object of {self.name}",
                field="position",
                hint=f"give it in the file's units ({self.file_frame.units}) and axes ({self.file_frame.up} up)",
            )
        return scene_position

    def digest(self) -> bytes:
        """Return the SHA-256 of the ids, labels, boxes, colors and scores.

        Stores and runs persist this value, so the serialization must never change.
        """
        arrays = (self.centers, self.sizes, self.yaws, self.colors, self.scores)
        return hashlib.sha256(_serialize_ids_and_labels(self) + b"".join(array.tobytes() for array in arrays)).digest()

    def compute_cache_key(self) -> bytes:
        """Return a hash of everything that an answer depends on. It is valid in memory only, and is never stored."""
        kind, values = self.features or ("", np.empty(0))
        # Without rooms the tuple has two items, because evaluation derives report names from this key.
        fields = (self.file_frame, kind, self.rooms) if self.rooms else (self.file_frame, kind)
        optional_bytes = np.array(self.file_frame.up_vector or ()).tobytes() + values.tobytes()
        optional_bytes += self.appearances.digest.encode() if self.appearances else b""
        return hashlib.sha256(self.digest() + repr(fields).encode() + optional_bytes).digest()

    def select_objects(self, object_indices: Sequence[int] | Int[np.ndarray, " selected"]) -> Self:
        """Return a scene with only the objects at `object_indices`, in that order."""
        indices = np.asarray(object_indices, dtype=int)
        index_list = indices.tolist()  # tuples are indexed faster by built-in integers
        return replace(
            self,
            ids=tuple(self.ids[index] for index in index_list),
            labels=tuple(self.labels[index] for index in index_list),
            centers=self.centers[indices],
            sizes=self.sizes[indices],
            yaws=self.yaws[indices],
            colors=self.colors[indices],
            scores=self.scores[indices],
            features=self.features and self.features._replace(values=self.features.values[indices]),
            other_labels=self.other_labels and tuple(self.other_labels[index] for index in index_list),
            rooms=self.rooms and tuple(self.rooms[index] for index in index_list),
            appearances=self.appearances and self.appearances.select_objects(index_list),
        )


def _get_loader() -> SceneLoader:
    return pkgutil.resolve_name("gevlm.readers.scene_files:SCENE_LOADER")


def _serialize_ids_and_labels(scene: Scene) -> bytes:
    """Serialize `(ids, labels)`, or `(ids, labels, other_labels)`, as a Python tuple literal of built-in types."""
    fields = [
        _format_tuple(_quote(object_id) if isinstance(object_id, str) else f"{object_id}" for object_id in scene.ids),
        _format_tuple(map(_quote, scene.labels)),
    ]
    if scene.other_labels:
        fields.append(_format_tuple(map(_format_other_labels, scene.other_labels)))
    return _format_tuple(fields).encode()


def _format_other_labels(other_labels: OtherLabels) -> str:
    return _format_tuple(f"({_quote(label)}, {score})" for label, score in other_labels)


def _format_tuple(items: Iterable[str]) -> str:
    texts = list(items)
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def _quote(text: str) -> str:
    return str.__repr__(text)  # `repr` would include the type name for `np.str_`
