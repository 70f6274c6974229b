"""Synthetic scans of ScanNet's size: a mesh of 81,000 vertices, a long `.sens` file, and descriptions with cameras."""

import io
import math
import os
import random
import zlib
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image

from gevlm.captures.object_points import sample_box_points
from gevlm.captures.scannet_export import write_scan
from gevlm.data.example import Example
from gevlm.data.pose import UNKNOWN_POSE, Pose
from gevlm.data.scene import Scene
from gevlm.geometry.boxes import rotate_about_z
from gevlm.geometry.cameras import make_camera_pose, make_pitched_rotation
from gevlm.geometry.projection import Camera
from gevlm.readers.scannet.mesh import read_mesh
from gevlm.readers.scannet.metadata import read_scans
from gevlm.readers.scannet.sens import write_sens
from gevlm.synthetic.descriptions import generate_grounding_examples
from gevlm.synthetic.rendering import RenderedFrames, sample_camera_stations
from gevlm.synthetic.rooms import generate_room

POINT_COUNT, DESCRIPTIONS_PER_SCENE = 81_000, 60
_MIN_OBJECT_COUNT = 30
_KEYFRAME_COUNT = 32


class _ScanNetSizedFrames(RenderedFrames):
    color_camera = Camera(1170, 1170, 647.5, 483.5, 1296, 968)
    depth_camera = Camera(572, 572, 319.5, 239.5, 640, 480)


@dataclass(frozen=True, kw_only=True)
class RetrievalProblem:
    points: Float[np.ndarray, "points 3"]
    poses: Float[np.ndarray, "poses 3 4"]
    query_poses: list[Float[np.ndarray, "3 4"]]


def write_scans(directory: Path, scene_count: int, frame_count: int) -> list[Example]:
    """Write the scans and return their examples. To save time, frames repeat the keyframes with jittered poses."""
    examples = []
    for scene_index in range(scene_count):
        rng = random.Random(scene_index)
        while len(scene := generate_room(rng)) < _MIN_OBJECT_COUNT:
            pass
        scene = replace(scene, name=f"scene{scene_index:04d}_00")
        scan = write_scan(directory, scene, None, subdivisions=math.ceil(math.sqrt(POINT_COUNT / 6 / len(scene))) - 1)
        frames, noise_rng = (
            _ScanNetSizedFrames(scene, sample_camera_stations(scene, rng)),
            np.random.default_rng(scene_index),
        )
        poses = np.resize(frames.poses[:_KEYFRAME_COUNT], (frame_count, 4, 4))
        poses[:, :3, 3] += noise_rng.normal(0, 0.015, (frame_count, 3))
        keyframes = [_encode_noisy_frame(frames, frame_index, noise_rng) for frame_index in range(_KEYFRAME_COUNT)]
        cameras = (frames.color_camera, frames.depth_camera)
        write_sens(scan.get_file_path(".sens"), cameras, poses, islice(cycle(keyframes), frame_count))
        examples += [
            _attach_random_camera(example, scene, rng)
            for example in generate_grounding_examples(scene, DESCRIPTIONS_PER_SCENE, rng)
        ]
    return examples


def create_retrieval_problem(pose_count: int) -> RetrievalProblem:
    """Return a smooth trajectory and random queries. The points are scene0000_00's if GEVLM_TEST_DATA is set."""
    rng = random.Random(0)
    if data_directory := os.environ.get("GEVLM_TEST_DATA"):
        points = read_mesh(*read_scans(Path(data_directory, "scannet/scans/scene0000_00")))[0].vertices
    else:
        points = sample_box_points(generate_room(rng), 40).points
    points = points[np.random.default_rng(0).permutation(len(points))[:POINT_COUNT]]
    center, amplitude = (points.max(0) + points.min(0))[:2] / 2, 0.35 * np.ptp(points, axis=0)[:2]

    def make_pose(
        offset: Float[np.ndarray, " 2"], height: float, heading: float, downward_pitch: float
    ) -> Float[np.ndarray, "3 4"]:
        position = np.array([*center + amplitude * offset, height])
        return make_camera_pose(position, make_pitched_rotation(heading, downward_pitch))

    trajectory = [
        make_pose(
            np.sin([2 * phase, 3 * phase]), 1.5, 9 * phase + math.sin(23 * phase), 0.45 + 0.3 * math.sin(31 * phase)
        )
        for phase in np.linspace(0, 2 * math.pi, pose_count)
    ]
    query_poses = [
        make_pose(offset, rng.uniform(1, 3), rng.uniform(0, 2 * math.pi), rng.uniform(0, 1))
        for offset in np.random.default_rng(1).uniform(-1.2, 1.2, (DESCRIPTIONS_PER_SCENE, 2))
    ]
    return RetrievalProblem(points=points, poses=np.array(trajectory), query_poses=query_poses)


def _encode_noisy_frame(frames: RenderedFrames, frame_index: int, rng: np.random.Generator) -> tuple[bytes, bytes]:
    """Return the color and depth blocks for `write_sens`. Noise-free images would decode unrealistically fast."""
    color, depth, buffer = np.asarray(frames.read_color(frame_index)), frames.read_depth(frame_index), io.BytesIO()
    assert depth is not None
    color_noise = rng.integers(0, 12, (*color.shape[:2], 1), dtype=np.uint8)
    Image.fromarray(np.minimum(color, 240) + color_noise).save(buffer, "JPEG", quality=80)
    depth_millimeters = (1000 * depth + (depth > 0) * rng.integers(0, 3, depth.shape)).astype("<u2")
    return buffer.getvalue(), zlib.compress(depth_millimeters.tobytes(), 1)


def _attach_random_camera(example: Example, scene: Scene, rng: random.Random) -> Example:
    """Return `example` with a camera that looks at its target from 1.5 to 3 m away."""
    heading, downward_pitch = example.known_pose.heading or 0, rng.uniform(0.1, 0.7)
    direction = rotate_about_z(np.array([-math.cos(downward_pitch), 0, math.sin(downward_pitch)]), heading)
    position = scene.centers[scene.index_by_id[example.target]] + rng.uniform(1.5, 3) * direction
    camera_pose = Pose(rotation=make_pitched_rotation(heading, downward_pitch), position=position)
    return replace(example, camera_pose=camera_pose, speaker_pose=UNKNOWN_POSE)
