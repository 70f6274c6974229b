"""RGB-D lifting with ground-truth 2D masks in place of a detector, for tests and benchmarks."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gevlm.data.scene import Scene
from gevlm.evaluate.metrics import compute_target_ious
from gevlm.geometry.meshes import make_box_mesh, rasterize_mesh
from gevlm.perception.rgbd.config import RgbdConfig
from gevlm.perception.rgbd.detectors import Detection
from gevlm.perception.rgbd.fusion import fuse_frames
from gevlm.perception.rgbd.planning import plan_lifting
from gevlm.synthetic.rendering import RenderedFrames, sample_camera_stations
from gevlm.synthetic.rooms import generate_clean_room
from gevlm.text.labels import STRUCTURAL_LABELS

MIN_VISIBLE_FRACTION = 0.002  # of the pixels of at least one frame
_FACES_PER_BOX = 12


@dataclass(frozen=True, kw_only=True)
class LiftedRoom:
    scene: Scene
    visible_indices: list[int]  # of the ground-truth objects


def evaluate_lifting(room_count: int, seed: int = 0) -> dict[str, Any]:
    """Return recall and precision at IoU 0.5, in percent, on generated rooms. Masks have labels but no instance ids."""
    best_ious, predicted_count = [], 0
    for room_index in range(room_count):
        rng = random.Random(f"lifting {seed} {room_index}")
        room = generate_clean_room(rng)
        lifted = lift_ground_truth_masks(room, RenderedFrames(room, sample_camera_stations(room, rng)))
        object_indices = [index for index in lifted.visible_indices if room.labels[index] not in STRUCTURAL_LABELS]
        has_same_label = np.array(room.labels)[object_indices, None] == np.array(lifted.scene.labels)
        best_ious += (compute_target_ious(room, object_indices, lifted.scene) * has_same_label).max(1).tolist()
        predicted_count += sum(label not in STRUCTURAL_LABELS for label in lifted.scene.labels)
    matched_count = sum(iou >= 0.5 for iou in best_ious)
    return {
        "visible_objects": len(best_ious),
        "recall_at_half": round(100 * matched_count / len(best_ious), 1),
        "precision_at_half": round(100 * matched_count / predicted_count, 1),
    }


def lift_ground_truth_masks(room: Scene, frames: RenderedFrames) -> LiftedRoom:
    plan = plan_lifting(frames, RgbdConfig(recording=Path(), store=""))
    mesh = make_box_mesh(room.centers, room.sizes, room.yaws)
    observations, visible_indices = [], set[int]()
    for frame_index in plan.frame_indices:
        camera_from_world = np.linalg.inv(frames.poses[frame_index])[:3]
        segmentation = rasterize_mesh(mesh, camera_from_world, frames.color_camera).face_indices // _FACES_PER_BOX
        pixel_counts = np.bincount(segmentation.ravel() + 1)[1:]  # the background is -1
        detections = [
            Detection(label=room.labels[index], score=1.0, mask=segmentation == index)
            for index in np.flatnonzero(pixel_counts)
        ]
        visible_indices.update(np.flatnonzero(pixel_counts >= MIN_VISIBLE_FRACTION * segmentation.size).tolist())
        observations.append(plan.lifter.lift_detections(frames, frame_index, detections))
    fused = fuse_frames(observations, room.name, plan.lifter.file_frame, plan.lifter.floor_height)
    return LiftedRoom(scene=fused.scene, visible_indices=sorted(visible_indices))
