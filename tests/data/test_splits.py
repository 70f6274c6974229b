import pytest

from gevlm.data import splits

TRAIN_SCAN, VAL_SCAN, UNLISTED_SCAN = "scene0001_00", "scene0004_01", "scene0007_00"
OFFICIAL_SPLITS = {TRAIN_SCAN: "train", VAL_SCAN: "val"}


@pytest.mark.parametrize(
    ("name", "is_training", "is_validation"),
    [
        ("train-phrases", True, False),
        ("nr3d/train", True, False),
        ("trains/val-2", False, True),
        ("a/test", False, False),
    ],
)
def test_split_prefix_determines_its_use(name, is_training, is_validation):
    assert (splits.is_training_split(name), splits.is_validation_split(name)) == (is_training, is_validation)


def test_tuning_scenes_are_scannet_rooms_divisible_by_four():
    scene_ids = ["scene0004_01", "scene0005_00", "office"]
    assert list(map(splits.is_tuning_scene, scene_ids)) == [True, False, False]
    assert list(map(splits.may_validate_on_scene, scene_ids)) == [True, False, True]
    subsets = splits.compute_tuning_subsets(scene_ids[:2])
    assert (subsets["tuning scenes"].tolist(), subsets["other scenes"].tolist()) == ([True, False], [False, True])
    assert splits.compute_tuning_subsets(scene_ids) == {}


def test_official_split_overrides_dataset_split():
    scene_ids_by_dataset = {"a/train": ["kitchen", VAL_SCAN], "a/test": ["office", TRAIN_SCAN]}
    held_out_scenes = splits.find_held_out_scenes(scene_ids_by_dataset, scene_ids_by_dataset.get, OFFICIAL_SPLITS)
    assert held_out_scenes == {"office": "a/test", VAL_SCAN: "ScanNet's val split"}


def test_training_without_text_excludes_held_out_and_unlisted_scannet_scenes():
    scene_ids = ["kitchen", "office", TRAIN_SCAN, VAL_SCAN, UNLISTED_SCAN]
    allowed_ids = [name for name in scene_ids if splits.may_train_without_text(name, {"office"}, OFFICIAL_SPLITS)]
    assert allowed_ids == ["kitchen", TRAIN_SCAN]
    assert splits.find_unlisted_scannet_scenes(scene_ids, OFFICIAL_SPLITS) == {UNLISTED_SCAN}


def test_only_file_with_mixed_splits_is_filtered():
    mixed_ids = [TRAIN_SCAN, VAL_SCAN, "office"]
    assert splits.find_scenes_outside_split(mixed_ids, "train", OFFICIAL_SPLITS) == {VAL_SCAN}
    assert splits.find_scenes_outside_split(mixed_ids, "test", OFFICIAL_SPLITS) == {TRAIN_SCAN}
    assert splits.find_scenes_outside_split([TRAIN_SCAN, "office"], "test", OFFICIAL_SPLITS) == set()
