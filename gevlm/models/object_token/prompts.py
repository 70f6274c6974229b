"""Prompt and answer templates. The wording differs from the authors', and is part of the model format."""

from collections.abc import Sequence
from dataclasses import dataclass

PromptParts = tuple[str | int, ...]  # each part is text, or an object index that becomes the object's id token


@dataclass(frozen=True, kw_only=True)
class PromptFrame:
    """The text that all tasks share."""

    preamble: str
    after_objects: str
    before_answer: str
    keeps_final_period: bool = True

    def append_answer_cue(self, parts: PromptParts) -> PromptParts:
        *leading, last = parts
        if isinstance(last, str) and not self.keeps_final_period:
            last = last.removesuffix(".")
        return (*leading, last, self.before_answer)


CHAT_FRAME = PromptFrame(
    preamble="A person who wants to learn is talking with a computer assistant. The assistant answers each of the "
    "person's questions with care, in detail and politely. They are discussing an indoor scene: [",
    after_objects="]. USER:",
    before_answer="ASSISTANT:",
)
COMPACT_FRAME = PromptFrame(preamble="Objects:", after_objects=".", before_answer=":", keeps_final_period=False)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    instruction: str  # the same for all samples of a task, so a pack encodes it once per view
    parts: PromptParts


def build_grounding_prompt(description: str) -> Prompt:
    instruction = "Give the id of the object that best fits this description:"
    return Prompt(instruction=instruction, parts=(_end_with_period(description),))


def build_multi_target_prompt(description: str) -> Prompt:
    instruction = "Do any objects fit this description? If so, give their ids."
    return Prompt(instruction=instruction, parts=(_end_with_period(description),))


def build_question_prompt(question: str, situation: str | None) -> Prompt:
    return Prompt(instruction="Answer with a single word or phrase.", parts=(f"{situation or ''} {question}",))


def build_caption_prompt(object_index: int) -> Prompt:
    instruction = "Describe how this object looks, and then where it is among the others:"
    return Prompt(instruction=instruction, parts=(object_index, "."))


def build_referring_caption_prompt(object_index: int) -> Prompt:
    instruction = "Describe this object so that nobody could mistake it for another:"
    return Prompt(instruction=instruction, parts=(object_index, "."))


def build_naming_prompt(object_index: int) -> Prompt:
    return Prompt(instruction="Say what this object is:", parts=(object_index, "."))


def build_tagging_prompt(description: str) -> Prompt:
    return Prompt(instruction="Repeat this description with each object's id after its name:", parts=(description,))


def format_multi_target_answer(object_indices: Sequence[int]) -> PromptParts:
    """Return "No.", or an answer such as "Yes. 1, 2, and 3." with id tokens in place of the numbers."""
    if not object_indices:
        return ("No.",)
    *leading, last = sorted(object_indices)
    separators = ["and"] if len(leading) == 1 else [*[","] * (len(leading) - 1), ", and"]
    return ("Yes.", *(part for pair in zip(leading, separators, strict=False) for part in pair), last, ".")


def format_sentence(text: str) -> PromptParts:
    """Capitalize `text` and end it with a period."""
    return (_end_with_period(text[:1].upper() + text[1:]),)


def _end_with_period(text: str) -> str:
    return text.rstrip(" .!?,;") + "."
