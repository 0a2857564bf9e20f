import pytest

from medvit.io.numbers import parse_numbers


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["38.78", "+4", "-.5", "1e-3", "007", "−2"], [38.78, 4, -0.5, 0.001, 7, -2]),
        (["38,78", "1,234", "5"], [38.78, 1.234, 5]),
        (["1,234", "1,234.5", "1.5"], [1234, 1234.5, 1.5]),
        (["1.234,5", "1.234", "1 234", "2'000", "0,5"], [1234.5, 1234, 1234, 2000, 0.5]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1,5", "2.5"], [1.5, 2.5]),
    ],
)
def test_a_column_decides_what_its_separators_mean(cells, values):
    assert parse_numbers(cells) == pytest.approx(values)


@pytest.mark.parametrize("cell", ["abc", ">89", "45 years", "inf", "1e999", "1.2.3", "2024-01-31", "5%", "1_0", "٣"])
def test_what_is_no_number(cell):
    assert parse_numbers([cell, "1"])[0].startswith("is no number")


@pytest.mark.parametrize("cells", [["1,234", "12"], ["1.234", "1,5", "2.5"], ["1.234", "2.345", "1,5"]])
def test_what_could_be_either_is_not_guessed(cells):
    assert parse_numbers(cells)[0].startswith("may be ")
