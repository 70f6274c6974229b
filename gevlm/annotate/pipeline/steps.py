"""The annotation steps for one scene chunk and one description. They do not depend on Ray."""

import random
from dataclasses import dataclass, replace

from gevlm.annotate.allocator import raise_heap_trim_threshold
from gevlm.annotate.candidates import CandidateObjects
from gevlm.annotate.config import AnnotationRecipe
from gevlm.annotate.frame_selection import FrameSelector, SkippedFrames
from gevlm.annotate.pipeline.inputs import SceneChunk
from gevlm.annotate.records import AnnotationResult, AnnotationTask, Annotator, RejectionError, RejectionReason
from gevlm.annotate.validation import validate_annotation
from gevlm.captures.capture import Capture
from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.text.object_tags import parse_tag_numbers

_FRAME_REASONS = (RejectionReason.NO_FRAME, RejectionReason.TARGET_OCCLUDED)


@dataclass(frozen=True, kw_only=True)
class PreparedChunk:
    tasks: list[AnnotationTask]
    skipped_frames: SkippedFrames


def prepare_chunk(
    chunk: SceneChunk, recipe: AnnotationRecipe, *, render_frames: bool, needs_legacy_jpeg: bool = False
) -> PreparedChunk:
    """Match each example's target to a candidate and select its frame.

    Without `render_frames`, no image is drawn, and a description that has no usable frame is not rejected.
    """
    raise_heap_trim_threshold()
    candidates = CandidateObjects(chunk.capture.scene, chunk.proposals, recipe)
    skipped_frames, selector = SkippedFrames(scene_id=chunk.capture.scene.name), None
    if (frames := _open_frames(chunk.capture, skipped_frames)) is not None:
        selector = FrameSelector(frames, chunk.capture, candidates, recipe, skipped_frames, needs_legacy_jpeg)
    tasks = []
    for example in chunk.examples:
        result, marked_frame = AnnotationResult(replace(example, landmarks=None)), None
        try:
            if (target_index := candidates.index_by_ground_truth_id.get(example.target)) is None:
                raise RejectionError(RejectionReason.TARGET_UNMATCHED, f"none overlaps it by {recipe.min_target_iou}")
            result.target_tag = candidates.tag_numbers[target_index]
            if parse_tag_numbers(example.text):
                raise RejectionError(RejectionReason.ALREADY_TAGGED)
            if selector is None:
                raise RejectionError(RejectionReason.NO_FRAME, "the scene has no frames")
            marked_frame = selector.select_frame(example, target_index, render=render_frames)
            result.frame_number = marked_frame.frame_number
        except RejectionError as rejection:
            if render_frames or rejection.reason not in _FRAME_REASONS:
                result.rejection_reason, result.detail = rejection.reason, rejection.detail
        tasks.append(AnnotationTask(result=result, candidates=candidates, marked_frame=marked_frame))
    return PreparedChunk(tasks=tasks, skipped_frames=skipped_frames)


async def run_task(
    task: AnnotationTask, annotator: Annotator, recipe: AnnotationRecipe, rating_fraction: float
) -> AnnotationResult:
    """Annotate, validate and rate one description. Update `task.result` and return it."""
    result, frame = task.result, task.marked_frame
    if result.rejection_reason or result.target_tag is None:
        return result
    # The image is a VLM's only source of tags, so any other tag is hallucinated.
    valid_tags = frame.marked_tags if frame and frame.jpeg and recipe.refine_marks else task.candidates.tag_numbers
    try:
        result.tagged_text = await annotator.annotate_description(task)  # retained if validation fails
        result.tagged_text = validate_annotation(result.example.text, result.tagged_text, result.target_tag, valid_tags)
        result.landmarks = _find_landmark_ids(task, result.tagged_text)
    except RejectionError as rejection:
        result.rejection_reason, result.detail = rejection.reason, rejection.detail
        result.request_error = rejection.request_error

    # As in the paper, rejected outputs are rated too. Seeding by key makes the samples of two fractions nested.
    tagged_text = result.tagged_text
    if tagged_text and parse_tag_numbers(tagged_text) and random.Random(result.example.key).random() < rating_fraction:
        try:
            result.rating = await annotator.rate_annotation(task, tagged_text)
        except RejectionError as rejection:
            result.detail = "; ".join(filter(None, [result.detail, f"not rated: {rejection.reason}"]))
            result.request_error = rejection.request_error
    return result


def _find_landmark_ids(task: AnnotationTask, tagged_text: str) -> tuple[str, ...]:
    """Return the distinct ground-truth ids of the tagged objects other than the target, in order of mention."""
    object_ids = (
        task.candidates.ground_truth_id_by_tag.get(tag_number)
        for tag_number in parse_tag_numbers(tagged_text)
        if tag_number != task.result.target_tag
    )
    target_id = task.result.example.target
    return tuple(dict.fromkeys(object_id for object_id in object_ids if object_id and object_id != target_id))


def _open_frames(capture: Capture, skipped_frames: SkippedFrames) -> FrameSequence | None:
    """Return None if the capture has no readable recording. Record any error in `skipped_frames`."""
    try:
        frames = capture.open_frames()
    except (InputError, OSError) as error:
        skipped_frames.read_errors[None] = str(error)
        return None
    if frames is not None and frames.corruption_message:
        skipped_frames.read_errors[None] = frames.corruption_message
    return frames
