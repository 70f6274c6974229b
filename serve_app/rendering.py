"""Serialize a scene to JSON, as a table or for the viewer. These functions run in the codec worker."""

import base64

import numpy as np

from gevlm.data.coordinate_frame import format_up_vector
from gevlm.data.scene import Scene
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.store import Store
from serve_app.schemas import Box, SceneView, StoredScene, TableConventions
from serve_app.serialized_scene import SerializedScene

MAX_VIEW_POINTS = 40_000
_DEFAULT_POINT_COLOR = 160  # gray, in each channel


def render_table(serialized_scene: SerializedScene) -> bytes:
    scene = serialized_scene.deserialize()
    frame = scene.file_frame
    options = TableConventions(
        units=frame.units,
        up=frame.up,
        handedness=frame.handedness,
        angles="degrees",
        up_vector=format_up_vector(frame.up_vector),
    )
    table = StoredScene(scene_id=scene.name, objects=convert_scene_to_rows(scene), **options.get_table_conventions())
    return table.model_dump_json().encode()


def render_view(serialized_scene: SerializedScene, is_uploaded: bool, store_location: str | None) -> bytes:
    store = Store(store_location) if store_location and not is_uploaded else None
    return _build_view(serialized_scene.deserialize(), is_uploaded, store).model_dump_json().encode()


def _build_view(scene: Scene, is_uploaded: bool, store: Store | None) -> SceneView:
    """Include a sample of points if `store` has a scan or point cloud of `scene`."""
    floor_height = (scene.centers - scene.sizes / 2)[:, 2].min()
    origin = np.append(np.median(scene.centers[:, :2], axis=0), floor_height)
    boxes = [
        Box(
            id=scene.ids[index],
            label=scene.labels[index],
            room=scene.get_room(index),
            center=(scene.centers[index] - origin).tolist(),
            size=scene.sizes[index].tolist(),
            yaw=scene.yaws[index],
            color=None if np.isnan(scene.colors[index]).any() else scene.colors[index].tolist(),
            crop=base64.b64encode(scene.appearances.crops[index]).decode() if scene.appearances else None,
        )
        for index in range(len(scene))
    ]
    points_in_file, _ = scene.file_frame.convert_boxes_to_file(np.vstack([origin, np.eye(3)]), np.zeros(3))
    origin_in_file, *axes_in_file = points_in_file.tolist()
    view = SceneView(
        uploaded=is_uploaded,
        boxes=boxes,
        points=[],
        point_colors=[],
        origin_in_file=origin_in_file,
        axes_in_file=tuple(axes_in_file),
        units=scene.file_frame.units,
        handedness=scene.file_frame.handedness,
    )
    capture = store.read_captures({scene.name: scene})[scene.name] if store else None
    if capture is None or not capture.has_points:
        return view
    point_cloud = capture.load_object_points()
    indices = np.random.default_rng(0).permutation(len(point_cloud.points))[:MAX_VIEW_POINTS]
    view.points = (point_cloud.points[indices] - origin).round(3).ravel().tolist()
    colors = np.nan_to_num(point_cloud.colors[indices], nan=_DEFAULT_POINT_COLOR)
    view.point_colors = colors.astype(int).ravel().tolist()
    return view
