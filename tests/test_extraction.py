import pytest
from helpers import claude_turn, context, lines_of, pending, with_status

import rsi


@pytest.mark.parametrize(
    ("message", "kind", "text"),
    [
        ("No, never use npm here. Now fix the login.", "prohibition", "never use npm here."),
        ("Always run the linter before a commit", "convention", "Always run the linter before a commit"),
        ("From now on, don't push to main", "prohibition", "From now on, don't push to main"),
        ("登录修好了。以后提交信息一律用英文。", "convention", "以后提交信息一律用英文。"),
        ("不要用 npm，用 pnpm", "prohibition", "不要用 npm，用 pnpm"),
        ("We switched to pnpm for installs", "decision", "We switched to pnpm for installs"),
    ],
)
def test_a_standing_rule_is_sure(message, kind, text):
    assert rsi.extract(message) == [rsi.Candidate(kind, text, True)]


@pytest.mark.parametrize(
    "message",
    [
        "should we never touch the auth module?",
        "leave it alone",
        "Don't run the tests yet",
        "这次先不要提交",
        "it always crashes when I run the build",
        "the page never loads",
        "<system-reminder>Always use pnpm for installs</system-reminder>",
        "<task-notification>Never push to main</task-notification>",
        "<rsi-memory>\n- Never use npm\n</rsi-memory>",
        "<command-name>/x</command-name>\n<command-args>always run tests</command-args>",
        "Look:\n```\nNever use npm\n```",
    ],
)
def test_questions_one_offs_reports_and_machine_text_are_nothing(message):
    assert rsi.extract(message) == []


def end_turn(repo, text, session="s1", host="claude", event="Stop"):
    path = repo.path.parent / f"{session}.jsonl"
    with open(path, "a", encoding="utf-8") as transcript:
        transcript.write(text)
    assert repo.hook(host, event, session, transcript_path=str(path)) is None


def test_a_candidate_cites_a_trace_of_only_its_passage(repo, project):
    end_turn(repo, claude_turn("My dog is ill. Never use npm in this repo."))
    (memory,) = pending(project)
    trace = project.call("rsi_memory", action="source", id=memory.id)["data"]["text"]
    assert "> User: Never use npm in this repo." in trace
    assert b"dog" not in b"".join(repo.files(".rsi").values())


def test_only_new_bytes_count_a_repeat_strengthens_and_a_rejection_stands(repo, project):
    end_turn(repo, claude_turn("Never use npm in this repo."))
    end_turn(repo, "")
    assert [memory.fields.get("seen") for memory in pending(project)] == [None]
    end_turn(repo, claude_turn("From now on don't use npm!"))
    (memory,) = pending(project)
    assert memory.fields["seen"] == 2
    repo.run("review", "reject", memory.id)
    end_turn(repo, claude_turn("Never use npm here."), "s2")
    assert pending(project) == []


def test_a_rule_with_another_subject_or_side_is_no_repeat(repo, project):
    for rule in (
        "Always run the tests against Postgres 15",
        "Always run the tests against Postgres 16",
        "Never run the tests against Postgres 15",
    ):
        end_turn(repo, claude_turn(rule))
    assert len(pending(project)) == 3


def test_a_half_written_row_waits_for_the_next_turn(repo, project):
    row = claude_turn("Never use npm in this repo.")
    end_turn(repo, row[:60])
    end_turn(repo, row[60:])
    assert len(pending(project)) == 1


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


RULE = "Never use npm in this repo."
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


def test_a_doubtful_message_stores_nothing_and_asks_the_model(repo, project):
    assert "rsi_knowledge_add" in context(repo.hook("claude", "UserPromptSubmit", prompt="I prefer smaller functions"))
    end_turn(repo, claude_turn("I prefer smaller functions"))
    assert project.memories() == []


@pytest.mark.parametrize("prompt", ["Remember: staging is on port 8443", "记住：预发环境的端口是 8443"])
def test_remember_is_active_at_once_and_only_once(repo, project, prompt):
    repo.hook("claude", "UserPromptSubmit", prompt=prompt)
    assert "8443" in with_status(project, "active")[0].content
    end_turn(repo, claude_turn(prompt))
    assert len(project.memories()) == 1


def test_history_needs_consent_and_reads_only_this_repositorys_conversations(repo, project, home):
    for name, folder, rule in (("a", repo.path, RULE), ("b", f"{repo.path}-other", "Never use yarn in this repo.")):
        repo.write(
            home / f".claude/projects/{name}/{name}.jsonl",
            lines_of({"cwd": str(folder), "sessionId": name}) + claude_turn(rule),
        )
    assert "--consent" in repo.run("learn", "history", code=2).stderr
    with pytest.raises(rsi.Error, match="person"):
        project.call("rsi_learn", action="history", consent=True)
    assert [repo.json("learn", "history", "--consent")["data"]["learned"] for _ in range(2)] == [1, 0]
    assert [(memory.content, memory.fields.get("seen")) for memory in pending(project)] == [(RULE, None)]
