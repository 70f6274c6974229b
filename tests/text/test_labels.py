import pytest

from gevlm.text.labels import normalize_label


@pytest.mark.parametrize(
    "label", ["Trash_Can_01", "trashCan.002", " TRASH  CAN ", "trash can (3)", "\uff54rash\xa0can."]
)
def test_normalize_label_removes_numbering_case_and_separators(label):
    assert normalize_label(label) == "trash can"
