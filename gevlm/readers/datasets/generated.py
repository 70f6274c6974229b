"""The dataset that `gevlm generate` writes. `gevlm.synthetic` produces its examples, so it has no reader."""

from gevlm.readers.datasets.spec import TEMPLATED_TEXT_WEIGHT, DatasetSpec

GENERATED_DATASET = "generated"

GENERATED_SPEC = DatasetSpec(name=GENERATED_DATASET, sampling_weight=TEMPLATED_TEXT_WEIGHT)
