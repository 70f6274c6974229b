"""Input and target arrays of the answer classifier and the speaker localizer. Importing this module loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from gevlm.data.deduplication import DeduplicatedScene
from gevlm.models.packs import TensorContainer
from gevlm.models.pointer.utterance import Utterance, transform_poses_to_room
from gevlm.models.tokenizer import TextTokenizer
from gevlm.text.mentions import MentionIndex, get_label_keys, make_name_key, split_words

MENTION_COUNT = 4  # per text; later mentions are ordinary words
TOKENS_PER_WORD = 3
MAX_WORDS = 32  # per text; the last ones are kept, since a question follows its context
MAX_NAMED_ANSWERS = 6  # per question
_ALIAS_MATCH = 0.5


@dataclass(frozen=True, kw_only=True)
class PosedTextInputs[ArrayT](TensorContainer):
    """Texts about one scene. A mention is a name of a label; every index array is padded with -1."""

    word_tokens: Int[ArrayT, "distinct_words word_tokens"]
    word_indices: Int[ArrayT, "texts words"]  # rows of `word_tokens`
    is_mention_word: Bool[ArrayT, "texts words"]
    mention_word_indices: Int[ArrayT, "texts mentions"]  # the last word of each mention
    mention_matches: Float[ArrayT, "texts mentions labels"]  # 1 for the label itself, and less for an alias
    headings: Float[ArrayT, " texts"]  # in the room frame; NaN if unknown
    positions: Float[ArrayT, "texts 2"]  # likewise


@dataclass(frozen=True, kw_only=True)
class AnswerTargets[ArrayT](TensorContainer):
    """Every way to give each question's answer. Index arrays are padded with -1."""

    literal_indices: Int[ArrayT, " questions"]
    label_indices: Int[ArrayT, "questions named_answers"]
    prefix_indices: Int[ArrayT, "questions named_answers"]
    form_mask: Bool[ArrayT, "questions named_answers forms"]
    focus_mask: Bool[ArrayT, "questions objects"]  # the objects that the dataset links to the question


@dataclass(frozen=True, kw_only=True)
class QuestionBatch[ArrayT](TensorContainer):
    """The training examples of one scene."""

    questions: PosedTextInputs[ArrayT]
    answers: AnswerTargets[ArrayT]
    situations: PosedTextInputs[ArrayT]  # their positions are the targets


def build_posed_text_inputs(
    deduplicated: DeduplicatedScene, texts: Sequence[Utterance], tokenizer: TextTokenizer
) -> PosedTextInputs[np.ndarray]:
    """Tokenize `texts`, and find their mentions of the scene's labels."""
    labels, row_by_word = deduplicated.labels, dict[str, int]()
    mention_index, label_keys = MentionIndex(enumerate(map(get_label_keys, labels))), list(map(make_name_key, labels))
    word_lists = [split_words(item.text)[-MAX_WORDS:] for item in texts]
    word_indices = np.full((len(texts), max([1, *map(len, word_lists)])), -1)
    is_mention_word = np.zeros(word_indices.shape, bool)
    mention_word_indices = np.full((len(texts), MENTION_COUNT), -1)
    mention_matches = np.zeros((len(texts), MENTION_COUNT, len(labels)), np.float32)
    for row, words in enumerate(word_lists):
        word_indices[row, : len(words)] = [row_by_word.setdefault(word, len(row_by_word)) for word in words]
        for slot, mention in enumerate(mention_index.find_mentions(words)[:MENTION_COUNT]):
            is_mention_word[row, mention.start : mention.end] = True
            mention_word_indices[row, slot] = mention.end - 1
            for label_index in mention.object_indices:
                mention_matches[row, slot, label_index] = 1 if label_keys[label_index] == mention.key else _ALIAS_MATCH
    word_tokens = np.full((max(1, len(row_by_word)), TOKENS_PER_WORD), -1)
    for word, row in row_by_word.items():
        tokens = tokenizer.encode(word)[:TOKENS_PER_WORD]
        word_tokens[row, : len(tokens)] = tokens
    headings, positions = transform_poses_to_room(deduplicated.scene, texts)
    return PosedTextInputs(
        word_tokens=word_tokens,
        word_indices=word_indices,
        is_mention_word=is_mention_word,
        mention_word_indices=mention_word_indices,
        mention_matches=mention_matches,
        headings=headings,
        positions=positions,
    )
