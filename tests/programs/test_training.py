import random
import re

import pytest
import torch

from benchmarks.robustness import MORE_WORDS, PHRASES, WORDS
from benchmarks.spoken_commands import read_labelled_queries
from gevlm.programs.encoder import (
    TextEncoder,
    count_trained_layers,
    fetch_encoder,
    load_trained_weights,
    save_trained_weights,
)
from gevlm.programs.lexicon import Lexicon
from gevlm.programs.matcher import LabelMatcher
from gevlm.programs.name_index import CachingNameScorer, NameIndex
from gevlm.programs.spans import parse_markup
from gevlm.programs.tagger import Tagger
from gevlm.programs.training import train_matcher, train_tagger
from gevlm.programs.training_text import SentenceAugmenter, read_object_types, read_sentences


@pytest.fixture(scope="module")
def sentences():
    return read_sentences()


def test_corpus_has_no_benchmark_text(sentences):
    def split_words(text):
        return tuple(re.findall(r"\w+", text.lower()))

    items = read_labelled_queries("tuning") + read_labelled_queries("held-out")
    texts = [item.text for item in sentences] + [text for item in read_object_types() for text in item.purposes]
    assert not {split_words(item.query.text) for item in items} & set(map(split_words, texts))
    for object_type in read_object_types():
        names = {*object_type.names, *object_type.hypernyms}
        assert not [pair for pair in [*WORDS.items(), *MORE_WORDS.items(), *PHRASES.items()] if names >= set(pair)]


def test_augmentation_keeps_word_boundaries_and_attachments(sentences):
    def list_edges(sentence):
        spans = [span for span in sentence.spans if span.head_index is not None and span.role not in ("color", "room")]
        return [(span.role, sentence.spans[span.head_index].role) for span in spans]

    augmenter = SentenceAugmenter(sentences, random.Random(0))
    for sentence in sentences:
        augmented = augmenter.augment(sentence)
        assert list_edges(augmented) == list_edges(sentence)
        for span in augmented.spans:
            assert span.head_index is None or augmented.spans[span.head_index].category == "entity", augmented
            assert not f" {augmented.text} "[span.start].isalnum(), augmented
            assert not f"{augmented.text} "[span.end].isalnum(), augmented


def test_packed_encoding_equals_the_padded_one(sentences):
    encoder = TextEncoder(fetch_encoder())
    encodings = encoder.tokenize([sentence.text for sentence in sentences[::300]] + ["word " * 600])
    for packed, padded in zip(encoder.encode_packed(encodings), encoder(encodings), strict=True):
        torch.testing.assert_close(packed, padded[: len(packed)], atol=1e-4, rtol=0)


def test_tagger_learns_a_sentence_pattern_and_loads_from_its_file(tmp_path):
    example = parse_markup("count: the [red|color not] [mug|target] on the [desk|on] by the [door|near >on]")
    save_trained_weights(train_tagger([example] * 4, [], 40, lambda step, loss: None), tmp_path / "tagger")
    tagger = Tagger(fetch_encoder(), count_trained_layers(tmp_path / "tagger"))
    load_trained_weights(tagger, tmp_path / "tagger")
    assert tagger.tag([example.text, f"{example.text} pad"])[0][0] == example


def test_matcher_trains_and_matches_synonyms_but_no_other_identifier(tmp_path):
    types = read_object_types()[:40]
    trained = train_matcher(types, 2, lambda step, loss: None)
    assert any(weight.any() for name, weight in trained.named_parameters() if "lora_B" in name)
    save_trained_weights(trained, tmp_path / "matcher")
    matcher = LabelMatcher(fetch_encoder())
    load_trained_weights(matcher, tmp_path / "matcher")
    with torch.no_grad():
        assert (matcher.embed(["sofa"]) @ trained.embed(["sofa"]).T).item() > 0.98
    index = NameIndex(CachingNameScorer(matcher), [{"sofa": 1}, {"aisle 4": 1}, {}, {"Sofa": 1}], Lexicon())
    assert torch.tensor(index.match_phrase("couch").costs).isfinite().tolist() == [True, False, False, True]
    assert index.match_phrase("aisle 4").is_found
    assert not index.match_phrase("aisle 3").is_found
