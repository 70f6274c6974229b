"""The stages that run on Ray workers. Each call processes one batch of scene chunks."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from gevlm.annotate.frame_selection import SkippedFrames
from gevlm.annotate.pipeline.inputs import SceneChunk, WorkerConfig
from gevlm.annotate.pipeline.steps import prepare_chunk, run_task
from gevlm.annotate.records import AnnotationResult, AnnotationTask, Annotator
from gevlm.annotate.rule_based.annotator import RuleBasedAnnotator
from gevlm.annotate.vlm.annotator import VlmAnnotator
from gevlm.annotate.vlm.request_limiter import JobStoppedError, RequestLimiter
from gevlm.annotate.vlm.response_cache import DryRunClient


@dataclass(frozen=True, kw_only=True)
class TaskBatch:
    tasks: list[AnnotationTask]
    skipped_frames: list[SkippedFrames]


@dataclass(frozen=True, kw_only=True)
class ResultBatch:
    results: list[AnnotationResult]
    skipped_frames: list[SkippedFrames]


def prepare_batch(chunks: Sequence[SceneChunk], config: WorkerConfig, render_frames: bool = True) -> TaskBatch:
    needs_legacy_jpeg = config.cache.has_legacy_entries
    prepared_chunks = [
        prepare_chunk(chunk, config.recipe, render_frames=render_frames, needs_legacy_jpeg=needs_legacy_jpeg)
        for chunk in chunks
    ]
    return TaskBatch(
        tasks=[task for prepared in prepared_chunks for task in prepared.tasks],
        skipped_frames=[prepared.skipped_frames for prepared in prepared_chunks],
    )


def annotate_batch_offline(chunks: Sequence[SceneChunk], config: WorkerConfig) -> ResultBatch:
    """Run the geometric annotator, or a dry run of the VLM annotator if `config.vlm` is set."""
    annotator: Annotator = VlmAnnotator(config.vlm, DryRunClient(config.cache)) if config.vlm else RuleBasedAnnotator()
    batch = prepare_batch(chunks, config, render_frames=config.vlm is not None)

    async def run_tasks_sequentially() -> list[AnnotationResult]:
        return [await run_task(task, annotator, config.recipe, config.rating_fraction) for task in batch.tasks]

    return ResultBatch(results=asyncio.run(run_tasks_sequentially()), skipped_frames=batch.skipped_frames)


class VlmWorker:
    """An async actor that runs all tasks of a batch concurrently, subject to `limiter`."""

    def __init__(self, config: WorkerConfig, limiter: RequestLimiter) -> None:
        from gevlm.annotate.vlm.client import ApiClient  # the OpenAI SDK is slow to import, and only needed here

        assert config.vlm is not None
        client = ApiClient(config.vlm.base_url, config.timeout, config.request_options, config.cache, limiter)
        self._config, self._annotator = config, VlmAnnotator(config.vlm, client)

    async def __call__(self, batch: TaskBatch) -> ResultBatch:
        results = await asyncio.gather(*map(self._run_task, batch.tasks))
        return ResultBatch(results=[result for result in results if result], skipped_frames=batch.skipped_frames)

    async def _run_task(self, task: AnnotationTask) -> AnnotationResult | None:
        """Return None if the job stopped first."""
        try:
            return await run_task(task, self._annotator, self._config.recipe, self._config.rating_fraction)
        except JobStoppedError:
            return None
