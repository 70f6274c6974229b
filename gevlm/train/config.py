"""The options of a training run. Each field is a flag of `gevlm train`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro
from pydantic import Field, PositiveInt

from gevlm.config_validation import PositiveFiniteFloat, validate_fields
from gevlm.errors import InputError, Option
from gevlm.models.metadata import read_metadata
from gevlm.models.object_token.config import Coordinates
from gevlm.models.registry import MODEL_SPECS, get_model_spec
from gevlm.train.curriculum import apply_curriculum
from gevlm.train.fine_tuning import build_fine_tuning_recipe
from gevlm.train.recipes import RECIPES, Recipe

Precision = Literal["bf16", "fp32"]
MAX_OBJECT_TOKENS = 500
# With `from_model`, the trained model determines these.
_MODEL_OPTIONS = ("recipe", "backbone", "layers", "lora_layers", "object_tokens", "features")

if TYPE_CHECKING:
    RecipeName = str
else:
    RecipeName = Literal[tuple(RECIPES)]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Train a model on a store's datasets. Run the same command again to resume."""

    store: str
    """The store that holds the training data."""
    out: str
    """The run's directory or s3:// URI. The trained model is written to OUT/model."""
    recipe: RecipeName = "small"
    """The model and its hyperparameters."""
    from_model: Annotated[str | None, tyro.conf.arg(name="from", metavar="MODEL")] = None
    """Fine-tune this trained model, or `builtin`, on the store's scenes, which need no text."""
    datasets: tuple[str, ...] = ()
    """Such as nr3d/train. By default, every split whose name begins with "train", or the paper's datasets."""
    minutes: PositiveFiniteFloat | None = None
    """The approximate time budget, including start-up. By default 60; 10 for `small` on GPUs; 5 with --from; or the
    paper's 3 epochs."""
    steps: PositiveInt | None = None
    """The exact number of optimizer steps, instead of a time budget."""
    workers: PositiveInt | None = None
    """By default the largest divisor of --packs-per-step (if unset, 4 for small) within the GPU or core count."""
    packs_per_step: PositiveInt | None = None
    """The global batch size, in packs (one scene with its queries). By default the recipe's, for CPUs or GPUs."""
    precision: Precision | None = None
    """Of the frozen backbone and Muon's orthogonalization. By default bf16 if the device supports it.

    fp32 also disables the int8 layers of the small recipe's model.
    """
    zero: Literal[1, 2, 3] | None = None
    """The ZeRO stage. By default, this and the next two options take the fastest values that fit in memory."""
    activation_checkpointing: bool | None = None
    """Recompute each layer's activations in the backward pass instead of storing them."""
    offload: bool | None = None
    """Offload LoRA's optimizer state to host memory."""
    compile: bool = True
    """On a GPU, compile the training step with torch.compile."""
    backbone: str | None = None
    """A Llama-like model: a name on the Hugging Face Hub, or a directory."""
    layers: PositiveInt | None = None
    """Keep only this many of the backbone's first layers."""
    lora_layers: PositiveInt | None = None
    """Apply LoRA to this many of the last kept layers. A pointer model's backward pass skips the others."""
    vcpe: bool = True
    """Use viewpoint-consistent position encoding."""
    dace: bool = True
    """Use distance-aware cross-entropy instead of plain cross-entropy."""
    dace_temperature: PositiveFiniteFloat | None = None
    """By default 0.03."""
    interpreter: bool | None = None
    """Pointer recipes: add the interpreter, which evaluates English commands and questions exactly.

    It is the default, except with a --backbone directory or --from a model without one, which download nothing.
    """
    objects: str | None = None
    """Object-token recipes: the object set to train on. By default mask3d, or annotated if the store lacks it."""
    features: str | None = None
    """The kind of point features, such as uni3d-g, or "none". By default, the kind that the object set has."""
    detailed: bool | None = None
    """Object-token recipes: train on DetailedScanRefer too. By default, only with the paper's datasets."""
    coordinates: Coordinates = "rotated"
    """Object-token recipes: the coordinate frame of VCPE's input. "camera" leaks the target."""
    object_tokens: Annotated[int, Field(gt=0, le=MAX_OBJECT_TOKENS)] = 100
    """Object-token recipes: the maximum number of objects in a scene."""
    curriculum: bool = False
    """Object-token recipes: start with generated lookups and comparisons, and use settings for a small backbone."""
    learning_rate: PositiveFiniteFloat | None = None
    """The peak learning rate. By default, the recipe's."""
    checkpoint_every: PositiveInt | None = None
    """The number of steps between validated checkpoints. By default 200; 1,000 for `small` on GPUs."""
    seed: int = 0
    """The seed of weight initialization, data sampling and dropout."""

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.minutes is not None and self.steps is not None:
            raise InputError(["set ", Option("minutes"), " or ", Option("steps"), ", not both"])
        if self.from_model:
            for name in filter(self._is_overridden, _MODEL_OPTIONS):
                raise InputError([Option(name), " cannot be changed with ", Option("from_model")])
            return
        for name in self._list_architecture_overrides():
            recipes = [key for key, recipe in RECIPES.items() if name in get_model_spec(recipe.model).train_options]
            if self.recipe not in recipes:
                raise InputError([Option(name), " requires ", Option("recipe"), f" {' or '.join(recipes)}"])

    def resolve_recipe(self) -> Recipe:
        """Return the named recipe, or the fine-tuning recipe of `from_model`, with this config's overrides."""
        recipe = build_fine_tuning_recipe(self.from_model) if self.from_model else RECIPES[self.recipe]
        spec = get_model_spec(recipe.model)
        for name in self._list_architecture_overrides():
            if name not in spec.train_options:
                raise InputError(f"does not apply to a {recipe.model.architecture} model", field=name)
        if self.from_model and not self.vcpe and "coordinates" not in spec.train_options:
            raise InputError([Option("vcpe"), " cannot be changed with ", Option("from_model")])
        if self.curriculum:
            recipe = apply_curriculum(recipe, self.backbone)
        model = recipe.model
        model_changes = {
            "backbone": self.backbone or model.backbone,
            "layers": self.layers or model.layers,
            "vcpe": self.vcpe and model.vcpe,
            "lora_layers": self.lora_layers or model.lora_layers,
        }
        # The accuracy of int8 is known only for the recipe's backbone.
        if self.precision == "fp32" or (self.backbone and not self.curriculum):
            model_changes["cpu_quantization"] = None
        names = [name for name in spec.train_options if name in spec.config_class.model_fields]
        model_changes |= {name: getattr(self, name) for name in names if self._is_overridden(name)}
        default_detailed = recipe.use_detailed_scanrefer and not self.datasets
        return replace(
            recipe.with_model(**model_changes),
            learning_rate=self.learning_rate or recipe.learning_rate,
            dace_temperature=(self.dace_temperature or recipe.dace_temperature) if self.dace else 0.0,
            use_detailed_scanrefer=default_detailed if self.detailed is None else self.detailed,
            packs_per_step=self.packs_per_step or recipe.packs_per_step,
        )

    def resolve_interpreter(self, recipe: Recipe) -> bool:
        """Return whether the exported model has an interpreter. Training does not depend on it."""
        if self.interpreter is not None or "interpreter" not in get_model_spec(recipe.model).train_options:
            return bool(self.interpreter)
        if self.from_model:
            return read_metadata(self.from_model).interpreter
        return not Path(recipe.model.backbone).is_dir()

    def _list_architecture_overrides(self) -> list[str]:
        """Return the overridden fields that only some architectures accept."""
        return [name for spec in MODEL_SPECS.values() for name in spec.train_options if self._is_overridden(name)]

    def _is_overridden(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(TrainConfig, name))
