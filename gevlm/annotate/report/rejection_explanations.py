"""The title and the explanation of each rejection reason, for `report.html`."""

from typing import NamedTuple

from gevlm.annotate.records import RejectionReason


class RejectionExplanation(NamedTuple):
    title: str
    text: str


EXPLANATIONS_BY_REASON = {
    RejectionReason.WRONG_FIRST_ID: RejectionExplanation(
        "The first id is not the target's",
        "The annotator chose another object as the target, or the description mentions a landmark first.",
    ),
    RejectionReason.NAN: RejectionExplanation(
        "An object was not identified",
        "The annotator could not tell which object a mention refers to, for example because several fit.",
    ),
    RejectionReason.NO_ID: RejectionExplanation("No id was added", "The annotator's output has no object id."),
    RejectionReason.UNKNOWN_ID: RejectionExplanation(
        "An id is unknown", "The output has an id that is not in the scene, or is not marked in the frame."
    ),
    RejectionReason.TEXT_ALTERED: RejectionExplanation(
        "The wording was changed", "The output differs from the description in more than ids, whitespace and case."
    ),
    RejectionReason.REFUSED: RejectionExplanation(
        "The request was refused", "The model or its content filter declined to answer."
    ),
    RejectionReason.TRUNCATED: RejectionExplanation(
        "The response was truncated", "The response reached the output token limit. The next run repeats the request."
    ),
    RejectionReason.INVALID_JSON: RejectionExplanation(
        "The response is malformed", "The response is empty, or is not JSON with the required fields."
    ),
    RejectionReason.REQUEST_FAILED: RejectionExplanation(
        "The request failed", "The server returned an error or no response. The next run repeats the request."
    ),
    RejectionReason.TARGET_UNMATCHED: RejectionExplanation(
        "The target was not detected", "No box of the chosen object set overlaps the target enough, so it has no id."
    ),
    RejectionReason.NO_FRAME: RejectionExplanation(
        "There is no usable frame", "The scene has no readable frame with a valid pose to show to the model."
    ),
    RejectionReason.TARGET_OCCLUDED: RejectionExplanation(
        "The target is not visible", "The target is occluded or out of view in every frame that was tried."
    ),
    RejectionReason.ALREADY_TAGGED: RejectionExplanation(
        "The description already has an id", "An id in the source text could not be distinguished from an added one."
    ),
}
