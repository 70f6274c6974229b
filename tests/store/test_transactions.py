"""Commits are atomic and isolated, and their cost does not grow with the number of earlier commits."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gevlm import Store, ingest
from gevlm.errors import GevlmError
from gevlm.io.filesystem import Directory
from gevlm.store import ConflictError, catalog, locking
from tests.support.helpers import OFFICE_CSV

GENERATE_OPTIONS = {"rooms": 2, "descriptions": 2, "frames": False}
KILLED_WRITER_SCRIPT = f"""
import os, signal, sys
from gevlm import ingest
from gevlm.io.filesystem import Directory

def write_then_kill(self, path, content, write_stream=Directory._write_stream):
    write_stream(self, path, content)
    if content.startswith(b'{{"format_version"'):
        os.kill(os.getpid(), signal.SIGKILL)

Directory._write_stream = write_then_kill
ingest.generate_rooms(sys.argv[1], seed=1, **{GENERATE_OPTIONS})
"""


def read_digests(location):
    store = Store(location)
    texts = [example.text for name in store.list_datasets() for example in store.read_examples(name)]
    return [scene.digest() for scene in store.read_scenes().values()], texts


def list_unused_files(directory):
    def list_used_paths(snapshot):
        return [partition.path for partition in snapshot.list_all_partitions()] + [
            path for _, path in snapshot.catalog.serialize()[0]
        ]

    used_paths = {"store.json", ".transaction/lock", *Store(directory).read(list_used_paths)}
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()} - used_paths


def test_generate_is_atomic_at_every_file_operation(tmp_path, monkeypatch):
    """A copy of the store before each write and deletion is what a kill at that point would leave."""
    ingest.generate_rooms(tmp_path / "S", **GENERATE_OPTIONS)
    old_digests, copies = read_digests(tmp_path / "S"), []

    def copy_before(operation):
        def copy_and_call(*arguments, **options):
            copies.append(shutil.copytree(tmp_path / "S", tmp_path / f"copy-{len(copies)}"))
            return operation(*arguments, **options)

        return copy_and_call

    with monkeypatch.context() as patch:
        patch.setattr(Directory, "write", copy_before(Directory.write))
        patch.setattr(Directory, "delete", copy_before(Directory.delete))
        ingest.generate_rooms(tmp_path / "S", seed=1, **GENERATE_OPTIONS)
    states = list(map(read_digests, copies))
    assert [state for state, _ in itertools.groupby(states)] == [old_digests, read_digests(tmp_path / "S")]
    for directory, state in zip(copies, states, strict=True):
        Store(directory).put_nyu40_classes("test", {"seat": "chair"})
        assert (read_digests(directory), list_unused_files(directory)) == (state, set())


def test_killed_writer_releases_the_lock_and_its_files_are_deleted(tmp_path):
    ingest.generate_rooms(tmp_path, **GENERATE_OPTIONS)
    before = read_digests(tmp_path)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path], timeout=120).returncode
        == -signal.SIGKILL
    )
    assert any(path.endswith(".tmp") for path in list_unused_files(tmp_path))
    assert read_digests(tmp_path) == before
    ingest.import_objects(OFFICE_CSV, tmp_path)
    assert list_unused_files(tmp_path) == set()


def test_full_disk_names_the_path_and_leaves_no_file(tmp_path, monkeypatch, run_failing_command):
    def write_until_disk_is_full(self, path, content, write_stream=Directory._write_stream):
        write_stream(self, path, content)
        if content.startswith(b"PAR1"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    ingest.import_objects(OFFICE_CSV, tmp_path)
    monkeypatch.setattr(Directory, "_write_stream", write_until_disk_is_full)
    message = run_failing_command("import", "objects", OFFICE_CSV, "--store", tmp_path, "--set", "copy")
    assert f"{tmp_path}/objects/copy/" in message and "No space left" in message
    assert (Store(tmp_path).list_object_sets(), list_unused_files(tmp_path)) == (["annotated"], set())


def test_concurrent_writers_lose_nothing_and_only_one_wins_a_conflict(tmp_path, office_scene):
    def write_scenes(writer):
        store = Store(tmp_path, create=True)
        for index in range(4):
            store.put_upload(replace(office_scene, name=f"{writer}-{index}"))
            assert f"{writer}-{index}" in store.read_scenes("uploaded")
        try:
            return store.put_scenes("annotated", f"writer {writer}", [office_scene.select_objects(range(writer + 1))])
        except ConflictError:
            return False

    with ThreadPoolExecutor(4) as pool:
        has_won = list(pool.map(write_scenes, range(4)))
    assert (len(Store(tmp_path).read_scenes("uploaded")), sum(has_won)) == (16, 1)
    assert len(Store(tmp_path).scene("office")) == has_won.index(True) + 1
    assert list_unused_files(tmp_path) == set()


def test_pinned_store_never_mixes_versions(tmp_path, office_scene):
    ingest.generate_rooms(tmp_path, **GENERATE_OPTIONS)
    pinned = Store(tmp_path).pin_version()
    Store(tmp_path).put_upload(office_scene)
    assert (pinned.list_object_sets(), len(pinned.read_scenes())) == (["annotated"], 2)
    ingest.generate_rooms(tmp_path, seed=1, **GENERATE_OPTIONS)
    with pytest.raises(GevlmError, match="changed while it was being read"):
        pinned.read_scenes()


def test_expired_lease_is_taken_over_and_its_holder_cannot_commit(tmp_path, monkeypatch):
    directory = Directory.from_location(tmp_path)
    monkeypatch.setattr(locking, "LOCK_TIMEOUT_SECONDS", 0.1)
    with locking._Lease(directory).hold() as first:
        with pytest.raises(locking.Timeout), locking._Lease(directory).hold():
            pass
        (lease_path,) = tmp_path.iterdir()
        first._renewed_at = expired_at = time.time() - 2 * locking.LEASE_SECONDS
        os.utime(lease_path, (expired_at, expired_at))
        with locking._Lease(directory).hold() as second:
            second.check_validity()
            with pytest.raises(GevlmError, match="lock expired"):
                first.check_validity()
    assert not list(tmp_path.iterdir())


def test_lease_outlives_a_failed_request(tmp_path):
    with pytest.raises(OSError, match="timeout"), locking._Lease(Directory.from_location(tmp_path)).hold():
        raise OSError("timeout")
    assert [path.suffix for path in tmp_path.iterdir()] == [".lease"]


def test_import_and_lookup_open_a_bounded_number_of_files(tmp_path, monkeypatch, office_scene):
    monkeypatch.setattr(catalog, "MAX_PAGE_ENTRIES", 8)
    for index in range(40):
        Store(tmp_path, create=True).put_scenes(
            "annotated", f"file {index}", [replace(office_scene, name=f"room {index}")]
        )
    opened_paths, open_file = set(), Directory.open
    monkeypatch.setattr(Directory, "open", lambda self, name: opened_paths.add(name) or open_file(self, name))
    Store(tmp_path).put_scenes("annotated", "new file", [office_scene])
    Store(tmp_path).scene("room 20")
    assert sum(path.endswith(".parquet") for path in opened_paths) == 1
    assert len(opened_paths) <= 15 < len(list((tmp_path / "catalog").iterdir()))


def test_lookups_find_scenes_in_any_row_group(tmp_path, office_scene):
    store = Store(tmp_path, create=True)
    scenes = [replace(office_scene.select_objects([index % 15]), name=str(index)) for index in range(400)]
    store.put_scenes("annotated", "test", scenes)
    selected_scenes = store.read_scenes(scene_ids=["399", "127", "256", "absent"])
    assert [(name, scene.ids) for name, scene in selected_scenes.items()] == [
        (str(index), scenes[index].ids) for index in (127, 256, 399)
    ]


@given(st.lists(st.lists(st.tuples(*[st.sampled_from("abcd")] * 2, st.none() | st.integers(0, 2))), max_size=4))
def test_catalog_behaves_like_a_sorted_dictionary(tmp_path_factory, commits):
    root, page_index, expected = Directory.from_location(tmp_path_factory.mktemp("catalog")), [], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalog, "MAX_PAGE_ENTRIES", 2)
        for changes in commits:
            modified = catalog.Catalog(root, page_index)
            for *key, value in changes:
                modified.set(*key, value=value)
                expected[tuple(key)] = value
            page_index, page_files = modified.serialize()
            for path, content in page_files.items():
                root.write(path, content)
            for path in modified.obsolete_paths:
                root.delete(path)
    reopened = catalog.Catalog(root, page_index)
    assert {key: reopened.get(*key) for key in expected} == expected
    assert list(reopened.scan("b")) == [
        ([second], value) for (first, second), value in sorted(expected.items()) if first == "b" and value is not None
    ]
