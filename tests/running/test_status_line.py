"""The status line and its quips."""

import json
import re
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from doors import DAY, lines_of

NOON = time.mktime((2027, 3, 3, 12, 0, 0, 0, 0, -1))
TURN = 45  # seconds that a quip stays
STYLES = ["mixed", "buddy", "serious", "healing", "geek", "lucky"]
THEMES = "core motto kudos fortune geek dry healing food cat game hype slack offwork weather"


def line(repo, *flags, payload=None, now=NOON, env=None):
    """The plain line, without its line break."""
    with mock.patch.object(time, "time", lambda: now):
        return repo.run("statusline", "--plain", *flags, stdin=json.dumps(payload or {}), env=env).stdout.rstrip("\n")


def figures(repo, payload=None, **options):
    return line(repo, "--no-quip", payload=payload, **options)


def quips(repo, turns, *flags, now=NOON, **options):
    return [line(repo, *flags, now=now + TURN * turn, **options).split(" │ ")[-1] for turn in range(turns)]


def percent_in(text):
    found = re.search(r"(\d+)%", text)
    return found and int(found[1])


def usage(identity, output=0, sent=0, cached=0, **marks):
    counts = {"input_tokens": sent, "output_tokens": output, "cache_read_input_tokens": cached}
    return {"message": {"id": identity, "usage": counts}, **marks}


def transcript(repo, *rows):
    return {"transcript_path": str(repo.write("../transcript.jsonl", lines_of(*rows)))}


def write_quips(repo, home, **pools):
    repo.write(home / ".rsi/quips.json", json.dumps({"pools": pools}, ensure_ascii=False))


def has_chinese(text):
    return bool(re.search("[一-龥]", text))


# Figures


@pytest.fixture
def busy(repo, project):
    """The payload of a conversation on a day with three recalls, two of them adopted."""
    project.add("Helm", "Deploy with helm")
    for action in ("accepted", "accepted", "rejected"):
        project.call("rsi_feedback", feedback_token=project.recall("helm").feedback_token, action=action)
    payload = {
        "model": {"display_name": "Kimi K3"},
        "cost": {"total_cost_usd": 0.42},
        "context_window": {"remaining_percentage": 71},
    }
    return json.dumps({**payload, **transcript(repo, usage("a", 1800, 12_300, 96_000))})


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_the_line_shows_model_context_tokens_cost_and_recalls(repo, busy, lang):
    printed = repo.run("statusline", "--lang", lang, "--no-quip", "--plain", stdin=busy).stdout
    assert printed.startswith("Kimi K3")
    assert re.findall(r"\$?\b\d[\d.]*[k%]?", printed) == ["71%", "12.3k", "1.8k", "96k", "$0.42", "3", "67%"]
    assert has_chinese(printed) == (lang == "zh")


def test_colour_icons_and_our_own_figures_can_be_left_out(repo, busy):
    assert "\x1b[" in repo.run("statusline", stdin=busy).stdout
    assert "\x1b" not in repo.run("statusline", stdin=busy, env={"NO_COLOR": "1"}).stdout
    assert "🧠" in repo.run("statusline", stdin=busy).stdout
    assert "🧠" not in repo.run("statusline", "--plain", stdin=busy).stdout
    assert "67%" not in repo.run("statusline", "--no-rsi", stdin=busy).stdout


def test_a_message_counts_once_with_its_final_usage(repo):
    payload = transcript(repo, usage("a", 9), usage("a", 9))
    assert "out 9 " in figures(repo, payload)
    with open(payload["transcript_path"], "a") as file:
        file.write(lines_of(usage("b", 1, isSidechain=True), usage("a", 159)) + '{"message": {"usage"')
    assert "out 160 " in figures(repo, payload)


def test_a_transcript_that_was_replaced_is_counted_anew(repo):
    assert "out 16 " in figures(repo, transcript(repo, usage("a", 9), usage("b", 7)))
    assert "out 5 " in figures(repo, transcript(repo, usage("c", 5)))


def test_a_long_transcript_gives_the_context_and_exact_totals(repo):
    rows = [usage(str(number // 2), 2, 20_000, text="x" * 30_000) for number in range(200)]
    payload = transcript(repo, *rows)
    shown = figures(repo, payload)
    assert percent_in(shown) == 90
    assert "in 2M · out 200" in shown


@pytest.mark.parametrize(
    ("payload", "rows", "window", "left"),
    [
        ({"context_window": {"used_percentage": 0, "remaining_percentage": 100}}, [usage("zeros")], "", [12]),
        ({"context_window": {"used_percentage": 0, "current_usage": 120_000}}, [], "", [40]),
        ({"context_window": {"context_window_size": 1_000_000, "used_percentage": None}}, [], "", [82]),
        ({}, [], "", [12]),
        ({"exceeds_200k_tokens": True}, [], "", [82]),
        ({"context_window": {"context_window_size": 1_000_000, "used_percentage": 18}}, [], "400000", [56]),
        ({}, [{"subtype": "compact_boundary", "compactMetadata": {"postTokens": 20_000}}], "", [90, None]),
        ({"context_window": {"total_input_tokens": 9}}, [{"subtype": "compact_boundary"}], "", [None]),
        ({}, [usage("side", sent=10, isSidechain=True)], "", [12]),
    ],
)
def test_the_context_that_is_left_after_176000_tokens(repo, payload, rows, window, left):
    payload = {**payload, **transcript(repo, usage("a", 5, 6000, 170_000), *rows)}
    assert percent_in(figures(repo, payload, env={"RSI_STATUSLINE_CTX_WINDOW": window})) in left


def test_only_todays_recalls_count_however_long_the_log(repo):
    times = [time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(NOON - days * DAY)) for days in [2] * 2000 + [0] * 700]
    repo.write(".rsi/logs/events.jsonl", lines_of(*({"ts": ts, "kind": "recall", "task": "x" * 200} for ts in times)))
    assert re.findall(r"\d+", figures(repo)) == ["700"]
    assert re.findall(r"\d+", figures(repo, now=NOON + DAY)) == []


def test_the_line_fits_the_width_and_the_least_useful_goes_first(repo):
    payload = {
        "model": "通义千问",
        "context_window": {"used_percentage": 5, "total_input_tokens": 9},
        "cost": {"total_cost_usd": 1},
    }
    lines = {
        width: line(repo, "--lang", "zh", payload={**payload, "render_width_chars": width}) for width in range(1, 90, 3)
    }
    for width, text in lines.items():
        assert sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text) <= width
    assert re.fullmatch("通义千问.*95%", lines[25])


@pytest.mark.parametrize(
    "stdin",
    [
        "",
        "{",
        "[1]",
        '{"model": 7, "cost": "x", "context_window": {"used_percentage": NaN}, "transcript_path": "\\u0000", "cwd": []}',
        '{"model": "a\\u001b[2J\\n\\u009b\\ud800b"}',
    ],
)
def test_whatever_comes_in_one_printable_line_comes_out(repo, tmp_path, stdin):
    no_folder = repo.write(tmp_path / "a file", "") / "rsi"
    env = {"RSI_HOME": str(no_folder), "LC_ALL": "C", "RSI_STATUSLINE_QUIP_SECONDS": "soon", "COLUMNS": "wide"}
    printed = repo.run("statusline", "--stlye", "--lang", "xx", "--style=nope", "--plain", stdin=stdin, env=env).stdout
    assert printed.removesuffix("\n").isprintable()
    assert len(printed) > 8
    assert repo.files() == {}


def test_several_windows_and_a_damaged_state_do_no_harm(repo, home):
    repo.write(home / ".rsi/state/statusline_quips.json", '{"sessions": {"0": {"recent": 3, "usage": []}}')

    def render(number):
        return repo.spawn("statusline", stdin=json.dumps({"session_id": str(number), "model": "Kimi K3"})).stdout

    with ThreadPoolExecutor(4) as pool:
        assert ["Kimi K3" in text for text in pool.map(render, range(4))] == [True] * 4


# Quips


def test_a_quip_stays_for_45_seconds(repo):
    start = NOON // TURN * TURN
    assert line(repo, now=start) == line(repo, now=start + TURN - 1)


@pytest.mark.parametrize(("lang", "turns", "longest"), [("en", 30, 80), ("zh", 30, 40)])
def test_quips_are_short_and_not_repeated(repo, lang, turns, longest):
    shown = quips(repo, turns, "--lang", lang)
    assert len(set(shown)) == turns
    assert max(map(len, shown)) <= longest
    assert set(map(has_chinese, shown)) == {lang == "zh"}


def test_a_small_style_brings_back_the_quip_that_was_shown_longest_ago(repo):
    shown = quips(repo, 70, "--style", "serious")
    count = len(set(shown))
    assert count < 70
    assert shown[count:] == shown[:-count]


def test_the_mixed_style_draws_on_every_theme_and_the_serious_one_on_few(repo, home):
    write_quips(repo, home, regular=[{"zh": f"主题 {name}", "en": name, "theme": name} for name in THEMES.split()])
    assert sorted(quips(repo, 14)) == sorted(THEMES.split())
    assert set(quips(repo, 6, "--style", "serious", now=NOON + DAY)) == {"core", "motto"}


def test_the_projects_language_and_style_beat_the_users_and_show_at_once(repo, home):
    write_quips(repo, home, regular=[{"zh": f"主题 {name}", "en": name, "theme": name} for name in ("cat", "motto")])
    repo.write(home / ".rsi/config.yaml", "lang: en\nstatusline_style: healing")
    assert line(repo) == "cat"
    repo.write(".rsi/config.yaml", "lang: zh\nstatusline_style: serious")
    assert line(repo) == "主题 motto"


@pytest.mark.parametrize(
    ("scene", "payload", "hours"),
    [
        ("morning", {}, -5),
        ("late_night", {}, 12),
        ("context_low", {"context_window": {"used_percentage": 85}}, 0),
        ("rest", {"cost": {"total_duration_ms": 2_700_000}}, 0),
    ],
)
def test_the_users_pools_replace_ours_and_a_scene_comes_in_any_style(repo, home, scene, payload, hours):
    pools = {"regular": [{"zh": "平常", "en": "usual"}], scene: [{"zh": "场景", "en": "scene", "theme": "cat"}]}
    write_quips(repo, home, **pools)
    assert set(quips(repo, 6, "--style", "serious", payload=payload, now=NOON + hours * 3600)) == {"usual", "scene"}
    assert set(quips(repo, 6, now=NOON + 900)) == {"usual"}


def test_the_template_for_quips_begins_with_its_guide_and_is_valid(repo, home):
    repo.run("statusline", "--validate-quips", code=1)
    repo.run("statusline", "--init-quips")
    assert list(json.loads(repo.read(home / ".rsi/quips.json"))) == ["_guide", "pools"]
    repo.run("statusline", "--validate-quips", code=0)


@pytest.mark.parametrize(
    "entries", [[{"zh": "abc", "en": "abc"}], [{"zh": "好", "en": "好"}], [{"zh": "好", "theme": "dog"}], "text"]
)
def test_a_faulty_pool_is_named_and_the_template_does_not_replace_it(repo, home, entries):
    write_quips(repo, home, regular=entries)
    repo.run("statusline", "--init-quips")
    done = repo.run("statusline", "--validate-quips", code=1)
    assert "regular" in done.stdout + done.stderr


def test_the_preview_shows_each_style(repo):
    rows = repo.run("statusline", "--preview").stdout.splitlines()
    assert sorted(row.split()[0] for row in rows) == sorted(STYLES)


# Payloads that were misread


def test_after_a_clear_the_sessions_totals_are_not_taken_for_the_context(repo):
    window = {
        "context_window_size": 200_000,
        "total_input_tokens": 950_000,
        "total_output_tokens": 40_000,
        "current_usage": None,
        "used_percentage": None,
        "remaining_percentage": None,
    }
    assert percent_in(figures(repo, {"model": "Kimi K3", "context_window": window})) is None


def test_cursors_usage_shows_as_in_out_and_cache(repo):
    counts = {"input_tokens": 1200, "output_tokens": 340, "cache_read_input_tokens": 56_000}
    window = {"total_input_tokens": 57_200, "total_output_tokens": 340, "current_usage": counts}
    shown = figures(repo, {"render_width_chars": 200, "context_window": window})
    assert re.search(r"in 1\.2k.*out 340.*cache 56k", shown)


def test_quips_in_chinese_alone_are_valid_and_shown(repo, home):
    write_quips(repo, home, regular=[{"zh": "今天也要按时下班"}])
    repo.run("statusline", "--validate-quips", code=0)
    assert line(repo, "--lang", "zh") == "今天也要按时下班"


def test_quips_in_another_encoding_are_refused_by_the_files_name(repo, home):
    repo.write(home / ".rsi/quips.json", '{"pools": {"regular": [{"zh": "平常", "en": "usual"}]}}'.encode("gbk"))
    done = repo.run("statusline", "--validate-quips", code=1)
    assert "quips.json" in done.stdout + done.stderr
