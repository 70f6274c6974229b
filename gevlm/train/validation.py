"""The fixed sample of held-out descriptions on which each checkpoint is validated."""

import random
from collections import defaultdict
from dataclasses import replace

from gevlm.data.example import Example, validate_example
from gevlm.data.pose import UNKNOWN_POSE
from gevlm.data.splits import is_validation_split, may_validate_on_scene
from gevlm.errors import InputError
from gevlm.models.config import ModelConfig
from gevlm.models.packs import TrainingPack
from gevlm.models.registry import get_model_spec
from gevlm.models.tokenizer import TextTokenizer
from gevlm.progress import log_message
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store
from gevlm.training_data.corpus import Corpus

MAX_SCENES = 32
MAX_EXAMPLES_PER_SCENE = 16


def build_validation_packs(
    store: Store, training_corpus: Corpus, config: ModelConfig, tokenizer: TextTokenizer, use_cameras: bool = True
) -> list[TrainingPack]:
    """Return the validation packs, or an empty list if `store` has no validation data that suits the model.

    Without `use_cameras`, an object-token model encodes each scene once instead of once per example.
    """
    examples = _sample_examples(store, training_corpus)
    if not use_cameras:
        examples = [replace(example, camera_pose=UNKNOWN_POSE) for example in examples]
    if not examples:
        return []
    try:
        corpus = _load_validation_corpus(store, training_corpus, examples, config.feature_kind)
        spec = get_model_spec(config)
        return spec.build_validation_packs(corpus, config, tokenizer, examples_per_scene=MAX_EXAMPLES_PER_SCENE)
    except InputError as error:
        log_message(f"Validation is disabled: {error}")
        return []


def _sample_examples(store: Store, training_corpus: Corpus) -> list[Example]:
    """Return grounding examples grouped by scene. The sample is independent of the run's seed."""
    examples_by_scene = defaultdict(list)
    for dataset_name in store.list_datasets():
        if is_validation_split(dataset_name) and not store.get_origin(dataset_name):
            for example in store.read_examples(dataset_name):
                if example.task == "ground" and may_validate_on_scene(example.scene_id):
                    examples_by_scene[example.scene_id].append(example)
    scene_ids = sorted(examples_by_scene.keys() - training_corpus.scenes.keys())
    rng, sample = random.Random(0), []
    for scene_id in rng.sample(scene_ids, min(MAX_SCENES, len(scene_ids))):
        examples = examples_by_scene[scene_id]
        sample += rng.sample(examples, min(MAX_EXAMPLES_PER_SCENE, len(examples)))
    return sample


def _load_validation_corpus(
    store: Store, training_corpus: Corpus, examples: list[Example], feature_kind: str | None
) -> Corpus:
    scenes = store.read_scenes(GROUND_TRUTH_OBJECT_SET, {example.scene_id for example in examples})
    for example in examples:
        validate_example("validation", example, scenes)
    candidate_scenes = store.read_candidate_scenes(training_corpus.object_set, scenes)
    if feature_kind:
        candidate_scenes = store.attach_features(training_corpus.object_set, feature_kind, candidate_scenes)
    return replace(training_corpus, scenes=scenes, candidate_scenes=candidate_scenes, datasets={"validation": examples})
