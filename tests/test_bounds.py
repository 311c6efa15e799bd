"""All work is bounded and resumable. tests/bench/ has the timed and the large trials."""

import json
import subprocess
import sys

import pytest
from helpers import RSI, RULE, SCRIPT, SECRET, claude_turn, lines_of, pending, reply_to

import rsi


def before_tool(repo, tool, given):
    return {"tool_input": given, "tool_name": tool, "hook_event_name": "PreToolUse", "cwd": str(repo.path)}


def is_refused(repo, payload):
    text = payload if isinstance(payload, str) else json.dumps(payload)
    return '"deny"' in repo.run("hook", "--host", "claude", stdin=text).stdout


@pytest.mark.parametrize("words", [["hook", "--host", "claude"], ["statusline"]])
def test_a_whole_payload_is_answered_although_stdin_stays_open(stocked, words):
    payload = json.dumps(before_tool(stocked, "Bash", {"command": "npm install"}))
    with subprocess.Popen([*RSI, *words], cwd=stocked.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(payload.encode())
        process.stdin.flush()
        assert process.wait(60) == 0
        assert process.stdout.read()


@pytest.mark.parametrize(
    ("path", "refused"), [("src/gen/a.txt", True), ("src/a.js", True), ("data/a.csv", False), (None, True)]
)
def test_a_write_past_the_limit_is_refused_where_a_guard_could_apply(guarded, path, refused):
    given = {"content": '"file_path": "decoy" ' * 800_000, "file_path": path}
    assert is_refused(guarded, before_tool(guarded, "Write", given)) == refused


def test_a_payload_nested_past_the_limit_is_still_judged(stocked):
    text = json.dumps(before_tool(stocked, "Bash", {"command": "npm install", "extra": "NEST"}))
    assert is_refused(stocked, text.replace('"NEST"', "[" * 20_000 + "]" * 20_000))


def test_only_the_ends_of_a_long_output_are_read_and_no_secret_is_cut_in_half():
    for padding in range(60):
        ends = rsi.redact(rsi.both_ends(f"{'a' * padding} {SECRET} {'b ' * 200}{SECRET} {'c' * padding}", 50))
        assert SECRET[4:12] not in ends
        assert SECRET[-8:] not in ends
    assert "mine" not in rsi.redact(rsi.both_ends(f"{'a ' * 99}<private>{'mine ' * 99}</private> end", 50))


def turn_end(repo, transcript):
    payload = {"hook_event_name": "Stop", "session_id": "s1", "cwd": str(repo.path), "transcript_path": str(transcript)}
    assert rsi.answer_hook("claude", json.dumps(payload).encode()) == ""


def test_a_long_transcript_is_caught_up_with_over_several_turns(repo, project, monkeypatch):
    failures = "".join(claude_turn("go on", ("make", "error: no\n" * 30_000)) for _ in range(3))
    transcript = repo.write(repo.path.parent / "s1.jsonl", failures + claude_turn(RULE))
    monkeypatch.setattr(rsi, "HOOK_SECONDS", 0)
    turn_end(repo, transcript)
    assert pending(project) == []
    for _ in range(3):
        turn_end(repo, transcript)
    assert [memory.content for memory in pending(project)] == [RULE]


def overrun_at(monkeypatch, word):
    """The time limit strikes whenever a message with this word is learned from."""
    learn_statements = rsi.learn_statements

    def learn(store, message, *more):
        if word in message:
            raise rsi.Overtime("no result within 7 s")
        return learn_statements(store, message, *more)

    monkeypatch.setattr(rsi, "learn_statements", learn)


def gemini_turn(said):
    return lines_of({"id": said, "type": "user", "content": [{"text": said}]})


BANS = [f"Never use {tool} in this repo." for tool in ("npm", "yarn", "bower")]


@pytest.mark.parametrize(("host", "turn"), [("claude", claude_turn), ("gemini", gemini_turn)])
def test_turns_that_the_time_limit_cut_short_are_learned_at_the_next_event(repo, project, monkeypatch, host, turn):
    transcript = repo.write(repo.path.parent / "s1.jsonl", "".join(map(turn, BANS)))
    with monkeypatch.context() as patch:
        overrun_at(patch, "yarn")
        for _ in range(2):
            reply_to(repo, rsi.TURN_END, host, transcript_path=str(transcript))
    assert [memory.content for memory in pending(project)] == BANS[:1]
    reply_to(repo, rsi.TURN_END, host, transcript_path=str(transcript))
    assert {memory.content for memory in pending(project)} == set(BANS)


def test_only_a_turn_that_overruns_twice_is_skipped_and_the_user_is_told(repo, project, monkeypatch):
    transcript = repo.write(repo.path.parent / "s1.jsonl", "".join(map(claude_turn, BANS)))
    overrun_at(monkeypatch, "yarn")
    replies = [reply_to(repo, rsi.TURN_END, transcript_path=str(transcript)) for _ in range(5)]
    assert {memory.content for memory in pending(project)} == {BANS[0], BANS[2]}
    assert "".join(replies).count("was skipped") == 1


def test_a_turn_that_never_ends_is_stopped_and_doctor_says_so(repo, project, monkeypatch):
    def endless(*_):
        while True:
            pass

    transcript = repo.write(repo.path.parent / "s1.jsonl", claude_turn(RULE))
    monkeypatch.setattr(rsi, "HOOK_LIMIT", 0.5)
    monkeypatch.setattr(rsi, "learn_statements", endless)
    turn_end(repo, transcript)
    assert "no result within" in repo.run("doctor", code=1).stdout


def test_upkeep_removes_the_index_of_a_removed_worktree(repo, project, tmp_path):
    project.add("Helm", "Deploy with helm")
    repo.commit()
    for name in ("stays", "goes"):
        repo.git("worktree", "add", "-q", str(tmp_path / name))
        repo.run("recall", "helm", cwd=tmp_path / name)
    repo.run("dream")
    assert len(list((repo / ".rsi/cache").glob("index-*"))) == 3
    repo.git("worktree", "remove", str(tmp_path / "goes"))
    repo.run("dream")
    assert len(list((repo / ".rsi/cache").glob("index-*"))) == 2


@pytest.mark.parametrize("words", [["rsi.py"], ["-m", "rsi"]])
def test_nothing_is_imported_from_the_repository(repo, words):
    repo.write("rsi.py", SCRIPT.read_bytes())
    for name in ("json", "hashlib", "signal", "datetime"):
        repo.write(f"{name}.py", "raise SystemExit('theirs')")
    command = [sys.executable, *words, "knowledge", "add", "--content", "Use pnpm"]
    assert "Saved" in subprocess.run(command, cwd=repo.path, capture_output=True, text=True, check=True).stdout
