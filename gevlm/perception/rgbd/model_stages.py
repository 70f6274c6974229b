"""The stages that run a pretrained model on Ray Data. Both skip what the cache has, and require a Ray session."""

from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from jaxtyping import Float

from gevlm.data.appearance import EncoderId
from gevlm.data.frames import FrameSequence
from gevlm.distributed.actor_pool import get_model_pool_options, map_with_actors
from gevlm.io.filesystem import Directory
from gevlm.perception.rgbd.config import RgbdConfig
from gevlm.perception.rgbd.detectors import Detection, detect_upright, load_detector
from gevlm.perception.rgbd.import_cache import DetectionCache, EmbeddingCache, compute_model_key, serialize_detections
from gevlm.perception.rgbd.planning import LiftingPlan
from gevlm.progress import ProgressLine
from gevlm.readers.recordings.layouts import open_rgbd_recording

_LABEL_BATCH_SIZE = 32


class DetectionWorker:
    """A Ray actor's recording and detector."""

    def __init__(self, recording: Path, detector_name: str, encoder_id: EncoderId | None) -> None:
        self._frames, self._detector = open_rgbd_recording(recording), load_detector(detector_name, encoder_id)

    def __call__(self, item: tuple[int, int]) -> tuple[int, bytes]:
        frame_index, quarter_turns = item
        detections = detect_upright(self._detector, self._frames.read_color(frame_index), quarter_turns)
        return frame_index, serialize_detections(detections)


class LabelEmbeddingWorker:
    def __init__(self, encoder_id: EncoderId) -> None:
        from gevlm.models.image_text_encoder import ImageTextEncoder  # imports torch

        self._encoder = ImageTextEncoder(encoder_id)

    def __call__(self, labels: Sequence[str]) -> tuple[Sequence[str], Float[np.ndarray, "labels hidden"]]:
        return labels, self._encoder.embed_phrases(labels)


def detect_frames(
    frames: FrameSequence, plan: LiftingPlan, config: RgbdConfig, encoder_id: EncoderId | None, directory: Directory
) -> Iterator[tuple[int, list[Detection]]]:
    """Yield each planned frame's index and detections, in any order.

    The paths in `config` must be absolute. `directory` is the cache's.
    """
    model_names = [config.detector, encoder_id.name] if encoder_id else [config.detector]
    cache = DetectionCache(directory, list(map(compute_model_key, model_names)))
    keys, pending_items = dict[int, str](), list[tuple[int, int]]()
    for index in plan.frame_indices:
        quarter_turns = plan.lifter.count_quarter_turns(frames, index)
        keys[index] = f"{frames.compute_color_digest(index)}-{quarter_turns}"
        if (detections := cache.read(keys[index])) is None:
            pending_items.append((index, quarter_turns))
        else:
            yield index, detections
    if not pending_items:
        return
    results = map_with_actors(
        DetectionWorker,
        (config.recording, config.detector, encoder_id),
        pending_items,
        name="rgbd-detection",
        pool_options=get_model_pool_options(config.workers, len(pending_items)),
    )
    with ProgressLine() as progress:
        for count, (index, content) in enumerate(results, len(keys) - len(pending_items) + 1):
            yield index, cache.write(keys[index], content)
            progress.update(f"frame {count:,} of {len(keys):,}")


def embed_labels(
    labels: Sequence[str], encoder_id: EncoderId, worker_count: int | None, directory: Directory
) -> Float[np.ndarray, "labels hidden"]:
    """`directory` is the cache's."""
    cache = EmbeddingCache(directory, compute_model_key(encoder_id.name))
    if batches := list(batched(sorted(set(labels) - cache.embeddings.keys()), _LABEL_BATCH_SIZE, strict=False)):
        pool_options = get_model_pool_options(worker_count, len(batches))
        results = map_with_actors(
            LabelEmbeddingWorker, (encoder_id,), batches, name="rgbd-labels", pool_options=pool_options
        )
        with ProgressLine() as progress:
            for count, (batch, embeddings) in enumerate(results, 1):
                cache.write(batch, embeddings)
                progress.update(f"label batch {count:,} of {len(batches):,}")
    return np.array([cache.embeddings[label] for label in labels])
