"""YAML: what PyYAML writes, and what people type."""

import random

import pytest

import rsi

ALPHABET = "ab Z09:#-'\"\\\n\t[]{},&*!|>%@`?中é\u2028\x85\x00😀"


def random_value(dice, depth=0):
    def text():
        return dice.choice(
            ["yes", "null", "007", "1.10", "1e5", "~", "".join(dice.choices(ALPHABET, k=dice.randrange(9)))]
        )

    kind = dice.randrange(7 if depth < 3 else 5)
    if kind == 5:
        return [random_value(dice, depth + 1) for _ in range(dice.randrange(4))]
    if kind == 6:
        return {text(): random_value(dice, depth + 1) for _ in range(dice.randrange(4))}
    return dice.choice([None, True, False, -3, 0.25]) if kind == 0 else text()


def test_whatever_is_written_reads_back_the_same():
    dice = random.Random(1)
    for _ in range(2000):
        value = {"key": random_value(dice), "other": random_value(dice)}
        assert rsi.parse_yaml(rsi.dump_yaml(value), "test") == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: one\n  two\n\n  three", "one two\nthree"),
        ("a: 'it''s\n  long\n\n\n  - yes'", "it's long\n\n- yes"),
        ('a: "x\\ty\\\n  \\ z \\u4e2d \\U0001F389"', "x\ty z 中 🎉"),
        ("a:\n- 1\n- b: 2\n  c: []\n- - x", [1, {"b": 2, "c": []}, ["x"]]),
        ("b: &id001\n- x\na: *id001", ["x"]),
        ("a:\n  ? long key\n  : value", {"long key": "value"}),
        ("a: |\n  one\n    two\n", "one\n  two\n"),
        ("a: >-\n  one\n  two\n", "one two"),
        ("a: [x,\n  'y, z', # why\n]", ["x", "y, z"]),
        ("a: Auth: refresh (v2: new)", "Auth: refresh (v2: new)"),
        ("a: [WIP] login", "[WIP] login"),
        ('a: "Quoted" start', '"Quoted" start'),
        ("a: *.lock", "*.lock"),
        ("a: fix #12 # note", "fix #12"),
        ("a：中文", "中文"),
        ("a:\xa0[x, y]", ["x", "y"]),
        ("a：\u3000[x]", ["x"]),
        ("a:\n\tb: 1", {"b": 1}),
    ],
)
def test_what_pyyaml_writes_and_people_type_is_read(text, value):
    assert rsi.parse_yaml(text, "test")["a"] == value


@pytest.mark.parametrize("text", ["a: 1\nb: 'open", "a: 1\na: 2", "a: 1\nstray", "a: 1\nb: [x[0], y]"])
def test_a_fault_names_its_line(text):
    with pytest.raises(rsi.Error, match="^file:2: "):
        rsi.parse_yaml(text, "file")


def test_deep_nesting_and_alias_bombs_are_refused():
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    for text in (bomb, "a: " + "[" * 5000, "- " * 5000 + "x"):
        with pytest.raises(rsi.Error, match="nested too deeply"):
            rsi.parse_yaml(text, "file")


def test_noise_is_read_or_refused_but_never_crashes():
    dice = random.Random(2)
    outcomes = set()
    for _ in range(5000):
        try:
            outcomes.add(type(rsi.parse_yaml("".join(dice.choices([*ALPHABET, "a: ", "\n- ", "\n  "], k=14)), "file")))
        except rsi.Error:
            outcomes.add(rsi.Error)
    assert {dict, str, rsi.Error} <= outcomes
