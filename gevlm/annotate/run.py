"""The entry point of `gevlm annotate` and `jobs/annotate.py`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from gevlm import ingest
from gevlm.annotate import outcome, plan
from gevlm.annotate.config import AnnotateConfig
from gevlm.annotate.frame_selection import SkippedFrames
from gevlm.annotate.pipeline.inputs import SceneChunk, WorkerConfig
from gevlm.annotate.records import AnnotationResult, RejectionReason
from gevlm.annotate.report import export, html_page, summary
from gevlm.annotate.vlm.costs import TokenPrice
from gevlm.annotate.vlm.request_limiter import LimiterStatus
from gevlm.data.example import MODEL_LABELED_SUBSET, Example
from gevlm.distributed.session import open_ray_session, validate_persistent_path
from gevlm.distributed.shared_storage import validate_shared_directory, validate_shared_sources
from gevlm.errors import GevlmError, Message, Option
from gevlm.io.filesystem import Directory, get_cache_directory
from gevlm.progress import ProgressLine, log_message
from gevlm.store import GROUND_TRUTH_OBJECT_SET, RULE_BASED_ANNOTATOR, DatasetOrigin, StaleDataError, Store

DEFAULT_ROOM_COUNT = 20
_IMPORT_SOURCE = "annotate"
_DRY_RUN_NOTE = "The estimate omits reasoning tokens, which can dominate the cost. Measure them with a limit of 20."


class IncompleteAnnotationError(GevlmError):
    """The job stopped early, had failed requests, or did not replace an earlier result.

    `report` covers the descriptions that were processed. It is None if no request got a response.
    """

    def __init__(self, message: Message, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report


@dataclass(frozen=True, kw_only=True)
class _AnnotationPlan:
    config: AnnotateConfig
    source_examples: list[Example]  # the whole dataset, regardless of `config.limit`
    output_dataset: str
    worker_config: WorkerConfig
    price: TokenPrice | None
    chunks: list[SceneChunk]
    api_key: SecretStr | None  # None if no request will be sent


@dataclass(frozen=True, kw_only=True)
class _PipelineOutput:
    results: list[AnnotationResult]  # in the dataset's order
    skipped_frames: list[SkippedFrames]
    limiter_status: LimiterStatus | None
    error_message: Message | None


def annotate(config: AnnotateConfig) -> dict[str, Any]:
    """Annotate `config.dataset`, store the output dataset and its files, and return the content of `report.json`.

    Raises:
        InputError: If the config or the dataset is invalid.
        IncompleteAnnotationError: If the job stopped early, had failed requests, or did not replace an earlier result.
    """
    store = Store(config.store or _generate_default_store())
    store_option = Option("store", store.location)
    validate_persistent_path(store.directory, store_option)
    run_plan = _create_plan(config, store.pin_version())  # the examples and scenes must come from one store version

    with open_ray_session():
        if config.model:  # workers read and write the response cache
            validate_shared_directory(store.directory, store_option)
        validate_shared_sources([chunk.capture for chunk in run_plan.chunks])
        output = _run_pipeline(run_plan)
        results, error_message = output.results, output.error_message
        has_responses = any(result.requests or result.rejection_reason == RejectionReason.REFUSED for result in results)
        if error_message and not has_responses:
            raise IncompleteAnnotationError(error_message)
        sampled_results = [] if config.dry_run else html_page.sample_results(results)
        jpegs_by_key = _render_sampled_frames(run_plan, sampled_results)

    report = _build_report(run_plan, output)
    if config.dry_run:  # a VLM's outputs are placeholders, so only their cost is meaningful
        return report | dict.fromkeys(("processing", "ratings", "known_landmarks") if config.model else ())

    dataset, kept_results = run_plan.output_dataset, [result for result in results if result.is_kept]
    previous_output = _read_previous_output(store, dataset)
    is_complete = len(results) == len(run_plan.source_examples) and not error_message
    replaces_output = outcome.can_replace_output(
        previous_output, run_plan.source_examples, results, is_complete=is_complete, force=config.replace
    )
    if replaces_output:  # before the report, so that a rejected write leaves the previous report intact
        _store_dataset(store, run_plan, kept_results)
    else:
        report["notes"].append(f"{dataset} keeps the {len(previous_output):,} descriptions of an earlier run.")
    report_path = f"annotations/{dataset}" if replaces_output else f"annotations/{dataset}/trial"
    report["stored"] = len(kept_results) if replaces_output else 0
    report["folder"] = f"{store.location.rstrip('/')}/{report_path}"
    _write_report_files(store.directory / report_path, report, run_plan, results, sampled_results, jpegs_by_key)

    if is_complete and not replaces_output:
        error_message = _describe_smaller_output(dataset, len(kept_results), len(previous_output))
    if error_message:
        raise IncompleteAnnotationError(error_message, report)
    return report


def _generate_default_store() -> Path:
    directory = get_cache_directory() / "rooms"
    ingest.generate_rooms(directory, DEFAULT_ROOM_COUNT, replace=True)
    log_message(f"No store was specified, so {DEFAULT_ROOM_COUNT} generated rooms in {directory} are annotated")
    return directory


def _create_plan(config: AnnotateConfig, store: Store) -> _AnnotationPlan:
    examples = store.read_examples(config.dataset)
    run_plan = _AnnotationPlan(
        config=config,
        source_examples=examples,
        output_dataset=plan.resolve_output_dataset(config, store),
        worker_config=plan.create_worker_config(config, store),
        price=plan.resolve_price(config),
        chunks=plan.create_scene_chunks(config, store, examples[: config.limit]),
        api_key=plan.read_api_key(config) if config.model and not config.dry_run else None,
    )
    if run_plan.api_key:
        run_plan.worker_config.cache.check_writable()
    return run_plan


def _run_pipeline(run_plan: _AnnotationPlan) -> _PipelineOutput:
    from gevlm.annotate.pipeline import executor  # imports Ray
    from gevlm.annotate.pipeline.collector import ResultCollector

    expected_count, status = sum(len(chunk.examples) for chunk in run_plan.chunks), None
    with ProgressLine() as progress:
        collector = ResultCollector(run_plan.output_dataset, expected_count, run_plan.price, progress)
        if run_plan.api_key:
            status = executor.annotate_with_vlm(
                run_plan.chunks,
                run_plan.worker_config,
                plan.create_request_limits(run_plan.config),
                run_plan.api_key,
                on_batch=collector.add_batch,
                on_status=collector.update_status,
            )
        else:
            for batch in executor.annotate_without_requests(run_plan.chunks, run_plan.worker_config):
                collector.add_batch(batch)
    results_by_key = collector.results_by_key
    results = [results_by_key[example.key] for example in run_plan.source_examples if example.key in results_by_key]
    stop_cause = status.stop_cause if status and len(results) < expected_count else None
    return _PipelineOutput(
        results=results,
        skipped_frames=collector.skipped_frames,
        limiter_status=status,
        error_message=outcome.describe_error(results, expected_count, stop_cause),
    )


def _render_sampled_frames(run_plan: _AnnotationPlan, sampled_results: Sequence[AnnotationResult]) -> dict[str, bytes]:
    """Return the JPEG of each result that has a frame, by example key."""
    from gevlm.annotate.pipeline import executor  # imports Ray

    keys = {result.example.key for result in sampled_results if result.frame_number is not None}
    chunks = [
        replace(chunk, examples=examples)
        for chunk in run_plan.chunks
        if (examples := [example for example in chunk.examples if example.key in keys])
    ]
    return {
        task.result.example.key: task.marked_frame.jpeg
        for batch in (executor.render_frames(chunks, run_plan.worker_config) if chunks else ())
        for task in batch.tasks
        if task.marked_frame
    }


def _build_report(run_plan: _AnnotationPlan, output: _PipelineOutput) -> dict[str, Any]:
    config, results = run_plan.config, output.results
    examples_by_key = {example.key: example for example in run_plan.source_examples}
    return {
        "dataset": run_plan.output_dataset,
        "source": config.dataset,
        "objects": config.objects,
        "recipe": config.recipe,
        "labelled_by": config.model or RULE_BASED_ANNOTATOR,
        "dry_run": config.dry_run,
        "processing": summary.count_rejections(results),
        "ratings": summary.summarize_ratings(results),
        "known_landmarks": summary.score_landmarks(results, examples_by_key),
        "frames": summary.summarize_frames(results, output.skipped_frames),
        "spending": summary.summarize_costs(results, run_plan.price, output.limiter_status) if config.model else None,
        "notes": _collect_notes(run_plan),
    }


def _collect_notes(run_plan: _AnnotationPlan) -> list[str]:
    scans = {chunk.capture.scene.name: chunk.capture.scan for chunk in run_plan.chunks if chunk.capture.recording}
    notes = []
    if unaligned_count := sum(scan is None or scan.aligned_from_raw is None for scan in scans.values()):
        notes.append(f"{unaligned_count:,} scenes with frames have no axisAlignment, so the identity is used.")
    if run_plan.config.dry_run and run_plan.config.model:
        notes.append(_DRY_RUN_NOTE)
    return notes


def _read_previous_output(store: Store, dataset: str) -> list[Example]:
    try:
        return store.read_examples(dataset) if dataset in store.list_datasets() else []
    except StaleDataError:  # its scenes have changed, so any run may replace it
        return []


def _store_dataset(store: Store, run_plan: _AnnotationPlan, kept_results: Sequence[AnnotationResult]) -> None:
    config, (name, split) = run_plan.config, run_plan.output_dataset.split("/")
    examples = [
        replace(
            result.example,
            landmarks=result.landmarks,
            subsets=(*result.example.subsets, MODEL_LABELED_SUBSET),
            answers=(result.tagged_text or "",),
        )
        for result in kept_results
    ]
    origin = DatasetOrigin(config.dataset, config.model or RULE_BASED_ANNOTATOR, config.objects)
    required_scenes = {GROUND_TRUTH_OBJECT_SET: [chunk.capture.scene for chunk in run_plan.chunks]}
    required_scenes[config.objects] = [chunk.proposals or chunk.capture.scene for chunk in run_plan.chunks]
    store.put_examples(name, split, _IMPORT_SOURCE, examples, origin, required_scenes=required_scenes)


def _write_report_files(
    directory: Directory,
    report: Mapping[str, Any],
    run_plan: _AnnotationPlan,
    results: Sequence[AnnotationResult],
    sampled_results: Sequence[AnnotationResult],
    jpegs_by_key: Mapping[str, bytes],
) -> None:
    captures = {chunk.capture.scene.name: chunk.capture for chunk in run_plan.chunks}
    directory.write("rows.jsonl", export.serialize_rows(results, report["labelled_by"]))
    directory.write("DetailedScanrefer.json", export.serialize_detailed_scanrefer(results, captures))
    directory.write("report.html", html_page.render_page(report, sampled_results, jpegs_by_key))
    directory.write("report.json", json.dumps(report, indent=2).encode())


def _describe_smaller_output(dataset: str, kept_count: int, previous_count: int) -> Message:
    message = f"this run kept {kept_count:,} descriptions, so {dataset}, which has {previous_count:,}, was not replaced"
    return [f"{message}; pass ", Option("replace", True), ", or another ", Option("name")] if kept_count else message
