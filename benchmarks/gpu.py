"""Training and serving on one GPU, through gevlm's trainer and server, with random weights and no network."""

import contextlib
import json
import random
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

from benchmarks.random_backbone import write_random_backbone
from benchmarks.training_throughput import (
    PackFactories,
    compute_throughput,
    measure_baseline,
    measure_trainer,
    record_training_steps,
)
from benchmarks.workload import Workload, add_random_features, build_paper_pack, build_task_mixes, load_workload
from gevlm import ingest
from gevlm.errors import InputError
from gevlm.models.builtin_assembly import fetch_model_location
from gevlm.models.object_token import prompts
from gevlm.models.tokenizer import TextTokenizer
from gevlm.progress import log_message
from gevlm.train.config import TrainConfig
from gevlm.train.recipes import RECIPES, VICUNA_LAYER_COUNT, VICUNA_SHAPE, Recipe
from gevlm.train.state import StepRecord

Stage = Literal["default", "large", "paper", "serve"]

_WORKLOAD_PACK_TOKENS = 384  # typical of the workload's texts of one scene; it only sets the memory estimate
_MAX_PACKS_PER_SCENE = 8


@dataclass(frozen=True, kw_only=True)
class _Sizes:
    small_shape: dict[str, Any]
    large_shape: dict[str, Any]
    # Warmup and timed steps. The warmup includes compilation, and uses up the packs that were prefetched during it.
    default_steps: tuple[int, int]
    large_steps: tuple[int, int]
    paper_steps: tuple[int, int]
    authors_batch_size: int
    serving_seconds: float


_FULL_SIZES = _Sizes(
    small_shape={  # SmolLM2-135M's first layers
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "num_hidden_layers": 6,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    large_shape=VICUNA_SHAPE | {"num_hidden_layers": VICUNA_LAYER_COUNT},
    default_steps=(100, 300),
    large_steps=(10, 30),
    paper_steps=(3, 8),
    authors_batch_size=32,
    serving_seconds=15,
)
_TINY_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 2000,
}
_TINY_SIZES = _Sizes(
    small_shape=_TINY_SHAPE,
    large_shape=_TINY_SHAPE,
    default_steps=(1, 1),
    large_steps=(1, 1),
    paper_steps=(1, 1),
    authors_batch_size=2,
    serving_seconds=2,
)


def benchmark_gpu(
    store: str | None = None,
    stages: tuple[Stage, ...] = ("large", "paper", "serve", "default"),
    model: str | None = None,
    compile: bool = True,
    tiny: bool = False,
) -> dict[str, Any]:
    """Measure training and serving on one GPU. Each stage prints a line of JSON as soon as it ends.

    Args:
        store: A store with training splits and scanrefer/val. By default, generated rooms.
        stages: The default recipe on the store's training data; `large` and `paper` at Vicuna-7B's shape, each beside
            the authors' recipe; and `gevlm serve`.
        model: The trained model to serve. By default, an untrained one of the default recipe's shape.
        compile: Compile the training step, as `gevlm train` does by default.
        tiny: Use tiny models and few steps, to rehearse the command on a CPU.
    """
    from gevlm.distributed.devices import inspect_local_gpus

    if not (tiny or inspect_local_gpus()):
        raise InputError("no GPU is available", hint="--tiny runs without one")
    result: dict[str, Any] = {"benchmark": "gpu"}
    with tempfile.TemporaryDirectory() as directory:
        if store is None:
            store = f"{directory}/store"
            ingest.generate_rooms(store, rooms=40 if tiny else 400, frames=False)
        options = TrainConfig(store=store, out=f"{directory}/run", workers=1, compile=compile)
        runner = _StageRunner(options, _TINY_SIZES if tiny else _FULL_SIZES, Path(directory), model)
        for stage in stages:
            start_time = time.monotonic()
            try:
                with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout
                    result[stage] = getattr(runner, f"measure_{stage}")()
            except Exception as error:  # GPU time is scarce, so the remaining stages still run
                traceback.print_exc()
                result[stage] = {"error": str(error)}
            result[stage]["stage_seconds"] = round(time.monotonic() - start_time)
            print(json.dumps({stage: result[stage]}), flush=True)
    return result


@dataclass
class _StageRunner:
    """Builds each input when a stage first needs it."""

    options: TrainConfig
    sizes: _Sizes
    directory: Path
    model: str | None

    def measure_default(self) -> dict[str, Any]:
        from gevlm.train.run import load_run_corpus
        from gevlm.train.run_plan import resolve_run

        options = replace(self.options, backbone=str(self._small_backbone), steps=sum(self.sizes.default_steps))
        plan = resolve_run(options, load_run_corpus(options), None, time.time()).training
        assert plan is not None
        reports = record_training_steps(plan.trainer_config, plan.workers, plan.dataset, plan.validation_packs)
        return {
            **_summarize_steps([report.record for report in reports], self.sizes.default_steps[0]),
            "sharding": str(plan.trainer_config.sharding),
            "validation_accuracy": reports[-1].validation_accuracy,
        }

    def measure_large(self) -> dict[str, Any]:
        recipe = replace(
            RECIPES["large"].with_model(backbone=str(self._large_backbone)), pack_size=_WORKLOAD_PACK_TOKENS
        )
        scenes = self._workload.scenes
        packs = [partial(entry.build_pointer_pack, self._tokenizer) for entry in scenes]
        examples = [
            partial(self._build_paper_pack, entry.scene, [sample])
            for entry in scenes
            for sample in entry.build_grounding_samples()
        ]
        return self._compare_with_authors("large", recipe, packs, examples, self.sizes.large_steps)

    def measure_paper(self) -> dict[str, Any]:
        mixes = build_task_mixes(self._workload)
        packs = [partial(self._build_paper_pack, mix.scene, mix.samples) for mix in mixes]
        examples = [partial(self._build_paper_pack, mix.scene, [sample]) for mix in mixes for sample in mix.samples]
        return self._compare_with_authors("paper", self._paper_recipe, packs, examples, self.sizes.paper_steps)

    def measure_serve(self) -> dict[str, Any]:
        from benchmarks.serve import measure_server_under_load, save_untrained_model

        if self.model:
            model_directory = Path(fetch_model_location(self.model))
        else:
            recipe = RECIPES["small"].with_model(backbone=str(self._small_backbone))
            model_directory = save_untrained_model(recipe, self.directory, has_interpreter=False)  # no download
        return measure_server_under_load(model_directory, self._workload.scenes, self.sizes.serving_seconds)

    def _compare_with_authors(
        self, name: str, recipe: Recipe, packs: PackFactories, examples: PackFactories, steps: tuple[int, int]
    ) -> dict[str, Any]:
        warmup_steps, timed_steps = steps
        options = replace(self.options, recipe=name)
        ours = measure_trainer(
            recipe, packs, self.directory, warmup_steps=warmup_steps, timed_steps=timed_steps, options=options
        )
        result = _summarize_steps(ours.records, warmup_steps)
        log_message(json.dumps({name: result}))

        authors_recipe = self._paper_recipe.with_model(layers=self.sizes.large_shape["num_hidden_layers"])
        shuffled_examples = random.Random(0).sample(examples, len(examples))
        authors = measure_baseline(
            "authors",
            authors_recipe,
            self._large_backbone,
            ours.workers,
            shuffled_examples,
            self.sizes.authors_batch_size,
        )
        return result | {
            "texts": self._workload.dataset,
            "authors_examples_per_second": round(authors.examples_per_second, 1),
            "vs_authors": round(ours.examples_per_second / authors.examples_per_second, 1),
        }

    @cached_property
    def _workload(self) -> Workload:
        return load_workload(self.options.store, self.directory, _MAX_PACKS_PER_SCENE)

    @cached_property
    def _tokenizer_texts(self) -> list[str]:
        """Texts of every dataset and the paper's prompts, so that a common word is one token."""
        store = self._workload.store
        texts = [example.text for name in store.list_datasets() for example in store.read_examples(name)[::20]]
        texts += [text for entry in self._workload.scenes for text in (*entry.texts, *entry.scene.labels)]
        return texts + [text.lower() for text in texts] + _list_prompt_texts()

    @cached_property
    def _small_backbone(self) -> Path:
        return write_random_backbone(self.directory / "small", self.sizes.small_shape, self._tokenizer_texts)

    @cached_property
    def _large_backbone(self) -> Path:
        return write_random_backbone(self.directory / "large", self.sizes.large_shape, self._tokenizer_texts)

    @cached_property
    def _tokenizer(self) -> TextTokenizer:
        return TextTokenizer.from_directory(self._large_backbone)

    @cached_property
    def _paper_recipe(self) -> Recipe:
        return add_random_features(RECIPES["paper"].with_model(backbone=str(self._large_backbone)))

    @cached_property
    def _build_paper_pack(self) -> Any:
        return partial(build_paper_pack, config=self._paper_recipe.model, tokenizer=self._tokenizer)


def _list_prompt_texts() -> list[str]:
    """Return the source of the prompts' module, which contains every word of their templates."""
    return Path(prompts.__file__).read_text().splitlines()


def _summarize_steps(records: list[StepRecord], warmup_steps: int) -> dict[str, Any]:
    """A slowest step far above the median shows a recompilation, or a wait for data, within the timed steps."""
    timed_seconds = [record.seconds for record in records[warmup_steps:]]
    return {
        "examples_per_second": round(compute_throughput(records[warmup_steps:]), 1),
        "median_step_seconds": round(median(timed_seconds), 3),
        "slowest_step_seconds": round(max(timed_seconds), 3),
        "warmup_seconds": round(sum(record.seconds for record in records[:warmup_steps]), 1),
        "last_loss": round(records[-1].loss, 3),
    }
