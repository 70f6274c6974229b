"""`gevlm ask`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from gevlm.cli.common import parse_arguments, print_notes, replace_unprintable
from gevlm.cli.scene_arguments import SpeakerArguments


@dataclass(frozen=True, kw_only=True)
class AskArguments(SpeakerArguments):
    """Answer a question about a scene."""

    text: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="QUESTION")]
    """The question, such as "what is on the desk?"."""
    situation: str | None = None
    """A description of the speaker's location, such as "I am sitting on the couch". Pass --heading with it."""


def main(arguments: Sequence[str], program: str) -> None:
    options = parse_arguments(AskArguments, arguments, program)
    query = options.build_query(text=options.text, situation=options.situation)
    load_scene = options.create_scene_loader()
    scene = load_scene(None)
    (answer,) = options.grounder.answer_questions(scene, [query])
    print(answer.model_dump_json() if options.json else replace_unprintable(answer.text))
    if answer.reason and not options.json:
        print_notes([answer.reason])
