"""The `licenses` section of gevlm.json: the terms of everything that a model was built from."""

from collections.abc import Container, Iterable, Mapping
from pathlib import PurePath
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gevlm.data.splits import is_scannet_scene
from gevlm.models.config import ModelConfig
from gevlm.models.license_terms import (
    DATASET_TERMS,
    GEVLM_TERMS,
    PRETRAINED_MODEL_TERMS,
    SCANNET_TERMS,
    UNKNOWN_TERMS,
    LicenseCategory,
    LicenseTerms,
)
from gevlm.readers.datasets.registry import get_dataset_spec
from gevlm.store import GROUND_TRUTH_OBJECT_SET, RULE_BASED_ANNOTATOR, DatasetOrigin

type Component = Literal["backbone", "interpreter", "dataset", "annotations", "scenes", "objects", "features"]


class LicenseRecord(BaseModel):
    """The terms of one component. Field names are its keys in gevlm.json."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    component: Component
    name: str
    license: str
    category: LicenseCategory


class TrainingInputs(BaseModel):
    """The keys of the `training` section of gevlm.json that identify the training data."""

    sources: dict[str, int] = {}
    model_labelled_landmarks: dict[str, int] = {}
    human_labelled_landmarks: dict[str, int] = {}
    objects: str = GROUND_TRUTH_OBJECT_SET
    scenes: list[str] = []  # of a fine-tuned model, with those of its parent
    adapted_from: TrainingInputs | None = None

    def list_datasets(self) -> list[str]:
        """Return the datasets of this run, with each set of annotations that gave it a landmark."""
        landmark_counts = self.model_labelled_landmarks | self.human_labelled_landmarks
        return [*self.sources, *(name for name, count in landmark_counts.items() if count)]


def describe_pretrained_model(component: Component, name: str) -> LicenseRecord:
    """`name` is a Hub repository, a path or a URI. The server publishes records, so they omit parent directories."""
    is_location = PurePath(name).is_absolute() or "://" in name
    terms = PRETRAINED_MODEL_TERMS.get(name, UNKNOWN_TERMS)
    return _build_record(component, PurePath(name).name if is_location else name, terms)


def list_model_licenses(
    config: ModelConfig,
    inputs: TrainingInputs,
    origins: Mapping[str, DatasetOrigin | None],
    generated_scene_ids: Container[str],
) -> list[LicenseRecord]:
    """Return the terms of the backbone and of the training data. Whatever is not identified has unknown terms.

    Args:
        origins: The origin of each dataset that is an output of `gevlm annotate`.
        generated_scene_ids: The scenes that are known to come from `gevlm generate`. An id alone does not prove that.
    """
    records = [describe_pretrained_model("backbone", config.backbone)]
    run: TrainingInputs | None = inputs
    while run:
        for dataset in run.list_datasets():
            records += _describe_dataset(dataset, origins.get(dataset))
        if run.objects != GROUND_TRUTH_OBJECT_SET:
            records.append(_build_record("objects", run.objects, UNKNOWN_TERMS))
        run = run.adapted_from
    records += [_describe_scene(scene_id, generated_scene_ids) for scene_id in inputs.scenes]
    if not inputs.scenes:
        records.append(_build_record("scenes", "not recorded", UNKNOWN_TERMS))
    if config.feature_kind:
        records.append(_build_record("features", config.feature_kind, UNKNOWN_TERMS))
    return merge_license_records(records)


def merge_license_records(records: Iterable[LicenseRecord]) -> list[LicenseRecord]:
    """Return the distinct records, sorted by component and name."""
    return sorted(set(records), key=lambda record: (record.component, record.name, record.license))


def _describe_dataset(dataset: str, origin: DatasetOrigin | None) -> list[LicenseRecord]:
    if origin:
        # The output of a vision-language model is subject to the terms of its provider.
        terms = GEVLM_TERMS if origin.labelled_by == RULE_BASED_ANNOTATOR else UNKNOWN_TERMS
        return [*_describe_dataset(origin.dataset, None), _build_record("annotations", origin.labelled_by, terms)]
    spec = get_dataset_spec(dataset)
    return [_build_record("dataset", dataset, DATASET_TERMS.get(spec.source_dataset or spec.name, UNKNOWN_TERMS))]


def _describe_scene(scene_id: str, generated_scene_ids: Container[str]) -> LicenseRecord:
    if is_scannet_scene(scene_id):
        return _build_record("scenes", "ScanNet", SCANNET_TERMS)
    if scene_id in generated_scene_ids:
        return _build_record("scenes", "generated", GEVLM_TERMS)
    return _build_record("scenes", "other", UNKNOWN_TERMS)


def _build_record(component: Component, name: str, terms: LicenseTerms) -> LicenseRecord:
    return LicenseRecord(component=component, name=name, license=terms.license, category=terms.category)
