"""Export of a scene's boxes and frames in ScanNet's file formats."""

import json
from pathlib import Path

import numpy as np

from gevlm.captures.object_points import BOX_SUBDIVISIONS
from gevlm.data.frames import FrameSequence
from gevlm.data.scene import Scene
from gevlm.geometry.meshes import make_box_mesh
from gevlm.io.ply import write_ply_elements
from gevlm.readers.scannet.mesh import AGGREGATION_SUFFIX, MESH_SUFFIX, SEGMENTS_SUFFIX
from gevlm.readers.scannet.metadata import Scan
from gevlm.readers.scannet.sens import encode_frame, write_sens

_VERTEX_DTYPE = [*((axis, "<f4") for axis in "xyz"), *((channel, "u1") for channel in ("red", "green", "blue"))]


def write_scan(root: Path, scene: Scene, frames: FrameSequence | None, subdivisions: int = BOX_SUBDIVISIONS) -> Scan:
    """Write `scene` to `root/scans/<scene.name>/`, with one mesh segment per box. `scene.ids` must be integers."""
    scan = Scan(scene.name, str(root / "scans" / scene.name), split=None, aligned_from_raw=np.eye(4))
    Path(scan.directory).mkdir(parents=True, exist_ok=True)
    scan.get_file_path(".txt").write_text(f"axisAlignment = {' '.join(map(str, scan.alignment.ravel()))}\n")

    mesh = make_box_mesh(scene.centers, scene.sizes, scene.yaws, subdivisions)
    segment_ids = np.arange(len(scene)).repeat(len(mesh.vertices) // len(scene))
    vertices = np.rec.fromarrays([*mesh.vertices.T, *scene.colors[segment_ids].T], dtype=_VERTEX_DTYPE)
    faces = np.rec.fromarrays([mesh.faces], dtype=[("vertex_indices", "<i4", 3)])
    write_ply_elements(scan.get_file_path(MESH_SUFFIX), {"vertex": vertices, "face": faces})
    scan.get_file_path(SEGMENTS_SUFFIX).write_text(json.dumps({"segIndices": segment_ids.tolist()}))
    groups = [
        {"objectId": object_id, "label": label, "segments": [index]}
        for index, (object_id, label) in enumerate(zip(scene.ids, scene.labels, strict=True))
    ]
    scan.get_file_path(AGGREGATION_SUFFIX).write_text(json.dumps({"segGroups": groups}))

    if frames is not None:
        encoded_frames = (encode_frame(frames, index) for index in range(len(frames.poses)))
        cameras = (frames.color_camera, frames.depth_camera)
        write_sens(scan.get_file_path(".sens"), cameras, frames.poses, encoded_frames)
    return scan
