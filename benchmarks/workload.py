"""The workload shared by gevlm and the baselines: descriptions of scenes that each have 100 distinct boxes."""

import os
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gevlm import ingest
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.scene import ObjectFeatures, Scene
from gevlm.errors import InputError
from gevlm.geometry.cameras import make_pitched_rotation
from gevlm.models.object_token import prompts
from gevlm.models.object_token.inputs import PromptSample, build_object_token_pack
from gevlm.models.packs import TrainingPack
from gevlm.models.pointer.dataset import build_training_pack
from gevlm.models.pointer.grounding_sampler import GroundingSample
from gevlm.models.speaker_requirements import find_required_inputs
from gevlm.models.tokenizer import TextTokenizer
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store
from gevlm.synthetic.questions import generate_question_examples
from gevlm.train.recipes import Recipe
from tests.support.scene_joining import pad_with_scenes

OBJECTS_PER_SCENE = 100
TEXTS_PER_SCENE = 16
# The number of samples of each of the paper's tasks in a pack of `TEXTS_PER_SCENE`.
SAMPLES_PER_TASK = {
    "scanrefer": 3,
    "scan2cap": 2,
    "detailed": 1,
    "scanqa": 2,
    "sqa3d": 2,
    "multi3drefer": 2,
    "nr3d": 2,
    "objalign": 2,
}
_TASKS_WITH_CAMERA = ("scanrefer", "scan2cap", "detailed")
_SCANREFER_DATASET = "scanrefer/val"  # the largest available ScanRefer split; models trained on it here are discarded
_RANDOM_FEATURES = ObjectFeatures(
    "random", np.random.default_rng(0).normal(size=(OBJECTS_PER_SCENE, 1024)).astype(np.float32)
)


@dataclass(frozen=True, kw_only=True)
class BenchmarkScene:
    scene: Scene
    texts: list[str]
    target_indices: list[int]

    def build_pointer_pack(self, tokenizer: TextTokenizer, text_slice: slice = slice(None)) -> TrainingPack:
        candidates = merge_duplicate_boxes(replace(self.scene))  # a copy, so that no cached property is reused
        samples = [
            GroundingSample(text=text, target_indices=(target_index,))
            for text, target_index in zip(self.texts, self.target_indices, strict=True)
        ]
        return build_training_pack(candidates, samples[text_slice], candidates.merged_indices, tokenizer)

    def build_grounding_samples(self) -> list[PromptSample]:
        """Return the object-token model's grounding sample for each text."""
        return [
            PromptSample(prompt=prompts.build_grounding_prompt(text), answer=(target_index, "."))
            for text, target_index in zip(self.texts, self.target_indices, strict=True)
        ]


class Workload(NamedTuple):
    store: Store
    dataset: str
    scenes: list[BenchmarkScene]


class TaskMix(NamedTuple):
    """One scene with `SAMPLES_PER_TASK` samples of each task."""

    scene: Scene
    samples: list[PromptSample]


def add_random_features(recipe: Recipe) -> Recipe:
    """Return `recipe` with a model that takes the random point features of `build_paper_pack`."""
    return recipe.with_model(feature_kind=_RANDOM_FEATURES.kind, feature_dim=_RANDOM_FEATURES.values.shape[1])


def build_paper_pack(scene: Scene, samples: list[PromptSample], config: Any, tokenizer: TextTokenizer) -> TrainingPack:
    """Build an object-token pack whose prompt lists every box, so that the object list has 200 tokens."""
    scene = replace(scene, features=_RANDOM_FEATURES)
    return build_object_token_pack(scene, samples, config, tokenizer, np.arange(OBJECTS_PER_SCENE))


def load_workload(store_location: str | None, temporary_directory: Path, max_packs_per_scene: int = 1) -> Workload:
    """Load ScanRefer from the store or from GEVLM_TEST_DATA. Without either, generate rooms and descriptions.

    The entries of one scene have different texts and padding scenes.
    """
    store = Store(store_location or _create_store(temporary_directory / "store"))
    dataset = _SCANREFER_DATASET if _SCANREFER_DATASET in store.list_datasets() else "generated/train"
    examples_by_scene = defaultdict(list)
    for example in store.read_examples(dataset):
        if not find_required_inputs(example.text):  # the benchmarks send no speaker position
            examples_by_scene[example.scene_id].append(example)
    scenes, rng = store.read_scenes(GROUND_TRUTH_OBJECT_SET, examples_by_scene), random.Random(0)

    def sample_padding_scene() -> Scene:
        return merge_duplicate_boxes(rng.choice(list(scenes.values()))).scene

    benchmark_scenes = []
    for scene_id, examples in sorted(examples_by_scene.items()):
        scene = scenes[scene_id]
        has_duplicates = len(merge_duplicate_boxes(scene).scene) < len(scene)
        if len(examples) < TEXTS_PER_SCENE or has_duplicates or len(scene) > OBJECTS_PER_SCENE:
            continue
        pack_count = min(max_packs_per_scene, len(examples) // TEXTS_PER_SCENE)
        selected_examples = rng.sample(examples, pack_count * TEXTS_PER_SCENE)
        benchmark_scenes += [
            BenchmarkScene(
                scene=pad_with_scenes(scene, sample_padding_scene, OBJECTS_PER_SCENE, gap=1),
                texts=[example.text for example in sampled_examples],
                target_indices=[scene.index_by_id[example.target] for example in sampled_examples],
            )
            for sampled_examples in batched(selected_examples, TEXTS_PER_SCENE, strict=False)
        ]
    if not benchmark_scenes:
        raise InputError(f"{dataset} has no scene with {TEXTS_PER_SCENE} descriptions")
    rng.shuffle(benchmark_scenes)
    return Workload(store, dataset, benchmark_scenes)


def list_question_datasets(store: Store) -> list[str]:
    return [name for name in ("scanqa/val", "sqa3d/val") if name in store.list_datasets()]


def build_task_mixes(workload: Workload) -> list[TaskMix]:
    """Approximate the paper's task mix. Descriptions double as captions, and no two samples share a camera."""
    rng = random.Random(0)
    question_pools = [workload.store.read_examples(name) for name in list_question_datasets(workload.store)]
    question_pools = question_pools or [generate_question_examples(workload.scenes[0].scene, 100, rng)]

    def build_sample(task: str, text: str, target_index: int) -> PromptSample:
        rotation = make_pitched_rotation(rng.uniform(0, 6.28), rng.random())
        question = rng.choice(question_pools[0 if task == "scanqa" else -1])
        answer: prompts.PromptParts
        match task:
            case "scanrefer":
                prompt, answer = prompts.build_grounding_prompt(text), (target_index, ".")
            case "scan2cap":
                prompt, answer = prompts.build_caption_prompt(target_index), (text,)
            case "detailed":
                split = len(text) // 3
                prompt, answer = prompts.build_tagging_prompt(text), (text[:split], target_index, text[split:], 0)
            case "multi3drefer":
                prompt = prompts.build_multi_target_prompt(text)
                answer = prompts.format_multi_target_answer([target_index])
            case "nr3d":
                prompt, answer = prompts.build_referring_caption_prompt(target_index), (text,)
            case "objalign":
                prompt, answer = prompts.build_naming_prompt(target_index), (target_index, "is the chair.")
            case _:
                prompt = prompts.build_question_prompt(question.text, next(iter(question.situations), None))
                answer = prompts.format_sentence(question.answers[0])
        camera_rotation = rotation if task in _TASKS_WITH_CAMERA else None
        return PromptSample(prompt=prompt, answer=answer, camera_rotation=camera_rotation)

    tasks = [task for task, count in SAMPLES_PER_TASK.items() for _ in range(count)]
    return [
        TaskMix(entry.scene, list(map(build_sample, tasks, entry.texts, entry.target_indices, strict=True)))
        for entry in workload.scenes
    ]


def _create_store(directory: Path) -> str:
    location = str(directory)
    if data_directory := os.environ.get("GEVLM_TEST_DATA"):
        root = Path(data_directory)
        ingest.import_objects(root / "objects/annotated.parquet", location)
        ingest.import_dataset("scanrefer", root / "scanrefer/ScanRefer_filtered_val.json", location, "val")
        ingest.import_dataset("scanqa", root / "scanqa/ScanQA_v1.0_val.json", location, "val")
        ingest.import_scannet(root / "scannet", location)
        ingest.import_dataset(
            "sqa3d", root / "sqa3d/balanced/v1_balanced_questions_val_scannetv2.json", location, "val"
        )
    else:
        ingest.generate_rooms(location, rooms=200)
    return location
