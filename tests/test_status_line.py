"""The status line and its quips."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import lines_of

import rsi

NOON = time.mktime((2027, 3, 3, 12, 0, 0, 0, 0, -1))


@pytest.fixture(autouse=True)
def inside(repo, monkeypatch):
    monkeypatch.chdir(repo.path)


def line(payload=None, now=NOON, **options):
    return rsi.status_line(json.dumps(payload or {}).encode(), rsi.LineOptions(plain=True, **options), now)


def usage(identity, output=0, sent=0, cached=0, **marks):
    return {
        "message": {
            "id": identity,
            "usage": {"input_tokens": sent, "output_tokens": output, "cache_read_input_tokens": cached},
        },
        **marks,
    }


def test_the_segments_in_order_in_both_languages(repo, project):
    project.add("Helm", "Deploy with helm")
    project.call("rsi_knowledge_add", title="T", content="C", content_type="convention")
    for action in ("accepted", "accepted", "rejected"):
        project.call("rsi_feedback", feedback_token=project.recall("helm").feedback_token, action=action)
    transcript = repo.write("t.jsonl", lines_of(usage("a", 1800, 12_300, 96_000)))
    payload = {
        "model": {"display_name": "Kimi K3"},
        "transcript_path": str(transcript),
        "cost": {"total_cost_usd": 0.42},
    }
    stdin = json.dumps({**payload, "context_window": {"remaining_percentage": 71}})
    assert repo.run("statusline", "--lang", "zh", "--no-quip", stdin=stdin, env={"NO_COLOR": "1"}).stdout == (
        "🧠 Kimi K3 │ 📊 上下文余 71% │ ⛽ in 12.3k · out 1.8k · cache 96k │ 💰 $0.42 │ 🐾 RSI 召回 3 · 采纳 67% │ 📥 待审 1\n"
    )
    assert "\x1b[32m📊 ctx left 71%" in repo.run("statusline", stdin=stdin).stdout
    assert "RSI" not in repo.run("statusline", "--no-rsi", stdin=stdin).stdout


def test_a_message_counts_once_with_its_final_usage(repo):
    path = repo.write("t.jsonl", lines_of(usage("a", 9), usage("a", 9)))
    assert "out 9 " in line({"transcript_path": str(path)})
    with open(path, "a") as transcript:
        transcript.write(lines_of(usage("b", 1, isSidechain=True), usage("a", 159)) + '{"message": {"usage"')
    assert "out 160 " in line({"transcript_path": str(path)})
    path.write_text(lines_of(usage("c", 5)))
    assert "out 5 " in line({"transcript_path": str(path)})


def test_a_huge_transcript_is_approximate_until_it_is_caught_up(repo, monkeypatch):
    ticks = iter(range(10_000))
    monkeypatch.setattr(rsi.time, "monotonic", lambda: next(ticks) * 0.15)
    monkeypatch.setattr(rsi, "CATCH_UP_BYTES", 4000)
    payload = {
        "transcript_path": str(repo.write("t.jsonl", lines_of(*(usage(str(n // 2), 2, 20_000) for n in range(200)))))
    }
    lines = [line(payload, no_quip=True) for _ in range(9)]
    assert lines[0].startswith("ctx left 90% │ ≈in")
    assert lines[-1] == "ctx left 90% │ in 2M · out 200 · cache 0"


@pytest.mark.parametrize(
    ("payload", "rows", "variable", "left"),
    [
        ({"context_window": {"used_percentage": 0, "remaining_percentage": 100}}, [usage("zeros")], "", 12),
        ({"context_window": {"used_percentage": 0, "current_usage": 120_000}}, [], "", 40),
        ({"context_window": {"context_window_size": 1_000_000, "used_percentage": None}}, [], "", 82),
        ({}, [], "", 12),
        ({"exceeds_200k_tokens": True}, [], "", 82),
        ({"context_window": {"context_window_size": 1_000_000, "used_percentage": 18}}, [], "400000", 56),
        ({}, [{"subtype": "compact_boundary", "compactMetadata": {"postTokens": 20_000}}], "", 90),
        ({"context_window": {"total_input_tokens": 9}}, [{"subtype": "compact_boundary"}], "", None),
        ({}, [usage("side", sent=10, isSidechain=True)], "", 12),
    ],
)
def test_context_left(repo, monkeypatch, payload, rows, variable, left):
    monkeypatch.setenv("RSI_STATUSLINE_CTX_WINDOW", variable)
    text = line(
        {**payload, "transcript_path": str(repo.write("t.jsonl", lines_of(usage("a", 5, 6000, 170_000), *rows)))},
        no_quip=True,
    )
    assert text.startswith(f"ctx left {left}%" if left else "in ")


def test_only_todays_events_count_however_long_the_log(repo, project):
    rows = [
        {"ts": rsi.iso_time(NOON - days * 86_400), "kind": "recall", "task": "x" * 200}
        for days in [2] * 2000 + [0] * 700
    ]
    repo.write(".rsi/logs/events.jsonl", lines_of(*rows))
    assert (line(no_quip=True), line(now=NOON + 86_400, no_quip=True)) == ("RSI recalls 700", "rsi.py")


def test_the_line_fits_and_the_least_useful_goes_first():
    payload = {
        "model": "通义千问",
        "context_window": {"used_percentage": 5, "total_input_tokens": 9},
        "cost": {"total_cost_usd": 1},
    }
    for width in range(1, 90):
        assert rsi.display_width(line({**payload, "render_width_chars": width}, lang="zh")) <= width
    assert line({**payload, "render_width_chars": 23}, lang="zh") == "通义千问 │ 上下文余 95%"


def test_the_built_in_quips_are_many_and_pass_our_own_validation(repo):
    english, chinese = map(rsi.built_in_quips, ("en", "zh"))
    pools = {
        name: [
            {"en": en.text, "zh": zh.text, "theme": en.theme}
            for en, zh in zip(english[name], chinese[name], strict=True)
        ]
        for name in english
    }
    written = sum(" ¦ " in row and "{" not in row for row in "".join(rsi.QUIPS.values()).splitlines())
    assert written >= 130
    assert 190 <= sum(map(len, pools.values())) - written <= 220
    assert {entry["theme"] for entry in pools["regular"]} == set(rsi.STYLES["mixed"].split())
    assert pools.keys() == rsi.POOL_WEIGHTS.keys()
    printed = repo.run("statusline", "--validate-quips", str(repo.write("q.json", json.dumps({"pools": pools})))).stdout
    assert all("under 10" in row for row in printed.splitlines()[:-1])


def test_a_quip_is_steady_then_rotates_without_repeats():
    start = NOON // 45 * 45
    assert line(now=start) == line(now=start + 44)
    assert len({line(now=start + 45 * number) for number in range(300)}) == 300


def test_a_small_style_brings_back_the_least_recently_shown():
    count = len(rsi.quip_pools("serious", "en", [])["regular"])
    shown = [line(now=NOON + 45 * number, style="serious") for number in range(2 * count)]
    assert shown[:count] == shown[count:]
    assert len(set(shown)) == count


def test_a_change_of_language_or_style_shows_at_once(repo, project, home):
    assert not rsi.has_chinese(line(style="lucky"))
    repo.write(home / ".rsi/config.yaml", "lang: en\nstatusline_style: geek")
    repo.write(".rsi/config.yaml", "lang: zh\nstatusline_style: serious")
    assert line() in rsi.quip_pools("serious", "zh", [])["regular"]


@pytest.mark.parametrize(
    ("scene", "payload", "hour"),
    [
        ("morning", {}, -5),
        ("late_night", {}, 12),
        ("context_low", {"context_window": {"used_percentage": 85}}, 0),
        ("rest", {"cost": {"total_duration_ms": 2_700_000}}, 0),
    ],
)
def test_the_users_pools_replace_ours_and_scenes_ignore_style(repo, home, scene, payload, hour):
    pools = {"regular": [{"zh": "平常", "en": "usual"}], scene: [{"zh": "场景", "en": "scene", "theme": "cat"}]}
    repo.write(home / ".rsi/quips.json", json.dumps({"pools": pools}, ensure_ascii=False).encode("gbk"))
    lines = [line(payload, NOON + hour * 3600 + 45 * n, style="serious") for n in range(4)]
    assert {text.split(" │ ")[-1] for text in lines} == {"usual", "scene"}
    assert {line(now=NOON + 900 + 45 * n) for n in range(3)} == {"usual"}


def test_init_validate_and_preview(repo, home):
    path = home / ".rsi/quips.json"
    repo.run("statusline", "--validate-quips", code=1)
    repo.run("statusline", "--init-quips")
    assert list(json.loads(path.read_text("utf-8"))) == ["_guide", "pools"]
    assert repo.run("statusline", "--validate-quips").stdout == "ok\n"
    for entries in (
        [{"zh": "abc", "en": "abc"}],
        [{"zh": "好", "en": "好"}],
        [{"zh": "好", "en": "a"}, {"zh": "好", "en": "b"}],
        "text",
    ):
        path.write_text(json.dumps({"pools": {"regular": entries}}))
        repo.run("statusline", "--init-quips")
        assert "error: regular" in repo.run("statusline", "--validate-quips", code=1).stdout
    assert [row.split()[0] for row in repo.run("statusline", "--preview").stdout.splitlines()] == list(rsi.STYLES)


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
def test_it_never_fails(repo, stdin):
    env = {"RSI_HOME": "/dev/null/none", "LC_ALL": "C", "RSI_STATUSLINE_QUIP_SECONDS": "soon", "COLUMNS": "wide"}
    printed = repo.run("statusline", "--stlye", "--lang", "xx", "--style=nope", "--plain", stdin=stdin, env=env).stdout
    assert printed[:-1].isprintable()
    assert len(printed) > 8
    assert not repo.files()


def test_several_windows_and_a_damaged_state_do_no_harm(repo, home):
    path = repo.write(home / ".rsi/state/statusline_quips.json", '{"sessions": {"0": {"recent": 3, "usage": []}}')
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda number: repo.run("statusline", stdin=f'{{"session_id": "{number}"}}'), range(8))
        assert all(done.stdout for done in runs)
    assert len(json.loads(path.read_text("utf-8"))["sessions"]) > 1
