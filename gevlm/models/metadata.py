"""gevlm.json: a model's config, training summary and license records. Does not import torch."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from gevlm.data.scene import Scene
from gevlm.errors import InputError, format_validation_error
from gevlm.io.filesystem import Location
from gevlm.io.text_files import parse_json
from gevlm.io.versioning import validate_format_version
from gevlm.models.builtin_location import get_metadata_directory
from gevlm.models.capabilities import InferenceCapabilities
from gevlm.models.license_records import (
    LicenseRecord,
    TrainingInputs,
    describe_pretrained_model,
    list_model_licenses,
    merge_license_records,
)
from gevlm.models.migrations import (
    INTERPRETER_ENCODER_V4,
    MODEL_FORMAT_VERSION,
    SUPPORTED_FORMAT_VERSIONS,
    migrate_model_config,
)
from gevlm.models.model_files import METADATA_FILE
from gevlm.models.registry import AnyModelConfig, get_model_spec
from gevlm.store import Store


class ModelMetadata(BaseModel):
    """The contents of gevlm.json. Field names are its keys."""

    model_config = ConfigDict(extra="forbid")

    format_version: int = MODEL_FORMAT_VERSION  # of the stored files; `model` is always migrated to the current one
    recipe: str
    model: AnyModelConfig
    dtype: Literal["float32", "bfloat16"] = "float32"  # of the backbone
    interpreter: bool = False  # whether the directory has `INTERPRETER_FILES`
    training: dict[str, Any]  # datasets, tasks, scenes and compute
    licenses: list[LicenseRecord] | None = None  # None before format version 5

    def list_licenses(self) -> list[LicenseRecord]:
        """Return the recorded terms, or else those that the names of the backbone and the training data imply."""
        if self.licenses is not None:
            return self.licenses
        try:
            inputs = TrainingInputs.model_validate(self.training)
        except ValidationError as error:
            raise InputError(f"{METADATA_FILE}: training.{format_validation_error(error)}") from None
        records = list_model_licenses(self.model, inputs, origins={}, generated_scene_ids=())
        if self.interpreter:
            records.append(describe_pretrained_model("interpreter", INTERPRETER_ENCODER_V4))
        return merge_license_records(records)

    def get_capabilities(self) -> InferenceCapabilities:
        return get_model_spec(self.model).get_capabilities(self.model)

    def attach_features(self, store: Store, object_set: str, scenes: dict[str, Scene]) -> dict[str, Scene]:
        """Return `scenes` with the kind of point features that this model takes, where `store` has them."""
        kind, stored_kinds = self.model.feature_kind, store.list_feature_kinds(object_set)
        if kind and stored_kinds and kind not in stored_kinds:
            raise InputError(
                f"the model takes {kind} features, and the set {object_set} has {' and '.join(stored_kinds)}"
            )
        return store.attach_features(object_set, kind, scenes) if kind else scenes


def read_metadata(location: Location) -> ModelMetadata:
    """Read and validate the gevlm.json of the model at `location`, migrating its config if it is older."""
    directory, source = get_metadata_directory(location), f"{location}/{METADATA_FILE}"
    if not directory.contains(METADATA_FILE):
        is_run_directory = directory.contains(f"model/{METADATA_FILE}")
        hint = f"did you mean {str(location).rstrip('/')}/model?" if is_run_directory else None
        raise InputError(f"{location}: not a model directory, since it has no {METADATA_FILE}", hint=hint)
    fields = parse_json(directory.read(METADATA_FILE), source)
    stored_version = fields.get("format_version") if isinstance(fields, dict) else None
    version = validate_format_version(stored_version, SUPPORTED_FORMAT_VERSIONS, source=str(location), kind="model")
    try:
        if isinstance(fields.get("model"), dict):
            fields["model"] = migrate_model_config(fields["model"], version)
        return ModelMetadata.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_error(error)}") from None
    except InputError as error:
        raise error.add_context(source) from None
