"""Detection of a recording's layout from the files that it contains."""

from pathlib import Path

from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.io.member_paths import find_member
from gevlm.readers.recordings.nerfstudio import NerfstudioFrames
from gevlm.readers.recordings.seven_scenes import SevenScenesFrames
from gevlm.readers.recordings.tum import TumFrames
from gevlm.readers.scannet.exported_frames import FLAT_SETTINGS_FILE, ExportedFrames, has_exported_frames
from gevlm.readers.scannet.sens import SensFrames


def open_rgbd_recording(path: Path) -> FrameSequence:
    """Open a `.sens` file, or a directory in the ScanNet, nerfstudio, 7-Scenes or TUM layout, tried in that order."""
    if path.suffix.lower() == ".sens" and path.is_file():
        return SensFrames(path)
    if not path.is_dir():
        raise InputError(f"{path}: not a directory or a .sens file", hint="pass the recording's directory")
    has_scannet_layout = has_exported_frames(path)
    # Other layouts may also keep their images in color/.
    if has_scannet_layout and any(find_member(path, name).exists() for name in ("pose", FLAT_SETTINGS_FILE)):
        return ExportedFrames(path, {})
    for reader in (NerfstudioFrames, SevenScenesFrames, TumFrames):
        if reader.matches_directory(path):
            return reader(path)
    if has_scannet_layout:
        return ExportedFrames(path, {})
    raise InputError(
        f"{path}: not an RGB-D recording. Expected color/, depth/, pose/ and intrinsic/ (ScanNet), "
        "transforms.json (nerfstudio), frame-000000.color.jpg (7-Scenes) or rgb.txt (TUM)"
    )
