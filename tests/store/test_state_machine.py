"""Random sequences of commands give the same state as an in-memory model."""

import shutil
import tempfile
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gevlm import Scene, Store, ingest
from gevlm.io.filesystem import Directory
from gevlm.store import ConflictError, StaleDataError, catalog
from tests.support.helpers import OFFICE_CSV, read_office_rows, write_table

HEADER, *ROWS = (row[1:] for row in read_office_rows())  # without ids, so an edit renumbers the objects
GENERATE_OPTIONS = {"rooms": 2, "descriptions": 1, "frames": False}
SCENE_IDS = st.sampled_from(["a", "b", "generated-00000"])
ROTATIONS = st.sampled_from([0, 4, 11])
TABLES = st.sampled_from(["one.csv", "two.csv"])
SENTENCE_FILES = st.sampled_from(["alice/export/sentences.csv", "bob/export/sentences.csv"])
FAILING_WRITE_INDICES = st.sampled_from([None, None, None, 0, 1, 2, 3])


class SimulatedKill(BaseException):
    pass


def rotate_items(items, rotation):
    return items[rotation:] + items[:rotation]


def list_labels(rotation):
    """Return the labels in id order, which are a scene's content in the reference model."""
    return tuple(row[0] for row in rotate_items(ROWS, rotation))


@cache
def generate_reference(seed):
    with tempfile.TemporaryDirectory() as directory:
        ingest.generate_rooms(directory, seed=seed, **GENERATE_OPTIONS)
        store = Store(directory)
        scenes = {scene_id: scene.labels for scene_id, scene in store.read_scenes().items()}
        return scenes, [(example.scene_id, example.text) for example in store.read_examples("generated/train")]


@dataclass
class ReferenceModel:
    versions: dict = field(default_factory=dict)  # scene id -> {source: labels}; the last is current
    uploads: dict = field(default_factory=dict)  # scene id -> labels
    references: dict = field(default_factory=dict)  # (dataset, source) -> {scene id: labels}
    rows: dict = field(default_factory=dict)  # (dataset, source) -> [(scene id, text)]

    def get_current_scenes(self):
        return {scene_id: [*versions.values()][-1] for scene_id, versions in self.versions.items() if versions}

    def list_stale_references(self):
        current = self.get_current_scenes()
        return {
            (*key, scene_id)
            for key, scenes in self.references.items()
            for scene_id, labels in scenes.items()
            if current.get(scene_id) != labels
        }

    def put_scenes(self, source, scenes):
        """Return whether there is a conflict with another source or an upload."""
        current, has_conflict = self.get_current_scenes(), False
        for scene_id in self.versions.keys() - scenes.keys():
            self.versions[scene_id].pop(source, None)
        for scene_id, labels in scenes.items():
            versions = self.versions.setdefault(scene_id, {})
            others = [content for other, content in versions.items() if other != source]
            has_conflict |= current.get(scene_id) != labels and current.get(scene_id) in others
            if self.uploads.get(scene_id, labels) != labels:
                has_conflict = True
                del self.uploads[scene_id]
            if not versions.get(source) == current.get(scene_id) == labels:
                versions.pop(source, None)
                versions[source] = labels
        return has_conflict

    def remove_source(self, source):
        self.put_scenes(source, {})
        self.references = {key: scenes for key, scenes in self.references.items() if key[1] != source}
        self.rows = {key: rows for key, rows in self.rows.items() if key[1] != source}


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.model, self.sources = Path(tempfile.mkdtemp()).resolve(), ReferenceModel(), set()
        self.location = self.directory / "store"
        self.store = Store(self.location, create=True)

    def teardown(self):
        shutil.rmtree(self.directory)

    def apply_command(self, command, expected, has_conflict, is_forced, failing_write_index):
        """Run `command`, which must produce the state `expected` or change nothing. Return whether it succeeded."""
        write_count, write = 0, Directory.write

        def write_until_killed(*arguments, **options):
            nonlocal write_count
            if write_count == failing_write_index:
                patch.setattr(Directory, "delete", lambda *_, **__: None)  # a killed process cleans nothing up
                raise SimulatedKill
            write_count += 1
            write(*arguments, **options)

        is_rejected = not is_forced and (
            has_conflict or bool(expected.list_stale_references() - self.model.list_stale_references())
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(catalog, "MAX_PAGE_ENTRIES", 16)
            patch.setattr(Directory, "write", write_until_killed)
            try:
                command()
            except ConflictError:
                assert is_rejected
                return False
            except SimulatedKill:
                assert not is_rejected
                return False
        assert not is_rejected
        self.model = expected
        return True

    @initialize()
    def import_first_table(self):
        self.import_table("one.csv", {"a": 0}, False, None)
        self.import_sentences("alice/export/sentences.csv", 0, 0, False, None)

    @rule(
        name=TABLES,
        rotations=st.dictionaries(SCENE_IDS, ROTATIONS, min_size=1),
        is_forced=st.booleans(),
        failing_write_index=FAILING_WRITE_INDICES,
    )
    def import_table(self, name, rotations, is_forced, failing_write_index):
        rows = [[scene_id, *row] for scene_id, rotation in rotations.items() for row in rotate_items(ROWS, rotation)]
        path, expected = write_table(self.directory / name, [["scene_id", *HEADER], *rows]), deepcopy(self.model)
        has_conflict = expected.put_scenes(str(path), {key: list_labels(value) for key, value in rotations.items()})
        if self.apply_command(
            lambda: ingest.import_objects(path, self.location, replace=is_forced),
            expected,
            has_conflict,
            is_forced,
            failing_write_index,
        ):
            self.sources.add(str(path))

    @precondition(lambda self: self.model.get_current_scenes())
    @rule(
        name=SENTENCE_FILES,
        scene_index=st.integers(0, 3),
        object_index=st.integers(0, 1),
        is_forced=st.booleans(),
        failing_write_index=FAILING_WRITE_INDICES,
    )
    def import_sentences(self, name, scene_index, object_index, is_forced, failing_write_index):
        current, path, expected = self.model.get_current_scenes(), self.directory / name, deepcopy(self.model)
        scene_id = sorted(current)[scene_index % len(current)]
        target = self.store.scene(scene_id).ids[object_index]
        text = f"{name}, id {target}: {current[scene_id][object_index]}"  # the invariant checks the label
        path.parent.mkdir(parents=True, exist_ok=True)
        write_table(path, [["scene_id", "text", "target"], [scene_id, text, target]])
        key = ("sentences/train", str(path))
        is_unrevised = (*key, scene_id) in self.model.list_stale_references() and self.model.rows[key] == [
            (scene_id, text)
        ]
        expected.references[key], expected.rows[key] = {scene_id: current[scene_id]}, [(scene_id, text)]
        if self.apply_command(
            lambda: ingest.import_sentences(path, self.location, "train", replace=is_forced),
            expected,
            is_unrevised,
            is_forced,
            failing_write_index,
        ):
            self.sources.add(str(path))

    @rule(seed=st.integers(0, 1), is_forced=st.booleans(), failing_write_index=FAILING_WRITE_INDICES)
    def generate_rooms(self, seed, is_forced, failing_write_index):
        (scenes, rows), expected = generate_reference(seed), deepcopy(self.model)
        has_conflict = expected.put_scenes("generated", scenes)
        key = ("generated/train", "generated")
        expected.references[key], expected.rows[key] = {scene_id: scenes[scene_id] for scene_id, _ in rows}, rows
        if self.apply_command(
            lambda: ingest.generate_rooms(self.location, seed=seed, replace=is_forced, **GENERATE_OPTIONS),
            expected,
            has_conflict,
            is_forced,
            failing_write_index,
        ):
            self.sources.add("generated")

    @precondition(lambda self: self.sources)
    @rule(source_index=st.integers(0, 4), is_forced=st.booleans(), failing_write_index=FAILING_WRITE_INDICES)
    def remove_source(self, source_index, is_forced, failing_write_index):
        source, expected = sorted(self.sources)[source_index % len(self.sources)], deepcopy(self.model)
        expected.remove_source(source)
        if self.apply_command(
            lambda: ingest.remove_imports(self.location, source, force=is_forced),
            expected,
            False,
            is_forced,
            failing_write_index,
        ):
            self.sources.remove(source)

    @rule(scene_id=SCENE_IDS, rotation=ROTATIONS, failing_write_index=FAILING_WRITE_INDICES)
    def upload_scene(self, scene_id, rotation, failing_write_index):
        scene = Scene.read(OFFICE_CSV).select_objects(rotate_items(list(range(len(ROWS))), rotation))
        scene, expected = replace(scene, name=scene_id, ids=tuple(range(len(ROWS)))), deepcopy(self.model)
        expected.uploads[scene_id] = list_labels(rotation)
        has_conflict = scene_id in self.model.get_current_scenes()
        self.apply_command(lambda: self.store.put_upload(scene), expected, has_conflict, False, failing_write_index)

    @invariant()
    def check_store_matches_model(self):
        store = Store(self.location, create=True)
        scenes = {name: store.read_scenes(name) for name in store.list_object_sets()}
        for object_set, expected in (("annotated", self.model.get_current_scenes()), ("uploaded", self.model.uploads)):
            assert {scene_id: scene.labels for scene_id, scene in scenes.get(object_set, {}).items()} == expected
        for dataset in ("sentences/train", "generated/train"):
            expected_rows = [row for key, rows in self.model.rows.items() if key[0] == dataset for row in rows]
            if not expected_rows:
                assert dataset not in store.list_datasets()
                continue
            examples = store.read_examples(dataset, allow_stale=True)
            assert sorted((example.scene_id, example.text) for example in examples) == sorted(expected_rows)
            if any(stale[0] == dataset for stale in self.model.list_stale_references()):
                with pytest.raises(StaleDataError):
                    store.read_examples(dataset)
                continue
            for example in store.read_examples(dataset):
                scene = scenes["annotated"][example.scene_id]
                label = scene.labels[scene.get_object_index(example.target)]
                assert dataset == "generated/train" or example.text.endswith(f": {label}")


@pytest.mark.parametrize("example_count", [8, pytest.param(60, marks=pytest.mark.cluster)])
def test_random_commands_match_the_model(example_count):
    run_state_machine_as_test(StoreMachine, settings=settings(max_examples=example_count, stateful_step_count=20))
