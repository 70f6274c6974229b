"""The entry point of `gevlm import rgbd`: from posed RGB-D frames to a stored scene."""

from dataclasses import replace
from pathlib import Path

from gevlm.data.frames import FrameSequence
from gevlm.data.scene import Scene
from gevlm.distributed.resources import acquire_node_pool
from gevlm.distributed.session import open_ray_session, validate_persistent_path
from gevlm.distributed.shared_storage import validate_shared_directory
from gevlm.errors import InputError, Option
from gevlm.ingest import ImportResult
from gevlm.ingest.user_data import format_source, import_scene_with_cloud
from gevlm.io.filesystem import Directory
from gevlm.perception.rgbd.config import DEFAULT_ENCODER, RgbdConfig
from gevlm.perception.rgbd.detectors import MASK_GENERATION, resolve_pipeline_task
from gevlm.perception.rgbd.fusion import FusedScene, fuse_frames
from gevlm.perception.rgbd.import_cache import ImportHistory
from gevlm.perception.rgbd.labelling import Labeller
from gevlm.perception.rgbd.mask_fusion import fuse_masks
from gevlm.perception.rgbd.masked_frames import MaskedFrame
from gevlm.perception.rgbd.model_stages import detect_frames, embed_labels
from gevlm.perception.rgbd.object_ids import assign_object_ids
from gevlm.perception.rgbd.planning import LiftingPlan, plan_lifting
from gevlm.perception.rgbd.vocabulary import read_vocabulary
from gevlm.readers.recordings.layouts import open_rgbd_recording
from gevlm.store import Store
from gevlm.store.errors import UnreadableFileError
from gevlm.store.snapshot import Snapshot


def import_rgbd(config: RgbdConfig) -> ImportResult:
    """Detect the objects of `config.recording` on Ray, fuse them, and store the scene with its point cloud."""
    store, recording = Store(config.store, create=True), config.recording.resolve()
    validate_persistent_path(store.directory, Option("store", config.store))
    scene_id = recording.name.removesuffix(".sens") if config.scene_id is None else config.scene_id
    source, frames = format_source(recording, scene_id), open_rgbd_recording(recording)
    cache_directory = store.get_import_cache(source)
    history = ImportHistory.read(cache_directory)
    plan = plan_lifting(frames, config, history.frame_groups)
    config = replace(config, recording=recording, detector=_resolve_model_name(config.detector))

    if resolve_pipeline_task(config.detector) == MASK_GENERATION:
        fused = _fuse_unlabelled_masks(frames, plan, config, store, cache_directory, scene_id)
    else:
        fused = _fuse_labelled_detections(frames, plan, config, cache_directory, scene_id)
    ids = assign_object_ids(
        fused.scene, _read_previous_scene(store, config.set, source, scene_id), history.next_object_id
    )
    scene = replace(fused.scene, ids=ids)
    result = import_scene_with_cloud(store, config.set, recording, scene, fused.point_cloud, plan.notes, config.replace)
    next_object_id = max(history.next_object_id, max(ids) + 1)
    ImportHistory(frame_groups=plan.frame_groups, next_object_id=next_object_id).write(cache_directory)
    return result


def _fuse_unlabelled_masks(
    frames: FrameSequence, plan: LiftingPlan, config: RgbdConfig, store: Store, directory: Directory, scene_id: str
) -> FusedScene:
    from gevlm.models.image_text_encoder import resolve_encoder  # imports torch

    vocabulary, encoder_id = read_vocabulary(config.vocabulary), resolve_encoder(_resolve_model_name(config.encoder))
    with open_ray_session():
        _validate_shared_recording(config.recording)
        masked_frames = {
            index: MaskedFrame.build(frames, index, plan.lifter, detections)
            for index, detections in detect_frames(frames, plan, config, encoder_id, directory)
        }
        label_embeddings = embed_labels(vocabulary.labels, encoder_id, config.workers, store.get_import_cache())
    labeller = Labeller(vocabulary=vocabulary, embeddings=label_embeddings, encoder_id=encoder_id)
    return fuse_masks(frames, [masked_frames[index] for index in plan.frame_indices], labeller, plan.lifter, scene_id)


def _fuse_labelled_detections(
    frames: FrameSequence, plan: LiftingPlan, config: RgbdConfig, directory: Directory, scene_id: str
) -> FusedScene:
    if config.vocabulary is not None or config.encoder != DEFAULT_ENCODER:
        field = "encoder" if config.vocabulary is None else "vocabulary"
        raise InputError(f"requires a SAM detector, but {config.detector} has its own classes", field=field)
    with open_ray_session():
        _validate_shared_recording(config.recording)
        observations = {
            index: plan.lifter.lift_detections(frames, index, detections)
            for index, detections in detect_frames(frames, plan, config, None, directory)
        }
    if not any(frame.instances for frame in observations.values()):
        raise InputError(
            f"{config.recording}: {config.detector} detected no objects", hint="check that the images are upright"
        )
    ordered_frames = [observations[index] for index in plan.frame_indices]
    return fuse_frames(ordered_frames, scene_id, plan.lifter.file_frame, plan.lifter.floor_height)


def _validate_shared_recording(recording: Path) -> None:
    acquire_node_pool()
    validate_shared_directory(Directory.from_location(recording.parent), str(recording), file_name=recording.name)


def _resolve_model_name(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _read_previous_scene(store: Store, object_set: str, source: str, scene_id: str) -> Scene | None:
    """Return the stored scene, if it was imported from `source` and is readable."""

    def read_scene(snapshot: Snapshot) -> Scene | None:
        is_imported = any(version.source == source for version in snapshot.list_versions(object_set, scene_id))
        return snapshot.read_scenes(object_set, [scene_id])[scene_id] if is_imported else None

    try:
        return store.read(read_scene)
    except UnreadableFileError:  # importing again repairs the file
        return None
