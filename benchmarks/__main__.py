"""python -m benchmarks NAME. The last line of output is JSON."""

import json
import sys
from collections.abc import Callable
from typing import Any

import tyro

from benchmarks.annotate import benchmark_annotation
from benchmarks.fairness import benchmark_fairness
from benchmarks.flops import benchmark_flops
from benchmarks.frame_detection import benchmark_frame_detection
from benchmarks.gpu import benchmark_gpu
from benchmarks.inference_latency import benchmark_inference_latency
from benchmarks.large_scenes import benchmark_large_scenes
from benchmarks.lifting import benchmark_lifting
from benchmarks.multi_room import benchmark_multi_room
from benchmarks.paper import benchmark_paper_model
from benchmarks.pipeline_latency import benchmark_pipeline_latency
from benchmarks.quantization import benchmark_quantization
from benchmarks.recorded_scenes import benchmark_recorded_scene
from benchmarks.rgbd_import import benchmark_rgbd_import
from benchmarks.robustness import benchmark_robustness
from benchmarks.scaling import benchmark_scaling
from benchmarks.serve import benchmark_serving, benchmark_serving_memory
from benchmarks.shared_machine import benchmark_shared_machine
from benchmarks.spoken_commands import benchmark_spoken_commands
from benchmarks.statuses import benchmark_statuses
from benchmarks.step import benchmark_step
from benchmarks.store import benchmark_store
from benchmarks.train import benchmark_training
from gevlm.errors import GevlmError

BENCHMARKS: dict[str, Callable[..., Any]] = {
    "train": benchmark_training,
    "step": benchmark_step,
    "gpu": benchmark_gpu,
    "flops": benchmark_flops,
    "shared-machine": benchmark_shared_machine,
    "paper": benchmark_paper_model,
    "annotate": benchmark_annotation,
    "serve": benchmark_serving,
    "serve-memory": benchmark_serving_memory,
    "scaling": benchmark_scaling,
    "asking": benchmark_inference_latency,
    "building": benchmark_pipeline_latency,
    "floors": benchmark_large_scenes,
    "fairness": benchmark_fairness,
    "frames": benchmark_frame_detection,
    "multi-room": benchmark_multi_room,
    "commands": benchmark_spoken_commands,
    "recordings": benchmark_recorded_scene,
    "rgbd-import": benchmark_rgbd_import,
    "statuses": benchmark_statuses,
    "robustness": benchmark_robustness,
    "quantization": benchmark_quantization,
    "lifting": benchmark_lifting,
    "store": benchmark_store,
}

if __name__ == "__main__":
    try:
        print(json.dumps(tyro.extras.subcommand_cli_from_dict(BENCHMARKS)))
    except GevlmError as error:
        sys.exit(f"benchmarks: {error}")
