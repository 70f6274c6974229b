"""RGB-D frames of a generated room. The store keeps only the camera stations, and frames are rendered on demand."""

import math
import random

import numpy as np
from jaxtyping import Float
from PIL import Image

from gevlm.data.frames import FrameSequence
from gevlm.data.scene import Scene
from gevlm.geometry.boxes import compute_aligned_sizes
from gevlm.geometry.cameras import make_camera_pose, make_pitched_rotation
from gevlm.geometry.meshes import make_box_mesh, rasterize_mesh
from gevlm.geometry.projection import Camera

CAMERA_STATION_COUNT = 6
FRAMES_PER_STATION = 8  # at equally spaced headings
_DOWNWARD_PITCH = math.radians(18)
_FACE_BRIGHTNESS = np.repeat([1.05, 0.9, 0.75, 0.6, 0.82, 0.68], 2)  # for each of the 12 triangles of a box
_BACKGROUND_COLOR = (235, 235, 235)


def sample_camera_stations(scene: Scene, rng: random.Random) -> Float[np.ndarray, "stations 4"]:
    """Sample `(x, y, z, initial_heading)` at eye height, preferring positions at least 0.6 m from every box."""
    half_sizes = compute_aligned_sizes(scene.sizes, scene.yaws) / 2
    lower, upper = (scene.centers - half_sizes).min(0), (scene.centers + half_sizes).max(0)
    numpy_rng = np.random.default_rng(rng.getrandbits(64))
    shape = (8 * CAMERA_STATION_COUNT, 4)
    candidates = numpy_rng.uniform([*lower[:2], 1.4, -math.pi], [*upper[:2], 1.7, math.pi], shape)
    clearances = (np.abs(candidates[:, None, :3] - scene.centers) - half_sizes).max(-1).min(-1)
    return candidates[np.argsort(-clearances.clip(max=0.6), kind="stable")[:CAMERA_STATION_COUNT]].round(3)


class RenderedFrames(FrameSequence):
    """Flat-shaded views of the boxes of `scene`, from the `stations` that `sample_camera_stations` returns."""

    color_camera = Camera(fx=440, fy=440, cx=319.5, cy=239.5, width=640, height=480)
    depth_camera = Camera(fx=105, fy=105, cx=80.5, cy=58.5, width=160, height=120)

    def __init__(self, scene: Scene, stations: Float[np.ndarray, "stations 4"]) -> None:
        self.source, self.frame_numbers = scene.name, range(len(stations) * FRAMES_PER_STATION)
        heading_offsets = np.arange(FRAMES_PER_STATION) * 2 * math.pi / FRAMES_PER_STATION
        self._cameras_from_world = [
            make_camera_pose(station[:3], make_pitched_rotation(station[3] + heading_offset, _DOWNWARD_PITCH))
            for station in stations
            for heading_offset in heading_offsets
        ]
        self.poses = np.linalg.inv([np.vstack([pose, [0, 0, 0, 1]]) for pose in self._cameras_from_world])
        self._mesh = make_box_mesh(scene.centers, scene.sizes, scene.yaws)
        face_colors = (np.nan_to_num(scene.colors, nan=128)[:, None] * _FACE_BRIGHTNESS[:, None]).reshape(-1, 3)
        # The background's face index, -1, selects the last row.
        self._palette = np.vstack([face_colors, _BACKGROUND_COLOR]).clip(0, 255).astype(np.uint8)

    def _load_color(self, index: int) -> Image.Image:
        result = rasterize_mesh(self._mesh, self._cameras_from_world[index], self.color_camera)
        return Image.fromarray(self._palette[result.face_indices])

    def _load_depth(self, index: int) -> Float[np.ndarray, "height width"]:
        return rasterize_mesh(self._mesh, self._cameras_from_world[index], self.depth_camera).depth
