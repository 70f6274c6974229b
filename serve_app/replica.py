"""The model deployment. Each replica has one `Grounder`, with its scene cache."""

import contextlib
from functools import partial

from ray import serve
from ray.serve import metrics

from gevlm.data.queries import Query
from gevlm.distributed.devices import require_assigned_gpu
from gevlm.errors import InputError
from gevlm.readers.scene_files import parse_scene_records
from serve_app.batching import InferenceResult, InferenceTask, run_inference_batch
from serve_app.limits import MAX_BATCH_SIZE
from serve_app.miss_counter import ThreadMissCounter
from serve_app.ray_compat import restrict_grpc_to_loopback
from serve_app.scheduler import ModelScheduler


class ModelReplica:
    def __init__(self, model_location: str, cache_mb: int, thread_count: int) -> None:
        require_assigned_gpu()
        import scipy.spatial  # noqa: F401 - otherwise the first large scene imports it while holding the model lock
        import torch

        from gevlm.inference.grounder import Grounder

        restrict_grpc_to_loopback()
        torch.set_num_threads(thread_count)
        self._scheduler = ModelScheduler(partial(torch.set_num_threads, thread_count))
        self._grounder = Grounder.load(model_location, cache_mb)
        self._miss_counter = ThreadMissCounter(self._grounder.scene_cache, self._scheduler.yield_to_scheduler)
        self._grounder.between_slices = self._miss_counter.yield_to_scheduler
        self._warm_up_model()
        self._batch_size_histogram = metrics.Histogram(
            "gevlm_batch_size", "Requests per batch", [1, 2, 4, 8, 16, MAX_BATCH_SIZE]
        )
        self._cache_lookup_counter = metrics.Counter("gevlm_cache_lookups", "Scene cache lookups", ("result",))
        self._cache_size_gauge = metrics.Gauge("gevlm_cache_bytes", "Size of the scene cache")

    async def run_task(self, task: InferenceTask) -> InferenceResult:
        """Run `task` in a batch, or alone and preemptibly if its scene is large."""
        if not task.scene.is_large:
            return await self._run_batched(task)
        (result,) = await self._scheduler.run_preemptible(partial(self._run_with_metrics, [task]), task.scene.key)
        return result

    async def ping(self) -> None:
        """Do nothing. A response shows that this replica is reachable."""

    @serve.batch(max_batch_size=MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _run_batched(self, tasks: list[InferenceTask]) -> list[InferenceResult]:
        return await self._scheduler.run_batch(partial(self._run_with_metrics, tasks))

    def _run_with_metrics(self, tasks: list[InferenceTask]) -> list[InferenceResult]:
        initial_miss_count = self._miss_counter.get_miss_count()
        results = run_inference_batch(self._grounder, tasks)
        miss_count = min(self._miss_counter.get_miss_count() - initial_miss_count, len(tasks))
        for lookup_result, count in (("miss", miss_count), ("hit", len(tasks) - miss_count)):
            if count:
                self._cache_lookup_counter.inc(count, {"result": lookup_result})
        self._batch_size_histogram.observe(len(tasks))
        self._cache_size_gauge.set(self._grounder.scene_cache.size_bytes)
        return results

    def _warm_up_model(self) -> None:
        """Run one forward pass, which pages in the weights, before the first request.

        No program expresses the text, so the interpreter and the model both run.
        """
        row = {"label": "chair", "x": 0, "y": 0, "z": 0.5, "size_x": 1, "size_y": 1, "size_z": 1}
        with contextlib.suppress(InputError):  # the model may require point features
            scene = parse_scene_records([row]).get_scene()
            self._grounder.ground_best_many(scene, [Query(text="the chair in the corner", heading=0)])
