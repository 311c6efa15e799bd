"""What the seeded tests share: their seeds, commands run in this process, and the ways in which editors save text."""

import contextlib
import io
import os
from dataclasses import dataclass

import pytest

import rsi

ROUNDS = int(os.environ.get("RSI_TEST_ROUNDS", "1"))  # a larger number tries that many times as many seeds


def seeds(count):
    """Run a test with this many seeds."""
    return pytest.mark.parametrize("seed", range(count * ROUNDS))


def attempt(repo, *words):
    """The exit code and all output of a command, run in this process."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        code = rsi.main([*words, "--project-root", str(repo.path)])
    return code, printed.getvalue()


def run(repo, *words):
    code, printed = attempt(repo, *words)
    assert code == 0, printed
    return printed


@dataclass(frozen=True)
class Saving:
    """How an editor saves text."""

    codec: str
    mark: str
    newline: str

    def encode(self, text):
        return (self.mark + text.replace("\n", self.newline)).encode(self.codec)

    def decode(self, data):
        """The text with plain line endings. It must have been saved in this way throughout."""
        text = data.decode(self.codec).removeprefix(self.mark).replace("\r\n", "\n")
        assert self.encode(text) == data
        return text

    def as_shown_by(self, text):
        """ASCII does not show that an editor would use GBK, nor one line that it would use CRLF."""
        codec = "utf-8" if self.codec == "gbk" and text.isascii() else self.codec
        return Saving(codec, self.mark, self.newline if "\n" in text else "\n")

    def __str__(self):
        ending = "lf" if self.newline == "\n" else "crlf"
        return f"{self.codec}{'-bom' if self.mark else ''}-{ending}"


ENCODINGS = [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff"), ("gbk", "")]
SAVINGS = [Saving(codec, mark, newline) for codec, mark in ENCODINGS for newline in ("\n", "\r\n")]


def some(dice, choices):
    return dice.sample(list(choices), dice.randrange(len(choices) + 1))
