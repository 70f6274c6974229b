"""The terms of the pretrained models and datasets that gevlm names. tests/test_licenses.py checks docs/licenses.md."""

from typing import Literal, NamedTuple

type LicenseCategory = Literal["permissive", "restricted", "non-commercial", "unknown"]


class LicenseTerms(NamedTuple):
    license: str  # an SPDX identifier, if there is one
    category: LicenseCategory


UNKNOWN_TERMS = LicenseTerms("unknown", "unknown")
GEVLM_TERMS = LicenseTerms("MIT", "permissive")
SCANNET_TERMS = LicenseTerms("ScanNet Terms of Use", "non-commercial")
_APACHE_TERMS = LicenseTerms("Apache-2.0", "permissive")
_CC_BY_NC_SA_TERMS = LicenseTerms("CC-BY-NC-SA-3.0", "non-commercial")

# By Hub repository.
PRETRAINED_MODEL_TERMS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _APACHE_TERMS,
    "sentence-transformers/all-MiniLM-L6-v2": _APACHE_TERMS,
    "lmsys/vicuna-7b-v1.5": LicenseTerms("Llama 2 Community License", "restricted"),
    "facebook/sam2.1-hiera-tiny": _APACHE_TERMS,
    "google/siglip2-base-patch16-224": _APACHE_TERMS,
    "facebook/detr-resnet-50": _APACHE_TERMS,
    "BAAI/Uni3D": UNKNOWN_TERMS,
}

# By `DatasetSpec.name`. These cover the text alone, not the scenes. A derived dataset has the terms of its source.
DATASET_TERMS = {
    "scanrefer": _CC_BY_NC_SA_TERMS,
    "scanqa": _CC_BY_NC_SA_TERMS,
    "sqa3d": LicenseTerms("CC-BY-4.0", "permissive"),
    "nr3d": UNKNOWN_TERMS,
    "sr3d": UNKNOWN_TERMS,
    "multi3drefer": UNKNOWN_TERMS,
    "3dllm": UNKNOWN_TERMS,
    "generated": GEVLM_TERMS,
}
