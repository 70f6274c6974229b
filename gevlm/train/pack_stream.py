"""Builds one rank's micro-batches with Ray Data. This module imports no torch, so neither do its tasks.

Ray Train's dataset shards are unsuitable: the assignment of rows to ranks is nondeterministic, and the streaming
executor busy-waits on a slow consumer, which costs two thirds of a CPU worker's throughput. Instead, each chunk of
packs is a separate small dataset, which is prefetched while the previous chunk is consumed.
"""

import gc
import math
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data

from gevlm.train.micro_batches import IndexedMicroBatch, MicroBatchDataset

MIN_PACKS_PER_CHUNK = 256
PACKS_PER_TASK = 128
MAX_TASKS_PER_CHUNK = 12  # each task's process holds a copy of the corpus, and a chunk must fit in the object store


def stream_micro_batches(
    dataset_ref: ray.ObjectRef, packs_per_micro_batch: int, core_count: int, indices: range
) -> Iterator[IndexedMicroBatch]:
    """Yield `(index, micro-batch)` for `indices`, in order, built on up to `core_count` cores.

    `dataset_ref` refers to a `MicroBatchDataset`.
    """
    task_count = min(core_count, MAX_TASKS_PER_CHUNK)
    packs_per_task = max(PACKS_PER_TASK, MIN_PACKS_PER_CHUNK / task_count)
    chunk_size = task_count * math.ceil(packs_per_task / packs_per_micro_batch)
    build_chunk = partial(_build_chunk, dataset_ref, task_count)
    with ThreadPoolExecutor(1) as executor:
        next_chunk = executor.submit(build_chunk, indices[:chunk_size])
        for start in range(chunk_size, len(indices), chunk_size):
            chunk = next_chunk.result()
            next_chunk = executor.submit(build_chunk, indices[start : start + chunk_size])
            yield from chunk
        yield from next_chunk.result()


def _build_chunk(dataset_ref: ray.ObjectRef, task_count: int, indices: range) -> list[IndexedMicroBatch]:
    ray_dataset: Any = ray.data.from_items(list(indices), override_num_blocks=min(task_count, len(indices)))
    ray_dataset.set_name("training-packs")
    ray_dataset = ray_dataset.map_batches(build_packs, fn_args=([dataset_ref],), batch_size=None, num_cpus=0.25)
    pickled_micro_batches = {row["index"]: row["micro_batch"] for row in ray_dataset.take_all()}
    return [(index, pickle.loads(pickled_micro_batches[index])) for index in indices]


def build_packs(batch: dict[str, np.ndarray], dataset_refs: list[ray.ObjectRef]) -> pa.Table:
    """Build the micro-batches at the indices in `batch`. The reference is in a list so that Ray does not resolve it."""
    indices, dataset = batch["item"].tolist(), _fetch_dataset(dataset_refs[0])
    return pa.table({"index": indices, "micro_batch": [pickle.dumps(dataset[index]) for index in indices]})


@lru_cache(maxsize=1)
def _fetch_dataset(dataset_ref: ray.ObjectRef) -> MicroBatchDataset:
    """Cached per process, because unpickling a corpus takes longer than running a task."""
    gc.disable()  # the collector would traverse the corpus repeatedly, during unpickling and afterwards
    try:
        return ray.get(dataset_ref)
    finally:
        gc.freeze()
        gc.enable()
