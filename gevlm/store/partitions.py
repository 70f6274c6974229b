"""Partitions: immutable Parquet files, each with the rows of one source in one table."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gevlm.errors import InputError
from gevlm.io.filesystem import Directory
from gevlm.store.errors import UnreadableFileError

GROUND_TRUTH_OBJECT_SET = "annotated"
UPLOADED = "uploaded"
UPLOAD_PREFIX = "upload:"  # followed by the scene id, it is the source of an upload
TABLE_KINDS = ("objects", "datasets", "scans", "classes", "stops", "features", "masks", "clouds")


class DatasetOrigin(NamedTuple):
    """Provenance of a `gevlm annotate` output, whose texts have an id tag after each mentioned object."""

    dataset: str  # the dataset that was annotated
    labelled_by: str  # the annotator
    objects: str = GROUND_TRUTH_OBJECT_SET  # the object set that the id tags refer to


class Partition(NamedTuple):
    """The catalog record of one Parquet file. Partitions sort by `order`."""

    order: int  # if two partitions of a table contain a key, the row with the higher order is current
    table: str  # such as objects/annotated or datasets/nr3d/train
    source: str
    file_name: str
    digest: str
    origin: DatasetOrigin | None

    @property
    def path(self) -> str:
        return f"{self.table}/{self.file_name}"


# The keys in the following serializers are part of the storage format.


def serialize_origin(origin: DatasetOrigin) -> dict[str, str]:
    return {"dataset": origin.dataset, "labelled_by": origin.labelled_by, "objects": origin.objects}


def deserialize_origin(record: dict[str, str]) -> DatasetOrigin:
    return DatasetOrigin(
        dataset=record["dataset"],
        labelled_by=record["labelled_by"],
        objects=record.get("objects", GROUND_TRUTH_OBJECT_SET),
    )


def serialize_partition_record(partition: Partition) -> dict[str, Any]:
    """Return the catalog value of `partition`. Its table and source are in the catalog key."""
    origin = partition.origin and serialize_origin(partition.origin)
    return {"order": partition.order, "file": partition.file_name, "digest": partition.digest, "origin": origin}


def deserialize_partition_record(table: str, source: str, record: dict[str, Any]) -> Partition:
    return Partition(
        order=record["order"],
        table=table,
        source=source,
        file_name=record["file"],
        digest=record["digest"],
        origin=record["origin"] and deserialize_origin(record["origin"]),
    )


@contextmanager
def open_parquet(root: Directory, path: str, hint: str) -> Iterator[pq.ParquetFile]:
    """Open `path`. Raise UnreadableFileError with `hint` if the file is missing or corrupt."""
    try:
        with root.open(path) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)
    except FileNotFoundError:
        raise UnreadableFileError(f"{root.path}/{path}: missing", hint=hint) from None
    except (pa.ArrowInvalid, OSError) as error:
        # Parquet reports corruption as an OSError too, but without an errno or an AWS error code.
        if isinstance(error, OSError) and (error.errno or "AWS Error" in str(error)):
            raise
        raise UnreadableFileError(f"{root.path}/{path}: damaged", hint=hint) from error


def read_partition(
    root: Directory,
    partition: Partition,
    columns: Sequence[str] | None = None,
    row_indices: Sequence[int] | None = None,
) -> pa.Table:
    """Read `partition`. With `row_indices`, only the row groups that hold those rows are read."""
    with open_parquet(root, partition.path, f"import {partition.source} again, or undo it with `gevlm remove`") as file:
        if row_indices is None:
            return file.read(columns)
        row_counts = np.array([file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)])
        row_group_indices = row_counts.cumsum().searchsorted(row_indices, side="right")
        is_read = np.isin(np.arange(len(row_counts)), row_group_indices)
        skipped_row_counts = np.where(is_read, 0, row_counts).cumsum()
        content = file.read_row_groups(np.flatnonzero(is_read).tolist(), columns, use_threads=False)
        return content.take(np.asarray(row_indices) - skipped_row_counts[row_group_indices])


def is_readable(root: Directory, partition: Partition) -> bool:
    try:
        with open_parquet(root, partition.path, "") as file:
            for index in range(file.num_row_groups):
                file.read_row_group(index)
    except UnreadableFileError:
        return False
    return True


def serialize_partition_file(partition: Partition, schema: pa.Schema, row_groups: Iterable[pa.Table]) -> bytes:
    """Return the Parquet file of `partition`, with a copy of its catalog record in the schema metadata."""
    metadata = {"source": os.fsencode(partition.source), "digest": partition.digest, "order": str(partition.order)}
    metadata |= {"origin": json.dumps(serialize_origin(partition.origin))} if partition.origin else {}
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema.with_metadata(metadata), compression="zstd", write_page_checksum=True) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)
    return bytes(sink.getvalue())


def compute_table_digest(table: pa.Table) -> str:
    """Hash `table`. Runs record this value (`Store.get_dataset_digest`), so the Parquet options must not change."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return compute_short_digest(bytes(sink.getvalue()))


def validate_name(name: str) -> str:
    """Return `name` if it is valid for an object set, dataset or split, which are directory names."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(f"{name!r} cannot be a name; use letters, digits, '_', '-' and '.'")
    return name


def compute_short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
