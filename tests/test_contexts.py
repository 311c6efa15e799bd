"""Each context is told for itself: a subagent, one after a compaction, and one whose host has loaded rule files."""

import pytest
from helpers import context, lines_of, name_of

import rsi

FAILURE = {"tool_name": "Bash", "tool_input": {"command": "make serve"}, "error": "error: port is taken"}
RULE = "Always format queries with sqlfluff."
FILLER = "Plain words that fill a line.\n\n" * 1200


def prompt(repo, host, text, **more):
    return context(repo.hook(host, name_of(host, rsi.PROMPT), prompt=text, **more))


# ---- Subagents --------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("host", ["claude", "codex", "copilot", "qoder", "qwen"])
def test_each_subagent_gets_the_prohibitions_at_its_start(stocked, host):
    assert "Use pnpm add" in context(stocked.hook(host, "SessionStart"))
    for agent in ("a1", "a2"):
        opening = context(stocked.hook(host, "SubagentStart", agent_id=agent))
        assert "Use pnpm add" in opening
        assert "Helm" not in opening


def test_a_lesson_reaches_each_context_once(stocked):
    def is_told(**agent):
        return "Stop the old server" in context(stocked.hook("claude", "PostToolUseFailure", **FAILURE, **agent))

    assert [is_told(agent_id="a1"), is_told(agent_id="a1"), is_told(), is_told()] == [True, False, True, False]


@pytest.mark.parametrize("host", [name for name, host in rsi.HOSTS.items() if not host.delegation])
def test_a_subagents_task_is_not_the_users_words(stocked, project, host):
    before = project.memories()
    told = prompt(stocked, host, "Remember: never use yarn in this repo.", agent_id="a1")
    stocked.hook(host, name_of(host, rsi.TURN_END), agent_id="a1")
    assert "Use pnpm add" in told
    assert project.memories() == before


def test_a_notice_waits_for_the_context_that_speaks_to_the_user(stocked):
    stocked.write(".rsi/memory/prohibitions/broken.md", "---\ndeny_command: [a\n---\nNever")
    assert "broken.md" not in str(stocked.hook("claude", "SubagentStart", agent_id="a1"))
    assert "broken.md" in prompt(stocked, "claude", "hello")


def test_gemini_gives_a_subagent_its_opening_in_its_task_and_knows_it_by_its_transcript(stocked, tmp_path):
    transcript = stocked.write(tmp_path / "chats/main.jsonl", "{}\n")
    task = {"agent_name": "generalist", "prompt": "Serve it"}
    reply = stocked.hook("gemini", "BeforeTool", tool_name="invoke_agent", tool_input=task)
    assert reply["hookSpecificOutput"]["tool_input"]["agent_name"] == "generalist"
    assert "Use pnpm add" in reply["hookSpecificOutput"]["tool_input"]["prompt"]

    def fails_in(path):
        stocked.write(path, '{"args":{"command":"make serve"}}\n')
        result = {"llmContent": "error: port is taken\nExit Code: 1"}
        call = {"tool_name": "run_shell_command", "tool_input": {"command": "make serve"}, "tool_response": result}
        return context(stocked.hook("gemini", "AfterTool", transcript_path=str(transcript), **call))

    in_subagent = fails_in(tmp_path / "chats/s1/a1.jsonl")
    assert "Stop the old server" in in_subagent
    assert "Use pnpm add" not in in_subagent
    assert "Stop the old server" in fails_in(transcript)


# ---- Compaction -------------------------------------------------------------------------------------------------------


def test_gemini_is_told_again_only_when_its_transcript_shows_a_compression(stocked, tmp_path):
    transcript = stocked.write(tmp_path / "main.jsonl", "{}\n")

    def is_told():
        stocked.hook("gemini", "PreCompress", trigger="auto", transcript_path=str(transcript))
        return "Use pnpm add" in prompt(stocked, "gemini", "go on", transcript_path=str(transcript))

    assert [is_told(), is_told()] == [True, False]
    stocked.write(transcript, "{}\n" + lines_of({"content": [{"text": "Got it. Thanks for the additional context!"}]}))
    assert [is_told(), is_told()] == [True, False]


@pytest.mark.parametrize(
    ("host", "marks"), [("copilot", {}), ("claude", {"agent_id": "a1"}), ("claude", {"cursor_version": "3"})]
)
def test_after_a_compaction_in_mid_turn_the_next_tool_brings_the_prohibitions(stocked, host, marks):
    stocked.hook(host, "SubagentStart" if "agent_id" in marks else "SessionStart", **marks)
    stocked.hook(host, "PreCompact", trigger="auto", **marks)
    assert "Use pnpm add" in context(stocked.hook(host, "PreToolUse", tool_name="Read", tool_input={}, **marks))


def test_a_host_that_drops_its_opening_on_resuming_gets_that_again_and_no_more(stocked):
    stocked.hook("qwen", "SessionStart")
    assert "helm upgrade" in prompt(stocked, "qwen", "deploy the chart")
    assert "Use pnpm add" in context(stocked.hook("qwen", "SessionStart", source="resume"))
    assert prompt(stocked, "qwen", "deploy the chart") == ""


def test_without_a_start_event_the_first_prompt_brings_the_prohibitions(stocked):
    assert "Use pnpm add" in prompt(stocked, "qoder", "hello")


# ---- What the host has loaded by itself -------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("host", "source", "before", "others", "is_sent"),
    [
        ("claude", "AGENTS.md", "", {}, False),
        ("claude", "AGENTS.md", "", {".claude/CLAUDE.md": "Mine"}, True),
        ("claude", "AGENTS.md", "", {"../CLAUDE.md": "Mine"}, True),
        ("claude", "AGENTS.md", "", {"CLAUDE.local.md": "Mine"}, True),
        ("claude", "AGENTS.md", "", {"CLAUDE.md": "Read @AGENTS.md."}, False),
        ("claude", "AGENTS.md", "", {"CLAUDE.md": "Write `@AGENTS.md` to import it"}, True),
        ("claude", "AGENTS.md", "", {".claude/CLAUDE.md": "@../AGENTS.md"}, False),
        ("claude", "AGENTS.md", "", {"CLAUDE.md": "<!-- @AGENTS.md -->"}, True),
        ("copilot", ".github/instructions/sql.instructions.md", "", {}, True),
        ("copilot", ".github/instructions/sql.instructions.md", '---\napplyTo: "**"\n---\n', {}, False),
        ("claude", ".claude/rules/sql.md", "", {}, False),
        ("claude", ".claude/rules/sql.md", "---\npaths:\n  - db/**\n---\n", {}, True),
        ("claude", "db/AGENTS.md", "", {}, True),
        ("codex", "AGENTS.md", "", {}, False),
        ("codex", "AGENTS.md", "", {"AGENTS.override.md": ""}, True),
        ("codex", "AGENTS.md", FILLER, {}, True),
        ("claude", "AGENTS.md", FILLER, {}, False),
        ("cursor", ".cursor/rules/sql.mdc", "---\nalwaysApply: true\n---\n", {}, False),
        ("cursor", ".cursor/rules/sql.mdc", "---\nalwaysApply: false\n---\n", {}, True),
        ("cursor", ".cursor/rules/sql.md", "---\nalwaysApply: true\n---\n", {}, True),
        ("gemini", "AGENTS.md", "", {}, True),
        ("gemini", "AGENTS.md", "", {".gemini/settings.json": '{"context": {"fileName": ["AGENTS.md"]}}'}, False),
        ("copilot", "CLAUDE.md", "", {}, False),
        ("qwen", "CLAUDE.md", "", {}, True),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_rule_is_withheld_only_if_this_host_loads_it(repo, host, source, before, others, is_sent, is_stored):
    repo.write(source, f"{before}- {RULE}\n")
    if is_stored:
        repo.project().add("", RULE, source=source, passage=rsi.passage_mark(RULE))
    for name, text in others.items():
        repo.write(name, text)
    assert ("sqlfluff" in prompt(repo, host, "format the queries")) == is_sent


def test_a_subagent_that_may_lack_the_rule_files_gets_their_prohibitions(repo):
    repo.write("AGENTS.md", "- Never format queries by hand.\n")
    assert context(repo.hook("claude", "SessionStart")) == ""
    assert "by hand" in context(repo.hook("claude", "SubagentStart", agent_id="a1"))
