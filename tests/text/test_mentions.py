from gevlm.text.landmarks import LandmarkFinder
from gevlm.text.mentions import LabelMention, MentionIndex, split_words


def test_longest_name_is_matched_in_any_number_and_spelling():
    index = MentionIndex.from_labels(["Table_01", "coffee table", "bookshelf", "couch"])
    mentions = index.find_mentions(split_words("The coffee tables, by the book shelves and a settee."))
    spans = [(mention.start, mention.end, mention.object_indices) for mention in mentions]
    assert spans == [(1, 3, (1,)), (5, 7, (2,)), (9, 10, (3,))]


def test_extra_key_is_matched_without_objects():
    mentions = MentionIndex([(4, ["desk"])], extra_keys=["lamp", "desk"]).find_mentions(["lamp", "on", "desk"])
    assert mentions == [
        LabelMention(key="lamp", start=0, end=1, object_indices=()),
        LabelMention(key="desk", start=2, end=3, object_indices=(4,)),
    ]


def test_landmark_groups_exclude_the_target_repeated_names_and_ambiguous_names():
    finder = LandmarkFinder(["chair", "office chair", "desk", "desk", "wall", "lamp"])
    text = "the chair by the desk near the wall. the desk has a lamp."
    assert finder.find_landmark_groups(text, target_index=0) == [{2, 3}, {5}]
