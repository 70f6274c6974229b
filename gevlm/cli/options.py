"""Formatting of the `Option` parts of error messages as command-line flags."""

from gevlm.errors import Option

# Flags whose name differs from the Python parameter's.
_FLAG_BY_PARAMETER = {"from_model": "from", "object_set": "set"}


def format_cli_option(option: Option) -> str:
    """Return `option` as it is typed on the command line, such as `--units mm`."""
    flag = _FLAG_BY_PARAMETER.get(option.name, option.name.replace("_", "-"))
    if option.value is None or option.value is True:
        return f"--{flag}"
    if option.value is False:
        return f"--no-{flag}"
    separator = "=" if str(option.value).startswith("-") else " "
    return f"--{flag}{separator}{option.value}"
