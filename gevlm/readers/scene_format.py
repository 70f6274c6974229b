"""The interface that each scene file format implements. `gevlm.readers.scene_files` has the registry."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from gevlm.data.coordinate_frame import AngleUnits, FileFrame, Handedness, Units, UpAxis, validate_choice
from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import Scene
from gevlm.errors import InputError, Option
from gevlm.io.tabular import TableEncoding, detect_table_encoding
from gevlm.io.text_files import decode_text, parse_json, read_bytes

DEFAULT_SCENE_ID = "scene"


@dataclass(frozen=True, kw_only=True)
class FileConventions:
    """The coordinate conventions declared for a file. None selects the default and enables its plausibility check."""

    units: Units | None = None
    up: UpAxis | None = None
    handedness: Handedness | None = None
    angles: AngleUnits | None = None
    up_vector: str | None = None  # "x,y,z"; stated by the export of a tilted scene

    def build_file_frame(self) -> FileFrame:
        """Validate all values, and return the frame that they define."""
        validate_choice("angles", self.angles, AngleUnits)
        return FileFrame.from_options(self.units, self.up, self.handedness, self.up_vector)

    def merge_stated(self, stated: FileConventions, context: str) -> FileConventions:
        """Add the conventions that a file or its format states, which must not contradict these.

        `context` starts the error message, and says what states them.
        """
        self.build_file_frame()
        stated_values = {name: value for name, value in asdict(stated).items() if value is not None}
        for name, value in stated_values.items():
            if (declared_value := getattr(self, name)) not in (None, value):
                raise InputError(f"{context} {name}={value}", hint=["omit ", Option(name, declared_value)])
        return replace(self, **stated_values)


@dataclass(frozen=True, kw_only=True)
class SceneFile:
    """A file on disk or in memory, with the caller's options. Exactly one of `path` and `uploaded_content` is set."""

    name: str  # for error messages and `suffix`; never opened
    path: Path | None = None
    uploaded_content: bytes = b""
    conventions: FileConventions
    default_scene_id: str = DEFAULT_SCENE_ID  # for a file that does not name its scene
    max_uncompressed_bytes: float = math.inf
    labels_path: Path | None = None  # for a format whose instance labels are in a second file
    id_field: str | None = None  # the property that holds such a format's instance ids
    heading_by_column: Mapping[str, str] = field(default_factory=dict)  # the `columns` option
    class_names: Mapping[int, str] = field(default_factory=dict)  # the `labels` option

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix.lower()

    @cached_property
    def content(self) -> bytes:
        return self.uploaded_content if self.path is None else read_bytes(self.path)

    @cached_property
    def encoding(self) -> TableEncoding:
        return detect_table_encoding(self.content, self.name)

    @cached_property
    def json(self) -> Any:
        """The parsed document, or None if the file is not JSON."""
        return parse_json(self.content, self.name) if self.encoding == "json" else None

    def decode_text(self) -> str:
        return decode_text(self.content, self.name)


class SceneCollection(ABC):
    """The scenes of one file."""

    source: str
    notes: list[str]  # warnings for the user, such as columns that were not read
    point_cloud: PointCloud | None = None  # of the only scene, if the format has points

    @abstractmethod
    def list_scene_ids(self) -> list[str]: ...

    @abstractmethod
    def load_scene(self, scene_id: str) -> Scene:
        """Build and validate the scene `scene_id`, which is one of `list_scene_ids()`."""

    def __len__(self) -> int:
        return len(self.list_scene_ids())

    def __contains__(self, scene_id: str) -> bool:
        return scene_id in self.list_scene_ids()

    def get_scenes(self) -> list[Scene]:
        return list(map(self.load_scene, self.list_scene_ids()))

    def get_scene(self, scene_id: str | None = None) -> Scene:
        """Return one scene. `scene_id` is optional if there is only one."""
        if scene_id is None:
            if len(self) > 1:
                raise InputError(f"{self.source} holds {len(self)} scenes", hint=["name one with ", Option("scene_id")])
            (scene_id,) = self.list_scene_ids()
        if scene_id not in self:
            hint = f"its only scene is {self.list_scene_ids()[0]!r}" if len(self) == 1 else None
            raise InputError(f"{self.source} has no scene {scene_id!r}", hint=hint)
        return self.load_scene(scene_id)


@dataclass(frozen=True, kw_only=True)
class SceneFormat:
    name: str
    read: Callable[[SceneFile], SceneCollection]
    suffixes: tuple[str, ...] = ()  # lowercase, with the dot; empty to accept any suffix
    matches_content: Callable[[SceneFile], bool] | None = None  # None to accept any content

    def matches(self, file: SceneFile) -> bool:
        if self.suffixes and file.suffix not in self.suffixes:
            return False
        return self.matches_content is None or self.matches_content(file)
