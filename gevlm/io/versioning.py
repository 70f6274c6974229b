"""Validation of the `format_version` field of stores, models and runs."""

from collections.abc import Sequence

from gevlm.errors import InputError


def validate_format_version(version: object, supported_versions: Sequence[int], *, source: str, kind: str) -> int:
    """Return `version` if it is one of `supported_versions`.

    Args:
        version: The stored value of `format_version`, of any type.
        supported_versions: The versions that this release reads, in ascending order.
        source: The path or URI to show in the error.
        kind: The type of artifact to show in the error, such as "store".

    Raises:
        InputError: If `version` is not supported.
    """
    if version in supported_versions:
        return supported_versions[supported_versions.index(version)]
    *earlier, latest = map(str, supported_versions)
    supported = f"formats {', '.join(earlier)} and {latest}" if earlier else f"format {latest}"
    raise InputError(f"{source}: a {kind} of format {version}, and this gevlm reads {supported}")
