"""The records that pass between the annotation steps, and the interface of an annotator."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from gevlm.annotate.candidates import CandidateObjects
from gevlm.data.example import Example

NAN_OUTPUT = "NAN"  # an annotator's output if it cannot identify every mentioned object


class RejectionReason(StrEnum):
    """The values are stored in `rows.jsonl` and `report.json`. The first four are from table 6 of the GeVLM paper."""

    WRONG_FIRST_ID = "Inconsistent first ObjId"
    NAN = "NaN values"
    NO_ID = "No ObjId"
    UNKNOWN_ID = "Invalid ObjId range"
    TEXT_ALTERED = "Description altered"
    REFUSED = "Refused"
    TRUNCATED = "Truncated"
    INVALID_JSON = "Broken JSON"
    REQUEST_FAILED = "Request failed"
    TARGET_UNMATCHED = "Target not among the objects"
    NO_FRAME = "No usable frame"
    TARGET_OCCLUDED = "Target hidden in every frame"
    ALREADY_TAGGED = "Text already holds an id"


class RejectionError(Exception):
    """Reject one description without affecting the others. `detail` is stored in `rows.jsonl`."""

    def __init__(self, reason: RejectionReason, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    @property
    def request_error(self) -> str | None:
        return self.detail if self.reason == RejectionReason.REQUEST_FAILED else None


class TokenUsage(NamedTuple):
    input_tokens: int
    output_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, kw_only=True)
class RequestRecord:
    cache_key: str
    usage: TokenUsage
    was_cached: bool


@dataclass(frozen=True, kw_only=True)
class Rating:
    score: int  # from 1 to 5
    reasons: str


@dataclass(frozen=True, kw_only=True)
class MarkedFrame:
    """A video frame with object tags. The last three fields are empty unless the frame was rendered."""

    frame_number: int
    marked_tags: frozenset[int]
    size: tuple[int, int]  # width and height in pixels
    jpeg: bytes = b""
    digest: str = ""  # of the frame and its marks; independent of how they are drawn and encoded
    legacy_jpeg: bytes = b""  # for the format 1 cache key; empty if the cache has no such entries


@dataclass
class AnnotationResult:
    example: Example  # with `landmarks` set to None, so that no annotator can read them
    target_tag: int | None = None
    frame_number: int | None = None
    tagged_text: str | None = None  # the annotator's raw output if it was rejected
    landmarks: tuple[str, ...] = ()  # ground-truth ids, in order of mention
    rejection_reason: RejectionReason | None = None
    detail: str = ""
    rating: Rating | None = None
    requests: list[RequestRecord] = field(default_factory=list)
    request_error: str | None = None  # why the annotation request or the rating request failed

    @property
    def is_kept(self) -> bool:
        return self.rejection_reason is None


@dataclass(kw_only=True)
class AnnotationTask:
    """An annotator's input for one description, and the result that the steps fill in."""

    result: AnnotationResult
    candidates: CandidateObjects
    marked_frame: MarkedFrame | None


class Annotator(Protocol):
    """Both methods may raise `RejectionError`."""

    async def annotate_description(self, task: AnnotationTask) -> str:
        """Return the description with a tag after each object mention, or `NAN_OUTPUT`."""

    async def rate_annotation(self, task: AnnotationTask, tagged_text: str) -> Rating:
        """Rate the completeness and correctness of `tagged_text`."""
