"""Files with undeclared units or up axes are rejected, and files in meters with z up are accepted."""

import random
from dataclasses import replace

import pytest

from gevlm import InputError, Scene
from gevlm.data.coordinate_frame import FileFrame
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.scene_files import parse_scene_records, read_scene_file
from gevlm.synthetic.rooms import generate_clean_room, generate_room
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label

ROOMS = [generate_room(random.Random(seed)) for seed in range(12)]
DEFAULT_FRAME, FEET_FRAME, Y_UP_FRAME = FileFrame(), FileFrame(units="ft"), FileFrame(up="y")


def build_row(label, *values):
    return {"label": label} | dict(zip(("x", "y", "z", "size_x", "size_y", "size_z"), values, strict=True))


def parse_multi_scene_table(scenes, **conventions):
    rows = [row | {"scene_id": index} for index, scene in enumerate(scenes) for row in convert_scene_to_rows(scene)]
    return parse_scene_records(rows, **conventions)


def remove_objects(scene, labels):
    indices = [index for index, label in enumerate(scene.labels) if normalize_label(label) not in labels]
    return scene.select_objects(indices)


def is_accepted(scene, file_frame):
    """Return whether `scene`, written in `file_frame`, can be read with no options."""
    try:
        Scene.from_rows(convert_scene_to_rows(replace(scene, file_frame=file_frame)))
    except InputError:
        return False
    return True


@pytest.mark.parametrize("has_known_labels", [True, False])
@pytest.mark.parametrize("removed_labels", [set(), {"floor"}, STRUCTURAL_LABELS], ids=["all", "no floor", "furniture"])
def test_generated_rooms_are_accepted_only_in_meters_with_z_up(removed_labels, has_known_labels):
    for room in ROOMS:
        scene = remove_objects(room, removed_labels)
        if not has_known_labels:
            scene = replace(scene, labels=("unknown",) * len(scene))
        assert [is_accepted(scene, frame) for frame in (DEFAULT_FRAME, FEET_FRAME, Y_UP_FRAME)] == [True, False, False]


def test_error_rate_on_real_validation_rooms_is_at_most_one_percent(real_data_directory):
    scenes = read_scene_file(real_data_directory / "objects/annotated.parquet", units="m", up="z")
    scene_ids = sorted((real_data_directory / "scannet/scannetv2_val.txt").read_text().split())[:300]
    rooms = list(map(scenes.get_scene, scene_ids))
    assert sum(not is_accepted(room, DEFAULT_FRAME) for room in rooms) <= 3
    assert sum(is_accepted(room, FEET_FRAME) for room in rooms) <= 3
    assert sum(is_accepted(remove_objects(room, {"floor"}), Y_UP_FRAME) for room in rooms) <= 3


@pytest.mark.parametrize(("file_frame", "hint"), [(FEET_FRAME, "look like ft"), (Y_UP_FRAME, "up='y'")])
def test_error_names_whole_file_or_outlier_scene(file_frame, hint):
    converted_rooms = [replace(room, file_frame=file_frame) for room in ROOMS[:3]]
    with pytest.raises(InputError, match=f"^objects: .*{hint}"):
        parse_multi_scene_table(converted_rooms)
    with pytest.raises(InputError, match=f"^objects, scene 2: .*{hint}"):
        parse_multi_scene_table([*ROOMS[:2], converted_rooms[2]]).get_scenes()


def test_borderline_scene_is_accepted_among_plausible_scenes():
    hall = replace(ROOMS[0], centers=2.1 * ROOMS[0].centers, sizes=2.1 * ROOMS[0].sizes)
    with pytest.raises(InputError, match="wrong scale"):
        Scene.from_rows(convert_scene_to_rows(hall), up="z")
    assert len(parse_multi_scene_table([hall, *ROOMS], up="z").get_scenes()) == 13


def test_warehouse_and_multi_story_building_are_accepted_without_options():
    centers = [(1.4 * bay, 4 * aisle, 0.5 + 1.6 * tier) for bay in range(8) for aisle in range(3) for tier in range(4)]
    warehouse = [build_row("pallet", *center, 1.2, 0.8, 1) for center in centers]
    warehouse += [build_row("rack", 5, 4 * aisle, 3.2, 11.5, 1.1, 6.4) for aisle in range(3)]
    building = [
        row | {"object_id": None, "z": row["z"] + 3 * story}
        for story in range(3)
        for row in convert_scene_to_rows(generate_clean_room(random.Random(story)))
    ]
    assert [len(Scene.from_rows(rows)) for rows in (warehouse, building)] == [len(warehouse), len(building)]


def test_millimeter_scale_objects_are_accepted_and_unknown_labels_give_no_unit_suggestion():
    def build_screw_rows(scale):
        return [build_row("screw", *(scale * value for value in (20 * index, 0, 2, 8, 3, 3))) for index in range(6)]

    assert Scene.from_rows(build_screw_rows(0.001)).sizes.max() == pytest.approx(0.008)
    assert Scene.from_rows(build_screw_rows(1), units="mm").sizes.max() == pytest.approx(0.008)
    with pytest.raises(InputError, match=r"read as m, a typical object is 8 m long.*set units") as error_info:
        Scene.from_rows(build_screw_rows(1))
    assert "look like" not in str(error_info.value)
