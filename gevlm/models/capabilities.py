"""The viewpoint inputs that a trained model uses. Does not import torch."""

from dataclasses import dataclass

from gevlm.models.speaker_requirements import Task


@dataclass(frozen=True, kw_only=True)
class InferenceCapabilities:
    heading_tasks: tuple[Task, ...]  # the tasks that use the speaker's heading
    reads_camera_rotation: bool = False  # uses a benchmark camera's full rotation, not only its heading
    reads_camera_position: bool = False  # uses a benchmark camera's position, which leaks the target
