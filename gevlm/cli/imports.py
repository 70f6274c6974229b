"""`gevlm import`. Each kind of input has a function whose parameters are its flags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gevlm import ingest
from gevlm.cli.common import ReplaceFlag, parse_arguments, print_import_result
from gevlm.data.coordinate_frame import AngleUnits, Handedness, Units, UpAxis
from gevlm.errors import InputError
from gevlm.ingest import ImportResult
from gevlm.readers.datasets.registry import list_importable_datasets
from gevlm.readers.mask3d import DEFAULT_PROPOSAL_COUNT
from gevlm.store import GROUND_TRUTH_OBJECT_SET, PROPOSALS


@dataclass(frozen=True)
class ImportKind:
    run: Callable[[Sequence[str], str], ImportResult]  # takes the arguments and the program name
    summary: str

    @classmethod
    def from_function(cls, function: Callable[..., ImportResult], summary: str) -> ImportKind:
        return cls(lambda arguments, program: parse_arguments(function, arguments, program), summary)


def main(arguments: Sequence[str], program: str) -> None:
    name, *kind_arguments = arguments or ["--help"]
    kinds = get_import_kinds()
    if name in ("-h", "--help"):
        print(f"usage: {program} KIND PATH --store STORE [OPTIONS]\n\nkinds:")
        print("\n".join(f"  {kind_name:<19}{kind.summary}" for kind_name, kind in kinds.items()))
    elif name in kinds:
        print_import_result(kinds[name].run(kind_arguments, f"{program} {name}"))
    else:
        raise InputError(f"cannot import {name!r}", hint=f"choose from {', '.join(kinds)}")


def get_import_kinds() -> dict[str, ImportKind]:
    """Return the kinds by name, including one for each dataset in the registry that has a reader."""
    make_kind = ImportKind.from_function
    return {
        "objects": make_kind(import_objects, "a table of boxes, or another tool's box file"),
        "ply": make_kind(import_ply, "a point cloud or mesh with instance ids, and a table of their labels"),
        "rgbd": ImportKind(_run_rgbd_import, "posed RGB-D frames, in which a pretrained model detects the objects"),
        "sentences": make_kind(import_sentences, "a table of your descriptions and their targets"),
        "labels": make_kind(import_labels, "a classifier's ranked labels for the annotated boxes"),
        "scannet": make_kind(import_scannet, "a ScanNet download: alignments, splits, the label map and boxes"),
        "chat-scene": make_kind(import_chat_scene, "Chat-Scene's annotations: proposals, Uni3D features and datasets"),
        "mask3d": make_kind(import_mask3d, "Mask3D's exported masks, as proposals"),
        **{
            name: make_kind(_make_dataset_importer(name), "the dataset's official file")
            for name in list_importable_datasets()
        },
        "detailedscanrefer": make_kind(import_detailed_scanrefer, "descriptions with id tags, in GeVLM's format"),
        "phraserefer": make_kind(import_phraserefer, "people's links from a description's phrases to objects"),
    }


def import_objects(
    file: Path,
    /,
    store: str,
    set: str = GROUND_TRUTH_OBJECT_SET,
    scene_id: str | None = None,
    units: Units | None = None,
    up: UpAxis | None = None,
    handedness: Handedness | None = None,
    angles: AngleUnits | None = None,
    columns: str | None = None,
    labels: str | None = None,
    replace: ReplaceFlag = False,
) -> ImportResult:
    """Import a table of boxes, or another tool's box file.

    Args:
        file: Its content selects the format. Without a scene_id column, the scene is named after the file.
        store: A directory or URI. It is created if it does not exist.
        set: The object set to add to, such as annotated or detected.
        scene_id: The id to store the scene under. For a table of several scenes, the one to import.
        units: The file's length unit. The default is meters.
        up: The file's up axis. The default is z.
        handedness: The handedness of the file's axes. The default is right; Unity and Unreal are left-handed.
        angles: The unit of the file's yaws. The default is degrees.
        columns: A table's own headings for the standard columns, such as label=Type,x=East.
        labels: The names of numeric classes: a file, a list such as 0=bed,1=table, or sunrgbd, scannet or s3dis.
    """
    return ingest.import_objects(
        file,
        store,
        set,
        units,
        up,
        handedness=handedness,
        angles=angles,
        columns=columns,
        labels=labels,
        scene_id=scene_id,
        replace=replace,
    )


def import_ply(
    file: Path,
    /,
    labels: Path,
    store: str,
    set: str = GROUND_TRUTH_OBJECT_SET,
    scene_id: str | None = None,
    id_field: str | None = None,
    units: Units | None = None,
    up: UpAxis | None = None,
    handedness: Handedness | None = None,
    replace: ReplaceFlag = False,
) -> ImportResult:
    """Import a PLY point cloud or mesh that has instance ids.

    Args:
        file: The PLY file, with instance ids on its vertices or faces.
        labels: A table with object_id and label, or the label JSON of 3RScan, Replica or ScanNet++.
        store: A directory or URI. It is created if it does not exist.
        set: The object set to add to.
        scene_id: The id to store the scene under. The default is the file's name.
        id_field: The PLY property with the instance ids, if its name is not a recognized one.
        units: The file's length unit. The default is meters.
        up: The file's up axis. The default is z.
        handedness: The handedness of the file's axes. The default is right; Unity and Unreal are left-handed.
    """
    return ingest.import_ply(
        file, labels, store, set, scene_id, id_field, units, up, handedness=handedness, replace=replace
    )


def import_sentences(
    file: Path, /, store: str, split: str = "train", scene_id: str | None = None, replace: ReplaceFlag = False
) -> ImportResult:
    """Import your descriptions of scenes that are in the store.

    Args:
        file: A table with text and target, and optionally scene_id, heading, position_x and position_y.
        store: The store that contains the scenes.
        split: The split to add to. Splits whose names start with "train" are used for training.
        scene_id: The scene of a table without a scene_id column, if the store has several scenes.
    """
    return ingest.import_sentences(file, store, split, scene_id=scene_id, replace=replace)


def import_labels(file: Path, /, store: str, set: str = "predicted", replace: ReplaceFlag = False) -> ImportResult:
    """Create an object set from the annotated boxes and a classifier's labels.

    Args:
        file: A table with scene_id, object_id, and label_1 to at most label_5.
        store: The store that contains the annotated boxes.
        set: The object set to add to.
    """
    return ingest.import_labels(file, store, set, replace=replace)


def import_scannet(directory: Path, /, store: str, replace: ReplaceFlag = False) -> ImportResult:
    """Import a ScanNet download.

    Args:
        directory: The directory that contains scans/, the split lists and the label map.
        store: A directory or URI. It is created if it does not exist.
    """
    return ingest.import_scannet(directory, store, replace=replace)


def import_chat_scene(directory: Path, /, store: str, replace: ReplaceFlag = False) -> ImportResult:
    """Import the annotations directory of Chat-Scene's dataset. Tensor files are loaded with weights_only=True.

    Args:
        directory: The directory that contains scannet_mask3d_val_attributes.pt and the other annotation files.
        store: A directory or URI. It is created if it does not exist.
    """
    return ingest.import_chat_scene(directory, store, replace=replace)


def import_mask3d(
    directory: Path,
    /,
    store: str,
    set: str = PROPOSALS,
    labels: Literal["scannet200", "nyu40"] = "scannet200",
    top: int = DEFAULT_PROPOSAL_COUNT,
    replace: ReplaceFlag = False,
) -> ImportResult:
    """Import Mask3D's exported masks, for scans that are in the store.

    Args:
        directory: The directory that contains <scene>.txt and pred_mask/, directly or in train/ and val/.
        store: The store that contains the scans.
        set: The object set to add to.
        labels: The label ids that the checkpoint predicts. A 20-class checkpoint predicts nyu40 ids.
        top: The number of highest-scoring proposals to keep per scene.
    """
    return ingest.import_mask3d(directory, store, set, nyu40=labels == "nyu40", top=top, replace=replace)


def import_detailed_scanrefer(
    file: Path,
    /,
    store: str,
    split: str = "train",
    objects: str = PROPOSALS,
    labelled_by: str = "gpt-4o",
    replace: ReplaceFlag = False,
) -> ImportResult:
    """Import DetailedScanRefer.

    Args:
        file: The path of DetailedScanrefer.json.
        store: The store that contains the proposals.
        split: The split of ScanRefer that the file annotates.
        objects: The object set that the file's ids refer to.
        labelled_by: The model that wrote the annotations.
    """
    return ingest.import_detailed_scanrefer(file, store, split, objects, labelled_by, replace=replace)


def import_phraserefer(file: Path, /, store: str, split: str = "train", replace: ReplaceFlag = False) -> ImportResult:
    """Import PhraseRefer's links, as id tags and landmarks of descriptions that are in the store.

    Args:
        file: The path of scanrefer++.json or nr3d++.json.
        store: The store that contains ScanRefer or Nr3D.
        split: The split of that dataset that the file annotates.
    """
    return ingest.import_phraserefer(file, store, split, replace=replace)


def _make_dataset_importer(name: str) -> Callable[..., ImportResult]:
    """Return the command function for the registered dataset `name`."""

    def import_dataset(
        file: Path,
        /,
        store: str,
        split: str,
        cameras: Path | None = None,
        skip_missing: bool = False,
        replace: ReplaceFlag = False,
    ) -> ImportResult:
        """Import a dataset about scenes whose annotated objects are in the store.

        Args:
            file: The dataset's official file. For SQA3D, the questions or situations, beside their annotations.
            store: The store that contains the scenes.
            split: The split to add to. Splits whose names start with "train" are used for training.
            cameras: For ScanRefer, the directory of <scene>.anns.json files.
            skip_missing: Skip and list the rows whose scene or object is not in the store.
        """
        return ingest.import_dataset(name, file, store, split, cameras, skip_missing, replace=replace)

    return import_dataset


def _run_rgbd_import(arguments: Sequence[str], program: str) -> ImportResult:
    from gevlm.perception.rgbd.run import RgbdConfig, import_rgbd  # lazy, to keep the other kinds' start-up fast

    return import_rgbd(parse_arguments(RgbdConfig, arguments, program))
