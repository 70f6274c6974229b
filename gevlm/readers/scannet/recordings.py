"""Locating and opening a scan's RGB-D recording, which is a `.sens` file or a directory of exported frames."""

from pathlib import Path

from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.readers.scannet.exported_frames import ExportedFrames, has_exported_frames
from gevlm.readers.scannet.metadata import Scan, read_settings
from gevlm.readers.scannet.sens import SensFrames


def find_recording(scene_id: str, scan: Scan | None, frames_directory: Path | None = None) -> Path | None:
    """Search `frames_directory`, then the directory of `scan`, then the `frames/` directory next to `scans/`."""
    directories = [frames_directory / scene_id] if frames_directory else []
    if scan:
        directories += [Path(scan.directory), Path(scan.directory).parent.parent / "frames" / scene_id]
    for directory in directories:
        for sens_path in (directory / f"{scene_id}.sens", directory.parent / f"{scene_id}.sens"):
            if sens_path.is_file():
                return sens_path
        if has_exported_frames(directory):
            return directory
    return None


def open_recording(path: Path, scan: Scan | None = None) -> FrameSequence:
    """Open the recording at `path`. The `.txt` file of `scan` supplies any calibration that exported frames lack."""
    if path.suffix == ".sens" and path.is_file():
        return SensFrames(path)
    if not has_exported_frames(path):
        raise InputError(f"{path}: not a .sens file, nor a directory with color/, depth/, pose/ and intrinsic/")
    settings_path = scan and scan.get_file_path(".txt")
    return ExportedFrames(path, read_settings(settings_path) if settings_path and settings_path.is_file() else {})
