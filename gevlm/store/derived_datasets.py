"""Derived datasets, such as Scan2Cap, which are computed from a stored dataset when they are read."""

from functools import partial

from gevlm.data.example import Example
from gevlm.errors import InputError
from gevlm.readers.datasets.registry import get_dataset_spec
from gevlm.store.partitions import GROUND_TRUTH_OBJECT_SET
from gevlm.store.store import Store


def resolve_stored_dataset(store: Store, dataset: str) -> str:
    """Return the stored dataset that `dataset` is derived from, or `dataset` if it is not derived."""
    source_dataset = get_dataset_spec(dataset).source_dataset
    if source_dataset is None or dataset in store.list_datasets():
        return dataset
    return f"{source_dataset}/{dataset.partition('/')[2]}"


def load_examples(store: Store, dataset: str) -> list[Example]:
    """Return the examples of a stored or derived `dataset`, such as scan2cap/val."""
    stored_dataset = resolve_stored_dataset(store, dataset)
    derive_examples = get_dataset_spec(dataset).derive_examples
    if stored_dataset == dataset or derive_examples is None:
        return store.read_examples(dataset)
    if stored_dataset not in store.list_datasets():
        raise InputError(f"{dataset} is derived from {stored_dataset}, which is missing from {store.location}")
    return derive_examples(store.read_examples(stored_dataset), partial(store.read_scenes, GROUND_TRUTH_OBJECT_SET))
