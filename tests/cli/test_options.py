"""Every option that an error message refers to is a flag of some command."""

import ast
import contextlib
import io
import re

import pytest

from gevlm.cli.imports import get_import_kinds
from gevlm.cli.main import COMMANDS, main
from gevlm.cli.options import format_cli_option
from gevlm.errors import Option
from tests.support.helpers import REPOSITORY_ROOT

# Errors in these modules name parts of an HTTP request, and never reach the command line.
HTTP_REQUEST_MODULES = [REPOSITORY_ROOT / "serve_app/parsing.py", REPOSITORY_ROOT / "serve_app/routes.py"]


@pytest.fixture(scope="module")
def all_flags():
    """Return the flags in the usage lines of all commands."""
    commands = [*([name] for name in COMMANDS), *(["import", kind] for kind in get_import_kinds())]
    flags = set()
    for command in commands:
        output = io.TextIOWrapper(io.BytesIO(), write_through=True)
        with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
            main([*command, "--help"])
        # A flag is defined at the start of a row of the options box, or after a comma or slash there.
        for row in re.findall(r"^│ (-.*?)(?:  |│)", output.buffer.getvalue().decode(), re.MULTILINE):
            flags.update(re.findall(r"--[\w-]+", row))
    return flags


def iterate_option_references():
    """Yield the location and `Option` of each `Option("name", ...)` and `field="name"` in the source code."""
    for package in ("gevlm", "serve_app"):
        for path in sorted({*(REPOSITORY_ROOT / package).rglob("*.py")}.difference(HTTP_REQUEST_MODULES)):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.keyword) and node.arg == "field":
                    arguments = [node.value]
                elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Option":
                    arguments = node.args
                else:
                    continue
                if arguments and isinstance(arguments[0], ast.Constant) and isinstance(arguments[0].value, str):
                    is_negated = any(getattr(argument, "value", None) is False for argument in arguments[1:])
                    location = f"{path.relative_to(REPOSITORY_ROOT)}:{node.lineno}"
                    yield location, Option(arguments[0].value, False if is_negated else None)


def test_every_option_in_an_error_message_is_a_flag(all_flags):
    flags = [(location, format_cli_option(option)) for location, option in iterate_option_references()]
    assert {"--replace", "--set", "--scene-id"} <= {flag for _, flag in flags}
    assert [f"{location}: {flag}" for location, flag in flags if flag not in all_flags] == []


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Option("scene_id"), "--scene-id"),
        (Option("object_set", "detected"), "--set detected"),
        (Option("replace", True), "--replace"),
        (Option("frames", False), "--no-frames"),
        (Option("up", "-y"), "--up=-y"),
    ],
)
def test_option_is_formatted_as_it_is_typed(option, expected):
    assert format_cli_option(option) == expected
