"""Time and memory of `gevlm import rgbd` with its default models, and the time of each stage."""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.memory import measure_descendant_pss_bytes
from benchmarks.timing import GEVLM_COMMAND, measure_command_seconds, measure_seconds
from gevlm import Store
from gevlm.ingest.user_data import format_source
from gevlm.perception.rgbd.config import RgbdConfig
from gevlm.perception.rgbd.labelling import Labeller
from gevlm.perception.rgbd.mask_fusion import fuse_masks
from gevlm.perception.rgbd.masked_frames import MaskedFrame
from gevlm.perception.rgbd.model_stages import detect_frames, embed_labels
from gevlm.perception.rgbd.planning import plan_lifting
from gevlm.perception.rgbd.vocabulary import read_vocabulary
from gevlm.readers.recordings.layouts import open_rgbd_recording

_MEMORY_POLL_SECONDS = 5


def benchmark_rgbd_import(
    recording: Path, frames: tuple[int, ...] = (10, 100), output_directory: Path | None = None
) -> dict[str, Any]:
    """Import a recording into an empty store for each of `frames`. Download the models first.

    Args:
        recording: A recording's directory.
        frames: The values of `--frames`.
        output_directory: Where to keep the stores, which are named by their frame count. By default they are deleted.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        stores = {count: (output_directory or Path(temporary_directory)) / str(count) for count in frames}
        configs = [
            RgbdConfig(recording=recording.resolve(), store=str(stores[count]), frames=count) for count in frames
        ]
        runs = {config.frames: _measure_command(config) | _time_driver_stages(config) for config in configs}
    return {"benchmark": "rgbd-import", "runs": runs, "model_seconds_per_frame": _time_models(configs[0])}


def _measure_command(config: RgbdConfig) -> dict[str, Any]:
    """Memory is the sampled peak of the summed PSS of the command and its Ray processes."""
    command = [*GEVLM_COMMAND, "import", "rgbd", config.recording, "--store", config.store, "--frames", config.frames]
    peak_bytes = 0
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(measure_command_seconds, *command)
        while not wait([future], _MEMORY_POLL_SECONDS).done:
            with contextlib.suppress(psutil.Error):  # a process has exited
                peak_bytes = max(peak_bytes, measure_descendant_pss_bytes())
    return {"seconds": future.result(), "peak_gigabytes": round(peak_bytes / 1e9, 1)}


def _time_driver_stages(config: RgbdConfig) -> dict[str, Any]:
    """Time the stages that run no model, on the detections that the command has cached."""
    from gevlm.models.image_text_encoder import resolve_encoder

    store, encoder_id, vocabulary = Store(config.store), resolve_encoder(config.encoder), read_vocabulary(None)
    label_embeddings = embed_labels(vocabulary.labels, encoder_id, None, store.get_import_cache())
    labeller = Labeller(vocabulary=vocabulary, embeddings=label_embeddings, encoder_id=encoder_id)
    cache_directory = store.get_import_cache(format_source(config.recording, config.recording.name))
    start_time, frames = time.perf_counter(), open_rgbd_recording(config.recording)
    plan = plan_lifting(frames, config)
    planned_time = time.perf_counter()
    masked_frames = [
        MaskedFrame.build(frames, index, plan.lifter, detections)
        for index, detections in detect_frames(frames, plan, config, encoder_id, cache_directory)
    ]
    seconds = {"selection": planned_time - start_time, "lifting": time.perf_counter() - planned_time}
    seconds["fusion"] = measure_seconds(lambda: fuse_masks(frames, masked_frames, labeller, plan.lifter, "scene"))
    frame_count = len(masked_frames)
    return {
        "selected_frames": frame_count,
        "seconds_per_frame": {stage: round(value / frame_count, 3) for stage, value in seconds.items()},
    }


def _time_models(config: RgbdConfig) -> dict[str, float]:
    """Time each model on one core, on the recording's middle frame, after one warm-up call."""
    import torch

    from gevlm.models.image_text_encoder import ImageTextEncoder, resolve_encoder
    from gevlm.perception.rgbd.segmenter import Segmenter

    torch.set_num_threads(1)
    frames = open_rgbd_recording(config.recording)
    image = frames.read_color(len(frames.poses) // 2)
    segmenter, encoder = Segmenter(config.detector), ImageTextEncoder(resolve_encoder(config.encoder))
    masks, _ = segmenter.segment_image(image, 320, 240)
    encoder.embed_masks(image, masks)
    return {
        "segmentation": measure_seconds(lambda: segmenter.segment_image(image, 320, 240)),
        "embedding": measure_seconds(lambda: encoder.embed_masks(image, masks)),
    }
