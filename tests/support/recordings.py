"""A small rendered room, and writers for it in each RGB-D layout."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from scipy.spatial.transform import Rotation

from gevlm import Scene
from gevlm.geometry.cameras import make_camera_pose, make_pitched_rotation
from gevlm.geometry.meshes import make_box_mesh, rasterize_mesh
from gevlm.geometry.projection import Camera
from tests.support.helpers import INPUT_DIRECTORY

ROOM = Scene.read(INPUT_DIRECTORY / "room-expected.csv")
CAMERA = Camera(fx=70, fy=72, cx=48.5, cy=35, width=96, height=72)
FRAME_COUNT = 8
RED_PER_OBJECT = 50  # a pixel's red value is this times its object's 1-based index
_FACES_PER_BOX = 12
_START_TIME = 1305031102.0


class RenderedFrame(NamedTuple):
    color: Int[np.ndarray, "height width 3"]
    depth: Float[np.ndarray, "height width"]
    pose: Float[np.ndarray, "4 4"]  # camera to world, with OpenCV axes


@cache
def render_frame(index: int, camera: Camera = CAMERA, roll_degrees: float = 0) -> RenderedFrame:
    """Render `ROOM` on a floor, from a circle around it."""
    mesh = make_box_mesh(
        np.vstack([[2.5, 2, -0.05], ROOM.centers]), np.vstack([[9, 9, 0.1], ROOM.sizes]), np.append(0, ROOM.yaws)
    )
    heading = 2 * np.pi * index / FRAME_COUNT
    roll = Rotation.from_euler("z", roll_degrees, degrees=True).as_matrix()
    position = np.array([2.5 - 3.6 * np.cos(heading), 2.2 - 3.6 * np.sin(heading), 2])
    camera_from_world = make_camera_pose(position, roll @ make_pitched_rotation(heading, 0.5))
    result = rasterize_mesh(mesh, camera_from_world, camera)
    color = (result.face_indices // _FACES_PER_BOX).clip(min=0)[..., None] * [RED_PER_OBJECT, 0, 0]
    pose = np.linalg.inv(np.vstack([camera_from_world, [0, 0, 0, 1]]))
    return RenderedFrame(color=color.astype("u1"), depth=result.depth, pose=pose)


def write_seven_scenes(
    directory: Path, world_rotation: Float[np.ndarray, "3 3"] | None = None, roll_degrees: float = 0
) -> Path:
    directory.mkdir()
    np.savetxt(directory / "camera-intrinsics.txt", CAMERA.matrix, "%g")
    for index in range(FRAME_COUNT):
        color, depth, pose = render_frame(index, CAMERA, roll_degrees)
        stem = directory / f"frame-{10 * index:06}"
        Image.fromarray(color).save(f"{stem}.color.png")
        _save_depth(Path(f"{stem}.depth.png"), np.where(depth > 0, 1000 * depth, 65535))
        np.savetxt(f"{stem}.pose.txt", pose if world_rotation is None else [*world_rotation @ pose[:3], pose[3]])
    return directory


def write_tum(directory: Path) -> Path:
    """Write depth maps 15 ms after their color images, and a wrong pose 19 ms before each."""
    for name in ("rgb", "depth"):
        (directory / name).mkdir(parents=True)
    np.savetxt(directory / "camera-intrinsics.txt", CAMERA.matrix, "%g")
    lines = {name: ["# timestamp value"] for name in ("rgb", "depth", "groundtruth")}
    for index in range(FRAME_COUNT):
        (color, depth, pose), time = render_frame(index), _START_TIME + index
        Image.fromarray(color).save(directory / f"rgb/{index}.png")
        _save_depth(directory / f"depth/{index}.png", 5000 * depth)
        pose_values = " ".join(
            f"{value:.6f}" for value in [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]
        )
        lines["rgb"].append(f"{time:.6f} rgb/{index}.png")
        lines["depth"].append(f"{time + 0.015:.6f} depth/{index}.png")
        lines["groundtruth"] += [f"{time - 0.004:.4f} 0 0 0 0 0 0 1", f"{time + 0.016:.4f} {pose_values}"]
    for name, file_lines in lines.items():
        (directory / f"{name}.txt").write_text("\n".join(file_lines) + "\n")
    return directory


def write_nerfstudio(directory: Path) -> Path:
    """Write frames with two focal lengths, and color images at twice the resolution of the depth maps."""
    for name in ("images", "depth"):
        (directory / name).mkdir(parents=True)
    frames = []
    for index in range(FRAME_COUNT):
        camera = Camera(fx=90, fy=90, cx=47, cy=36, width=96, height=72) if index % 2 else CAMERA
        color, depth, pose = render_frame(index, camera)
        Image.fromarray(color.repeat(2, 0).repeat(2, 1)).save(directory / f"images/{index}.png")
        _save_depth(directory / f"depth/{index}.png", 1000 * depth)
        frames.append(
            {"file_path": f"./images/{index}.png", "depth_file_path": f"depth/{index}.png"}
            | {"fl_x": 2 * camera.fx, "fl_y": 2 * camera.fy, "cx": 2 * camera.cx + 1, "cy": 2 * camera.cy + 1}
            | {"transform_matrix": (pose * [1, -1, -1, 1]).round(6).tolist()}
        )
    document = {"camera_model": "OPENCV", "w": 192, "h": 144, "k1": 0.0, "frames": frames}
    (directory / "transforms.json").write_text(json.dumps(document))
    return directory


def _save_depth(path: Path, values: Float[np.ndarray, "height width"]) -> None:
    Image.fromarray(values.round().astype("u2")).save(path)
