"""The `gevlm` entry point.

Commands are dispatched through a table of lazily imported modules, and tyro parses each command's arguments. A tyro
subcommand union would need every command's module at start-up: measured as CPU time, importing them all takes 0.61 s,
against 0.06 s for `gevlm --help` and 0.48 s for `gevlm info --help` with this table.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

from gevlm.cli.extras import report_missing_extra
from gevlm.cli.options import format_cli_option
from gevlm.errors import GevlmError, escape_unprintable


@dataclass(frozen=True)
class Command:
    module_name: str  # a module of this package that defines `main(arguments, program)`
    summary: str


COMMANDS = {
    "import": Command("imports", "Add objects, scans, proposals or datasets to a store"),
    "export": Command("export", "Write a scene as a table that can be corrected and read back"),
    "generate": Command("generate", "Add synthetic rooms and their descriptions to a store"),
    "info": Command("info", "Show a model's license terms, or a store's contents"),
    "remove": Command("remove", "Undo an import, or remove an object set or a dataset"),
    "features": Command("features", "Encode each object's points with Uni3D"),
    "annotate": Command("annotate", "Tag each object that a dataset's descriptions mention with its id"),
    "train": Command("train", "Train a model on Ray, or resume a run"),
    "evaluate": Command("evaluate", "Evaluate a model by a dataset's official protocol"),
    "ablate": Command("ablate", "Train and evaluate the rows of the paper's ablation"),
    "ground": Command("ground", "Find the objects that a sentence describes"),
    "ask": Command("ask", "Answer a question about a scene"),
    "caption": Command("caption", "Describe one object of a scene"),
    "serve": Command("serve", "Serve a model over HTTP, with a viewer"),
}
USAGE = "\n".join(
    [
        "usage: gevlm COMMAND [OPTIONS]\n\nFind the object that a sentence describes in a 3D scan.\n\ncommands:",
        *(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()),
        "\n`gevlm COMMAND --help` lists a command's options.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, which default to `sys.argv[1:]`, and return the exit status."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # labels can be non-ASCII in any locale
    name, *command_arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
        return 0
    if name == "--version":
        print(import_module("importlib.metadata").version("gevlm"))
        return 0
    if name not in COMMANDS:
        print(f"gevlm: no command {name!r}; choose from {', '.join(COMMANDS)}", file=sys.stderr)
        return 2
    return _run_command(name, command_arguments)


def _run_command(name: str, arguments: Sequence[str]) -> int:
    """Run the command `name`, report an expected failure as one line, and return the exit status."""
    try:
        with report_missing_extra():
            import_module(f"gevlm.cli.{COMMANDS[name].module_name}").main(arguments, f"gevlm {name}")
    except (GevlmError, OSError) as error:
        message = error.format_message(format_cli_option) if isinstance(error, GevlmError) else str(error)
        print(f"gevlm: {escape_unprintable(' '.join(message.split()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gevlm: interrupted", file=sys.stderr)
        return 130
    return 0
