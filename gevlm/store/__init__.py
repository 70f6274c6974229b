"""Transactional storage of scenes and datasets as Parquet on any pyarrow file system. See docs/store.md."""

from gevlm.store.errors import ConflictError, StaleDataError
from gevlm.store.journal import FORMAT_VERSION
from gevlm.store.partitions import GROUND_TRUTH_OBJECT_SET, UPLOADED, DatasetOrigin, validate_name
from gevlm.store.store import PROPOSALS, RULE_BASED_ANNOTATOR, Store
from gevlm.store.transaction import Transaction

__all__ = [
    "FORMAT_VERSION",
    "GROUND_TRUTH_OBJECT_SET",
    "PROPOSALS",
    "RULE_BASED_ANNOTATOR",
    "UPLOADED",
    "ConflictError",
    "DatasetOrigin",
    "StaleDataError",
    "Store",
    "Transaction",
    "validate_name",
]
