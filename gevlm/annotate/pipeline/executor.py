"""Runs the stages on Ray Data: geometry in tasks, and API requests in async actors that share one limiter actor."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ray
from pydantic import SecretStr

from gevlm.annotate.pipeline.inputs import SceneChunk, WorkerConfig
from gevlm.annotate.pipeline.stages import ResultBatch, TaskBatch, VlmWorker, annotate_batch_offline, prepare_batch
from gevlm.annotate.vlm.request_limiter import LimiterStatus, RequestLimiter, RequestLimits
from gevlm.distributed.actor_pool import get_async_pool_options, map_with_actors, map_with_tasks
from gevlm.errors import GevlmError

DRAIN_TIMEOUT_SECONDS = 1.5  # for completed batches to arrive after a stop
_STATUS_POLL_SECONDS = 0.25
_RENDERED_BATCH_SIZE, _UNRENDERED_BATCH_SIZE = 32, 200  # in descriptions; small scenes share a batch
_REQUESTS_PER_ACTOR = 128
_DATASET_NAME = "annotate"

type _BatchQueue = queue.Queue[ResultBatch | GevlmError | None]  # None marks the end


class _LimiterProxy:
    """Gives an actor handle the interface of `RequestLimiter`: `await proxy.method(...)`."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle looks up special methods before `actor` is restored
            raise AttributeError(name)
        return getattr(self.actor, name).remote


def render_frames(chunks: Sequence[SceneChunk], config: WorkerConfig) -> Iterator[TaskBatch]:
    """Select and render the frame of each description, without annotating it."""
    batches = _batch_chunks(chunks, _RENDERED_BATCH_SIZE)
    return map_with_tasks(partial(prepare_batch, config=config), batches, name=_DATASET_NAME)


def annotate_without_requests(chunks: Sequence[SceneChunk], config: WorkerConfig) -> Iterator[ResultBatch]:
    """Run the geometric annotator, or a dry run of the VLM annotator if `config.vlm` is set."""
    batches = _batch_chunks(chunks, _RENDERED_BATCH_SIZE if config.vlm else _UNRENDERED_BATCH_SIZE)
    return map_with_tasks(partial(annotate_batch_offline, config=config), batches, name=_DATASET_NAME)


def annotate_with_vlm(
    chunks: Sequence[SceneChunk],
    config: WorkerConfig,
    limits: RequestLimits,
    api_key: SecretStr,
    *,
    on_batch: Callable[[ResultBatch], None],
    on_status: Callable[[LimiterStatus], None],
) -> LimiterStatus:
    """Return the limiter's final status. Pending responses are cached before this returns or raises."""
    limiter: Any = ray.remote(RequestLimiter).options(num_cpus=0, max_concurrency=1_000_000).remote(limits, api_key)
    batches = _batch_chunks(chunks, _RENDERED_BATCH_SIZE)
    actor_count = min(math.ceil(limits.concurrency / _REQUESTS_PER_ACTOR), len(batches))
    # A batch has few pending requests near its end, so saturating `limits.concurrency` takes extra batches.
    batches_per_actor = 2 * math.ceil(limits.concurrency / actor_count / _RENDERED_BATCH_SIZE) + 1
    result_batches = map_with_actors(
        VlmWorker,
        (config, _LimiterProxy(limiter)),
        batches,
        name=_DATASET_NAME,
        pool_options=get_async_pool_options(actor_count, batches_per_actor),
        preprocess=partial(prepare_batch, config=config),
    )
    batch_queue: _BatchQueue = queue.Queue()
    stop_event = threading.Event()
    # Iterating on the main thread would let a KeyboardInterrupt kill the actors while they have pending requests.
    reader = threading.Thread(target=_enqueue_batches, args=(result_batches, batch_queue, stop_event), daemon=True)
    reader.start()
    try:
        _consume_batches(limiter, batch_queue, on_batch, on_status)
        return _poll_status(limiter)
    finally:
        ray.get(limiter.stop_job.remote("the job ended"))
        while _poll_status(limiter).pending_count:
            time.sleep(0.1)
        stop_event.set()
        reader.join(timeout=10)


def _enqueue_batches(batches: Iterator[ResultBatch], batch_queue: _BatchQueue, stop_event: threading.Event) -> None:
    try:
        for batch in batches:
            batch_queue.put(batch)
            if stop_event.is_set():
                break
        batch_queue.put(None)
    except GevlmError as error:
        batch_queue.put(error)
    except Exception as error:
        batch_queue.put(GevlmError(f"a worker failed: {str(error).strip().splitlines()[-1]}", hint="rerun to resume"))


def _consume_batches(
    limiter: Any,
    batch_queue: _BatchQueue,
    on_batch: Callable[[ResultBatch], None],
    on_status: Callable[[LimiterStatus], None],
) -> None:
    """Return after the last batch, or `DRAIN_TIMEOUT_SECONDS` after the last pending request of a stopped job."""
    deadline = math.inf
    while time.monotonic() < deadline:
        try:
            if (item := batch_queue.get(timeout=_STATUS_POLL_SECONDS)) is None:
                return
            if isinstance(item, GevlmError):
                raise item
            on_batch(item)
        except queue.Empty:
            pass
        on_status(status := _poll_status(limiter))
        if status.stop_cause and not status.pending_count:
            deadline = min(deadline, time.monotonic() + DRAIN_TIMEOUT_SECONDS)


def _poll_status(limiter: Any) -> LimiterStatus:
    return ray.get(limiter.poll_status.remote())


def _batch_chunks(chunks: Sequence[SceneChunk], min_batch_size: int) -> list[list[SceneChunk]]:
    """Group `chunks` so that each batch but the last has at least `min_batch_size` examples."""
    batches: list[list[SceneChunk]] = []
    for chunk in chunks:
        if not batches or sum(len(batched_chunk.examples) for batched_chunk in batches[-1]) >= min_batch_size:
            batches.append([])
        batches[-1].append(chunk)
    return batches
