"""Object ids that stay the same when a recording is imported again."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from gevlm.data.scene import Scene
from gevlm.geometry.boxes import compute_aligned_sizes, compute_iou, rotate_about_z

_MIN_IOU = 0.1  # low, since new frames can show much more of an object
_BOX_PADDING = 0.05  # in meters, so that flat objects overlap
_SAME_LABEL_BONUS = 0.1


def assign_object_ids(scene: Scene, previous: Scene | None, next_id: int) -> tuple[int, ...]:
    """Give each object the id of the box of `previous` that it matches, and the others new ids from `next_id`."""
    ids = np.full(len(scene), -1)
    if previous and isinstance(previous.ids[0], int):
        # The two scenes' frames differ slightly, since each up direction is estimated from other frames.
        file_centers, _ = previous.file_frame.convert_boxes_to_file(previous.centers, previous.sizes)
        previous_centers, yaw = scene.file_frame.convert_points_from_file(file_centers), scene.room_frame.yaw_in_scene
        sizes, previous_sizes = (compute_aligned_sizes(item.sizes, item.yaws - yaw) for item in (scene, previous))
        ious = compute_iou(
            rotate_about_z(scene.centers, -yaw)[:, None],
            sizes[:, None] + _BOX_PADDING,
            rotate_about_z(previous_centers, -yaw),
            previous_sizes + _BOX_PADDING,
        )
        is_same_label = np.array(scene.labels)[:, None] == np.array(previous.labels)
        scores = (ious + _SAME_LABEL_BONUS * is_same_label) * (ious >= _MIN_IOU)
        rows, columns = linear_sum_assignment(scores, maximize=True)
        previous_ids = np.array(previous.ids)
        ids[rows] = np.where(scores[rows, columns] > 0, previous_ids[columns], -1)
        next_id = max(next_id, previous_ids.max() + 1)
    ids[ids < 0] = next_id + np.arange((ids < 0).sum())
    return tuple(ids.tolist())
