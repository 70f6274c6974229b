import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gevlm.programs.quantities import parse_integer, parse_length


@pytest.mark.parametrize(
    ("phrase", "meters"),
    [
        ("30cm", 0.3),
        ("1.5 m", 1.5),
        ("1,5 m", 1.5),
        ("1,200 mm", 1.2),
        ("a metre", 1),
        ("half a meter", 0.5),
        ("a meter and a half", 1.5),
        ("two and a half metres", 2.5),
        ("three quarters of a meter", 0.75),
        ("one point two meters", 1.2),
        ("twenty-five centimetres", 0.25),
        ("a hundred and twenty cm", 1.2),
        ("1 1/2 feet", 0.4572),
        ("six foot two", 1.8796),
        ("5' 6\"", 1.6764),
        ("18 inches", 0.4572),
        ("a couple of yards", 1.8288),
        ("three", None),
        ("two paces", None),
    ],
)
def test_parse_length(phrase, meters):
    assert parse_length(phrase) == pytest.approx(meters)


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [("Second", 2), ("3rd", 3), ("twelve", 12), ("a dozen", 12), ("last", -1), ("next-to-last", -2), ("some", None)],
)
def test_parse_integer(phrase, expected):
    assert parse_integer(phrase) == expected


@settings(derandomize=True, deadline=None)
@given(st.text(alphabet="0123456789./,'\" -macfth²٣", max_size=30))
def test_parse_length_returns_none_or_a_nonnegative_length(phrase):
    meters = parse_length(phrase)
    assert meters is None or 0 <= meters < float("inf")
