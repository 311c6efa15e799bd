"""Tables, wrapping, colour and progress."""

import json
import math
import random
import re

import pytest
from helpers import nominate, on_terminal

import rsi

PIECES = ["a", "word", "状态管理", "，", " ", " ", "é", "e\u0301", "src/a/very/long/path.py"]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(1, 30))).strip() or "x"


def test_a_table_aligns_wide_characters_and_puts_numbers_to_the_right():
    assert rsi.table([["约定", 5, "x"], ["skill", 1200, "y"]], math.inf) == ["约定       5  x", "skill  1,200  y"]


def test_a_table_fits_the_screen_by_cutting_its_widest_column():
    rng = random.Random(1)
    for _ in range(200):
        width = rng.randint(50, 100)
        lines = rsi.table([["3f2a9c1e", random_text(rng), "|"] for _ in range(4)], width)
        assert len({rsi.display_width(line) for line in lines}) == 1
        assert all(rsi.display_width(line) <= width and line.startswith("3f2a9c1e") for line in lines)


def test_wrapping_loses_nothing_and_passes_the_edge_only_with_one_long_word():
    rng = random.Random(2)
    for _ in range(200):
        text = random_text(rng)
        lines = rsi.wrapped(text, 30)
        assert "".join(lines).replace(" ", "") == text.replace(" ", "")
        assert all(rsi.display_width(line) <= 30 or " " not in line for line in lines)


def test_a_chinese_line_does_not_begin_with_a_stop():
    assert rsi.wrapped("一二三四，五六。", 8) == ["一二三", "四，五", "六。"]


@pytest.mark.parametrize(("count", "text"), [(0, "0 rules"), (1, "1 rule"), (1200, "1,200 rules")])
def test_a_count_agrees_with_its_noun(count, text):
    assert rsi.translate("en", "{:rule|rules} ¦ {} 条规则", count) == text


def test_colour_comes_only_on_a_terminal_that_wants_it(repo, project):
    nominate(project, "Use tabs")
    coloured = on_terminal(repo, "review", env={"NO_COLOR": ""})
    assert "\x1b[33m" in coloured
    assert re.sub(r"\x1b\[\d+m", "", coloured) == on_terminal(repo, "review")
    assert on_terminal(repo, "review", env={"NO_COLOR": "", "TERM": "dumb"}) == on_terminal(repo, "review")
    assert repo.run("review").stdout.isascii()
    assert "\x1b" not in repo.run("review").stdout


def test_a_memorys_text_cannot_work_the_terminal(repo):
    repo.write(".rsi/memory/pending/a.md", "Use tabs\x1b[2J\x1b]0;title\x07 here\u202e\n")
    shown = on_terminal(repo, "review")
    assert "Use tabs" in shown
    assert not re.search("[\x1b\x07\u202e]", shown)


@pytest.mark.parametrize("words", ["recall helm", "knowledge list", "impact"])
def test_what_is_json_in_a_pipe_is_text_on_a_terminal(stocked, words):
    assert json.loads(stocked.run(*words.split()).stdout)
    assert '":' not in on_terminal(stocked, *words.split())


READING = (
    "status,doctor,review,stats,impact,conflicts,health,harness list,harness snapshots,knowledge list,memory index,"
    "knowledge search helm,why,why helm,check,check --history 5,dream,sync,memory reindex,knowledge tidy,restore,"
    "bootstrap --dry-run,learn pack_list,harness generate,review undo"
)


@pytest.mark.parametrize("words", READING.split(","))
def test_a_command_prints_words_and_no_raw_keys_in_both_languages(stocked, project, words):
    stocked.commit()
    nominate(project, "Use tabs")
    project.recall("deploy with helm")
    english = on_terminal(stocked, *words.split())
    assert english.strip()
    assert not re.search(r"(?m)^\s*[a-z]+_[a-z_]+:|\bNone\b|\b1 [a-z]+[^s]s\b(?<!was)(?<!has)|\d\.\d{4}|¦", english)
    chinese = on_terminal(stocked, *words.split(), "--lang", "zh")
    assert re.search("[一-龥]", chinese)
    assert not re.search(r"\b(?:active|pending|pending_review|archived|prohibition)\b|¦", chinese)


def test_long_work_shows_progress_on_a_terminal_and_clears_it(monkeypatch, capsys):
    monkeypatch.setattr(rsi, "PROGRESS_DELAY", 0)
    rsi.Progress("en").tell("Reading {}", "a.md")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(rsi, "is_terminal", lambda stream: True)
    progress = rsi.Progress("zh")
    progress.tell("Reading {} ¦ 正在读取 {}", "a.md")
    progress.clear()
    assert capsys.readouterr().err == "正在读取 a.md\r" + " " * 13 + "\r"
