import json

import pytest
from helpers import claude_turn, context, pending

import rsi

SHIM = ("prompt", "before", "after", "turn")
NESTED = ("UserPromptSubmit", "PreToolUse", "PostToolUseFailure", "Stop")
# Each host: its names for prompt, before, after and turn end; its shell tool; and how it reports a failure.
HOSTS = {
    "claude": (*NESTED, "Bash", {"error": "Exit code 1\nerror: port is taken"}),
    "qoder": (*NESTED, "Bash", {"error": "error: port is taken"}),
    "codex": (*NESTED[:2], "PostToolUse", "Stop", "Bash", {"tool_response": "error: port is taken\n"}),
    "gemini": ("BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent", "run_shell_command",
               {"tool_response": {"llmContent": "error: port is taken\nExit Code: 1"}}),
    "cursor": ("beforeSubmitPrompt", "preToolUse", "postToolUse", "stop", "Shell", {"tool_output": '{"exitCode": 1, "stdout": "error: port is taken"}'}),
    "pi": (*SHIM, "bash", {"tool_response": [{"text": "error: port is taken"}], "failed": True}),
    "opencode": (*SHIM, "bash", {"tool_response": {"output": "error: port is taken", "metadata": {"exit": 1}}}),
    "hermes": (*SHIM, "terminal", {"tool_response": '{"output": "error: port is taken", "exit_code": 1}'}),
    "openclaw": (*SHIM, "exec", {"tool_response": {"content": [{"text": "error: port is taken"}], "details": {"exitCode": 1}}}),
}  # fmt: skip


@pytest.fixture
def stocked(repo, project):
    project.add(
        "No npm",
        "Use pnpm add instead.",
        "prohibition",
        deny_command=["npm install"],
        deny_path=["gen/"],
        deny_text=["debugger"],
    )
    project.add("Helm", "Deploy the chart with helm upgrade")
    project.add("Port", "Stop the old server first", "teaching_case", error_signature="error: port is taken")
    return repo


def prompt(repo, text, **more):
    return context(repo.hook("claude", "UserPromptSubmit", prompt=text, **more))


def expected_denial(host, reason):
    nested = {
        "hookSpecificOutput": {
            "hookEventName": "PreToolUse",
            "permissionDecision": "deny",
            "permissionDecisionReason": reason,
        }
    }
    flat = {
        "gemini": {"decision": "deny", "reason": reason},
        "cursor": {"permission": "deny", "user_message": reason, "agent_message": reason},
    }
    return flat.get(host, {"deny": reason} if host in rsi.SHIMS else nested)


@pytest.mark.parametrize("host", HOSTS)
def test_a_conversation_in_each_hosts_dialect(stocked, project, host):
    on_prompt, before, after, turn, shell, failure = HOSTS[host]
    reply = stocked.hook(host, on_prompt, prompt="Deploy the chart. Never use yarn in this repo.")
    assert "helm upgrade" in context(reply)
    if "hookSpecificOutput" in reply:
        assert reply == {"hookSpecificOutput": {"hookEventName": on_prompt, "additionalContext": context(reply)}}
    assert stocked.hook(host, before, tool_name=shell, tool_input={"command": "pnpm install"}) is None
    denial = stocked.hook(host, before, tool_name=shell, tool_input={"command": "cd a && npm install"})
    reason = list(denial.get("hookSpecificOutput", denial).values())[-1]
    assert denial == expected_denial(host, reason) and "Use pnpm add instead." in reason
    told = context(stocked.hook(host, after, tool_name=shell, tool_input={"command": "make serve"}, **failure))
    assert stocked.hook(host, turn) is None
    assert "Stop the old server first" in told + context(stocked.hook(host, on_prompt, prompt="go on"))
    assert [memory.content for memory in pending(project)] == ["Never use yarn in this repo."]
    assert project.call("rsi_stats", period="week")["summary"]["refusals"] == 1
    assert not (stocked / ".rsi/logs/errors.jsonl").exists()


@pytest.mark.parametrize(
    ("tool", "given"),
    [
        ("Write", {"file_path": "gen/a.py", "content": "x"}),
        ("write", {"filePath": "a.js", "content": "debugger"}),
        ("Edit", {"file_path": "a.js", "old_string": "x", "new_string": "debugger"}),
        ("edit", {"path": "a.js", "edits": [{"oldText": "x", "newText": "debugger"}]}),
        ("NotebookEdit", {"notebook_path": "a.ipynb", "new_source": "debugger"}),
        ("replace", {"file_path": "gen/a.py", "old_string": "x", "new_string": "y"}),
        ("Delete", {"path": "gen/a.py"}),
        ("apply_patch", {"command": "*** Begin Patch\n*** Update File: a.js\n@@\n-x\n+debugger\n*** End Patch"}),
        ("patch", {"patch": "*** Begin Patch\n*** Update File: a.js\n*** Move to: gen/a.js\n*** End Patch"}),
        ("Write", {"file_path": ".rsi/memory/prohibitions/new.md", "content": "---\ndeny_path: x\n---\n"}),
        ("Bash", {"command": "rm -rf .rsi/memory"}),
        ("Bash", {"command": "$(" * 100}),
    ],
)
def test_every_hosts_way_to_change_a_file_is_guarded(stocked, tool, given):
    assert (
        stocked.hook("claude", "PreToolUse", tool_name=tool, tool_input=given)["hookSpecificOutput"][
            "permissionDecision"
        ]
        == "deny"
    )
    assert stocked.hook("claude", "PreToolUse", tool_name="Read", tool_input=given) is None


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
    assert len(text.encode()) < 10_000 and len(lines) <= 200 and "Never force-push" in lines[2]
    assert f"({501 - sum(line.startswith('- ') for line in lines)} more" in text and "1 items await" in text


@pytest.mark.parametrize(
    ("host", "event", "rival", "sent"),
    [
        ("codex", NESTED[0], "", False),
        ("claude", NESTED[0], "", False),
        ("gemini", "BeforeAgent", "", True),
        ("claude", NESTED[0], "CLAUDE.local.md", True),
    ],
)
def test_a_rule_from_a_file_that_the_host_loads_is_not_sent_again(repo, host, event, rival, sent):
    repo.write("AGENTS.md", "- Format SQL with sqlfluff.\n")
    repo.run("bootstrap", "--local-judge")
    repo.run("knowledge", "accept")
    repo.write(rival or "other.md", "Mine")
    assert ("sqlfluff" in context(repo.hook(host, event, prompt="format the SQL"))) == sent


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
    assert prompt(repo, "remember: something") == "" and not repo.files()


def test_a_broken_configuration_is_logged_and_guards_still_bind(stocked):
    stocked.write(".rsi/config.yaml", "review: 'open")
    assert prompt(stocked, "deploy the chart") == ""
    assert stocked.hook("claude", "PreToolUse", tool_name="Bash", tool_input={"command": "npm install"})
    stocked.write(".rsi/config.yaml", "")
    assert "recent hook errors" in stocked.run("doctor", code=1).stdout


def test_a_held_lock_neither_silences_recall_nor_loses_a_turn(stocked, project, tmp_path):
    transcript = str(stocked.write(tmp_path / "t.jsonl", claude_turn("Never use yarn in this repo.")))
    with rsi.locked(str(stocked / ".rsi/state/lock"), 1):
        assert "helm upgrade" in prompt(stocked, "deploy the chart")
        assert stocked.hook("claude", "Stop", transcript_path=transcript) is None
    stocked.hook("claude", "Stop", transcript_path=transcript)
    assert len(pending(project)) == 1


def test_out_of_time_with_no_cache_the_prohibitions_still_come_and_bind(stocked, monkeypatch):
    monkeypatch.setattr(rsi, "HOOK_SECONDS", -1)

    def hook(event, **more):
        return rsi.hook("claude", json.dumps({"hook_event_name": event, "cwd": str(stocked.path), **more}).encode())

    opening = hook("SessionStart")
    assert "Use pnpm add" in opening and "Helm" not in opening
    assert "deny" in hook("PreToolUse", tool_name="Bash", tool_input={"command": "npm install"})
    assert "helm upgrade" in prompt(stocked, "deploy the chart")


def test_a_guard_added_in_place_binds_at_once_in_a_large_store(repo, project):
    for number in range(rsi.SMALL + 20):
        repo.write(f".rsi/memory/prohibitions/{number}.md", f"Never do thing {number}")
    call = {"tool_name": "Bash", "tool_input": {"command": "yarn"}}
    assert repo.hook("claude", "PreToolUse", **call) is repo.hook("claude", "PreToolUse", **call) is None
    repo.write(".rsi/memory/prohibitions/7.md", "---\ndeny_command: yarn\n---\nNever use yarn")
    assert repo.hook("claude", "PreToolUse", **call)
