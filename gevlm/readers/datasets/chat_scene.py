"""Chat-Scene's `annotations/` directory, and the GeVLM authors' files in the same format.

Their rows contain formatted prompts and, in training splits, proposal ids. This module converts both back to the form
of the official datasets: plain text and annotated object ids.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gevlm.data.deduplication import match_boxes_by_iou
from gevlm.data.example import MODEL_LABELED_SUBSET, Example, parse_text_column, parse_text_list_column
from gevlm.data.scene import ObjectFeatures, Scene
from gevlm.errors import InputError
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.io.torch_files import load_weights_only
from gevlm.readers.datasets.sqa3d import QUESTION_TYPES
from gevlm.text.object_tags import TAG_PATTERN, assign_tag_numbers, parse_tag_numbers

FEATURE_KIND = "uni3d-g"
_MIN_IOU = 0.25  # for matching a proposal to an annotated object
_ANSWER_INSTRUCTION = re.compile(r"\s*Answer the question using a single word or phrase\.?\s*$")
# Per dataset, the files that may hold a split, in order of precedence.
_TASK_FILE_TEMPLATES = {
    "scanrefer": ("../annotations_with_camera/scanrefer_with_camera_{split}.json", "scanrefer_mask3d_{split}.json"),
    "multi3drefer": ("multi3dref_mask3d_{split}.json",),
    "scanqa": ("scanqa_{split}.json",),
    "sqa3d": ("sqa3d_{split}.json",),
    "nr3d": ("nr3d_caption_mask3d_{split}.json",),
}
_TRAIN_ONLY_DATASETS = ("nr3d",)


class TaskFile(NamedTuple):
    dataset: str
    split: str
    path: Path


class ConvertedRow(NamedTuple):
    row: TableRow
    example: Example | None  # None if the row's proposal matches no annotated object


def find_task_files(directory: Path, splits: Sequence[str]) -> list[TaskFile]:
    """Return the task files for `splits` that exist in the annotations `directory`."""
    task_files = []
    for dataset, templates in _TASK_FILE_TEMPLATES.items():
        for split in ["train"] if dataset in _TRAIN_ONLY_DATASETS else splits:
            paths = (directory / template.format(split=split) for template in templates)
            if path := next(filter(Path.is_file, paths), None):
                task_files.append(TaskFile(dataset, split, path))
    return task_files


def read_attributes(path: Path) -> list[Scene]:
    """Read the boxes and labels in a `*_attributes.pt` file. An object's id is its row index."""
    try:
        scenes = [_parse_attributes(str(scene_id), entry) for scene_id, entry in load_weights_only(path).items()]
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{path}: expected `objects` and `locs` for each scene ({error!r})") from None
    return [scene for scene in scenes if len(scene)]


def attach_published_features(path: Path, scenes: list[Scene]) -> list[Scene]:
    """Set `Scene.features` from the Uni3D feature file at `path`.

    The file omits objects with too few points. They get NaN here, whereas the authors' code uses zeros.
    """
    vectors = load_weights_only(path)
    shapes = {tuple(getattr(value, "shape", ())) for value in vectors.values()} if isinstance(vectors, dict) else set()
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
        raise InputError(f"{path}: expected one vector for each object, all of the same size")

    def attach_features(scene: Scene) -> Scene:
        rows = (vectors.get(f"{scene.name}_{object_id:02d}") for object_id in scene.ids)
        values = np.array([np.full(shape, np.nan) if row is None else row.float().numpy() for row in rows], np.float32)
        return scene if np.isnan(values).all() else replace(scene, features=ObjectFeatures(FEATURE_KIND, values))

    return list(map(attach_features, scenes))


class ChatSceneReader:
    """Converts task files to examples, mapping proposal numbers to annotated object ids by IoU."""

    def __init__(self, annotated_scenes: Mapping[str, Scene], proposal_scenes: Mapping[str, Scene]) -> None:
        self._annotated_scenes, self._proposal_scenes = annotated_scenes, proposal_scenes
        self._object_ids_by_scene: dict[str, dict[int, str]] = {}

    def read_examples(self, path: Path, task: str) -> list[ConvertedRow]:
        """Read the file at `path`. `task` is a `TaskFile.dataset`, or "detailed" for DetailedScanRefer."""
        converters: dict[str, Callable[[TableRow, Example], Example | None]] = {
            "scanrefer": self._convert_scanrefer_row,
            "multi3drefer": self._convert_multi3drefer_row,
            "scanqa": self._convert_scanqa_row,
            "sqa3d": self._convert_sqa3d_row,
            "nr3d": self._convert_nr3d_row,
            "detailed": self._convert_detailed_row,
        }
        converted_rows = []
        for row in read_rows(path, ("scene_id", "prompt")):
            example = Example(key=f"{path.stem}-{row.row_number}", scene_id=row.get_text("scene_id"), text="")
            converted_rows.append(ConvertedRow(row, converters[task](row, example)))
        return converted_rows

    def _convert_scanrefer_row(self, row: TableRow, example: Example) -> Example | None:
        if row.has_value("caption"):  # a training row, whose obj_id is a proposal number
            target_id = self._match_proposal(row, int(row.get_finite_float("obj_id")))
        else:
            target_id = row.get_id("obj_id")
        return self._set_text_and_target(example, _extract_quoted_description(row), target_id)

    def _convert_nr3d_row(self, row: TableRow, example: Example) -> Example | None:
        return self._set_text_and_target(example, parse_text_column(row, "caption"), row.get_id("obj_id"))

    def _convert_multi3drefer_row(self, row: TableRow, example: Example) -> Example | None:
        target_ids = parse_text_list_column(row, "ref_captions")
        if row.has_value("caption"):
            target_ids = self._match_tagged_proposals(row)
        subsets = (row.get_text("eval_type"),)
        if not all(target_ids):
            return None
        return replace(example, text=_extract_quoted_description(row), task="find", targets=target_ids, subsets=subsets)

    def _convert_scanqa_row(self, row: TableRow, example: Example) -> Example:
        if row.has_value("caption"):
            answers: tuple[str, ...] = (row.get_text("caption").removesuffix("."),)
        else:
            answers = parse_text_list_column(row, "ref_captions")
        question = _ANSWER_INSTRUCTION.sub("", parse_text_column(row, "prompt"))
        return replace(example, text=question, task="answer", answers=answers)

    def _convert_sqa3d_row(self, row: TableRow, example: Example) -> Example:
        """Leave the situation in the text. These files have no speaker pose."""
        if (type_index := row.get_finite_float("sqa_type")) not in range(len(QUESTION_TYPES)):
            raise row.make_error(f"sqa_type must be from 0 to {len(QUESTION_TYPES) - 1}")
        return replace(self._convert_scanqa_row(row, example), subsets=(QUESTION_TYPES[int(type_index)],))

    def _convert_detailed_row(self, row: TableRow, example: Example) -> Example | None:
        """Use the caption's first tag as the target, and the others as landmarks."""
        tagged_text = row.get_text("caption")
        if not (object_ids := self._match_tagged_proposals(row)):
            raise row.make_error("the caption has no id")
        text = parse_text_column(replace(row, cells={"caption": TAG_PATTERN.sub("", tagged_text)}), "caption")
        target_id = object_ids[0]
        landmark_ids = tuple(dict.fromkeys(object_id for object_id in object_ids if object_id not in ("", target_id)))
        example = replace(example, landmarks=landmark_ids, answers=(tagged_text,), subsets=(MODEL_LABELED_SUBSET,))
        return self._set_text_and_target(example, text, target_id)

    def _set_text_and_target(self, example: Example, text: str, target_id: str) -> Example | None:
        if not target_id:
            return None
        scene = self._annotated_scenes.get(example.scene_id)
        target_name = scene.labels[scene.index_by_id[target_id]] if scene and target_id in scene.index_by_id else ""
        return replace(example, text=text, target=target_id, target_name=target_name)

    def _match_tagged_proposals(self, row: TableRow) -> tuple[str, ...]:
        return tuple(self._match_proposal(row, number) for number in parse_tag_numbers(row.get_text("caption")))

    def _match_proposal(self, row: TableRow, proposal_number: int) -> str:
        """Return the id of the annotated object that the proposal overlaps most, or "" if its IoU is too low."""
        scene_id = row.get_text("scene_id")
        if scene_id not in self._annotated_scenes or scene_id not in self._proposal_scenes:
            raise row.make_error(f"there are no annotated objects or no proposals for scene {scene_id}")
        if scene_id not in self._object_ids_by_scene:
            annotated, proposals = self._annotated_scenes[scene_id], self._proposal_scenes[scene_id]
            indices = match_boxes_by_iou(proposals, annotated, _MIN_IOU)
            object_ids = (str(annotated.ids[index]) if index >= 0 else "" for index in indices)
            self._object_ids_by_scene[scene_id] = dict(zip(assign_tag_numbers(proposals.ids), object_ids, strict=True))
        if proposal_number not in self._object_ids_by_scene[scene_id]:
            raise row.make_error(f"scene {scene_id} has no proposal {proposal_number}")
        return self._object_ids_by_scene[scene_id][proposal_number]


def _parse_attributes(scene_id: str, entry: Mapping[str, Any]) -> Scene:
    boxes = np.asarray_chkfinite(entry["locs"], dtype=float).reshape(-1, 6)
    indices = np.flatnonzero(boxes.any(1)).tolist()  # the box of an empty mask is all zeros
    return Scene(
        name=scene_id,
        ids=tuple(indices),
        labels=tuple(str(entry["objects"][index]) for index in indices),
        centers=boxes[indices, :3],
        sizes=boxes[indices, 3:],
        yaws=np.zeros(len(indices)),
        colors=np.full((len(indices), 3), np.nan),
        scores=np.full(len(indices), np.nan),
    )


def _extract_quoted_description(row: TableRow) -> str:
    if not (match := re.search(r'"(.+?),?"[^"]*$', row.get_text("prompt"), re.DOTALL)):
        raise row.make_error("the prompt has no description in double quotes")
    return parse_text_column(replace(row, cells={"prompt": match[1]}), "prompt")
