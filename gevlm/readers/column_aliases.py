"""Resolution of an object table's header to the standard column names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from gevlm.data.coordinate_frame import SOURCE_AXES_BY_UP_AXIS, AngleUnits, Units, UpAxis
from gevlm.errors import InputError, Option
from gevlm.io.content_types import UnknownFormatError
from gevlm.io.table_rows import HeaderSpec, normalize_column_name
from gevlm.readers.object_columns import (
    CENTER_COLUMNS,
    ID_COLUMNS,
    OPTIONAL_COLUMNS,
    QUATERNION_COLUMNS,
    REQUIRED_COLUMNS,
    SIZE_COLUMNS,
    YAW_COLUMNS,
)

type ColumnsOption = str | Mapping[str, str]

MIN_COLUMNS = ("min_x", "min_y", "min_z")
MAX_COLUMNS = ("max_x", "max_y", "max_z")
LENGTH_COLUMNS = (*CENTER_COLUMNS, *SIZE_COLUMNS, *MIN_COLUMNS, *MAX_COLUMNS)
_DIMENSION_COLUMNS = ("length", "width", "depth", "height")
_MAPPABLE_COLUMNS = (*REQUIRED_COLUMNS, *MIN_COLUMNS, *MAX_COLUMNS, *_DIMENSION_COLUMNS, *OPTIONAL_COLUMNS)
_MAX_LISTED_COLUMNS = 20

_UNIT_PATTERNS: dict[Units | AngleUnits, str] = {
    "m": "m|met(er|re)s?",
    "cm": "cm|centimet(er|re)s?",
    "mm": "mm|millimet(er|re)s?",
    "in": "in|inch|inches",
    "ft": "ft|foot|feet",
    "degrees": "degs?|degrees?",
    "radians": "rads?|radians?",
}
_UNIT_BY_SPELLING = re.compile("|".join(f"(?P<_{unit}>{pattern})" for unit, pattern in _UNIT_PATTERNS.items()))

# Aliases are compared without underscores, and are in order of precedence. `*` stands for the axis.
_AXIS_ALIASES = {
    CENTER_COLUMNS: "* center* centre* centroid* *center *centre *centroid c* *c bboxcenter* boxcenter* position* pos* "
    "*position *pos location* loc* translation* t* p*",
    SIZE_COLUMNS: "size* *size bboxsize* boxsize* dimensions* dimension* dims* dim* *dim length* *length d* s* l*",
    MIN_COLUMNS: "min* *min minimum* bboxmin* boxmin* boundsmin* aabbmin* mincorner*",
    MAX_COLUMNS: "max* *max maximum* bboxmax* boxmax* boundsmax* aabbmax* maxcorner*",
}
_REQUIRED_ALIASES = {
    "label": "label classname labelname categoryname class category objectclass objectlabel semanticlabel "
    "semanticclass objectname name objecttype type object classid categoryid labelid cls",
    **{column: aliases.replace("*", column[-1]) for columns, aliases in _AXIS_ALIASES.items() for column in columns},
}
_OPTIONAL_ALIASES = {
    "object_id": "objectid objid instanceid instance uuid uid guid identifier",
    "score": "score confidence conf probability",
    **{f"q{axis}": f"q{axis} quat{axis} quaternion{axis}" for axis in "xyzw"},
}
_YAW_ALIASES = "yaw rotation yawangle heading rotation* rot* r*"


class SourceColumn(NamedTuple):
    name: str  # normalized, as in `TableRow.cells`
    unit: Units | AngleUnits | None = None  # stated in the heading


@dataclass(frozen=True, kw_only=True)
class ResolvedHeader:
    sources: dict[str, SourceColumn]  # by standard name; has either centers and sizes, or corners
    missing_columns: list[str]
    has_standard_names: bool  # if true, no alias was needed


@dataclass(frozen=True)
class ObjectHeaderSpec(HeaderSpec):
    """Accepts the standard names, their aliases, and the headings that the user mapped to them."""

    required_columns: tuple[str, ...] = REQUIRED_COLUMNS
    heading_by_column: Mapping[str, str] = field(default_factory=dict)
    up: UpAxis = "z"

    def find_missing_columns(self, columns: Collection[str]) -> list[str]:
        return self.resolve_header(columns).missing_columns

    def validate_columns(self, columns: Collection[str], source: str) -> None:
        header, names = self.resolve_header(columns), [f"{name:.30}" for name in columns if name]
        if not header.missing_columns:
            return
        if not names:
            raise InputError(f"{source}: the file is empty")
        listing = ", ".join(names[:_MAX_LISTED_COLUMNS]) + ", ..." * (len(names) > _MAX_LISTED_COLUMNS)
        if absent_headings := [name for name in header.missing_columns if name not in REQUIRED_COLUMNS]:
            raise InputError(f"{source} has no column {', '.join(absent_headings)}; it has {listing}", field="columns")
        if len(names) == 1 and not header.sources:
            raise UnknownFormatError.from_description(source, "text with no table header")
        example = ",".join(f"{name}=HEADING" for name in header.missing_columns[:2])
        error_type = InputError if header.sources else UnknownFormatError
        raise error_type(
            f"{source}: no column {', '.join(header.missing_columns)}; the header has {listing}",
            hint=[f"a table needs {', '.join(REQUIRED_COLUMNS)}; map other headings with ", Option("columns", example)],
        )

    def resolve_header(self, columns: Collection[str]) -> ResolvedHeader:
        """Find the source of each standard column. A header with all standard required names uses no aliases."""
        candidates = _index_columns(columns)
        mapped = {column: candidates.get(_fold(heading)) for column, heading in self.heading_by_column.items()}
        sources = {column: source for column, source in mapped.items() if source}
        mapped_names = {source.name for source in sources.values()}
        candidates = {key: source for key, source in candidates.items() if source.name not in mapped_names}
        candidates |= {_fold(column): sources.pop(column) for column in _DIMENSION_COLUMNS if column in sources}
        has_standard_names = all(name in columns for name in REQUIRED_COLUMNS)
        for column, aliases in self._list_aliases(candidates, columns, has_standard_names).items():
            matches = (candidates[alias] for alias in aliases.split() if alias in candidates)
            if source := next((match for match in matches if _is_unit_valid(column, match)), None):
                sources.setdefault(column, source)
        sources = self._select_box_columns(sources)
        required_columns = ("label",) if "min_x" in sources else REQUIRED_COLUMNS
        missing_columns = [repr(self.heading_by_column[column]) for column, source in mapped.items() if not source]
        missing_columns += [column for column in required_columns if column not in sources]
        return ResolvedHeader(sources=sources, missing_columns=missing_columns, has_standard_names=has_standard_names)

    def _list_aliases(self, keys: Collection[str], columns: Collection[str], is_standard: bool) -> dict[str, str]:
        """Return the space-separated aliases of each standard column, for a header that has `keys`."""
        if is_standard:
            return {column: _fold(column) for column in (*REQUIRED_COLUMNS, "yaw")}
        aliases = _REQUIRED_ALIASES | _OPTIONAL_ALIASES
        first_axis, second_axis, up_axis = (axis[-1] for axis in SOURCE_AXES_BY_UP_AXIS[self.up])
        aliases["yaw"] = _YAW_ALIASES.replace("*", up_axis)
        if any(f"{prefix}{first_axis}" in keys for prefix in ("rotation", "rot", "r")):
            aliases["yaw"] = "yaw"  # the others are components of Euler angles or of a quaternion
        if "rotationw" in keys or "orientationw" in keys:
            for column in QUATERNION_COLUMNS:
                aliases[column] += f" {'rotation' if 'rotationw' in keys else 'orientation'}{column[-1]}"
        if any(column in columns for column in ID_COLUMNS):
            del aliases["object_id"]
        has_length, has_width, has_depth = (name in keys or name[0] in keys for name in _DIMENSION_COLUMNS[:3])
        is_length_first = has_length and not (has_width and has_depth)
        aliases[f"size_{first_axis}"] += " length l" if is_length_first else " width w"
        aliases[f"size_{second_axis}"] += " width w depth d" if is_length_first else " depth d"
        aliases[f"size_{up_axis}"] += " height h"
        first_corner, second_corner = "01" if "x0" in keys else "12"
        for min_column, max_column in zip(MIN_COLUMNS, MAX_COLUMNS, strict=True):
            aliases[min_column] += f" {min_column[-1]}{first_corner}"
            aliases[max_column] += f" {max_column[-1]}{second_corner}"
        return aliases

    def _select_box_columns(self, sources: dict[str, SourceColumn]) -> dict[str, SourceColumn]:
        """Keep either the centers and sizes or the corners. Corners are axis-aligned, so they exclude a yaw."""
        box_columns, corner_columns = (*CENTER_COLUMNS, *SIZE_COLUMNS), (*MIN_COLUMNS, *MAX_COLUMNS)
        if all(column in sources for column in corner_columns) and not all(name in sources for name in box_columns):
            excluded_columns = {*box_columns, *{*YAW_COLUMNS, *QUATERNION_COLUMNS}.difference(self.heading_by_column)}
        else:
            excluded_columns = set(corner_columns)
        return {column: source for column, source in sources.items() if column not in excluded_columns}


def parse_columns_option(columns: ColumnsOption | None) -> dict[str, str]:
    """Return the heading of each standard column, from a mapping or from text such as `label=Type,x=East`."""
    if isinstance(columns, str):
        pairs = [item.partition("=")[::2] for item in re.split(r"[,;](?=[^,;=]*=)", columns.strip(" ,;"))]
    else:
        pairs = [(str(column), str(heading)) for column, heading in (columns or {}).items()]
    heading_by_column: dict[str, str] = {}
    for name, heading in pairs:
        if (column := normalize_column_name(name)) not in _MAPPABLE_COLUMNS or not _fold(heading):
            raise InputError(
                f"{f'{name}={heading}'!r:.80} is not COLUMN=HEADING",
                field="columns",
                hint=f"COLUMN is one of {', '.join(_MAPPABLE_COLUMNS)}, and HEADING is the file's name for it",
            )
        column = "object_id" if column in ID_COLUMNS else "yaw" if column in YAW_COLUMNS else column
        if column in heading_by_column:
            raise InputError(f"{column} is mapped twice", field="columns")
        heading_by_column[column] = heading.strip()
    return heading_by_column


def parse_unit(spelling: str) -> Units | AngleUnits | None:
    """Return the unit that `spelling` names, such as "m" for `Metres`."""
    match = _UNIT_BY_SPELLING.fullmatch(spelling.lower())
    return next((unit for unit in _UNIT_PATTERNS if match and match[f"_{unit}"]), None)


def _fold(heading: str) -> str:
    return normalize_column_name(heading).replace("_", "")


def _index_columns(columns: Collection[str]) -> dict[str, SourceColumn]:
    """Key each column by its folded name, and also by that name without a unit suffix such as `_mm` or `_in_mm`."""
    by_name, by_stem = dict[str, SourceColumn](), dict[str, SourceColumn]()
    for column in filter(None, columns):
        stem, _, suffix = column.rpartition("_")
        source = SourceColumn(column, parse_unit(suffix) if stem else None)
        by_name.setdefault(column.replace("_", ""), source)
        if source.unit:
            by_stem.setdefault(stem.removesuffix("_in").replace("_", ""), source)
    standard_columns = {_fold(name): SourceColumn(name) for name in REQUIRED_COLUMNS if name in columns}
    return by_stem | by_name | standard_columns


def _is_unit_valid(column: str, source: SourceColumn) -> bool:
    if source.unit is None:
        return True
    return column in LENGTH_COLUMNS if source.unit in get_args(Units) else column == "yaw"
