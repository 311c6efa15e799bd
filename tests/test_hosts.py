"""Hosts: each one's events, replies and transcripts."""

import pytest
from helpers import RULE, context, end_turn, lines_of, pending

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
    return flat.get(host, {"deny": reason} if rsi.HOSTS[host].shim else nested)


@pytest.mark.parametrize("host", HOSTS)
def test_a_conversation_in_each_hosts_dialect(stocked, project, host):
    on_prompt, before, after, turn, shell, failure = HOSTS[host]
    no_opinion = {} if host == "cursor" else None
    reply = stocked.hook(host, on_prompt, prompt="Deploy the chart. Never use yarn in this repo.")
    assert "helm upgrade" in context(reply)
    if "hookSpecificOutput" in reply:
        assert reply == {"hookSpecificOutput": {"hookEventName": on_prompt, "additionalContext": context(reply)}}
    assert stocked.hook(host, before, tool_name=shell, tool_input={"command": "pnpm install"}) == no_opinion
    denial = stocked.hook(host, before, tool_name=shell, tool_input={"command": "cd a && npm install"})
    reason = list(denial.get("hookSpecificOutput", denial).values())[-1]
    assert denial == expected_denial(host, reason)
    assert "Use pnpm add instead." in reason
    told = context(stocked.hook(host, after, tool_name=shell, tool_input={"command": "make serve"}, **failure))
    assert stocked.hook(host, turn) == no_opinion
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
    reply = stocked.hook("claude", "PreToolUse", tool_name=tool, tool_input=given)
    assert reply["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert stocked.hook("claude", "PreToolUse", tool_name="Read", tool_input=given) is None


def test_only_a_persons_rows_are_read_in_claude_code(repo, project):
    def user(text, **marks):
        return {"type": "user", "message": {"content": f"Never use {text} in this repo."}, **marks}

    queued = {"type": "queued_command", "prompt": "Never use yarn in this repo.", "origin": {"kind": "human"}}
    injected = {"type": "hook_additional_context", "content": "Never use bun in this repo."}
    others = [
        user("a1", isMeta=True),
        user("a2", isSidechain=True),
        user("a3", isCompactSummary=True),
        user("a4", origin={"kind": "task"}),
    ]
    attachments = [{"type": "attachment", "attachment": part} for part in (queued, injected)]
    end_turn(repo, lines_of(*others, *attachments, {**user("a5"), "type": "assistant"}, [], 7) + "not json\n")
    assert [memory.content for memory in pending(project)] == ["Never use yarn in this repo."]


def codex_item(**item):
    return {"type": "event_msg", "payload": {"type": "item_completed", "item": item}}


def gemini_call(number, command, output):
    call = {
        "id": f"c{number}",
        "status": "success",
        "args": {"command": command},
        "result": [{"functionResponse": {"response": {"output": output}}}],
    }
    return {"id": f"m{number}", "type": "gemini", "toolCalls": [call]}


TRANSCRIPTS = {
    "codex": [
        codex_item(type="UserMessage", content=[{"type": "text", "text": RULE}]),
        codex_item(
            type="CommandExecution",
            command=["bash", "-lc", "make db"],
            exit_code=2,
            aggregated_output="error: ENV is missing",
        ),
        codex_item(type="CommandExecution", command=["bash", "-lc", "ENV=test make db"], exit_code=0),
    ],
    "gemini": [
        {
            "id": "u",
            "type": "user",
            "content": [{"text": f"<hook_context>Always use tabs here</hook_context>\n\n{RULE}"}],
        },
        *[gemini_call(1, "make db", "Output: error: ENV is missing\nExit Code: 2")] * 2,
        *[gemini_call(2, "ENV=test make db", "Output: done")] * 2,
    ],
}


@pytest.mark.parametrize(("host", "event"), [("codex", "Stop"), ("gemini", "AfterAgent")])
def test_other_hosts_transcripts_give_the_rule_and_the_lesson(repo, project, host, event):
    end_turn(repo, lines_of(*TRANSCRIPTS[host]), host=host, event=event)
    assert sorted((m.type, m.fields.get("correct_fix"), m.fields.get("seen")) for m in pending(project)) == [
        ("prohibition", None, None),
        ("teaching_case", "ENV=test make db", None),
    ]


@pytest.mark.parametrize("name", rsi.HOSTS)
def test_every_row_refuses_a_guarded_call_and_passes_on_a_memory(stocked, name):
    host = rsi.HOSTS[name]
    before = next(event for event, kind in host.events.items() if kind == rsi.BEFORE_TOOL)
    edit = {"tool_name": "write", "tool_input": {"file_path": "gen/a.js", "content": "x"}}
    assert "Use pnpm add instead." in str(stocked.hook(name, before, **edit))
    prompt = next(event for event, kind in host.events.items() if kind == rsi.PROMPT)
    assert "helm upgrade" in str(stocked.hook(name, prompt, prompt="Deploy the chart"))


def test_a_row_can_name_its_own_shell_tool():
    host = rsi.replace(rsi.DEFAULT_HOST, shell_tool="^run$")
    payload = {"hook_event_name": "PreToolUse", "tool_name": "Run", "tool_input": {"command": "ls"}}
    assert rsi.read_event(host, payload).command == "ls"
    assert not rsi.read_event(rsi.DEFAULT_HOST, payload).command


@pytest.mark.parametrize(
    ("host", "key"),
    [("opencode", "workdir"), ("cursor", "cwd"), ("cursor", "working_directory"), ("gemini", "dir_path")],
)
def test_a_command_is_judged_in_the_folder_that_the_tool_runs_it_in(stocked, host, key):
    _, before, _, _, shell, _ = HOSTS[host]

    def reply_in(folder):
        return stocked.hook(host, before, tool_name=shell, tool_input={"command": "touch a.py", key: folder})

    assert "Refused: `gen/a.py`" in str(reply_in("gen"))
    assert "Refused: `gen/a.py`" in str(reply_in(str(stocked / "gen")))
    assert not reply_in("src")
