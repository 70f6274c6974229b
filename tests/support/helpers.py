"""Builders, assertions and process helpers shared by the tests."""

import contextlib
import csv
import pickle
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import httpx2
import numpy as np
import psutil
import pytest

from gevlm.data.coordinate_frame import FileFrame
from gevlm.geometry.boxes import rotate_about_z
from gevlm.geometry.meshes import make_box_mesh
from gevlm.io.ply import write_ply_elements
from tests.support.ray_head import kill_process_tree

REPOSITORY_ROOT = Path(__file__).parents[2]
OFFICE_CSV = REPOSITORY_ROOT / "examples/office.csv"
INPUT_DIRECTORY = REPOSITORY_ROOT / "tests/inputs"
GEVLM_COMMAND = [sys.executable, "-m", "gevlm"]
SPATIALLM_LAYOUT = """wall_0=Wall(0.0,0.0,0.0,4.0,0.0,0.0,2.8,0.0)
wall_1=Wall(4.0,0.0,0.0,4.0,3.0,0.0,2.8,0.0)
door_0=Door(wall_1,4.0,1.0,1.05,0.9,2.1)
window_0=Window(wall_0,2.0,0.0,1.5,1.5,1.2)
bbox_0=Bbox(tv_cabinet,1.0,1.5,2.5e-1,-1.2,1.8,0.4,0.5)
bbox_1=Bbox(floor-standing_lamp,3.5,2.5,0.8,0.0,0.3,0.3,1.6)
"""


def build_roomplan_capture():
    def build_item(name, category, center, size, degrees=0):
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        up, back = [0, 1, 0, 0], [sin, 0, cos, 0]
        y_and_z_axes = [*(-value for value in back), *up] if category == "floor" else [*up, *back]
        metadata = {"identifier": name, "category": {category: {}}, "confidence": {"high": {}}}
        return metadata | {"dimensions": size, "transform": [cos, 0, -sin, 0, *y_and_z_axes, *center, 1]}

    shelf = build_item("A-SHELF", "storage", [-1, -0.4, 0], [1, 1.8, 0.3], 120) | {
        "attributes": {"StorageType": "shelf"}
    }
    return {
        "objects": [
            build_item("A-TABLE", "table", [1, -0.9, -2], [1.6, 0.8, 0.9], 30),
            shelf,
            build_item("A-CHAIR", "chair", [1.4, -0.85, -1.3], [0.5, 0.9, 0.5], -150),
        ],
        "walls": [build_item("A-WALL", "wall", [0, 0, -3], [5, 2.6, 0], 30)],
        "doors": [build_item("A-DOOR", "door", [0, -0.3, -3], [0.9, 2, 0], 30)],
        "floors": [build_item("A-FLOOR", "floor", [0.5, -1.3, -1], [5, 4, 0], 30)],
    }


def write_ply(path, scene, field=("instance", "i4"), corners=None, text=False, frame=None):
    """Write 24 vertices per box. If `corners` is set, instance ids are stored on faces with that many vertices."""
    mesh, object_indices = make_box_mesh(scene.centers, scene.sizes, scene.yaws), np.arange(len(scene)).repeat(24)
    points, ids = (
        (frame or FileFrame()).convert_boxes_to_file(mesh.vertices, np.zeros(3))[0],
        np.array(scene.ids)[object_indices],
    )
    columns = [*((axis, "f4") for axis in "xyz"), *((color, "u1") for color in ("red", "green", "blue"))]
    values = [*points.T, *scene.colors[object_indices].T]
    if corners is None:
        elements = {"vertex": np.rec.fromarrays([*values, ids], dtype=[*columns, field])}
    else:
        faces = mesh.faces if corners == 3 else np.arange(len(points)).reshape(-1, 4)
        face_records = np.rec.fromarrays([faces, ids[faces[:, 0]]], dtype=[("vertex_indices", "i4", corners), field])
        elements = {"vertex": np.rec.fromarrays(values, dtype=columns), "face": face_records}
    write_ply_elements(path, elements, "ascii" if text else "binary_little_endian")
    return path


def read_office_rows():
    """Return the header and the rows of the office CSV as strings."""
    with OFFICE_CSV.open() as file:
        return list(csv.reader(file))


def write_table(path, rows, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def transform_scene(scene, angle=0.0, shift=(0, 0, 0)):
    return replace(scene, centers=rotate_about_z(scene.centers, angle) + shift, yaws=scene.yaws + angle)


def assert_same_scene(actual, expected):
    assert (actual.ids, actual.labels) == (expected.ids, expected.labels)
    for name in ("centers", "sizes", "yaws", "colors", "scores"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-9)


def get_probabilities(answer):
    return {candidate.id: candidate.probability for candidate in answer.objects}


def assert_same_answer(actual, expected):
    """Compare two answer dictionaries. Probabilities get a tolerance, since batching changes their rounding."""

    def split_answer(answer):
        candidates = [dict(item) for item in (*answer["objects"], *answer["landmarks"])]
        return [item.pop("probability") for item in candidates], (candidates, answer["matches"], answer["status"])

    (probabilities, other_fields), (expected_probabilities, expected_fields) = (
        split_answer(actual),
        split_answer(expected),
    )
    assert (probabilities, other_fields) == (pytest.approx(expected_probabilities, abs=2e-4), expected_fields)


def snapshot_directory(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def run_process(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert process.returncode == 0, process.stdout[-1000:] + process.stderr[-3000:]
    return process


def read_losses(run_directory):
    with (run_directory / "history.csv").open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


def wait_until(condition, timeout=180, poll_interval=0.2):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(poll_interval)


@contextlib.contextmanager
def start_server(*arguments, command=GEVLM_COMMAND, **options):
    """Yield the server's URL. Assert that it listens only on loopback, exits 0 on SIGTERM and leaves no process."""
    with tempfile.NamedTemporaryFile("w") as file:
        log, full_command = Path(file.name), list(map(str, [*command, *arguments]))
        process = subprocess.Popen(full_command, stdout=subprocess.PIPE, stderr=file, text=True, **options)
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), log.read_text()
            yield url
            children = psutil.Process(process.pid).children(recursive=True)
            sockets = [socket for child in children if _is_running(child) for socket in child.net_connections()]
            assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets if socket.status == "LISTEN"} == {
                "127.0.0.1"
            }
            process.terminate()
            assert (process.wait(90), "Traceback" in log.read_text()) == (0, False), log.read_text()
            wait_until(lambda: not any(map(_is_running, children)), 20)
        finally:
            kill_process_tree(process)


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def get_from_dashboard(cluster, path):
    submit, environment = cluster
    headers = {"Authorization": f"Bearer {environment['RAY_AUTH_TOKEN']}"}
    return httpx2.get(f"{submit[-1]}{path}", headers=headers, timeout=30).raise_for_status()


def run_ranks(directory, rank_count, runs, device="cpu"):
    """Execute `runs` in `rank_count` trainer processes, without Ray."""
    plan_path = directory / uuid.uuid4().hex
    plan_path.write_bytes(pickle.dumps(runs))
    command = [sys.executable, REPOSITORY_ROOT / "tests/train/ranks.py", plan_path]
    processes = [subprocess.Popen([*command, str(rank), str(rank_count), device]) for rank in range(rank_count)]
    try:
        assert [process.wait(600) for process in processes] == [0] * rank_count
    finally:
        for process in processes:
            process.kill()
