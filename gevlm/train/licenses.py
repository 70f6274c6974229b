"""Collection of the license records of a newly trained model."""

from collections.abc import Mapping

from gevlm.data.scene import Scene
from gevlm.models.builtin_location import get_metadata_directory
from gevlm.models.interpreter_files import ENCODER_NAME
from gevlm.models.license_records import (
    LicenseRecord,
    TrainingInputs,
    describe_pretrained_model,
    list_model_licenses,
    merge_license_records,
)
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.models.model_files import METADATA_FILE
from gevlm.readers.datasets.generated import GENERATED_DATASET
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store
from gevlm.store.content import compute_content_id
from gevlm.store.snapshot import Snapshot


def collect_licenses(metadata: ModelMetadata, store: Store, scenes: Mapping[str, Scene]) -> list[LicenseRecord]:
    """Return the terms of a run's inputs. If its backbone is a trained model, that model's terms are inherited.

    Args:
        metadata: The run's own metadata, before `merge_parent_metadata`.
        scenes: The training scenes, by id.
    """
    inputs, backbone = TrainingInputs.model_validate(metadata.training), metadata.model.backbone
    origins = {dataset: store.get_origin(dataset) for dataset in inputs.list_datasets()}
    generated_ids = store.read(lambda snapshot: _find_generated_scenes(snapshot, scenes))
    records = list_model_licenses(metadata.model, inputs, origins, generated_ids)
    if get_metadata_directory(backbone).contains(METADATA_FILE):
        records = [record for record in records if record.component != "backbone"]
        records += [record for record in read_metadata(backbone).list_licenses() if record.component != "interpreter"]
    if metadata.interpreter:
        records.append(describe_pretrained_model("interpreter", ENCODER_NAME))
    return merge_license_records(records)


def _find_generated_scenes(snapshot: Snapshot, scenes: Mapping[str, Scene]) -> set[str]:
    """Return the ids of the `scenes` whose content `gevlm generate` stored."""
    return {
        scene_id
        for scene_id, scene in scenes.items()
        for version in snapshot.list_versions(GROUND_TRUTH_OBJECT_SET, scene_id)
        if version.source == GENERATED_DATASET and version.content_id == compute_content_id(scene)
    }
