"""Text: words and their terms."""

import pytest

import rsi


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("migrations", "migrating"),
        ("dependencies", "dependency"),
        ("ran", "running"),
        ("initialise", "initialization"),
        ("Café", "cafe"),
        ("ＡＰＩ", "api"),
        ("ПРИВЕТ", "привет"),
    ],
)
def test_forms_of_a_word_share_a_term(first, second):
    assert rsi.terms_of(first) == rsi.terms_of(second)
