"""`DatasetSpec`: everything that depends on which dataset an example comes from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gevlm.data.example import Example, ExampleRow
from gevlm.data.scene import Scene
from gevlm.readers.scannet.metadata import Scan

type LoadScenes = Callable[[set[str]], Mapping[str, Scene]]  # returns the annotated scenes with these ids

TEMPLATED_TEXT_WEIGHT = 0.3  # templated text is less informative than human-written text


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """How a dataset is imported, trained on and evaluated. `Example.task` selects the evaluator."""

    name: str  # the part before the slash in "nr3d/train"

    # Import
    read_examples: Callable[[Path], list[ExampleRow]] | None = None  # enables `gevlm import <name>`
    # Converts an example's poses to the aligned frame, using the store's scans and annotated scenes.
    align_example: Callable[[ExampleRow, Mapping[str, Scan], Mapping[str, Scene]], Example] | None = None
    mixes_splits: bool = False  # one file has all splits, so a training import requires ScanNet's split lists

    # A derived dataset has no files. It is computed on read from the same split of `source_dataset`.
    source_dataset: str | None = None
    derive_examples: Callable[[list[Example], LoadScenes], list[Example]] | None = None

    # Training
    sampling_weight: float = 1.0  # of each grounding example, relative to those of other datasets
    has_referring_captions: bool = False  # its captions distinguish the target from distractors

    # Evaluation
    is_scored_by_iou: bool = False  # reports accuracy at IoU thresholds, even on the annotated boxes
    has_uniqueness_subsets: bool = False  # reports ScanRefer's "unique" and "multiple" subsets
    subset_names: tuple[str, ...] = ()  # the subsets to report, in order


def derive_caption_examples(examples: list[Example], load_scenes: LoadScenes) -> list[Example]:
    """Convert grounding examples to captioning examples, with each description as its target's reference caption."""
    return [replace(example, task="caption", subsets=()) for example in examples]
