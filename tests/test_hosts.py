"""Hosts: each one's events, replies and transcripts."""

import json

import pytest
from helpers import RULE, Repo, context, end_turn, lines_of, pending, whole_context

import rsi

SHIM = ("prompt", "before", "after", "turn")
NESTED = ("UserPromptSubmit", "PreToolUse", "PostToolUseFailure", "Stop")
# Each host: its names for prompt, before, after and turn end; its shell tool; and how it reports a failure.
HOSTS = {
    "claude": (*NESTED, "Bash", {"error": "Exit code 1\nerror: port is taken"}),
    "qoder": (*NESTED, "Bash", {"error": "error: port is taken"}),
    "qwen": (*NESTED, "run_shell_command", {"error": "Command: make\nOutput: error: port is taken\nError: (none)\nExit Code: 1"}),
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
        assert reply == {"hookSpecificOutput": {"hookEventName": on_prompt, "additionalContext": whole_context(reply)}}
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
        ("Write", {"path": "a.js", "file_text": "debugger"}),
        ("Edit", {"path": "a.js", "old_str": "x", "new_str": "debugger"}),
        ("Edit", "*** Begin Patch\n*** Add File: gen/a.js\n+x\n*** End Patch"),
        ("create_file", {"file_path": "a.js", "file_content": "debugger"}),
        ("search_replace", {"file_path": "a.js", "replacements": [{"original_text": "x", "new_text": "debugger"}]}),
        ("multi_replace_string_in_file", {"replacements": [{"filePath": "a.js"}, {"filePath": "gen/a.js"}]}),
        ("insert_edit_into_file", {"filePath": "a.js", "code": "debugger"}),
        ("Delete", {"path": "gen/a.py"}),
        ("apply_patch", {"command": "*** Begin Patch\n*** Update File: a.js\n@@\n-x\n+debugger\n*** End Patch"}),
        ("patch", {"patch": "*** Begin Patch\n*** Update File: a.js\n*** Move to: gen/a.js\n*** End Patch"}),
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


def copilot_call(number, command, code, output):
    start = {"toolCallId": number, "toolName": "bash", "arguments": {"command": command}}
    result = {"content": f"{output}\n<shellId: {number} completed with exit code {code}>"}
    end = {"toolCallId": number, "shellExecution": {"exitCode": code}, "result": result}
    return [{"type": "tool.execution_start", "data": start}, {"type": "tool.execution_complete", "data": end}]


def qwen_call(number, command, code, output):
    call = {"functionCall": {"id": number, "name": "run_shell_command", "args": {"command": command}}}
    result = {"callId": number, "resultDisplay": {"exitCode": code, "output": output}}
    return [{"type": "assistant", "message": {"parts": [call]}}, {"type": "tool_result", "toolCallResult": result}]


OURS_IN_QWEN = "<qwen:user-prompt-submit-context>\nAlways use tabs here\n</qwen:user-prompt-submit-context>"
TRANSCRIPTS = {
    "copilot": [
        {"type": "user.message", "data": {"content": RULE}},
        {"type": "user.message", "data": {"content": "Never use bun in this repo.", "source": "agent-1"}},
        *copilot_call(1, "make db", 2, "error: ENV is missing"),
        *copilot_call(2, "ENV=test make db", 0, "done"),
    ],
    "qwen": [
        {"type": "user", "provenance": "real_user", "message": {"parts": [{"text": RULE}, {"text": OURS_IN_QWEN}]}},
        {"type": "user", "provenance": "system", "message": {"parts": [{"text": "Never use bun in this repo."}]}},
        *qwen_call(1, "make db", 2, "error: ENV is missing"),
        *qwen_call(2, "ENV=test make db", 0, "done"),
    ],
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


@pytest.mark.parametrize(
    ("host", "event"), [("codex", "Stop"), ("gemini", "AfterAgent"), ("copilot", "Stop"), ("qwen", "Stop")]
)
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
    [
        ("opencode", "workdir"),
        ("cursor", "cwd"),
        ("cursor", "working_directory"),
        ("gemini", "dir_path"),
        ("qwen", "directory"),
    ],
)
def test_a_command_is_judged_in_the_folder_that_the_tool_runs_it_in(stocked, host, key):
    _, before, _, _, shell, _ = HOSTS[host]

    def reply_in(folder):
        return stocked.hook(host, before, tool_name=shell, tool_input={"command": "touch a.py", key: folder})

    assert "Refused: `gen/a.py`" in str(reply_in("gen"))
    assert "Refused: `gen/a.py`" in str(reply_in(str(stocked / "gen")))
    assert not reply_in("src")


def as_copilot(repo, installed_for, **payload):
    printed = repo.run("hook", "--host", installed_for, stdin=json.dumps(payload), env={"COPILOT_CLI": "1"}).stdout
    return json.loads(printed or "{}")


@pytest.mark.parametrize("installed_for", ["copilot", "claude"])
def test_copilot_gets_flat_text_through_either_hosts_hooks(stocked, installed_for):
    start = {"sessionId": "s1", "agentName": "task", "agent_id": "a1", "parent_agent_id": "s1"}
    assert "Use pnpm add" in as_copilot(stocked, installed_for, **start)["additionalContext"]
    result = {"text_result_for_llm": "error: port is taken\n<shellId: 1 completed with exit code 3>"}
    call = {"tool_name": "Bash", "tool_input": {"command": "make serve"}, "tool_result": result}
    in_subagent = {"session_id": "a1", "agent_id": "a1", "parent_agent_id": "s1"}
    told = as_copilot(stocked, installed_for, hook_event_name="PostToolUse", **in_subagent, **call)["additionalContext"]
    assert "Stop the old server" in told
    assert "Use pnpm add" not in told


def test_copilot_runs_two_sets_of_hooks_side_by_side_and_each_event_counts_once(stocked):
    start = {"hook_event_name": "SessionStart", "timestamp": "1"}
    prompt = {"hook_event_name": "UserPromptSubmit", "timestamp": "2", "prompt": "remember: use tabs"}
    replies = [as_copilot(stocked, host, **event) for host in ("copilot", "claude") for event in (start, prompt)]
    assert list(map(bool, replies)) == [True, True, False, False]


def test_vs_code_spells_its_keys_otherwise_and_takes_nested_replies(stocked):
    call = {"tool_name": "create_file", "tool_input": {"filePath": "gen/a.js", "content": "x"}}
    payload = {"hookEventName": "PreToolUse", "sessionId": "s1", **call}
    reply = stocked.run("hook", "--host", "copilot", stdin=json.dumps(payload)).stdout
    assert json.loads(reply)["hookSpecificOutput"]["permissionDecision"] == "deny"


@pytest.mark.parametrize("submitted", ["hello", None])
def test_qwens_own_words_are_the_submitted_prompt(stocked, project, submitted):
    stocked.hook("qwen", "UserPromptSubmit", prompt="remember: use tabs", submitted_prompt=submitted)
    assert len(project.memories()) == 3


def test_cursor_gets_a_lesson_at_once_and_an_answer_even_without_a_store(repo, project, tmp_path):
    project.add("Port", "Stop the old server first", "teaching_case", error_signature="error: port is taken")
    call = {"tool_name": "Shell", "tool_input": {"command": "make"}, "error_message": "error: port is taken"}
    assert "Stop the old server" in repo.hook("cursor", "postToolUseFailure", **call)["additional_context"]
    assert Repo(tmp_path / "bare").hook("cursor", "preToolUse") == {}


@pytest.mark.parametrize(
    ("host", "event", "result", "failed"),
    [
        ("claude", "PostToolUse", {"tool_response": {"stdout": ""}}, False),
        ("claude", "PostToolUseFailure", {"error": "Exit code 1"}, True),
        ("qwen", "PostToolUse", {"tool_response": {"llmContent": "Exit Code: 0"}}, False),
        ("gemini", "AfterTool", {"tool_response": {"llmContent": "Output: ok"}}, False),
        ("copilot", "PostToolUse", {"tool_result": "<shellId: 0 completed with exit code 0>"}, False),
        ("copilot", "PostToolUse", {"tool_result": "<shellId: 0 completed with exit code 10>"}, True),
        ("copilot", "PostToolUse", {"tool_result": "<command is still running>"}, None),
        ("codex", "PostToolUse", {"tool_use_id": "passed"}, False),
        ("codex", "PostToolUse", {"tool_use_id": "failed"}, True),
        ("codex", "PostToolUse", {"tool_use_id": "running"}, None),
    ],
)
def test_a_finished_command_tells_whether_it_failed(tmp_path, host, event, result, failed):
    transcript = tmp_path / "t.jsonl"
    transcript.write_text(lines_of(codex_item(id="passed", exit_code=0), codex_item(id="failed", exit_code=2)))
    payload = {"hook_event_name": event, "transcript_path": str(transcript), **result}
    assert rsi.read_event(rsi.HOSTS[host], payload).failed is failed
