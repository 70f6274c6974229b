"""Errors raised by store reads and writes."""

from gevlm.errors import InputError


class ConflictError(InputError):
    """A write would replace another source's data, or invalidate data that refers to a scene."""


class StaleDataError(InputError):
    """Data refers to scene content that has since been changed or removed."""


class UnreadableFileError(InputError):
    """A file of the store is missing or corrupt."""
