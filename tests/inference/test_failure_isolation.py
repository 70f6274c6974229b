import pytest

from gevlm.inference.failure_isolation import run_isolating_failures


def parse_integers(texts):
    return [int(text) for text in texts]


def test_each_item_gets_its_result_or_its_error_in_order():
    results = run_isolating_failures(parse_integers, ["0", "a", "2", "3", "b", "5", "6"], ValueError)
    assert [results[index] for index in (0, 2, 3, 5, 6)] == [0, 2, 3, 5, 6]
    assert "'a'" in str(results[1])
    assert "'b'" in str(results[4])


@pytest.mark.parametrize(("texts", "expected_call_count"), [(["1"] * 64, 1), (["1"] * 63 + ["a"], 13)])
def test_only_failed_batches_are_bisected(texts, expected_call_count):
    batches = []
    run_isolating_failures(lambda batch: batches.append(batch) or parse_integers(batch), texts, ValueError)
    assert len(batches) == expected_call_count


def test_other_exception_types_propagate():
    with pytest.raises(TypeError):
        run_isolating_failures(parse_integers, ["1", None], ValueError)
