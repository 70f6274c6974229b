"""The annotator that prompts a VLM with a description and a marked frame."""

from dataclasses import dataclass

from gevlm.annotate.records import AnnotationTask, Rating, RequestRecord
from gevlm.annotate.vlm.completions import CompletionClient, CompletionRequest
from gevlm.annotate.vlm.prompts import AnnotationOutput, RatingOutput, StructuredOutput
from gevlm.text.object_tags import format_tag

_TYPICAL_TAG_COUNT, _TYPICAL_REASONS_LENGTH = 3, 240  # for estimating output tokens


@dataclass(frozen=True, kw_only=True)
class VlmConfig:
    """The parts of the cache key that all requests of a run share."""

    base_url: str
    model: str
    annotation_prompt: str
    rating_prompt: str


@dataclass(frozen=True)
class VlmAnnotator:
    config: VlmConfig
    client: CompletionClient

    async def annotate_description(self, task: AnnotationTask) -> str:
        text, target_tag = task.result.example.text, format_tag(task.result.target_tag or 0)
        typical_output = AnnotationOutput(augmented_description=text + _TYPICAL_TAG_COUNT * f" {target_tag}")
        output = await self._request_output(task, self.config.annotation_prompt, text, typical_output)
        return output.augmented_description

    async def rate_annotation(self, task: AnnotationTask, tagged_text: str) -> Rating:
        typical_output = RatingOutput(reasons="x" * _TYPICAL_REASONS_LENGTH, rating=3)
        output = await self._request_output(task, self.config.rating_prompt, tagged_text, typical_output)
        return Rating(score=output.rating, reasons=output.reasons)

    async def _request_output[Output: StructuredOutput](
        self, task: AnnotationTask, prompt: str, text: str, typical_output: Output
    ) -> Output:
        """Return the parsed output, and append the request's token usage to `task.result.requests`."""
        assert task.marked_frame is not None
        request = CompletionRequest(
            base_url=self.config.base_url,
            model=self.config.model,
            prompt=prompt,
            text=text,
            marked_frame=task.marked_frame,
            typical_output=typical_output,
        )
        response = await self.client.send_request(request)
        usage = response.completion.reported_usage or request.estimated_usage
        task.result.requests.append(
            RequestRecord(cache_key=request.cache_key, usage=usage, was_cached=response.was_cached)
        )
        return response.completion.parse_output(type(typical_output))
