"""Each host's names for events, its tools, and the replies that it accepts."""

import json

import pytest
from conversing_helpers import BAN, FIX, HELM, PORT_ERROR, begin, contents, long
from doors import Repo, Talk, context, decision, lines_of, pending

SHIM = ("prompt", "before", "after", "turn")
NESTED = ("UserPromptSubmit", "PreToolUse", "PostToolUseFailure", "Stop")
NO_FAILURE_EVENT = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")
# Each host: its names for prompt, before, after and turn end; its shell tool; and how it reports a failure.
HOSTS = {
    "claude": (*NESTED, "Bash", {"error": f"Exit code 1\n{PORT_ERROR}"}),
    "qoder": (*NESTED, "Bash", {"error": PORT_ERROR}),
    "qwen": (*NESTED, "run_shell_command", {"error": f"Command: make\nOutput: {PORT_ERROR}\nError: (none)\nExit Code: 1"}),
    "codex": (*NO_FAILURE_EVENT, "Bash", {"tool_response": f"{PORT_ERROR}\n"}),
    "copilot": (*NO_FAILURE_EVENT, "Bash",
                {"tool_result": {"text_result_for_llm": f"{PORT_ERROR}\n<shellId: 1 completed with exit code 3>"}}),
    "gemini": ("BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent", "run_shell_command",
               {"tool_response": {"llmContent": f"{PORT_ERROR}\nExit Code: 1"}}),
    "cursor": ("beforeSubmitPrompt", "preToolUse", "postToolUse", "stop", "Shell",
               {"tool_output": json.dumps({"exitCode": 1, "stdout": PORT_ERROR})}),
    "pi": (*SHIM, "bash", {"tool_response": [{"text": PORT_ERROR}], "failed": True}),
    "opencode": (*SHIM, "bash", {"tool_response": {"output": PORT_ERROR, "metadata": {"exit": 1}}}),
    "hermes": (*SHIM, "terminal", {"tool_response": json.dumps({"output": PORT_ERROR, "exit_code": 1})}),
    "openclaw": (*SHIM, "exec", {"tool_response": {"content": [{"text": PORT_ERROR}], "details": {"exitCode": 1}}}),
}  # fmt: skip


def prompt_in(repo, host, text, **more):
    return repo.hook(host, HOSTS[host][0], prompt=text, **more)


def first_prompt_in(repo, host, text):
    """Give the replies to a host's start, if it sends one, and to its first prompt."""
    start = "sessionStart" if host == "cursor" else "SessionStart"
    has_start = host != "qoder" and HOSTS[host][:4] != SHIM
    return [repo.hook(host, start) if has_start else {}, prompt_in(repo, host, text)]


def offer_in(repo, host, command, **given):
    _, before, _, _, shell, _ = HOSTS[host]
    return repo.hook(host, before, tool_name=shell, tool_input={"command": command, **given})


def refusal_for(host, reason):
    """Give the whole reply that makes this host refuse a call."""
    if host == "gemini":
        return {"decision": "deny", "reason": reason}
    if host == "cursor":
        return {"permission": "deny", "user_message": reason, "agent_message": reason}
    if HOSTS[host][:4] == SHIM:
        return {"deny": reason}
    nested = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": nested}


# === A conversation in each dialect


@pytest.mark.parametrize("host", HOSTS)
def test_by_its_first_prompt_each_host_has_the_bans_and_that_prompts_memory(taught, host):
    told = "".join(map(context, first_prompt_in(taught, host, "Deploy the chart")))
    assert BAN in told
    assert HELM in told


@pytest.mark.parametrize("host", ["claude", "codex", "gemini", "qoder", "qwen"])
def test_a_nested_reply_holds_only_the_keys_that_the_host_accepts(taught, host):
    reply = prompt_in(taught, host, "Deploy the chart")
    assert reply == {"hookSpecificOutput": {"hookEventName": HOSTS[host][0], "additionalContext": context(reply)}}


@pytest.mark.parametrize("host", HOSTS)
def test_a_guarded_call_is_refused_in_the_hosts_own_form(taught, host):
    first_prompt_in(taught, host, "hello")
    assert offer_in(taught, host, "pnpm install") == {}
    reply = offer_in(taught, host, "cd a && npm install")
    reason = max(reply.get("hookSpecificOutput", reply).values(), key=len)
    assert reply == refusal_for(host, reason)
    assert BAN in reason
    write = {"tool_name": "write", "tool_input": {"file_path": "gen/a.js", "content": "x"}}
    assert BAN in str(taught.hook(host, HOSTS[host][1], **write))


@pytest.mark.parametrize("host", HOSTS)
def test_a_failed_command_brings_its_lesson(taught, host):
    _, _, after, _, shell, failure = HOSTS[host]
    first_prompt_in(taught, host, "hello")
    assert FIX in context(taught.hook(host, after, tool_name=shell, tool_input={"command": "make serve"}, **failure))


@pytest.mark.parametrize("host", HOSTS)
def test_a_rule_that_the_model_did_not_save_waits_after_a_quiet_end_of_the_turn(repo, project, host):
    prompt_in(repo, host, "Deploy the chart. Never use yarn in this repo.")
    assert repo.hook(host, HOSTS[host][3]) == {}
    assert contents(pending(project)) == ["Never use yarn in this repo."]


@pytest.mark.parametrize("host", HOSTS)
def test_every_host_is_told_of_a_guard_that_is_off(repo, project, host):
    repo.write(".rsi/memory/prohibitions/npm.md", "---\ndeny_command: [npm install\n---\nNever use npm.\n")
    assert "npm.md" in str(first_prompt_in(repo, host, "hello"))


@pytest.mark.parametrize(("host", "printed"), [("claude", ""), ("codex", ""), ("cursor", "{}")])
def test_with_nothing_to_say_only_cursor_gets_an_answer(repo, project, tmp_path, host, printed):
    payload = json.dumps({"hook_event_name": HOSTS[host][3], "session_id": "s1"})
    assert repo.run("hook", "--host", host, stdin=payload).stdout.strip() == printed
    assert Repo(tmp_path / "no store").run("hook", "--host", host, stdin=payload).stdout.strip() == printed


# === Tools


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
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_hosts_way_to_change_a_file_is_guarded(taught, tool, given):
    assert decision(taught.hook("claude", "PreToolUse", tool_name=tool, tool_input=given)) == "deny"
    assert decision(taught.hook("claude", "PreToolUse", tool_name="Read", tool_input=given)) == "pass"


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
def test_a_command_is_judged_in_the_folder_that_the_tool_runs_it_in(taught, host, key):
    folders = ["gen", str(taught / "gen"), "src"]
    replies = [offer_in(taught, host, "touch a.py", **{key: folder}) for folder in folders]
    assert ["gen/a.py" in str(reply) for reply in replies] == [True, True, False]


def codex_item(**item):
    return {"type": "event_msg", "payload": {"type": "item_completed", "item": item}}


@pytest.mark.parametrize(
    ("host", "event", "result", "ended_well"),
    [
        ("claude", "PostToolUse", {"tool_response": {"stdout": ""}}, True),
        ("claude", "PostToolUseFailure", {"error": "Exit code 1"}, False),
        ("qwen", "PostToolUse", {"tool_response": {"llmContent": "Exit Code: 0"}}, True),
        ("gemini", "AfterTool", {"tool_response": {"llmContent": "Output: ok"}}, True),
        ("gemini", "AfterTool", {"tool_response": {"llmContent": "Output: no\nExit Code: 2"}}, False),
        ("copilot", "PostToolUse", {"tool_result": "<shellId: 0 completed with exit code 0>"}, True),
        ("copilot", "PostToolUse", {"tool_result": "<shellId: 0 completed with exit code 10>"}, False),
        ("codex", "PostToolUse", {"tool_use_id": "passed"}, True),
        ("codex", "PostToolUse", {"tool_use_id": "failed"}, False),
    ],
)
def test_each_hosts_result_tells_whether_a_required_command_ended_well(repo, project, host, event, result, ended_well):
    project.add("", "Run make check before you commit.", require_command=["make check"], before=["git commit"])
    repo.commit()
    rows = lines_of(codex_item(id="passed", exit_code=0), codex_item(id="failed", exit_code=2))
    transcript = str(repo.write(repo.path.parent / "transcript.jsonl", rows))
    write = {"tool_name": "write", "tool_input": {"file_path": "a.py", "content": "x"}}
    repo.hook(host, HOSTS[host][1], **write)
    repo.write("a.py", "x")
    repo.hook(host, "AfterTool" if host == "gemini" else "PostToolUse", **write)
    repo.git("add", "a.py")
    offer_in(repo, host, "make check")
    call = {"tool_name": HOSTS[host][4], "tool_input": {"command": "make check"}}
    repo.hook(host, event, transcript_path=transcript, **call, **result)
    assert ("deny" not in str(offer_in(repo, host, "git commit -m a"))) == ended_well


def test_codex_gets_a_triggered_rule_after_the_edit_since_it_takes_no_text_before(repo, project):
    project.add("Handlers", long("Return problem+json."), paths=["api/**"])
    call = {"tool_name": "Edit", "tool_input": {"file_path": str(repo / "api/users.py"), "new_string": "x"}}
    talk = begin(repo, "codex")
    assert talk.send("PreToolUse", **call) == ""
    assert "problem+json" in talk.send("PostToolUse", **call)


def test_cursor_gets_a_lesson_at_its_failure_event(taught):
    call = {"tool_name": "Shell", "tool_input": {"command": "make"}, "error_message": PORT_ERROR}
    assert FIX in taught.hook("cursor", "postToolUseFailure", **call)["additional_context"]


# === Subagents, compaction and resuming


@pytest.mark.parametrize("host", ["claude", "codex", "copilot", "qoder"])
def test_each_subagent_gets_the_bans_at_its_start(taught, host):
    talk = begin(taught, host)
    assert [BAN in talk.send("SubagentStart", agent_id=agent) for agent in ("a1", "a2")] == [True, True]


def test_a_subagent_of_qwen_gets_the_bans_with_its_first_tool_call(taught):
    talk = Talk(taught, "qwen", agent_id="a1")
    talk.send("SubagentStart")
    assert BAN in talk.run("ls")


@pytest.mark.parametrize("host", [host for host in HOSTS if host != "gemini"])
def test_a_subagents_task_is_not_the_users_words(taught, project, host):
    before = contents(project.memories())
    reply = prompt_in(taught, host, "Remember: never use yarn in this repo.", agent_id="a1")
    taught.hook(host, HOSTS[host][3], agent_id="a1")
    assert BAN in context(reply)
    assert contents(project.memories()) == before


@pytest.mark.parametrize(
    ("host", "marks"), [("copilot", {}), ("claude", {"agent_id": "a1"}), ("claude", {"cursor_version": "3"})]
)
def test_after_a_compaction_in_mid_turn_the_next_tool_brings_the_bans(taught, host, marks):
    talk = Talk(taught, host, **marks)
    talk.send("SubagentStart" if "agent_id" in marks else "SessionStart")
    talk.send("PreCompact", trigger="auto")
    assert BAN in talk.run("ls")


def test_gemini_is_told_again_after_the_user_compresses_the_chat(taught):
    first_prompt_in(taught, "gemini", "hello")
    assert BAN not in context(prompt_in(taught, "gemini", "go on"))
    taught.hook("gemini", "PreCompress", trigger="manual")
    assert BAN in context(prompt_in(taught, "gemini", "go on"))


def test_qwen_drops_its_opening_on_resuming_and_gets_that_again(taught):
    talk = begin(taught, "qwen")
    assert BAN in talk.start("resume")


@pytest.mark.parametrize("submitted", ["hello", None])
def test_in_qwen_only_the_submitted_prompt_is_the_users_own(repo, project, submitted):
    prompt_in(repo, "qwen", "remember: use tabs", submitted_prompt=submitted)
    assert project.memories() == []


# === Hosts that run another's hooks

IN_COPILOT = {"COPILOT_CLI": "1"}


def test_cursor_is_refused_in_its_own_form_through_claude_codes_hooks(taught):
    call = {"tool_name": "Shell", "tool_input": {"command": "npm install"}, "cursor_version": "3"}
    assert taught.hook("claude", "PreToolUse", **call)["permission"] == "deny"


@pytest.mark.parametrize("installed_for", ["copilot", "claude"])
def test_copilot_gets_flat_text_through_either_hosts_hooks(taught, installed_for):
    agent = {"agent_id": "a1", "parent_agent_id": "s1"}
    start = json.dumps({"sessionId": "s1", "agentName": "task", **agent})  # it names no event
    opening = json.loads(taught.run("hook", "--host", installed_for, stdin=start, env=IN_COPILOT).stdout)
    assert BAN in opening["additionalContext"]
    call = {"tool_name": "Bash", "tool_input": {"command": "make serve"}, **HOSTS["copilot"][5]}
    told = taught.hook(installed_for, "PostToolUse", "a1", IN_COPILOT, **agent, **call)["additionalContext"]
    assert FIX in told
    assert BAN not in told


def test_copilot_runs_two_sets_of_hooks_side_by_side_and_each_event_counts_once(taught):
    taught.run("install", "claude", "copilot")
    events = [
        ("SessionStart", {"timestamp": "1"}),
        ("UserPromptSubmit", {"timestamp": "2", "prompt": "remember: use tabs"}),
    ]
    for event, payload in events:
        replies = [taught.hook(host, event, env=IN_COPILOT, **payload) for host in ("copilot", "claude")]
        assert list(map(bool, replies)) == [True, False]


def test_vs_code_spells_its_keys_otherwise_and_takes_nested_replies(taught):
    call = {"tool_name": "create_file", "tool_input": {"filePath": "gen/a.js", "content": "x"}}
    payload = json.dumps({"hookEventName": "PreToolUse", "sessionId": "s1", **call})
    assert decision(json.loads(taught.run("hook", "--host", "copilot", stdin=payload).stdout)) == "deny"


# === What Qoder and Cursor load and can do

BY_HAND = "Never format queries by hand."
QODER_CLI = {"QODER_HOOK_SOURCE": "cli"}


@pytest.mark.parametrize(
    ("host", "start", "name"),
    [("qoder", "SessionStart", ".qoder/rules/sql.md"), ("cursor", "sessionStart", "CLAUDE.md")],
)
def test_a_file_that_the_host_loads_is_not_sent_twice(repo, project, host, start, name):
    repo.write(name, f"- {BY_HAND}\n")
    assert BY_HAND not in context(repo.hook(host, start))


def test_a_qoder_rule_is_scoped_by_its_glob(repo, project):
    repo.write(".qoder/rules/sql.md", f"---\ntrigger: glob\nglob: db/**\n---\n- {BY_HAND}\n")
    talk = Talk(repo, "codex")
    assert BY_HAND not in talk.start()
    assert talk.write("a.py") == ""
    assert ".qoder/rules/sql.md" in talk.write("db/a.sql")


def test_qoders_command_line_is_sent_back_with_a_question(repo, project):
    talk = Talk(repo, "qoder", env=QODER_CLI)
    talk.prompt("Run the check")
    talk.fail("python check.py", "error: missing --env")
    talk.run("python check.py --env test")
    assert "teach_record" in talk.stop()


def test_qoders_command_line_shows_a_notice(repo, project):
    repo.write(".rsi/memory/prohibitions/npm.md", "---\ndeny_command: [npm install\n---\nNever use npm.\n")
    talk = Talk(repo, "qoder", env=QODER_CLI)
    talk.start()
    notices = talk.notice
    talk.prompt("hello")
    assert "npm.md" in notices + talk.notice


def test_cursor_gets_a_shared_ban_once(repo, project):
    project.add("", BY_HAND, "prohibition")
    repo.run("install", "cursor")
    loaded = repo.read("AGENTS.md") + b"".join(repo.files(".cursor/rules").values()).decode()
    assert (loaded + context(repo.hook("cursor", "sessionStart"))).count(BY_HAND) == 1


@pytest.mark.parametrize("host", HOSTS)
def test_each_host_opens_with_the_work_that_another_left_unfinished(repo, project, host):
    repo.commit()
    talk = Talk(repo)
    talk.prompt("Move the invoices to the new ledger")
    talk.write("ledger.py")
    talk.stop(last_assistant_message="Half done.")
    assert "the new ledger" in "".join(map(context, first_prompt_in(repo, host, "Pick up where we left off")))


@pytest.mark.parametrize(("host", "source"), [("openclaw", "clear"), ("hermes", "")])
def test_what_a_turn_that_cannot_go_on_still_owes_comes_once_with_the_next_prompt(repo, project, host, source):
    project.add("", "Check every change.", require_command=["make check"])
    repo.commit()
    repo.hook(host, "prompt", prompt="Add a page")
    repo.hook(host, "before", tool_name="write", tool_input={"path": "page.py", "content": "x"})
    repo.write("page.py", "x")
    assert repo.hook(host, "turn", stop_hook_active=True) == {}
    assert "requires you" in context(repo.hook(host, "prompt", prompt="Go on", source=source))
    assert "requires you" not in context(repo.hook(host, "prompt", prompt="Go on", source=source))
