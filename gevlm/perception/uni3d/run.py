"""The entry point of `gevlm features` and `jobs/features.py`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Literal

from gevlm.captures.capture import Capture
from gevlm.distributed.actor_pool import get_model_pool_options, map_with_actors
from gevlm.distributed.resources import acquire_node_pool
from gevlm.distributed.session import open_ray_session, validate_persistent_path
from gevlm.distributed.shared_storage import validate_shared_sources
from gevlm.errors import InputError, Option
from gevlm.ingest import ImportResult
from gevlm.progress import ProgressLine
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store

_SCENES_PER_FILE = 16  # bounds the work that an interrupted job loses


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig:
    """Encode each object's points with Uni3D. Scenes that have features are skipped, so a rerun resumes."""

    store: str
    """The store that contains the objects and their scans."""
    objects: str = GROUND_TRUTH_OBJECT_SET
    """The object set, such as mask3d."""
    size: Literal["g", "s", "ti"] = "g"
    """The model size. The published features are from g; s and ti are practical on a CPU."""
    checkpoint: Path | None = None
    """An official model.pt. By default, it is downloaded from the Hugging Face Hub."""
    workers: int | None = None
    """The number of Ray actors. By default, one per GPU, or one per core if there is no GPU."""

    @property
    def feature_kind(self) -> str:
        return f"uni3d-{self.size}"


def extract_features(config: FeaturesConfig) -> ImportResult:
    """Compute and store features for each scene of `config.objects` that has points and no current features."""
    store = Store(config.store)
    validate_persistent_path(store.directory, Option("store", config.store))
    scenes = store.read_scenes(config.objects)
    scenes = store.attach_features(config.objects, config.feature_kind, scenes, skip_stale=True)
    captures = store.read_captures({scene_id: scene for scene_id, scene in scenes.items() if scene.features is None})
    mask_listings = store.read_mask_listings(config.objects, scenes)
    pending_captures = {scene_id: capture for scene_id, capture in captures.items() if capture.has_points}
    skipped_count = len(captures) - len(pending_captures)
    if skipped_count == len(scenes):
        raise InputError(
            f"no scene of the set {config.objects} has a mesh", hint="register the scans with `gevlm import scannet`"
        )

    notes = [f"{skipped_count:,} scenes have no mesh, and get no features"] if skipped_count else []
    if pending_captures and (missing_count := _encode_scenes(config, store, pending_captures, mask_listings)):
        notes.append(f"{missing_count:,} objects have too few points for features")
    summary = f"{config.feature_kind} features of {len(scenes) - skipped_count:,} scenes in the set {config.objects}"
    return ImportResult(summary=summary, changed=bool(pending_captures), notes=notes)


def _encode_scenes(
    config: FeaturesConfig, store: Store, captures: Mapping[str, Capture], mask_listings: Mapping[str, Path]
) -> int:
    """Encode `captures` on Ray and store their features. Return the number of objects with too few points."""
    from gevlm.perception.uni3d.model import load_uni3d  # imports torch
    from gevlm.perception.uni3d.scene_encoder import SceneEncoder, SceneSource

    checkpoint = config.checkpoint and config.checkpoint.resolve()
    load_uni3d(checkpoint, config.size)  # validates the checkpoint before Ray starts
    sources = [
        SceneSource(capture=capture, mask_listing=mask_listings.get(scene_id)) for scene_id, capture in captures.items()
    ]
    encoded_count = missing_count = 0
    with open_ray_session(), ProgressLine() as progress:
        acquire_node_pool()
        validate_shared_sources(list(captures.values()), checkpoint, sources[0].mask_listing)
        pool_options = get_model_pool_options(config.workers, len(sources))
        encoded_scenes = map_with_actors(
            SceneEncoder, (checkpoint, config.size), sources, name="features", pool_options=pool_options
        )
        for scenes in batched(encoded_scenes, _SCENES_PER_FILE, strict=False):
            batch_digest = hashlib.sha256(b"".join(scene.name.encode() + scene.digest() for scene in scenes))
            store.put_features(config.objects, config.feature_kind, batch_digest.hexdigest(), list(scenes))
            missing_count += sum(scene.features.missing_count for scene in scenes if scene.features)
            encoded_count += len(scenes)
            progress.update(f"{encoded_count:,} of {len(sources):,} scenes")
    return missing_count
