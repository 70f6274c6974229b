"""Surface realization: the text of a `DescriptionPlan`."""

import random
import re
from collections import defaultdict

from gevlm.synthetic.description_templates import add_indefinite_article
from gevlm.synthetic.free_form.grammar import expand_rule, has_rule, normalize_spaces
from gevlm.synthetic.free_form.phrases import MENTION_PATTERN, PhraseWriter, pluralize_phrase
from gevlm.synthetic.free_form.planning import DescriptionPlan, Statement
from gevlm.synthetic.free_form.room import SpeakerRoom

_FORM_WEIGHTS = {"clause": 10.0, "adjective": 12.0, "feature": 1.2, "phrase": 1.5, "sentence": 0.6}
# Most relations take the form that `_FORM_WEIGHTS` favors. These factors apply to the exceptions.
_FORM_FACTORS = {
    "holding": {"feature": 60.0, "sentence": 10.0},
    **{relation: {"adjective": 0.1} for relation in ("in corner", "on wall", "alone", "row end")},
    **{relation: {"adjective": 0.25} for relation in ("leftmost", "rightmost", "left half", "right half", "middle")},
    **{relation: {"clause": 0.12, "phrase": 1.5} for relation in ("largest", "smallest", "tallest", "shortest")},
    **{relation: {"clause": 0.12} for relation in ("longest", "narrowest", "lightest", "darkest", "open", "closed")},
}
_PRONOUN_RELATIONS = ("on", "under", "above", "next to", "near", "closest", "at", "left of", "right of", "behind")
_TYPO_PROBABILITY = 0.04  # per text
_ARTICLE_DROP_PROBABILITY = 0.06  # per text
_TYPO_WORD_PATTERN = re.compile(r"\b(?!right|left)[a-z]{5,}\b")  # a misspelled side could not be mirrored


class DescriptionWriter:
    """Writes one text. `is_listing` selects ScanRefer's declarative style instead of Nr3D's requests."""

    def __init__(self, room: SpeakerRoom, plan: DescriptionPlan, is_listing: bool, rng: random.Random) -> None:
        self._plan, self._is_listing, self._rng = plan, is_listing, rng
        self._phrases = PhraseWriter(room, plan, rng)
        self._noun = self._phrases.sample_noun(plan.target_index)
        self._parts = defaultdict[str, list[str]](list)  # by form; a "modifier" follows the noun but not "is"
        self._is_noun_mentioned = False

    def write_text(self) -> tuple[str, tuple[int, ...]]:
        """Return the text and the indices of its landmarks, in mention order."""
        statements, rng = list(self._plan.statements), self._rng
        view_statement = self._write_view(statements)
        opening = None if self._is_listing else self._write_opening(statements)
        if rng.random() < 0.25:
            statements.reverse()
        for statement in statements:
            add_statement = self._add_negated_statement if statement.is_negated else self._add_statement
            add_statement(statement)
        self._add_uninformative_parts()
        text = self._compose_listing() if self._is_listing else self._compose_request()
        for frame in filter(None, (opening, view_statement)):
            text = expand_rule(frame[0], rng, frame[1], text)
        landmark_indices = tuple(dict.fromkeys(map(int, MENTION_PATTERN.findall(text))))
        text = normalize_spaces(MENTION_PATTERN.sub("", text)).replace("the one the ", "the ")
        return self._add_typing_noise(text), landmark_indices

    def _write_view(self, statements: list[Statement]) -> tuple[str, str] | None:
        """Return a frame rule and its argument, which states the view, or None if the view is implied.

        A statement that the view expresses is removed from `statements`.
        """
        viewpoint, rng = self._plan.viewpoint, self._rng
        if viewpoint is None or viewpoint.kind is None:
            return None
        if viewpoint.landmark_index is not None:
            may_be_plural = viewpoint.kind in ("facing", "back to")
            phrase = self._phrases.sample_landmark_phrase(viewpoint.landmark_index, may_be_plural=may_be_plural)
        elif viewpoint.kind != "facing":
            phrase = ""
        elif rng.random() < 0.1:
            return "trailing view frame", expand_rule("facing it view", rng)
        elif self._names_group(statements[0]) and len(statements) > 1:
            phrase = f"the {self._phrases.expand_statement(statements.pop(0), 'group', self._noun)}"
            self._is_noun_mentioned = True
        else:
            ranking = next(statement for statement in self._plan.statements if statement.predicate.is_view_dependent)
            count = self._phrases.sample_count(int(ranking.candidates.sum())) if rng.random() < 0.3 else ""
            phrase, self._is_noun_mentioned = f"the {count} {pluralize_phrase(self._noun)}", True
        form = "step" if rng.random() < 0.12 else "view"
        return f"{form} frame", expand_rule(f"{viewpoint.kind} {form}", rng, phrase)

    def _write_opening(self, statements: list[Statement]) -> tuple[str, str] | None:
        """Sometimes return a frame rule and its argument, which introduces the candidates or a landmark first.

        A statement that the opening expresses is removed from `statements`.
        """
        first, phrases, rng = statements[0], self._phrases, self._rng
        relation, nouns = first.predicate.relation, pluralize_phrase(self._noun)
        if first.is_negated or self._is_noun_mentioned:
            return None
        remaining_count = int(first.remaining_candidates.sum())
        if self._names_group(first) and len(statements) > 1 and rng.random() < 0.6:
            self._is_noun_mentioned = True
            return "group opening", phrases.expand_statement(statements.pop(0), "group", self._noun)
        if remaining_count > 1 and relation in ("on", "under", "at", "above") and rng.random() < 0.3:
            landmark = phrases.sample_landmark_phrase(statements.pop(0).predicate.landmark_indices[0])
            members = f"{phrases.sample_count(remaining_count)} {nouns}"
            self._is_noun_mentioned = True
            return "landmark opening", expand_rule(f"{relation} anchor", rng, landmark, members)
        has_clause = has_rule(f"{relation} clause") and not self._names_group(first)
        if remaining_count > 1 and has_clause and rng.random() < 0.3:
            clause = phrases.expand_statement(statements.pop(0), "clause", self._noun)
            self._is_noun_mentioned = True
            return "group opening", f"{phrases.sample_count(remaining_count)} {nouns} {clause}"
        if relation in _PRONOUN_RELATIONS and first.predicate.landmark_indices and rng.random() < 0.07:
            self._parts["clause"].append(phrases.expand_statement(statements.pop(0), "clause", self._noun, "it"))
            return "landmark opening", phrases.sample_landmark_phrase(first.predicate.landmark_indices[0])
        if rng.random() < 0.035:
            self._is_noun_mentioned = True
            return "group opening", f"{phrases.sample_count(int(first.candidates.sum()))} {nouns}"
        return None

    def _names_group(self, statement: Statement) -> bool:
        return has_rule(f"{statement.predicate.relation} group")

    def _add_statement(self, statement: Statement) -> None:
        factors = _FORM_FACTORS.get(statement.predicate.relation, {})
        weights = {form: weight * factors.get(form, 1) for form, weight in _FORM_WEIGHTS.items()}
        if self._is_listing or len(self._plan.statements) > 1:
            weights["sentence"] *= 3
        if self._is_listing or self._parts["phrase"]:
            del weights["phrase"]
        form = self._phrases.choose_form(statement, weights)
        self._parts[form].append(self._phrases.expand_statement(statement, form, self._noun))

    def _add_negated_statement(self, statement: Statement) -> None:
        rng, has_other_statement = self._rng, len(self._plan.statements) > 1
        feature_weight = 10 if statement.predicate.relation == "holding" else 0.15
        form = self._phrases.choose_form(statement, {"clause": 1, "feature": feature_weight, "adjective": 0.5})
        words = self._phrases.expand_statement(statement, form, self._noun)
        role = "sentence" if rng.random() < (0.65 if has_other_statement else 0.25) else "modifier"
        self._parts[role].append(expand_rule(f"negated {form} {role}", rng, words, noun=self._noun))

    def _add_uninformative_parts(self) -> None:
        """Add the target's color regardless of the distractors, and properties that the boxes do not record."""
        parts, rng, factor = self._parts, self._rng, 4 if self._is_listing else 1
        if not parts["adjective"] and rng.random() < 0.08 * factor:
            parts["adjective"].append(self._phrases.sample_color_adjective(self._plan.target_index))
        for form, probability in (("adjective", 0.04), ("feature", 0.04), ("clause", 0.02), ("sentence", 0.02)):
            if rng.random() < probability * factor:
                parts[form].insert(rng.randint(0, len(parts[form])), expand_rule(f"unrecorded {form}", rng))

    def _compose_request(self) -> str:
        """Compose a text such as "find the red chair that is next to the desk"."""
        parts, rng = self._parts, self._rng
        noun = "one" if self._is_noun_mentioned and rng.random() < 0.65 else self._noun
        if len(parts["adjective"]) == 1 and rng.random() < 0.07:
            parts["clause"].insert(0, f"the {parts['adjective'].pop()} one")
        head = " ".join([*parts["adjective"], *(parts["phrase"] or [noun])])
        clauses, modifiers, sentences = parts["clause"], parts["modifier"], parts["sentence"]
        if len(clauses) > 1 and rng.random() < 0.25:
            sentences.insert(0, f"{expand_rule('continuation', rng, noun=self._noun)} {clauses.pop()}")
        predicate = f" {expand_rule('conjunction', rng)} ".join(clauses)
        if parts["feature"] and not clauses and not modifiers and rng.random() < 0.15:
            request = expand_rule("possession", rng, head, " and ".join(parts["feature"]))
        else:
            for feature in parts["feature"]:
                if clauses and rng.random() < 0.3:
                    sentences.append(f"{expand_rule('has', rng, noun=self._noun)} {feature}")
                else:
                    modifiers.append(f"{expand_rule('possessive', rng)} {feature}")
            if clauses and (predicate.startswith(("the ", "a ")) or rng.random() < 0.17):
                request = expand_rule("predication", rng, " ".join([head, *modifiers]), predicate)
            else:
                complements = [*modifiers, f"{expand_rule('relative', rng)} {predicate}" if clauses else ""]
                rng.shuffle(complements)
                request = expand_rule("request", rng, " ".join([head, *complements]))
        return request + "".join(rng.choice([". ", ". ", ", "]) + sentence for sentence in sentences)

    def _compose_listing(self) -> str:
        """Compose a text such as "this is a red chair. it is next to the desk"."""
        parts, noun, rng = self._parts, self._noun, self._rng
        head, clauses = " ".join([*parts["adjective"], noun, *parts["modifier"]]).strip(), parts["clause"]
        opening = expand_rule("statement opening", rng, add_indefinite_article(head), bare=head)
        if clauses and rng.random() < 0.4:
            opening = f"{rng.choice([opening, f'the {head} is', f'the {head} is'])} {clauses.pop(0)}"
        if len(clauses) > 1 and rng.random() < 0.5:
            clauses = [rng.choice([" and ", ", ", ", and "]).join(clauses)]
        sentences = [f"{expand_rule('statement subject', rng, noun=noun)} {clause}" for clause in clauses]
        sentences += [f"{expand_rule('has', rng, noun=noun)} {feature}" for feature in parts["feature"]]
        sentences += parts["sentence"]
        rng.shuffle(sentences)
        return ". ".join([opening, *sentences])

    def _add_typing_noise(self, text: str) -> str:
        rng = self._rng
        if rng.random() < _ARTICLE_DROP_PROBABILITY:
            text = re.sub(r"\b(the|an?) (?!right|left)", "", text)
        if rng.random() < _TYPO_PROBABILITY and (words := list(_TYPO_WORD_PATTERN.finditer(text))):
            word = rng.choice(words)
            index = rng.randrange(word.start() + 1, word.end() - 1)
            first, second = text[index], text[index + 1]
            text = text[:index] + rng.choice([second, second + first, first + first + second]) + text[index + 2 :]
        if self._is_listing:
            return f"{text}."
        if rng.random() < 0.7:
            text = re.sub(r"(?:^|(?<=\. ))[a-z]", lambda match: match[0].upper(), text)
        return f"{text}." if rng.random() < 0.6 else text
