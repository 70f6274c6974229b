"""The dataset registry. To add a dataset, define a `DatasetSpec` in a new module and list it in `DATASET_SPECS`."""

from gevlm.readers.datasets.generated import GENERATED_SPEC
from gevlm.readers.datasets.llm3d import LLM3D_SPEC
from gevlm.readers.datasets.multi3drefer import MULTI3DREFER_SPEC
from gevlm.readers.datasets.objalign import OBJALIGN_SPEC
from gevlm.readers.datasets.referit3d import NR3D_CAPTIONS_SPEC, NR3D_SPEC, SR3D_SPEC
from gevlm.readers.datasets.scanqa import SCANQA_SPEC
from gevlm.readers.datasets.scanrefer import SCAN2CAP_SPEC, SCANREFER_SPEC
from gevlm.readers.datasets.spec import DatasetSpec
from gevlm.readers.datasets.sqa3d import SQA3D_SPEC

# The order is that of `gevlm import --help` and of the subsets in evaluation reports.
DATASET_SPECS: dict[str, DatasetSpec] = {
    spec.name: spec
    for spec in (
        SCANREFER_SPEC,
        NR3D_SPEC,
        SR3D_SPEC,
        MULTI3DREFER_SPEC,
        SCANQA_SPEC,
        SQA3D_SPEC,
        LLM3D_SPEC,
        SCAN2CAP_SPEC,
        NR3D_CAPTIONS_SPEC,
        OBJALIGN_SPEC,
        GENERATED_SPEC,
    )
}


def get_dataset_spec(dataset: str) -> DatasetSpec:
    """Return the spec of `dataset`, such as "nr3d" or "nr3d/train". An unregistered dataset has the defaults."""
    name = dataset.partition("/")[0]
    return DATASET_SPECS.get(name) or DatasetSpec(name=name)


def list_importable_datasets() -> list[str]:
    return [name for name, spec in DATASET_SPECS.items() if spec.read_examples]


def list_subset_names() -> list[str]:
    """Return the distinct subset names of all datasets, in report order."""
    return list(dict.fromkeys(name for spec in DATASET_SPECS.values() for name in spec.subset_names))
