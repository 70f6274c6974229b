"""Noun phrases for the objects of a `DescriptionPlan`, and the expansion of its statements."""

import random
import re
from collections.abc import Mapping

from gevlm.synthetic.description_templates import add_indefinite_article, format_count
from gevlm.synthetic.free_form.colors import COLOR_TERMS, sample_color_index
from gevlm.synthetic.free_form.grammar import expand_rule, has_rule
from gevlm.synthetic.free_form.planning import DescriptionPlan, Statement
from gevlm.synthetic.free_form.room import SpeakerRoom
from gevlm.text.labels import pluralize_noun
from gevlm.text.synonyms import LABEL_ALIASES

# A landmark's phrase starts with its object index in this form, so that the final text gives the mention order.
MENTION_PATTERN = re.compile(r"@(\d+)@")
_SYNONYM_PROBABILITY = 0.3
_BARE_PLURAL_RELATIONS = ("holding most", "holding fewest", "lacking")
_DISTANCE_RELATIONS = ("closest", "farthest", "closer than")
_QUALIFIER_FORM_WEIGHTS = {"adjective": 20.0, "feature": 1.0, "clause": 1.0}
_NEAR_QUALIFIER_FORM_WEIGHTS = {"feature": 0.1, "clause": 1.0}


class PhraseWriter:
    def __init__(self, room: SpeakerRoom, plan: DescriptionPlan, rng: random.Random) -> None:
        self._room, self._plan, self._rng = room, plan, rng

    def sample_noun(self, object_index: int) -> str:
        label, rng = self._room.labels[object_index], self._rng
        if rng.random() > _SYNONYM_PROBABILITY:
            return label
        if has_rule(f"{label} noun"):
            return expand_rule(f"{label} noun", rng)
        return rng.choice([label.rsplit(" ", 1)[-1], label, *LABEL_ALIASES.get(label, ())])

    def sample_color_adjective(self, object_index: int) -> str:
        """Return an empty string if the object's color is unknown."""
        term_index = sample_color_index(self._room.color_log_probs[object_index], self._rng)
        return "" if term_index is None else expand_rule(f"{COLOR_TERMS[term_index]} adjective", self._rng)

    def sample_count(self, count: int) -> str:
        return str(count) if self._rng.random() < 0.2 else format_count(count)

    def choose_form(self, statement: Statement, weights: Mapping[str, float]) -> str:
        """Choose among the keys of `weights` for which the statement's relation has a rule."""
        forms = [form for form in weights if has_rule(f"{statement.predicate.relation} {form}")]
        return self._rng.choices(forms, [weights[form] for form in forms])[0]

    def expand_statement(self, statement: Statement, form: str, noun: str, *landmark_phrases: str) -> str:
        """Expand one form of the statement's relation. `landmark_phrases` replace the sampled ones."""
        predicate = statement.predicate
        phrases = landmark_phrases or [
            self._sample_related_phrase(statement, index, form) for index in predicate.landmark_indices
        ]
        count = self.sample_count(int(statement.candidates.sum()))
        remaining = self.sample_count(int(statement.remaining_candidates.sum()))
        rule, nouns = f"{predicate.relation} {form}", pluralize_phrase(noun)
        return expand_rule(rule, self._rng, *phrases, noun=noun, nouns=nouns, count=count, remaining=remaining)

    def sample_landmark_phrase(
        self, index: int, *, is_indefinite: bool = False, may_be_plural: bool = False, may_qualify: bool = True
    ) -> str:
        """Sample a noun phrase with a determiner, the landmark's qualifier and a mention marker."""
        room, rng, noun = self._room, self._rng, self.sample_noun(index)
        qualifier = self._plan.qualifiers.get(index) if may_qualify else None
        determiner = "a" if is_indefinite and not noun.endswith("s") else "the"
        if qualifier:
            is_near = qualifier.predicate.relation in ("next to", "near")
            form = self.choose_form(qualifier, _NEAR_QUALIFIER_FORM_WEIGHTS if is_near else _QUALIFIER_FORM_WEIGHTS)
            words = self.expand_statement(qualifier, form, noun)
            connector = expand_rule("possessive" if form == "feature" else "relative", rng)
            noun = f"{words} {noun}" if form == "adjective" else f"{noun} {connector} {words}"
        elif room.same_label[self._plan.target_index, index]:
            determiner = rng.choice(["another", "another", "the other"])
        elif may_be_plural and (count := int(room.same_label[index].sum())) > 1 and rng.random() < 0.55:
            noun = f"{self.sample_count(count) if rng.random() < 0.2 else ''} {pluralize_phrase(noun)}".strip()
            determiner = "the"
        else:
            noun = self._add_redundant_modifier(index, noun)
        return f"@{index}@" + (add_indefinite_article(noun) if determiner == "a" else f"{determiner} {noun}")

    def _add_redundant_modifier(self, index: int, noun: str) -> str:
        rng, selector = self._rng, self._rng.random()
        if selector < 0.1:
            return f"{self.sample_color_adjective(index)} {noun}".strip()
        if selector < 0.125:
            return f"{expand_rule('unrecorded adjective', rng)} {noun}"
        if selector < 0.145:
            size = "large" if self._room.room.sizes[index].max() > 0.9 else "small"
            return f"{expand_rule(f'{size} adjective', rng)} {noun}"
        if selector < 0.16:
            return f"{noun} with {expand_rule('unrecorded feature', rng)}"
        return noun

    def _sample_related_phrase(self, statement: Statement, index: int, form: str) -> str:
        room, relation = self._room, statement.predicate.relation
        if relation in (*_BARE_PLURAL_RELATIONS, "holding several", "between pair"):
            words = pluralize_phrase(self.sample_noun(index))
            if relation == "holding several":
                count = room.is_on[room.same_label[index]][:, statement.remaining_candidates].sum(0).max()
                words = f"{self.sample_count(int(count))} {words}"
            elif relation == "between pair":
                words = f"{self._rng.choice(['the two', 'the two', 'two', 'the', 'the 2'])} {words}"
            return f"@{index}@{words}"
        is_distance = relation in _DISTANCE_RELATIONS
        indefinite_probability = 0.03 if is_distance else 0.5 if form in ("feature", "sentence") else 0.15
        return self.sample_landmark_phrase(
            index,
            is_indefinite=self._rng.random() < indefinite_probability,
            may_be_plural=is_distance or self._rng.random() < 0.2,
            may_qualify=all(statement is not qualifier for qualifier in self._plan.qualifiers.values()),
        )


def pluralize_phrase(noun: str) -> str:
    """Pluralize the head of `noun`: "roll of paper" becomes "rolls of paper"."""
    head, separator, complement = noun.partition(" of ")
    return pluralize_noun(head) + separator + complement
