"""Which scenes may be used for training, for tuning and for final evaluation.

A scene is *held out* if ScanNet's official lists put it in val or test, or if it is not listed and a dataset's
non-training split refers to it. The *tuning scenes* are a fixed quarter of ScanNet: checkpoints and hyperparameters are
selected on the held-out scenes among them, so that the other held-out scenes give unbiased results.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool

type OfficialSplits = Mapping[str, str]  # scene id -> "train", "val" or "test", from ScanNet's lists

_SCANNET_SCENE_ID = re.compile(r"scene(?P<room_number>\d{4})_\d\d")
_TUNING_ROOM_INTERVAL = 4


def is_training_split(name: str) -> bool:
    """Return whether `name`, a split ("train-phrases") or a dataset with its split ("nr3d/train"), is for training."""
    return name.rpartition("/")[2].startswith("train")


def is_validation_split(name: str) -> bool:
    """Return whether `name`, a split or a dataset with its split, is for validation during training."""
    return name.rpartition("/")[2].startswith("val")


def is_scannet_scene(scene_id: str) -> bool:
    return _SCANNET_SCENE_ID.fullmatch(scene_id) is not None


def is_tuning_scene(scene_id: str) -> bool:
    """Return whether `scene_id` is a ScanNet scan whose room number is divisible by 4."""
    match = _SCANNET_SCENE_ID.fullmatch(scene_id)
    return match is not None and int(match["room_number"]) % _TUNING_ROOM_INTERVAL == 0


def may_validate_on_scene(scene_id: str) -> bool:
    """Return whether checkpoint selection may use a validation scene. In ScanNet, only tuning scenes qualify."""
    return is_tuning_scene(scene_id) or not is_scannet_scene(scene_id)


def compute_tuning_subsets(scene_ids: Sequence[str]) -> dict[str, Bool[np.ndarray, " examples"]]:
    """Return the masks of the two subsets that evaluation reports, or none unless all `scene_ids` are ScanNet's."""
    if not all(map(is_scannet_scene, scene_ids)):
        return {}
    is_tuning = np.array(list(map(is_tuning_scene, scene_ids)), bool)
    return {"tuning scenes": is_tuning, "other scenes": ~is_tuning}


def find_held_out_scenes(
    datasets: Iterable[str], get_scene_ids: Callable[[str], Iterable[str]], official_splits: OfficialSplits
) -> dict[str, str]:
    """Map each held-out scene id to the dataset or official split that holds it out.

    Args:
        datasets: Dataset names with their splits, such as "nr3d/test".
        get_scene_ids: Returns the scene ids that a dataset refers to. It is called for non-training splits only.
        official_splits: These take precedence over the datasets' splits.
    """
    held_out_scenes = {
        scene_id: dataset
        for dataset in datasets
        if not is_training_split(dataset)
        for scene_id in get_scene_ids(dataset)
    }
    for scene_id, split in official_splits.items():
        if split == "train":
            held_out_scenes.pop(scene_id, None)
        else:
            held_out_scenes[scene_id] = f"ScanNet's {split} split"
    return held_out_scenes


def may_train_without_text(scene_id: str, held_out_scenes: Container[str], official_splits: OfficialSplits) -> bool:
    """Return whether a scene with no training text may be trained on. A ScanNet scene must be listed as train."""
    if scene_id in held_out_scenes:
        return False
    return not is_scannet_scene(scene_id) or official_splits.get(scene_id) == "train"


def find_scenes_outside_split(scene_ids: Iterable[str], split: str, official_splits: OfficialSplits) -> set[str]:
    """Return the scenes to drop when a file that refers to `scene_ids` is imported as `split`.

    Nothing is dropped unless the file has both training and held-out scenes, as the Nr3D and Sr3D files do.
    """
    listed_ids = official_splits.keys() & scene_ids
    training_ids = {scene_id for scene_id in listed_ids if official_splits[scene_id] == "train"}
    held_out_ids = listed_ids - training_ids
    if not (training_ids and held_out_ids):
        return set()
    return held_out_ids if is_training_split(split) else training_ids


def find_unlisted_scannet_scenes(scene_ids: Iterable[str], official_splits: OfficialSplits) -> set[str]:
    """Return the ScanNet scenes among `scene_ids` whose official split is unknown."""
    return {scene_id for scene_id in scene_ids if is_scannet_scene(scene_id) and scene_id not in official_splits}
