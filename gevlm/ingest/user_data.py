"""Import of users' boxes, predicted labels, point clouds and sentences."""

import dataclasses
from pathlib import Path

from gevlm.data.coordinate_frame import AngleUnits, Handedness, Units, UpAxis
from gevlm.data.example import Example, describe_missing_reference
from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.geometry.cameras import make_level_rotation
from gevlm.ingest.result import ImportResult, commit_import
from gevlm.io.filesystem import Location
from gevlm.io.table_rows import TableRow
from gevlm.readers.class_names import LabelsOption
from gevlm.readers.column_aliases import ColumnsOption
from gevlm.readers.datasets.sentences import SENTENCES_DATASET, describe_unread_sentence_columns, read_sentences
from gevlm.readers.predicted_labels import read_ranked_labels, relabel_scenes
from gevlm.readers.scene_files import read_scene_file
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store, Transaction
from gevlm.text.labels import normalize_label


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SentenceTable:
    examples: list[Example]
    scenes: dict[str, Scene]  # those that the examples were validated against
    notes: list[str]


def import_objects(
    path: Path,
    store_location: Location,
    object_set: str = GROUND_TRUTH_OBJECT_SET,
    units: Units | None = None,
    up: UpAxis | None = None,
    *,
    handedness: Handedness | None = None,
    angles: AngleUnits | None = None,
    columns: ColumnsOption | None = None,
    labels: LabelsOption | None = None,
    scene_id: str | None = None,
    replace: bool = False,
) -> ImportResult:
    """Import the scenes in `path`. `scene_id` renames the scene of a single-scene file, or selects one of several."""
    store, source = Store(store_location, create=True), format_source(path, scene_id)
    collection = read_scene_file(
        path, columns=columns, labels=labels, units=units, up=up, handedness=handedness, angles=angles
    )
    if scene_id is None:
        scenes = collection.get_scenes()
    else:
        scenes = [dataclasses.replace(collection.get_scene(scene_id if len(collection) > 1 else None), name=scene_id)]

    def stage_scenes(transaction: Transaction) -> None:
        transaction.put_scenes(object_set, source, scenes)

    summary = f"{sum(map(len, scenes)):,} objects of {len(scenes):,} scenes in the set {object_set}"
    return commit_import(store, stage_scenes, replace, summary, collection.notes)


def import_labels(path: Path, store_location: Location, object_set: str, *, replace: bool = False) -> ImportResult:
    """Store the annotated boxes with the predicted labels in `path` as the derived set `object_set`."""
    store = Store(store_location)
    if object_set == GROUND_TRUTH_OBJECT_SET:
        raise InputError(
            f"must not be {GROUND_TRUTH_OBJECT_SET!r}, whose labels are the ground truth", field="object_set"
        )
    label_rows = read_ranked_labels(path)
    annotated_scenes = store.read_scenes(GROUND_TRUTH_OBJECT_SET, {row.scene_id for row in label_rows})
    scenes = relabel_scenes(label_rows, annotated_scenes)

    def stage_labels(transaction: Transaction) -> None:
        transaction.require_scenes(GROUND_TRUTH_OBJECT_SET, annotated_scenes.values())
        transaction.put_scenes(object_set, format_source(path), scenes, is_derived=True)

    summary = f"{len(scenes):,} scenes with predicted labels in the set {object_set}"
    return commit_import(store, stage_labels, replace, summary)


def import_ply(
    path: Path,
    labels_path: Path,
    store_location: Location,
    object_set: str = GROUND_TRUTH_OBJECT_SET,
    scene_id: str | None = None,
    id_field: str | None = None,
    units: Units | None = None,
    up: UpAxis | None = None,
    *,
    handedness: Handedness | None = None,
    replace: bool = False,
) -> ImportResult:
    """Import a PLY file with instance ids as one scene with its points. `labels_path` maps the ids to labels."""
    store = Store(store_location, create=True)
    collection = read_scene_file(
        path,
        format_name="ply",
        labels_path=labels_path,
        default_scene_id=scene_id,
        id_field=id_field,
        units=units,
        up=up,
        handedness=handedness,
    )
    scene = collection.get_scene()
    assert collection.point_cloud is not None
    return import_scene_with_cloud(store, object_set, path, scene, collection.point_cloud, collection.notes, replace)


def import_scene_with_cloud(
    store: Store, object_set: str, path: Path, scene: Scene, cloud: PointCloud, notes: list[str], replace: bool = False
) -> ImportResult:
    """Store `scene` and its points, which were read from `path`, in one transaction."""
    source = format_source(path, scene.name)

    def stage_scene(transaction: Transaction) -> None:
        transaction.put_scenes(object_set, source, [scene])
        transaction.put_point_cloud(object_set, source, scene, cloud)

    summary = f"{len(scene):,} objects with their points, as the scene {scene.name} in the set {object_set}"
    return commit_import(store, stage_scene, replace, summary, notes)


def import_sentences(
    path: Path, store_location: Location, split: str, *, scene_id: str | None = None, replace: bool = False
) -> ImportResult:
    """Import a table of sentences. `scene_id` is the scene of rows that have no scene_id column."""
    store, source = Store(store_location), format_source(path, scene_id)
    table = _read_sentence_table(path, store, scene_id)

    def stage_sentences(transaction: Transaction) -> None:
        transaction.require_scenes(GROUND_TRUTH_OBJECT_SET, table.scenes.values())
        transaction.check_imported_examples(SENTENCES_DATASET, split, source, table.examples)
        transaction.put_examples(SENTENCES_DATASET, split, source, table.examples, has_local_keys=True)

    summary = f"{len(table.examples):,} descriptions in {SENTENCES_DATASET}/{split}"
    return commit_import(store, stage_sentences, replace, summary, table.notes)


def read_sentence_examples(path: Path, store: Store) -> list[Example]:
    """Read a table of sentences, and validate it against the annotated scenes of `store`."""
    return _read_sentence_table(path, store, None).examples


def _read_sentence_table(path: Path, store: Store, scene_id: str | None) -> _SentenceTable:
    rows = read_sentences(path, [scene_id] if scene_id else store.list_scene_ids(limit=2))
    scenes, examples = store.read_scenes(GROUND_TRUTH_OBJECT_SET, {row.example.scene_id for row in rows}), []
    key_prefix = path.resolve().parent.name
    for example_row in rows:
        row, example = example_row.row, example_row.example
        if scene_id not in (None, example.scene_id):
            raise row.make_error(f"column scene_id is {example.scene_id!r}, not the selected scene {scene_id!r}")
        if cause := describe_missing_reference(example, scenes):
            raise row.make_error(cause)
        examples.append(_resolve_sentence(row, example, scenes[example.scene_id], key_prefix))
    return _SentenceTable(examples=examples, scenes=scenes, notes=describe_unread_sentence_columns(rows))


def _resolve_sentence(row: TableRow, example: Example, scene: Scene, key_prefix: str) -> Example:
    """Validate the speaker's position, convert the heading to the scene's frame, and set the key and target name."""
    speaker_pose = example.speaker_pose
    if example.speaker_position:
        try:
            scene.convert_position_from_file(example.speaker_position)
        except InputError as error:
            raise row.make_error(str(error)) from None  # the error's field is a column here, not an option
    if speaker_pose.heading is not None and scene.file_frame.handedness == "left":
        rotation = make_level_rotation(scene.file_frame.convert_angle_from_file(speaker_pose.heading))
        speaker_pose = dataclasses.replace(speaker_pose, rotation=rotation)
    return dataclasses.replace(
        example,
        key=f"{example.scene_id}:{key_prefix}/{example.key}",
        target_name=normalize_label(scene.labels[scene.index_by_id[example.target]]),
        speaker_pose=speaker_pose,
    )


def format_source(path: Path, scene_id: str | None = None) -> str:
    """Return the source name of `path`. It includes `scene_id`, so that one file can be imported as several scenes."""
    if scene_id is not None and not scene_id.strip():
        raise InputError("must not be empty", field="scene_id")
    return str(path.resolve()) if scene_id is None else f"{path.resolve()}:{scene_id}"
