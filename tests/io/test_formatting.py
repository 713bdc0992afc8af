"""Numbers as text."""

import pytest

from outlast.io import formatting


@pytest.mark.parametrize(
    ("value", "number", "p_value"),
    [(0.5, "0.500", "0.5000"), (0.01234, "0.0123", "0.0123"), (1e-5, "1.0e-05", "1.0e-05"), (0, "0.000", "<1e-300")],
)
def test_numbers_and_p_values(value, number, p_value):
    assert (formatting.format_number(value), formatting.format_p_value(value)) == (number, p_value)
