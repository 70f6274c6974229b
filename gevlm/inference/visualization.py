"""Drawing a labeled floor plan with an answer highlighted."""

import io
import math
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Polygon
from matplotlib.transforms import Bbox

from gevlm.data.coordinate_frame import METERS_PER_UNIT
from gevlm.data.queries import Answer, Query
from gevlm.data.scene import ObjectId, Scene
from gevlm.data.subscenes import MAX_OBJECTS_PER_PASS
from gevlm.errors import InputError, escape_unprintable
from gevlm.geometry.boxes import compute_footprint
from gevlm.io.filesystem import write_file
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label

IMAGE_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
# By legend entry, in decreasing order of priority.
_ROLE_COLORS = {"answer": "#d62728", "also likely": "#ff9f1c", "landmark": "#1f77b4", "other": "#777777"}
_MIN_HIGHLIGHT_PROBABILITY = 0.1
_LABEL_OFFSETS_POINTS = (0, 11, -11, 22, -22)  # vertical, in order of preference


@dataclass(frozen=True, kw_only=True)
class _Label:
    role: str
    text: str
    position: Float[np.ndarray, " 2"]  # in the file's units


def get_image_format(path: Path) -> str:
    """Return the format for the extension of `path`, or raise `InputError` if it is not supported."""
    if (extension := path.suffix.lower().lstrip(".")) not in IMAGE_FORMATS:
        raise InputError(f"{path}: the image file name must end in .png, .svg, .pdf or .jpg")
    return extension


def save_floor_plan(scene: Scene, query: Query, answer: Answer, path: Path) -> None:
    buffer = io.BytesIO()
    # Labels are user text, in which "$" must not start a formula.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        _draw_floor_plan(scene, query, answer).savefig(buffer, format=get_image_format(path), dpi=120)
    write_file(path, buffer.getvalue())


def _draw_floor_plan(scene: Scene, query: Query, answer: Answer) -> Figure:
    figure, frame, roles = Figure(figsize=(8.5, 8.5)), scene.file_frame, _assign_roles(answer)
    axes = figure.add_axes((0.1, 0.13, 0.86, 0.77), aspect="equal", adjustable="datalim")
    labels = _draw_boxes(axes, scene, answer, roles)
    if query.position:
        position = np.array(scene.convert_position_from_file(query.position)[:2]) / METERS_PER_UNIT[frame.units]
        axes.plot(*position, "k*", markersize=14)
        labels.append(_Label(role="other", text="speaker", position=position))
    axes.autoscale_view()
    axes.margins(0.08)
    axes.apply_aspect()
    axes.ticklabel_format(useOffset=False, style="plain")
    # A ScanNet scan is drawn in its wall-aligned frame, whichever frame the answer is in.
    x_name, y_name = frame.axes[:2] if frame.name == "file" else ("aligned x", "aligned y")
    if frame.up_vector:
        x_name, y_name = f"levelled {x_name}", f"levelled {y_name}"
    axes.set(xlabel=f"{x_name} ({frame.units})", ylabel=f"{y_name} ({frame.units})")
    _draw_labels(axes, sorted(labels, key=lambda label: list(_ROLE_COLORS).index(label.role)))
    if query.heading is not None:
        _draw_heading(axes, query.heading, frame.convert_heading_from_file(query.heading))
    figure.suptitle("\n".join(textwrap.wrap(escape_unprintable(query.text), 85, max_lines=4)))
    handles = [Patch(color=color, label=role) for role, color in _ROLE_COLORS.items() if role in roles.values()]
    figure.legend(handles=handles, loc="lower center", ncols=3, frameon=False)
    return figure


def _assign_roles(answer: Answer) -> dict[ObjectId, str]:
    """Return the key of `_ROLE_COLORS` for each highlighted object."""
    roles = {landmark.id: "landmark" for landmark in answer.landmarks}
    roles |= {found.id: "also likely" for found in answer.objects if found.probability >= _MIN_HIGHLIGHT_PROBABILITY}
    return roles | dict.fromkeys(answer.matches[:1] if answer.status == "ambiguous" else answer.matches, "answer")


def _draw_boxes(axes: Axes, scene: Scene, answer: Answer, roles: dict[ObjectId, str]) -> list[_Label]:
    """Draw each object's footprint, lowest top first, and return the labels to draw."""
    probabilities = {found.id: found.probability for found in answer.objects}
    meters_per_unit, labels = METERS_PER_UNIT[scene.file_frame.units], []
    for index in np.argsort(scene.centers[:, 2] + scene.sizes[:, 2] / 2):
        object_id = scene.ids[index]
        role = roles.get(object_id, "other")
        color, is_highlighted = _ROLE_COLORS[role], role != "other"
        is_background = not is_highlighted and normalize_label(scene.labels[index]) in STRUCTURAL_LABELS
        size = scene.sizes[index].clip(min=0.03)
        corners = compute_footprint(scene.centers[index], size, scene.yaws[index]) / meters_per_unit
        alpha = 0.45 if is_highlighted else 0.03 if is_background else 0.15
        line_width = 2 if is_highlighted else 0.7
        axes.add_patch(Polygon(corners, facecolor=(color, alpha), edgecolor=color, linewidth=line_width))
        if not is_background and (is_highlighted or len(scene) <= MAX_OBJECTS_PER_PASS):
            text = f"{scene.labels[index][:32]} ({str(object_id)[:12]})"
            if object_id in probabilities and role in ("answer", "also likely"):
                text += f", {probabilities[object_id]:.0%}"
            labels.append(_Label(role=role, text=text, position=corners.mean(0)))
    return labels


def _draw_labels(axes: Axes, labels: list[_Label]) -> None:
    """Draw each label at the first offset free of overlap. If there is none, hide it unless highlighted."""
    occupied_extents: list[Bbox] = []
    for label in labels:
        is_highlighted = label.role != "other"
        edge_color = _ROLE_COLORS[label.role] if is_highlighted else "none"
        annotation = axes.annotate(
            escape_unprintable(label.text),
            tuple(label.position),
            (0, 0),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=9 if is_highlighted else 7,
            fontweight="bold" if is_highlighted else "normal",
            bbox={"boxstyle": "round,pad=0.15", "fc": "white", "ec": edge_color, "alpha": 0.8},
        )
        for offset in _LABEL_OFFSETS_POINTS:
            annotation.set_position((0, offset))
            if not (extent := annotation.get_window_extent().padded(1)).count_overlaps(occupied_extents):
                occupied_extents.append(extent)
                break
        else:
            annotation.set_visible(is_highlighted)


def _draw_heading(axes: Axes, file_degrees: float, scene_radians: float) -> None:
    dx, dy = 28 * math.cos(scene_radians), 28 * math.sin(scene_radians)
    arrow_style = {"arrowstyle": "-|>", "linewidth": 2}
    axes.annotate("", (560 + dx, 36 + dy), (560 - dx, 36 - dy), xycoords="figure points", arrowprops=arrow_style)
    axes.annotate(f"facing {file_degrees:g}°", (525, 36), xycoords="figure points", ha="right", va="center")
