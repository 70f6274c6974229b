"""Loading of a run's training scenes and examples, with checks against leakage of held-out scenes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gevlm.data.example import MODEL_LABELED_SUBSET, Example, validate_example
from gevlm.data.scene import ObjectFeatures, Scene
from gevlm.data.splits import find_held_out_scenes, is_training_split, may_train_without_text
from gevlm.errors import InputError, Option
from gevlm.readers.datasets.phraserefer import PHRASEREFER_ANNOTATOR
from gevlm.readers.scannet.metadata import get_official_splits
from gevlm.store import GROUND_TRUTH_OBJECT_SET, PROPOSALS, RULE_BASED_ANNOTATOR, DatasetOrigin, Store
from gevlm.store.derived_datasets import load_examples, resolve_stored_dataset

NO_FEATURES = "none"  # the `feature_kind` that ignores the store's point features


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    """What a recipe and its architecture require of the corpus. `Recipe.get_corpus_options` builds it."""

    default_datasets: tuple[str, ...] = ()  # empty for every training split
    use_detailed_scanrefer: bool = False
    prefer_proposals: bool = False  # the default object set is PROPOSALS, if the store has it
    merge_landmark_labels: bool = True  # if False, each `gevlm annotate` output is its own `Corpus.datasets` entry
    include_scenes_without_text: bool = False
    require_features_for_all_scenes: bool = False


@dataclass(frozen=True, kw_only=True)
class Corpus:
    scenes: dict[str, Scene]  # the ground-truth objects, by scene id
    datasets: dict[str, list[Example]]
    object_set: str
    candidate_scenes: dict[str, Scene]  # the model's input: the objects of `object_set`, with any point features
    landmark_example_counts: dict[str, int]  # `gevlm annotate` output name -> examples that use its landmarks
    digest: str  # of the content; stored in run.json

    @property
    def features(self) -> ObjectFeatures | None:
        """The point features of any one scene. All scenes have the same kind and dimension."""
        return next((scene.features for scene in self.candidate_scenes.values() if scene.features), None)


_DEFAULT_OPTIONS = CorpusOptions()


def get_default_object_set(store: Store, options: CorpusOptions) -> str:
    has_proposals = options.prefer_proposals and PROPOSALS in store.list_object_sets()
    return PROPOSALS if has_proposals else GROUND_TRUTH_OBJECT_SET


def load_corpus(
    store: Store,
    dataset_names: Sequence[str] = (),
    options: CorpusOptions = _DEFAULT_OPTIONS,
    object_set: str | None = None,
    feature_kind: str | None = None,
) -> Corpus:
    """Load and validate the training data from one version of `store`.

    Args:
        dataset_names: By default, `options.default_datasets`.
        object_set: The objects that the model chooses among.
        feature_kind: The kind of point features, or `NO_FEATURES`. By default, the kind that `object_set` has.
    """
    store = store.pin_version()
    object_set = object_set or get_default_object_set(store, options)
    selected_names = _select_datasets(store, dataset_names, options, object_set)
    datasets = {name: load_examples(store, name) for name in selected_names}
    landmark_example_counts = _merge_landmark_labels(store, datasets) if options.merge_landmark_labels else {}

    scenes = store.read_scenes(
        GROUND_TRUTH_OBJECT_SET, {example.scene_id for examples in datasets.values() for example in examples}
    )
    official_splits = get_official_splits(store.read_scans())
    held_out_scenes = find_held_out_scenes(
        store.list_datasets(),
        lambda name: (example.scene_id for example in store.read_examples(name, allow_stale=True)),
        official_splits,
    )
    if options.include_scenes_without_text and not dataset_names:
        scenes |= {
            scene_id: scene
            for scene_id, scene in store.read_scenes(GROUND_TRUTH_OBJECT_SET).items()
            if may_train_without_text(scene_id, held_out_scenes, official_splits)
        }
    if not scenes:
        raise InputError(f"{store.location} has no scene to train on: all are held out for evaluation")

    for name, examples in datasets.items():
        if not is_training_split(name):
            raise InputError(f"{name} is an evaluation split; the name of a training split begins with train")
        if not options.merge_landmark_labels and (origin := store.get_origin(name)) and origin.objects != object_set:
            raise InputError(f"{name} has the ids of the object set {origin.objects}, but this run uses {object_set}")
        _validate_examples(name, examples, scenes, held_out_scenes)

    candidate_scenes = store.read_candidate_scenes(object_set, scenes)
    candidate_scenes = _attach_features(store, object_set, feature_kind, candidate_scenes, options)
    return Corpus(
        scenes=scenes,
        datasets=datasets,
        object_set=object_set,
        candidate_scenes=candidate_scenes,
        landmark_example_counts=landmark_example_counts,
        digest=_compute_digest(store, selected_names, scenes, object_set, candidate_scenes),
    )


def _select_datasets(store: Store, requested: Sequence[str], options: CorpusOptions, object_set: str) -> list[str]:
    stored_names = store.list_datasets()
    names = set(requested or options.default_datasets or filter(is_training_split, stored_names))
    if not names and not options.include_scenes_without_text:
        raise InputError(f"{store.location} has no split named train", hint="import one, or run `gevlm generate`")
    if not requested:
        missing_names = sorted({resolve_stored_dataset(store, name) for name in names}.difference(stored_names))
        if missing_names:
            raise InputError(
                f"the recipe's default datasets need {', '.join(missing_names)}, which {store.location} lacks",
                hint=["import them, or select other datasets with ", Option("datasets")],
            )
    if options.use_detailed_scanrefer:
        names.update(_find_detailed_datasets(store, requested, object_set))
    return sorted(names)


def _find_detailed_datasets(store: Store, requested: Sequence[str], object_set: str) -> list[str]:
    """Return one `gevlm annotate` output per source dataset: the best by `_rank_annotator`."""
    source_names = {resolve_stored_dataset(store, name) for name in requested} or {"scanrefer/train"}
    origins = {
        name: origin
        for name in filter(is_training_split, store.list_datasets())
        if (origin := store.get_origin(name)) and origin.dataset in source_names and origin.objects == object_set
    }
    if not origins:
        raise InputError(
            f"the recipe needs DetailedScanRefer with the ids of the object set {object_set}",
            hint=[
                "create it with `gevlm annotate`, import it with `gevlm import detailedscanrefer`, or pass ",
                Option("detailed", False),
            ],
        )
    preferred_last = sorted(origins, key=lambda name: -_rank_annotator(origins[name]))
    return list({origins[name].dataset: name for name in preferred_last}.values())


def _rank_annotator(origin: DatasetOrigin) -> int:
    """Return 0 for people's labels, 1 for a language model's, and 2 for the rule-based annotator's."""
    return {PHRASEREFER_ANNOTATOR: 0, RULE_BASED_ANNOTATOR: 2}.get(origin.labelled_by, 1)


def _merge_landmark_labels(store: Store, datasets: dict[str, list[Example]]) -> dict[str, int]:
    """Merge each `gevlm annotate` output into its source dataset, in place, so that no description is duplicated.

    The source's landmarks take precedence, then those of the best annotator by `_rank_annotator`.

    Returns:
        For each `gevlm annotate` output, the number of examples that took their landmarks from it.
    """
    origins = {name: origin for name in datasets if (origin := store.get_origin(name)) and origin.dataset in datasets}
    example_counts = dict.fromkeys(origins, 0)
    for name in sorted(origins, key=lambda name: _rank_annotator(origins[name])):
        landmarks_by_key = {_get_description_key(example): example.landmarks for example in datasets.pop(name)}
        examples = datasets[origins[name].dataset]
        for index, example in enumerate(examples):
            if example.landmarks is None and (landmarks := landmarks_by_key.get(_get_description_key(example))):
                examples[index] = _mark_landmarks_incomplete(replace(example, landmarks=landmarks))
                example_counts[name] += 1
    for name, examples in datasets.items():
        if (origin := store.get_origin(name)) and origin.labelled_by == PHRASEREFER_ANNOTATOR:  # without its source
            examples[:] = map(_mark_landmarks_incomplete, examples)
    return example_counts


def _mark_landmarks_incomplete(example: Example) -> Example:
    return replace(example, subsets=(*example.subsets, MODEL_LABELED_SUBSET))


def _get_description_key(example: Example) -> tuple[str, str, str]:
    return example.scene_id, example.text, example.target


def _validate_examples(
    dataset_name: str, examples: list[Example], scenes: dict[str, Scene], held_out_scenes: Mapping[str, str]
) -> None:
    for example in examples:
        if reason := held_out_scenes.get(example.scene_id):
            raise InputError(
                f"{dataset_name} describes {example.scene_id}, which is held out by {reason}",
                hint=["remove the scene from the file, or select other datasets with ", Option("datasets")],
            )
        if example.task == "answer" and not example.answers:
            raise InputError(f"{dataset_name}, question {example.key}: it has no answer to train on")
        validate_example(dataset_name, example, scenes)


def _attach_features(
    store: Store, object_set: str, feature_kind: str | None, scenes: dict[str, Scene], options: CorpusOptions
) -> dict[str, Scene]:
    stored_kinds = store.list_feature_kinds(object_set)
    if feature_kind == NO_FEATURES or not (feature_kind or stored_kinds):
        return scenes
    if feature_kind is None and len(stored_kinds) > 1:
        raise InputError(
            f"the object set {object_set} has several kinds of features ({', '.join(stored_kinds)})",
            hint=["select one with ", Option("features")],
        )
    feature_kind = feature_kind or stored_kinds[0]
    scenes = store.attach_features(object_set, feature_kind, scenes)
    missing_ids = [scene_id for scene_id, scene in scenes.items() if scene.features is None]
    if missing_ids and (options.require_features_for_all_scenes or feature_kind not in stored_kinds):
        raise InputError(
            f"{len(missing_ids):,} scenes of the object set {object_set}, such as {missing_ids[0]}, "
            f"have no {feature_kind} features",
            hint=["run `gevlm features`, or pass ", Option("features", NO_FEATURES)],
        )
    if len({scene.features.values.shape[1] for scene in scenes.values() if scene.features}) > 1:
        raise InputError(f"the {feature_kind} features of the object set {object_set} differ in dimension")
    return scenes


def _compute_digest(
    store: Store,
    dataset_names: Sequence[str],
    scenes: dict[str, Scene],
    object_set: str,
    candidate_scenes: dict[str, Scene],
) -> str:
    """Hash the corpus. Existing runs resume only if the hashed bytes stay the same."""
    digest = hashlib.sha256()
    for name in dataset_names:
        digest.update(store.get_dataset_digest(resolve_stored_dataset(store, name)).encode())
    for scene_id in sorted(scenes):
        digest.update(scenes[scene_id].digest())
        if object_set != GROUND_TRUTH_OBJECT_SET:
            digest.update(candidate_scenes[scene_id].digest())
        if features := candidate_scenes[scene_id].features:
            digest.update(features.values.tobytes())
    return digest.hexdigest()[:20]
