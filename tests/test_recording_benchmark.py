"""The scorer and the data of `python -m benchmarks recordings`."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.recorded_scenes import (
    LabelledDescription,
    Target,
    back_project_pixel,
    compare_size,
    is_correct_box,
    load_descriptions,
    read_label_rows,
    score_descriptions,
)
from gevlm import InputError
from gevlm.data.coordinate_frame import FileFrame
from gevlm.geometry.boxes import rotate_about_z
from gevlm.readers.recordings.layouts import open_rgbd_recording
from tests.support.recordings import RED_PER_OBJECT, ROOM, render_frame, write_seven_scenes

SCENE = replace(ROOM, file_frame=FileFrame(up="y", up_vector=(0, 0.8, 0.6)))


def make_table_target(local_offset, length=1.6):
    point = ROOM.centers[0] + rotate_about_z(np.array(local_offset), ROOM.yaws[0])
    return Target(point=point @ SCENE.file_frame.rotation, length=length)


@pytest.mark.parametrize(
    ("local_offset", "length", "is_correct"),
    [([0.79, 0.39, 0.385], 0.8, True), ([0, 0.45, 0], 1.6, False), ([0, 0, 0.42], 1.6, False), ([0, 0, 0], 0.7, False)],
)
def test_box_must_contain_the_point_and_be_at_most_twice_as_long(local_offset, length, is_correct):
    assert is_correct_box(SCENE, 0, make_table_target(local_offset, length)) == is_correct


def test_metrics_count_each_outcome():
    table = make_table_target([0, 0, 0])
    cases = {
        "correct": (table, "found", [1]),
        "wrong object": (table, "found", [2]),
        "two objects": (table, "found", [1, 2]),
        "ambiguous": (table, "ambiguous", [1]),
        "rejected": (table, None, []),
        "absent": (None, "none", []),
        "absent but found": (None, "found", [1]),
    }

    def ground(text):
        if text == "rejected":
            raise InputError("needs a position")
        return SimpleNamespace(status=cases[text][1], matches=cases[text][2])

    descriptions = [LabelledDescription(text=text, target=case[0]) for text, case in cases.items()]
    metrics = score_descriptions(SCENE, descriptions, ground)
    assert metrics["found_correctly"] == {"count": 1, "total": 5, "percent": 20}
    assert metrics["wrong_among_found"] == {"count": 3, "total": 4, "percent": 75}
    assert metrics["none_among_absent"] == {"count": 1, "total": 2, "percent": 50}
    assert score_descriptions(SCENE, descriptions[3:5], ground)["wrong_among_found"]["percent"] is None


def test_pixel_is_back_projected_onto_its_object(tmp_path):
    frames = open_rgbd_recording(write_seven_scenes(tmp_path / "room"))
    row, column = np.argwhere(render_frame(2).color[..., 0] == RED_PER_OBJECT).mean(0).round().tolist()
    assert is_correct_box(ROOM, 0, Target(point=back_project_pixel(frames, 20, [column, row]), length=1.6))
    with pytest.raises(InputError, match="no depth at pixel"):
        back_project_pixel(frames, 20, [0, 0])


@pytest.mark.parametrize("name", ["kitchen", "hololens"])
def test_label_file_has_30_present_and_10_absent_descriptions(name):
    kind_by_text = {row["text"]: row["kind"] for row in read_label_rows(name) if "text" in row}
    assert Counter(kind_by_text.values()) == {"present": 30, "absent": 10}


@pytest.mark.parametrize(("name", "directory"), [("kitchen", "7scenes-kitchen"), ("hololens", "hololens/000")])
def test_every_labelled_pixel_has_depth(real_data_directory, name, directory):
    assert len(load_descriptions(name, open_rgbd_recording(real_data_directory / directory))) == 40


@pytest.mark.parametrize(
    ("label", "measured_size", "is_close"),
    [("table", [1.5, None, 0.7], True), ("table", [1.2, None, 0.7], False), ("chair", [1.6, 0.8, 0.75], False)],
)
def test_each_measured_side_must_be_close_to_that_of_the_labelled_box(label, measured_size, is_close):
    assert compare_size(SCENE, label, make_table_target([0, 0, 0]).point, measured_size)["is_close"] == is_close
