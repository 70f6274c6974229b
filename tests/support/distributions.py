"""The installed distributions that an installation of gevlm needs, and their declared licenses."""

import re
import tomllib
from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.helpers import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
_GPL_PATTERN = re.compile(r"GPL|General Public License", re.IGNORECASE)  # also matches the LGPL and the AGPL


def find_required_distributions(*extras):
    """Return, by name, the installed distributions that gevlm with `extras` requires, directly or not."""
    installed = {canonicalize_name(distribution.name): distribution for distribution in distributions()}
    pending, visited = [("gevlm", extra) for extra in ("", *extras)], set()
    while pending:
        name, extra = item = pending.pop()
        if item in visited or (name != "gevlm" and name not in installed):
            continue
        visited.add(item)
        if name == "gevlm":  # the installed metadata may predate pyproject.toml
            lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
        else:
            lines = installed[name].requires or ()
        for requirement in map(Requirement, lines):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(requirement.name), item) for item in ("", *requirement.extras)]
    return {name: installed[name] for name, _ in visited if name != "gevlm"}


def get_declared_license(distribution):
    """Return the SPDX expression, or else the license classifiers and the start of the `License` field.

    The rest of that field may quote the licenses of bundled libraries, as SciPy's does.
    """
    metadata = distribution.metadata
    classifiers = [item.rpartition(" :: ")[2] for item in metadata.get_all("Classifier", []) if "License ::" in item]
    first_lines = metadata.get("License", "").strip().splitlines()[:1]
    return metadata.get("License-Expression") or "; ".join([*classifiers, *first_lines])


def is_gpl(distribution):
    return _GPL_PATTERN.search(get_declared_license(distribution)) is not None
