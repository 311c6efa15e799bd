"""Text: words and their terms."""

import random
import subprocess

import pytest
from seeded import seeds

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


# ---- Globs ------------------------------------------------------------------------------------------------------------

NAMES = ["a", "b", "ab", "a.b", ".a", "a-b", "1"]
GLOB_STEPS = [*NAMES, "*", "**", "?", "a*", "*b", "*.b", ".*", "[ab]", "[^a]", "[!a]b", "[a-b]*", "[[:digit:]]", r"\a"]


@seeds(4)
def test_a_glob_matches_what_git_ignores(repo, seed):
    dice = random.Random(seed)
    paths = sorted({"/".join(dice.choices(NAMES, k=dice.randint(1, 4))) for _ in range(150)})
    for _ in range(60):
        steps = "/".join(dice.choices(GLOB_STEPS, k=dice.randint(1, 3)))
        glob = dice.choice(["", "", "/"]) + steps + dice.choice(["", "", "/"])
        repo.write(".gitignore", glob + "\n")
        command = ["git", "check-ignore", "--no-index", "--stdin"]
        ignored = subprocess.run(command, input="\n".join(paths), cwd=repo.path, capture_output=True, text=True)
        assert [path for path in paths if rsi.glob_matches(glob, path)] == ignored.stdout.split(), glob


@pytest.mark.parametrize(
    ("glob", "path"),
    [
        ("app/[id]/page.tsx", "app/[id]/page.tsx"),
        ("*.{js,ts}", "a/b.ts"),
        ("Docs/", "docs/a"),
        (r"src\gen", "src/gen/a"),
    ],
)
def test_unlike_git_a_glob_takes_what_it_spells_braces_any_case_and_backslashes(glob, path):
    assert rsi.glob_matches(glob, path)


# ---- Regular expressions ----------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "pattern", [r"(\w+\s*)+=", "(.*,)*x", ".*.*.*.*x", "(a|a)+b", "(a|aa)*b", "(a*)*b", "(?=(a+)+b)"]
)
def test_an_expression_that_can_match_in_very_many_ways_is_a_fault(pattern):
    assert "could take very long" in str(rsi.pattern_fault(pattern))


@pytest.mark.parametrize(
    "pattern",
    [
        r"git(\s+-\w+)* push",
        "([A-Z][a-z]*)+Impl",
        r"(\S+\s+)*--force",
        "(get|give|put)+",
        r"^(feat|fix)(\([\w-]+\))?!?: .{1,72}$",
        r"import .* from .*lodash.*",
        r"(?<!\.)\bprint\(",
    ],
)
def test_an_everyday_expression_is_none(pattern):
    assert rsi.pattern_fault(pattern) is None
