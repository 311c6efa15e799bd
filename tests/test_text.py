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


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Run `go test ./`", "Run `go test ./...`", False),
        ("Then cd .", "Then cd ..", False),
        ("Run `go test ./...`.", "run go test ./...", True),
        ("Use pnpm,not npm", "Use pnpm, not npm.", True),
        ('Say "done."', "say done", True),
    ],
)
def test_dots_in_a_path_count_and_a_sentences_stops_do_not(one, other, same):
    assert (rsi.fingerprint(one) == rsi.fingerprint(other)) == same
