"""`Example`, the representation that every language dataset is converted to, and its validation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gevlm.data.pose import UNKNOWN_POSE, Pose
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.io.table_rows import TableRow, is_valid_unicode

MAX_TEXT_CHARACTERS = 1000
# Values of `Example.subsets`. They are stored, so they must not change.
MODEL_LABELED_SUBSET = "model-labelled landmarks"  # `landmarks` come from `gevlm annotate`, and may be incomplete
USER_TEXT_SUBSET = "own words"  # from a user's table of sentences
SPEAKER_POSITION_SUBSET = "from a position"  # `speaker_pose.position` is set
VIEW_LABEL_SUBSET = "view-labelled"  # `text` assumes the heading of `camera_pose`

Task = Literal[
    "ground",  # `text` refers to `target`
    "find",  # `text` refers to zero or more `targets`
    "answer",  # `text` is a question, with reference `answers` and optional `targets`
    "caption",  # `text` is a reference caption of `target`
    "name",  # `text` is the class label of `target`
    "locate",  # `text` describes the speaker's location
]


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a dataset. Object ids refer to the ground-truth object set, and are always strings."""

    key: str  # unique within the dataset
    scene_id: str
    text: str
    target: str = ""  # an object id
    target_name: str = ""  # the target's class, as the dataset names it
    landmarks: tuple[str, ...] | None = None  # ids of the other objects that `text` mentions; None if unknown
    # Recorded with the dataset, in the scene frame, and not part of the query: ScanRefer's annotator camera, which
    # reveals the target, or SQA3D's speaker position. Pointer training uses the heading as a view label, and SQA3D's
    # position as an optional input. Annotation, the object-token VCPE and `evaluate --heading` read it too.
    camera_pose: Pose = UNKNOWN_POSE
    # Stated by the speaker, and part of the query. The rotation is in the scene frame, the position in the file frame.
    speaker_pose: Pose = UNKNOWN_POSE
    subsets: tuple[str, ...] = ()  # evaluation subsets, and the `*_SUBSET` flags that sampling and storage read
    task: Task = "ground"
    targets: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()  # in a `gevlm annotate` output, `text` with object tags inserted
    situations: tuple[str, ...] = ()  # descriptions of the speaker's location: the original, then its paraphrases

    @property
    def speaker_position(self) -> tuple[float, ...] | None:
        """`speaker_pose.position`, in the form of `Query.position`."""
        return None if self.speaker_pose.position is None else tuple(self.speaker_pose.position.tolist())

    @property
    def known_pose(self) -> Pose:
        """`speaker_pose`, with its unknown parts taken from `camera_pose`. It can leak the target.

        Each part keeps the frame of the field that it comes from.
        """
        speaker, camera = self.speaker_pose, self.camera_pose
        return Pose(
            rotation=camera.rotation if speaker.rotation is None else speaker.rotation,
            position=camera.position if speaker.position is None else speaker.position,
        )


class ExampleRow(NamedTuple):
    """An example with the table row that it was parsed from, for error messages."""

    row: TableRow
    example: Example


def validate_text(text: str) -> str:
    """Return `text`, or raise `InputError` if it is invalid Unicode, has no letter or digit, or is too long."""
    if not is_valid_unicode(text):
        raise InputError("the text is not valid Unicode; it has an unpaired surrogate, or a byte that is not UTF-8")
    if not text.strip():
        raise InputError("the text is empty")
    if not any(map(str.isalnum, text)):
        raise InputError("the text has no letter or digit")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"the text has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}")
    return text


def parse_text_column(row: TableRow, column: str) -> str:
    text = row.get_text(column)
    try:
        return validate_text(text)
    except InputError as error:
        raise error.add_context(f"{row.source}, row {row.row_number}: column {column}") from None


def parse_text_list_column(row: TableRow, column: str) -> tuple[str, ...]:
    """Parse a cell that holds a list of texts or ids. A missing cell gives an empty tuple."""
    values = row.cells.get(column) if row.has_value(column) else []
    if not isinstance(values, list):
        raise row.make_error(f"column {column} must be a list")
    texts = tuple(replace(row, cells={column: value}).get_text(column).strip() for value in values if value != "")
    if max(map(len, texts), default=0) > MAX_TEXT_CHARACTERS:
        raise row.make_error(f"column {column} has a text of over {MAX_TEXT_CHARACTERS} characters")
    return texts


def require_unique_keys(example_rows: Iterable[ExampleRow]) -> list[ExampleRow]:
    """Return `example_rows` as a list, or raise `InputError` at the first duplicate `Example.key`."""
    rows_by_key: dict[str, ExampleRow] = {}
    for row, example in example_rows:
        if previous := rows_by_key.get(example.key):
            row_numbers = f"{previous.row.row_number} and {row.row_number}"
            raise InputError(f"{row.source}, rows {row_numbers}: id {example.key} is repeated")
        rows_by_key[example.key] = ExampleRow(row, example)
    return list(rows_by_key.values())


def describe_missing_reference(example: Example, scenes: Mapping[str, Scene]) -> str | None:
    """Return an error message if `example` refers to a scene or object that is not in `scenes`."""
    if example.scene_id not in scenes:
        return f"there are no annotated objects for scene {example.scene_id}"
    for object_id in filter(None, (example.target, *example.targets, *(example.landmarks or ()))):
        if object_id not in scenes[example.scene_id].index_by_id:
            return f"scene {example.scene_id} has no object {object_id}"
    return None


def validate_example(dataset: str, example: Example, scenes: Mapping[str, Scene]) -> None:
    """Raise `InputError` if `example` has a dangling reference, which a later import of its scene can cause."""
    if cause := describe_missing_reference(example, scenes):
        raise InputError(f"{dataset}, description {example.key}: {cause}")
