"""SQA3D (Ma et al., 2023): situated questions, and situations alone for localization."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from gevlm.data.example import Example, ExampleRow, parse_text_column, parse_text_list_column, require_unique_keys
from gevlm.data.pose import Pose
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.geometry.boxes import compute_footprint
from gevlm.geometry.cameras import make_level_rotation
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import parse_records
from gevlm.io.text_files import read_json
from gevlm.readers.datasets.spec import DatasetSpec
from gevlm.readers.scannet.metadata import Scan

QUESTION_TYPES = ("what", "is", "how", "can", "which", "others")
# A file's top-level key also occurs in its name. Replacing it with this value gives the name of the annotation file.
_ANNOTATION_NAME_BY_LIST_KEY = {"questions": "sqa_annotations", "situations": "localization_annotations"}


def classify_question(question: str) -> str:
    """Return the SQA3D type of `question`. The official rule is a prefix match, so "isn't" has the type "is"."""
    return next((prefix for prefix in QUESTION_TYPES[:-1] if question.strip().lower().startswith(prefix)), "others")


def read_sqa3d(path: Path) -> list[ExampleRow]:
    """Read a file of questions or situations. Poses remain in SQA3D's frame until `align_speaker_pose` is applied."""
    content = read_json(path)
    list_key = next((key for key in _ANNOTATION_NAME_BY_LIST_KEY if isinstance(content, dict) and key in content), None)
    if list_key is None or list_key not in path.name:
        raise InputError(f"{path}: expected SQA3D's file of questions or of situations, with its original name")
    id_column = f"{list_key.removesuffix('s')}_id"
    annotations_path = path.with_name(path.name.replace(list_key, _ANNOTATION_NAME_BY_LIST_KEY[list_key]))
    annotation_by_id = _read_annotations(annotations_path, id_column)

    def parse_example(row: TableRow) -> Example:
        key = row.get_id(id_column)
        if (annotation := annotation_by_id.get(key)) is None:
            raise row.make_error(f"{annotations_path} has no annotation for {id_column} {key}")
        example = _parse_situation(row, annotation, key)
        return example if list_key == "situations" else _add_question(example, row, annotation)

    rows = parse_records(content[list_key], str(path), ("scene_id", id_column, "situation"))
    return require_unique_keys(ExampleRow(row, parse_example(row)) for row in rows)


def align_speaker_pose(example_row: ExampleRow, scans: Mapping[str, Scan], scenes: Mapping[str, Scene]) -> Example:
    """Transform an example's heading and position to the aligned frame.

    SQA3D's origin is the center of the unaligned mesh's bounds, which the bounds of the annotated boxes approximate.
    """
    row, example = example_row
    if example.scene_id not in scans:
        raise row.make_error(
            f"the speaker's heading needs the alignment of {example.scene_id}; run `gevlm import scannet`"
        )
    rotation, position = example.speaker_pose.rotation, example.camera_pose.position
    assert rotation is not None and position is not None
    scene, alignment = scenes[example.scene_id], scans[example.scene_id].alignment
    rotation_2d, offset_2d = alignment[:2, :2], alignment[:2, 3]
    corners = np.concatenate(list(map(compute_footprint, scene.centers, scene.sizes, scene.yaws, strict=True)))
    unaligned_corners = (corners - offset_2d) @ rotation_2d
    origin = (unaligned_corners.min(0) + unaligned_corners.max(0)) / 2
    return replace(
        example,
        speaker_pose=Pose(rotation=rotation @ alignment[:3, :3].T),
        camera_pose=Pose(position=np.append(rotation_2d @ (position[:2] + origin) + offset_2d, 0)),
    )


def _read_annotations(path: Path, id_column: str) -> dict[str, TableRow]:
    content = read_json(path)
    rows = parse_records(isinstance(content, dict) and content.get("annotations"), str(path), (id_column,))
    return {row.get_id(id_column): row for row in rows}


def _parse_situation(row: TableRow, annotation: TableRow, key: str) -> Example:
    text, scene_id = parse_text_column(row, "situation"), row.get_text("scene_id")
    try:
        position, quaternion = annotation.get_value("position"), annotation.get_value("rotation")
        x, y, z, w = np.asarray_chkfinite([position["x"], position["y"], quaternion["_z"], quaternion["_w"]], float)
    except KeyError, TypeError, ValueError:
        raise annotation.make_error("the position needs x and y, and the rotation _z and _w") from None
    heading = 2 * math.atan2(z, w) + math.pi  # the speaker faces the quaternion's -x axis
    return Example(
        key=key,
        scene_id=scene_id,
        text=text,
        task="locate",
        # A query includes the heading but not the position, which the model must infer from the text.
        speaker_pose=Pose(rotation=make_level_rotation(heading)),
        camera_pose=Pose(position=np.array([x, y, 0])),
    )


def _add_question(situation: Example, row: TableRow, annotation: TableRow) -> Example:
    try:
        answers = tuple(str(answer["answer"]) for answer in annotation.get_value("answers"))
    except KeyError, TypeError:
        raise annotation.make_error("answers must be a list of objects, each with an answer") from None
    question = parse_text_column(row, "question")
    return replace(
        situation,
        text=question,
        task="answer",
        answers=answers,
        situations=(situation.text, *parse_text_list_column(row, "alternative_situation")),
        subsets=(classify_question(question),),
    )


SQA3D_SPEC = DatasetSpec(
    name="sqa3d", read_examples=read_sqa3d, align_example=align_speaker_pose, subset_names=QUESTION_TYPES
)
