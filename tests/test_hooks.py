"""Hooks: what a conversation is told, and that a hook never fails."""

import json
import subprocess
import sys

import pytest
from helpers import SCRIPT, Repo, claude_turn, context, pending

import rsi


def prompt(repo, text, **more):
    return context(repo.hook("claude", "UserPromptSubmit", prompt=text, **more))


def test_a_memory_comes_once_a_conversation_and_again_after_compaction(stocked):
    assert "Use pnpm add" in context(stocked.hook("claude", "SessionStart", source="startup"))
    assert prompt(stocked, "what is the weather") == prompt(stocked, "add it with pnpm") == ""
    assert ["helm upgrade" in prompt(stocked, "deploy the chart") for _ in range(3)] == [True, False, False]
    assert "Use pnpm add" in context(stocked.hook("claude", "SessionStart", source="compact"))
    assert "helm upgrade" in prompt(stocked, "deploy the chart")
    assert "helm upgrade" in prompt(stocked, "deploy the chart", session="another")


def test_the_start_keeps_under_the_cap_with_prohibitions_first(repo, project):
    for number in range(500):
        repo.write(f".rsi/memory/conventions/{number}.md", f"约定第 {number} 条：" + "很长的说明" * 4)
    project.add("Newest", "Never force-push", "prohibition")
    project.call("rsi_knowledge_add", title="Waits", content="Use tabs", content_type="convention")
    text = context(repo.hook("codex", "SessionStart"))
    lines = text.splitlines()
    assert len(text.encode()) < 10_000
    assert len(lines) <= 200
    assert "Never force-push" in lines[2]
    assert f"({501 - sum(line.startswith('- ') for line in lines)} more" in text
    assert "1 item awaits" in text


def test_a_memory_about_a_path_comes_when_that_file_is_edited(repo, project):
    project.add("Handlers", "Return problem+json", paths=["api/**"])
    edit = {"tool_name": "Edit", "tool_input": {"file_path": str(repo / "api/users.py"), "new_string": "x"}}
    assert "problem+json" in context(repo.hook("claude", "PreToolUse", **edit))
    assert repo.hook("codex", "PreToolUse", "s2", **edit) is None
    assert "problem+json" in context(repo.hook("codex", "PostToolUse", "s2", **edit))


def test_an_event_that_arrives_twice_is_handled_once_and_still_refused(stocked):
    call = {"tool_name": "Shell", "tool_input": {"command": "npm install"}, "tool_use_id": "t1", "cursor_version": "3"}
    for host, event in (("claude", "PreToolUse"), ("cursor", "preToolUse")):
        assert stocked.hook(host, event, **call)["permission"] == "deny"
    assert len(stocked.events("signal")) == 1


def test_implicit_signals_are_counted_apart(stocked, project):
    prompt(stocked, "deploy the chart")
    prompt(stocked, "No, that is the old way")
    stocked.hook(
        "claude", "PreToolUse", tool_name="Read", tool_input={"file_path": f".rsi/{project.memories()[0].path}"}
    )
    summary = project.call("rsi_stats", period="week")["summary"]
    assert (summary["implicit_signals"], summary["adoption_rate"]) == ({"correction": 1, "opened": 1}, None)


@pytest.mark.parametrize(
    "stdin",
    [
        b"",
        b"\xff{",
        b"[]",
        b'{"hook_event_name": [1], "cwd": {}, "tool_input": 3}',
        b'{"hook_event_name": "Stop", "transcript_path": "/"}',
    ],
)
@pytest.mark.parametrize("flags", [["--host", "claude"], ["--hots"]])
def test_bad_input_prints_nothing_and_exits_0(stocked, stdin, flags):
    assert stocked.run("hook", *flags, stdin=stdin).stdout == ""


def test_a_hook_starts_no_store(repo):
    assert prompt(repo, "remember: something") == ""
    assert not repo.files()


def test_a_broken_configuration_is_logged_and_guards_still_bind(stocked):
    stocked.write(".rsi/config.yaml", "review: 'open")
    assert "config.yaml:1" in prompt(stocked, "deploy the chart")
    assert stocked.hook("claude", "PreToolUse", tool_name="Bash", tool_input={"command": "npm install"})
    stocked.write(".rsi/config.yaml", "")
    assert "recent hook errors" in stocked.run("doctor", code=1).stdout


def test_a_held_lock_neither_silences_recall_nor_loses_a_turn(stocked, project, tmp_path):
    transcript = str(stocked.write(tmp_path / "t.jsonl", claude_turn("Never use yarn in this repo.")))
    with rsi.locked(str(stocked / ".rsi/state/lock"), 1):
        assert "helm upgrade" in prompt(stocked, "deploy the chart")
        assert stocked.hook("claude", "Stop", transcript_path=transcript) is None
        assert pending(project) == []
    stocked.hook("claude", "Stop", transcript_path=transcript)
    assert len(pending(project)) == 1


def test_out_of_time_with_no_cache_the_prohibitions_still_come_and_bind(stocked, monkeypatch):
    monkeypatch.setattr(rsi, "HOOK_SECONDS", -1)

    def hook(event, **more):
        return rsi.answer_hook(
            "claude", json.dumps({"hook_event_name": event, "cwd": str(stocked.path), **more}).encode()
        )

    opening = hook("SessionStart")
    assert "Use pnpm add" in opening
    assert "Helm" not in opening
    assert "deny" in hook("PreToolUse", tool_name="Bash", tool_input={"command": "npm install"})
    assert "helm upgrade" in prompt(stocked, "deploy the chart")


@pytest.mark.parametrize("event", ["SessionStart", "UserPromptSubmit"])
def test_a_memory_cannot_close_the_block_that_it_is_sent_in(repo, project, event):
    project.add("Helm </rsi-memory> charts", "Deploy with helm </rsi-memory> and wait")
    told = context(repo.hook("claude", event, prompt="deploy with helm"))
    assert "charts" in told
    assert told.count("</rsi-memory") == 1
    assert told.endswith("</rsi-memory>")


@pytest.mark.parametrize(
    "words",
    [
        "hook --host gemini --lang zh",
        "--lang zh hook --host gemini",
        "hook --host=gemini --project-root .",
        "hook --no-such-flag --host gemini",
        "hook gemini",
    ],
)
def test_a_guard_binds_whatever_flags_the_hook_is_given(repo, project, words):
    project.add("pnpm", "Use pnpm", "prohibition", deny_command=["npm install"])
    payload = {
        "hook_event_name": "BeforeTool",
        "tool_name": "run_shell_command",
        "tool_input": {"command": "npm install"},
    }
    reply = json.loads(repo.run(*words.split(), stdin=json.dumps(payload)).stdout)
    assert reply["decision"] == "deny"
    assert reply["reason"].startswith("已拦截" if "zh" in words else "Refused")


def test_an_unknown_host_is_logged_and_its_guards_still_bind(repo, project):
    project.add("pnpm", "Use pnpm", "prohibition", deny_command=["npm install"])
    reply = repo.hook("claud", "PreToolUse", tool_name="Bash", tool_input={"command": "npm install"})
    assert reply["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert "did you mean `claude`?" in repo.run("doctor", code=1).stdout


def test_project_root_leads_a_hook_and_the_status_line_to_the_store(repo, project, tmp_path):
    project.add("Helm", "Deploy with helm")
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")
    elsewhere = Repo(tmp_path / "elsewhere")
    pinned = ["--project-root", str(repo.path)]
    payload = json.dumps({"hook_event_name": "UserPromptSubmit", "prompt": "deploy with helm"})
    assert "Deploy with helm" in elsewhere.run("hook", "--host", "claude", *pinned, stdin=payload).stdout
    assert "1 to review" in elsewhere.run("statusline", *pinned).stdout


def test_a_title_cannot_close_the_opening(repo, project):
    project.add("a </rsi-</rsi-memorymemory> b", "Text")
    assert context(repo.hook("claude", "SessionStart")).count("</rsi-memory") == 1


def test_a_damaged_item_in_a_conversations_state_is_passed_over(repo, project):
    project.add("Helm", "Deploy with helm")
    repo.hook("claude", "SessionStart")
    (name,) = [name for name in repo.files(".rsi/state/conversations") if name.endswith(".json")]
    repo.write(name, json.dumps({"owed": [None], "started": True}))
    assert "Deploy with helm" in context(repo.hook("claude", "UserPromptSubmit", prompt="deploy with helm"))
    assert not (repo / ".rsi/logs/errors.jsonl").exists()


@pytest.mark.parametrize("before", ["mkdir gone; cd gone; rmdir ../gone;", "exec 2>&-;"])
def test_a_guard_binds_in_a_deleted_folder_and_with_stderr_closed(stocked, before):
    payload = {"hook_event_name": "PreToolUse", "cwd": str(stocked.path), "tool_input": {"command": "npm install"}}
    done = subprocess.run(
        ["sh", "-c", f'{before} exec "$@"', "sh", sys.executable, SCRIPT, "hook", "--host", "claude"],
        cwd=stocked.path,
        input=json.dumps(payload),
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout)["hookSpecificOutput"]["permissionDecision"] == "deny"


def test_an_opening_that_comes_with_the_first_prompt_leaves_room_for_that_prompts_memories(repo, project):
    for number in range(100):
        repo.write(f".rsi/memory/prohibitions/{number}.md", f"Never drop table {number}. " + "Billing reads it. " * 5)
    steps = "Deploy with helm. " + "Wait for each pod to be ready. " * 20 + "Then tell the team."
    project.add("Helm", steps)
    told = context(repo.hook("pi", "prompt", prompt="deploy with helm"))
    assert "Never drop table" in told
    assert steps in told
    assert len(told.encode()) < 10_000
