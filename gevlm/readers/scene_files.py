"""The registry of scene file formats, and the entry points for reading a scene file.

To add a format, define a `SceneFormat` in a new module and list it in `SCENE_FORMATS`.
"""

import logging
import math
from pathlib import Path
from typing import Any, Unpack

from gevlm.data.scene import ConventionOptions, Scene, SceneLoader
from gevlm.errors import InputError
from gevlm.io.content_types import UnknownFormatError
from gevlm.readers.box_formats.hydra import HYDRA_FORMAT
from gevlm.readers.box_formats.labelcloud import LABELCLOUD_FORMAT
from gevlm.readers.box_formats.meta_quest import META_QUEST_FORMAT
from gevlm.readers.box_formats.mmdetection3d import MMDETECTION3D_FORMAT
from gevlm.readers.box_formats.replica import REPLICA_FORMAT
from gevlm.readers.box_formats.segment_boxes import ARKITSCENES_FORMAT, THREE_RSCAN_FORMAT
from gevlm.readers.class_names import InlineLabels, LabelsOption, parse_class_names, read_class_names
from gevlm.readers.column_aliases import ColumnsOption, parse_columns_option
from gevlm.readers.ply import PLY_FORMAT
from gevlm.readers.roomplan import ROOMPLAN_FORMAT
from gevlm.readers.roomplan_usdz import ROOMPLAN_USDZ_FORMAT
from gevlm.readers.scene_format import FileConventions, SceneCollection, SceneFile, SceneFormat
from gevlm.readers.spatiallm import SPATIALLM_FORMAT
from gevlm.readers.table_files import TABLE_FORMAT, read_object_records

# Formats that declare suffixes are tried first, then the others, each in this order. `TABLE_FORMAT` matches any file.
SCENE_FORMATS: dict[str, SceneFormat] = {
    scene_format.name: scene_format
    for scene_format in (
        PLY_FORMAT,
        ROOMPLAN_USDZ_FORMAT,
        META_QUEST_FORMAT,
        ARKITSCENES_FORMAT,
        THREE_RSCAN_FORMAT,
        REPLICA_FORMAT,
        LABELCLOUD_FORMAT,
        MMDETECTION3D_FORMAT,
        HYDRA_FORMAT,
        ROOMPLAN_FORMAT,
        SPATIALLM_FORMAT,
        TABLE_FORMAT,
    )
}
_SUPPORTED_FORMATS_HINT = (
    "the supported formats are tables of boxes (CSV, Excel, JSON, Parquet), RoomPlan's JSON and USDZ, SpatialLM, "
    "and the JSON of Meta Quest, ARKitScenes, 3RScan, Replica, labelCloud, mmdetection3d and Hydra"
)


def read_scene_file(
    path: Path,
    *,
    format_name: str | None = None,
    default_scene_id: str | None = None,
    labels_path: Path | None = None,
    id_field: str | None = None,
    columns: ColumnsOption | None = None,
    labels: LabelsOption | None = None,
    **conventions: Unpack[ConventionOptions],
) -> SceneCollection:
    """Read the scenes in the file at `path`.

    Args:
        path: The file.
        format_name: A key of `SCENE_FORMATS`. By default the format is detected.
        default_scene_id: The id of a scene that the file does not name. By default `path.stem`.
        labels_path: For PLY, the file of instance labels.
        id_field: For PLY, the property that holds the instance ids.
        columns: For a table, its heading for each standard column: a mapping, or text such as `label=Type,x=East`.
        labels: The names of numeric classes: a file, a list, a mapping, or a key of `CLASS_LISTS`.
        conventions: The file's `units`, `up`, `handedness` and `angles`.
    """
    file = SceneFile(
        name=str(path),
        path=path,
        conventions=FileConventions(**conventions),
        default_scene_id=default_scene_id or path.stem,
        labels_path=labels_path,
        id_field=id_field,
        heading_by_column=parse_columns_option(columns),
        class_names=read_class_names(labels),
    )
    return SCENE_FORMATS[format_name].read(file) if format_name else _detect_and_read(file)


def parse_scene_file(
    content: bytes,
    name: str,
    *,
    max_uncompressed_bytes: float = math.inf,
    columns: ColumnsOption | None = None,
    labels: InlineLabels | None = None,
    **conventions: Unpack[ConventionOptions],
) -> SceneCollection:
    """Parse an uploaded file, which error messages call `name`. Neither `name` nor `labels` is opened as a path."""
    file = SceneFile(
        name=name,
        uploaded_content=content,
        conventions=FileConventions(**conventions),
        max_uncompressed_bytes=max_uncompressed_bytes,
        heading_by_column=parse_columns_option(columns),
        class_names=parse_class_names(labels),
    )
    return _detect_and_read(file)


def parse_scene_records(records: Any, **conventions: Unpack[ConventionOptions]) -> SceneCollection:
    """Parse an object table from `records`, which should be a list with one dictionary per row."""
    return read_object_records(records, SceneFile(name="objects", conventions=FileConventions(**conventions)))


def _detect_and_read(file: SceneFile) -> SceneCollection:
    formats = sorted(SCENE_FORMATS.values(), key=lambda scene_format: not scene_format.suffixes)
    try:
        scene_format = next(scene_format for scene_format in formats if scene_format.matches(file))
        if file.heading_by_column and scene_format is not TABLE_FORMAT:
            raise InputError(f"applies to a table, and {file.name} has the format {scene_format.name}", field="columns")
        return scene_format.read(file)
    except UnknownFormatError as error:
        error.hint = [*error.hint, "; ", _SUPPORTED_FORMATS_HINT] if error.hint else _SUPPORTED_FORMATS_HINT
        raise


def _get_scene_and_log_notes(scenes: SceneCollection, scene_id: str | None) -> Scene:
    scene = scenes.get_scene(scene_id)
    for note in scenes.notes:
        logging.getLogger("gevlm").warning(note)
    return scene


class _RegistrySceneLoader:
    """Implements `Scene.read` and `Scene.from_rows`."""

    def load_file(
        self,
        path: Path,
        scene_id: str | None,
        *,
        columns: ColumnsOption | None = None,
        labels: LabelsOption | None = None,
        **conventions: Unpack[ConventionOptions],
    ) -> Scene:
        return _get_scene_and_log_notes(read_scene_file(path, columns=columns, labels=labels, **conventions), scene_id)

    def load_rows(self, rows: list[dict[str, Any]], **conventions: Unpack[ConventionOptions]) -> Scene:
        return _get_scene_and_log_notes(parse_scene_records(rows, **conventions), None)


SCENE_LOADER: SceneLoader = _RegistrySceneLoader()
