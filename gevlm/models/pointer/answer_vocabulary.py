"""The answers that the classifier can give: a literal, or a prefix followed by a name of one of the scene's labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.text.answers import normalize_answer
from gevlm.text.labels import get_canonical_label, normalize_label, pluralize_noun

NAME_FORM_COUNT = 6  # see `list_name_forms`
MIN_ANSWER_COUNT = 5000  # with fewer, the generation head, which also trains on synthetic questions, answers
_MAX_LITERALS, _MAX_PREFIXES = 768, 384
_MIN_LITERAL_COUNT, _MIN_PREFIX_COUNT = 3, 2


class NamedAnswer(NamedTuple):
    """An answer such as "on top of desk", which ends with a name of a label."""

    label_index: int
    prefix: str
    form_indices: tuple[int, ...]  # the label's name forms that equal the rest of the answer


class AnswerVocabulary(BaseModel):
    """Field names are keys of a model's metadata."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    literals: tuple[str, ...]
    prefixes: tuple[str, ...]  # the first is empty

    @cached_property
    def literal_indices(self) -> dict[str, int]:
        return {literal: index for index, literal in enumerate(self.literals)}

    @cached_property
    def prefix_indices(self) -> dict[str, int]:
        return {prefix: index for index, prefix in enumerate(self.prefixes)}


def build_answer_vocabulary(examples: Iterable[Example], scenes: Mapping[str, Scene]) -> AnswerVocabulary | None:
    """Select the most frequent literals and prefixes, or return None if they express too few answers to train on."""
    literal_counts, prefix_counts = Counter[str](), Counter[str]()
    get_labels = cache(lambda scene_id: sorted(set(map(normalize_label, scenes[scene_id].labels))))
    answer_counts = Counter(
        (example.scene_id, answer) for example in examples if example.task == "answer" for answer in example.answers
    )
    for (scene_id, raw_answer), count in sorted(answer_counts.items()):
        answer = normalize_answer(raw_answer).strip()
        if named_answers := parse_named_answers(answer, get_labels(scene_id)):
            prefix_counts[min((item.prefix for item in named_answers), key=len)] += count
        elif answer:
            literal_counts[answer] += count
    literals = _select_frequent_texts(literal_counts, _MAX_LITERALS, _MIN_LITERAL_COUNT)
    prefixes = _select_frequent_texts(prefix_counts, _MAX_PREFIXES, _MIN_PREFIX_COUNT)
    if sum(literals.values()) + sum(prefixes.values()) < MIN_ANSWER_COUNT or not literals:
        return None
    return AnswerVocabulary(literals=tuple(literals), prefixes=tuple(dict.fromkeys(["", *prefixes])))


def _select_frequent_texts(counts: Counter[str], max_size: int, min_count: int) -> dict[str, int]:
    return {text: count for text, count in counts.most_common(max_size) if count >= min_count}


def parse_named_answers(answer: str, labels: Sequence[str]) -> list[NamedAnswer]:
    """Return each way to split the normalized `answer` into a prefix and a name of one of the normalized `labels`."""
    named_answers = []
    for label_index, label in enumerate(labels):
        forms = list_name_forms(label)
        for name in dict.fromkeys(forms):
            if f" {answer}".endswith(f" {name}"):
                form_indices = tuple(index for index, form in enumerate(forms) if form == name)
                named_answers.append(NamedAnswer(label_index, answer.removesuffix(name).rstrip(), form_indices))
    return named_answers


@lru_cache(maxsize=8192)
def list_name_forms(label: str) -> tuple[str, ...]:
    """Return `label`, its last word and its canonical label, and then their plurals."""
    names = (label, label.rsplit(" ", 1)[-1], get_canonical_label(label))
    return (*names, *map(pluralize_noun, names))
