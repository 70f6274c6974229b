"""Collection of the workers' results on the driver, with a progress line and Prometheus gauges."""

from ray.util.metrics import Gauge

from gevlm.annotate.frame_selection import SkippedFrames
from gevlm.annotate.pipeline.stages import ResultBatch
from gevlm.annotate.records import AnnotationResult
from gevlm.annotate.vlm.costs import TokenPrice
from gevlm.annotate.vlm.request_limiter import LimiterStatus
from gevlm.progress import ProgressLine, format_duration


class ResultCollector:
    """Results are stored by example key, so a batch that Ray retries is counted once."""

    def __init__(self, dataset: str, expected_count: int, price: TokenPrice | None, progress: ProgressLine) -> None:
        self.results_by_key: dict[str, AnnotationResult] = {}
        self.skipped_frames: list[SkippedFrames] = []
        self._expected_count, self._price, self._progress = expected_count, price, progress
        self._kept_keys, self._cost, self._request_summary = set[str](), 0.0, ""
        self._metric_tags = {"annotated": dataset}
        self._row_gauge = Gauge("gevlm_annotate_rows", "Descriptions processed", ("annotated", "result"))
        self._cost_gauge = Gauge("gevlm_annotate_cost_dollars", "Cost of this run's requests", ("annotated",))

    def add_batch(self, batch: ResultBatch) -> None:
        self.results_by_key.update((result.example.key, result) for result in batch.results)
        self._kept_keys.update(result.example.key for result in batch.results if result.is_kept)
        self.skipped_frames += batch.skipped_frames
        self._report_progress()

    def update_status(self, status: LimiterStatus) -> None:
        self._request_summary = f"  {status.response_count:,} responses  {status.pending_count} pending"
        if self._price:
            self._cost = self._price.compute_cost(status.usage)
            self._request_summary += f"  ${self._cost:,.2f}"
        if status.pause_seconds > 1:
            self._request_summary += f"  rate limited for {format_duration(status.pause_seconds)}"
        self._report_progress()

    def _report_progress(self) -> None:
        result_count, kept_count = len(self.results_by_key), len(self._kept_keys)
        self._row_gauge.set(kept_count, self._metric_tags | {"result": "kept"})
        self._row_gauge.set(result_count - kept_count, self._metric_tags | {"result": "rejected"})
        self._cost_gauge.set(self._cost, self._metric_tags)
        self._progress.update(f"{result_count:,} of {self._expected_count:,} descriptions{self._request_summary}")
