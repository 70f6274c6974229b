"""The network that finds the spans of a text, their roles, and the entity that each one modifies."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Float
from tokenizers import Encoding
from torch import Tensor, nn
from torch.nn import functional

from gevlm.programs.encoder import TextEncoder
from gevlm.programs.span_decoding import CATEGORIES, ROLES, Segment, SpanLogProbs, decode_parses, decode_segments
from gevlm.programs.spans import FLAGS, TASKS, Span, TaggedText

_SPAN_HIDDEN_SIZE = 256
_MAX_SPAN_OFFSET = 4  # the head scorer's position bias is constant beyond this many spans
_IGNORED_TAG = -100
_TAG_LOSS_WEIGHT = 3.0


class _SpanLogits(NamedTuple):
    roles: Float[Tensor, "spans roles"]
    flags: Float[Tensor, "spans flags"]
    heads: Float[Tensor, "spans head_spans"]


class Tagger(nn.Module):
    """Tags each word (0 outside spans, then a begin and an inside tag per category), and then classifies the spans."""

    def __init__(self, encoder_directory: Path, layer_count: int) -> None:
        super().__init__()
        self.encoder = TextEncoder(encoder_directory, layer_count)
        hidden_size = self.encoder.hidden_size
        self.task_head = nn.Linear(hidden_size, len(TASKS))
        self.tag_head = nn.Linear(hidden_size, 1 + 2 * len(CATEGORIES))
        self.span_projection = nn.Sequential(nn.Linear(3 * hidden_size, _SPAN_HIDDEN_SIZE), nn.GELU())
        self.role_head = nn.Linear(_SPAN_HIDDEN_SIZE, len(ROLES))
        self.flag_head = nn.Linear(_SPAN_HIDDEN_SIZE, len(FLAGS))
        self.dependent_projection = nn.Linear(_SPAN_HIDDEN_SIZE, _SPAN_HIDDEN_SIZE)
        self.head_projection = nn.Linear(_SPAN_HIDDEN_SIZE, _SPAN_HIDDEN_SIZE)
        self.offset_embedding = nn.Embedding(2 * _MAX_SPAN_OFFSET + 1, _SPAN_HIDDEN_SIZE)
        self.attachment_head = nn.Linear(_SPAN_HIDDEN_SIZE, 1)

    @torch.inference_mode()
    def tag(self, texts: Sequence[str]) -> list[list[TaggedText]]:
        """Return the plausible parses of each text, most probable first."""
        encodings = self.encoder.tokenize(texts)
        return list(map(self._decode_text, texts, encodings, self.encoder.encode_packed(encodings), strict=True))

    def _decode_text(self, text: str, encoding: Encoding, states: Float[Tensor, "tokens hidden"]) -> list[TaggedText]:
        segments, log_prob = decode_segments(_list_words(encoding), self.tag_head(states).log_softmax(-1).numpy())
        if not segments:
            return [TaggedText(text=text, task="unrelated", spans=())]
        logits = self._classify_spans(states, segments)
        log_probs = SpanLogProbs(
            segmentation=log_prob,
            tasks=self.task_head(states[0]).log_softmax(-1).numpy(),
            roles=logits.roles.log_softmax(-1).numpy(),
            flags=functional.logsigmoid(logits.flags).numpy(),
            heads=logits.heads.log_softmax(-1).numpy(),
        )
        return decode_parses(text, segments, log_probs)

    def compute_loss(self, examples: Sequence[TaggedText]) -> Float[Tensor, ""]:
        encodings = self.encoder.tokenize([example.text for example in examples])
        states = self.encoder(encodings)
        tags, span_logits = torch.full(states.shape[:2], _IGNORED_TAG), []
        for example, encoding, text_states, text_tags in zip(examples, encodings, states, tags, strict=True):
            words = _list_words(encoding)
            text_tags[[word.token_indices[0] for word in words]] = 0
            segments = [_align_span(span, words) for span in example.spans]
            for segment in segments:
                begin_tag = 1 + 2 * CATEGORIES.index(segment.category)
                text_tags[list(segment.token_indices)] = begin_tag + 1
                text_tags[segment.token_indices[0]] = begin_tag
            if segments:
                span_logits.append(self._classify_spans(text_states, segments))
        spans = [span for example in examples for span in example.spans]
        head_log_probs = [
            logits.heads[index].log_softmax(0)[span.head_index]
            for example, logits in zip([item for item in examples if item.spans], span_logits, strict=True)
            for index, span in enumerate(example.spans)
            if span.head_index is not None
        ]
        task_indices = torch.tensor([TASKS.index(example.task) for example in examples])
        loss = functional.cross_entropy(self.task_head(states[:, 0]), task_indices)
        loss = loss + functional.cross_entropy(self.tag_head(states).flatten(0, 1), tags.flatten()) * _TAG_LOSS_WEIGHT
        if not spans:
            return loss
        role_indices = torch.tensor([ROLES.index(span.role) for span in spans])
        flags = torch.tensor([[float(flag in span.flags) for flag in FLAGS] for span in spans])
        flag_logits = torch.cat([logits.flags for logits in span_logits])
        return (
            loss
            + functional.cross_entropy(torch.cat([logits.roles for logits in span_logits]), role_indices)
            + functional.binary_cross_entropy_with_logits(flag_logits, flags) * len(FLAGS)
            - sum(head_log_probs) / len(spans)
        )

    def _classify_spans(self, states: Float[Tensor, "tokens hidden"], segments: Sequence[Segment]) -> _SpanLogits:
        first_states = states[[segment.token_indices[0] for segment in segments]]
        last_states = states[[segment.token_indices[-1] for segment in segments]]
        features = self.span_projection(torch.cat([first_states, last_states, states[0].expand_as(last_states)], 1))
        indices = torch.arange(len(segments))
        offsets = (indices - indices[:, None]).clamp(-_MAX_SPAN_OFFSET, _MAX_SPAN_OFFSET)
        pair_features = self.dependent_projection(features)[:, None] + self.head_projection(features)
        pair_features = functional.gelu(pair_features + self.offset_embedding(offsets + _MAX_SPAN_OFFSET))
        is_valid_head = torch.tensor([segment.category == "entity" for segment in segments]) & (offsets != 0)
        return _SpanLogits(
            roles=self.role_head(features),
            flags=self.flag_head(features),
            heads=self.attachment_head(pair_features)[..., 0].masked_fill(~is_valid_head, -1e4),
        )


def _list_words(encoding: Encoding) -> list[Segment]:
    words: dict[int, Segment] = {}
    for token_index, (word_id, (start, end)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        if word_id is not None:
            words[word_id] = words.get(word_id, Segment(start, end, (token_index,)))._replace(end=end)
    return list(words.values())


def _align_span(span: Span, words: Sequence[Segment]) -> Segment:
    token_indices = tuple(word.token_indices[0] for word in words if word.start < span.end and word.end > span.start)
    return Segment(span.start, span.end, token_indices, span.category)
