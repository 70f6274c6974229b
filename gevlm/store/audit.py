"""Detection of stale data and of files that the catalog does not list."""

from collections import defaultdict
from typing import NamedTuple

from gevlm.store.content import get_box_digest
from gevlm.store.format_1 import list_table_files
from gevlm.store.partitions import compute_short_digest
from gevlm.store.snapshot import ABSENT, Snapshot


class StaleData(NamedTuple):
    """The scenes for which a table is stale."""

    table: str
    source: str | None  # None for features, which have many sources
    scene_ids: list[str]


def list_stale_data(snapshot: Snapshot) -> list[StaleData]:
    """Return the partitions and feature tables that refer to changed or removed scenes."""
    stale_data = [
        StaleData(partition.table, partition.source, sorted({reference.scene_id for reference in references}))
        for partition in snapshot.list_all_partitions()
        if (references := snapshot.list_stale_references(partition.table, partition.source))
    ]
    for feature_set in snapshot.list_tables("features/"):
        box_digests = defaultdict(set)
        for row in snapshot.iterate_rows(f"features/{feature_set}", columns=["scene_id", "boxes"]):
            box_digests[row["scene_id"]].add(compute_short_digest(row["boxes"]))
        scene_ids = [
            scene_id
            for scene_id, digests in sorted(box_digests.items())
            if (content_id := snapshot.get_content_id(feature_set.partition("/")[0], scene_id)) != ABSENT
            and get_box_digest(content_id) not in digests
        ]
        stale_data += [StaleData(f"features/{feature_set}", None, scene_ids)] if scene_ids else []
    return stale_data


def list_stray_files(snapshot: Snapshot) -> list[str]:
    """Return the Parquet files in the tables' directories that the catalog does not list, and so are never read."""
    known_paths = {partition.path for partition in snapshot.list_all_partitions()}
    return [path for path in list_table_files(snapshot.root) if path.endswith(".parquet") and path not in known_paths]
