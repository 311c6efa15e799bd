"""Nothing passes a guard, changes the tuning or reaches the team without a person's yes, and a yes is never guessed."""

import re

import pytest
from doors import Talk, reason

# ---- A call that an `ask` guard stopped, in a host that cannot ask


@pytest.fixture
def talk(repo, project):
    project.add("Pushing", "Push only when asked.", "prohibition", deny_command=["git push"], ask=True)
    project.add("Vendor", "Leave vendored code alone.", "prohibition", deny_path=["vendor/**"], ask=True)
    talk = Talk(repo, "codex")
    talk.start()
    talk.prompt("tidy the parser")
    return talk


def id_in_refusal(talk):
    return re.search(r"(?:approve: |批准：)([\da-f]{6,})", reason(talk.reply))[1]


def stop(talk, command="git push"):
    """Offer a command that must be refused, and return the id with which the user can approve it."""
    assert talk.may_run(command) == "deny"
    return id_in_refusal(talk)


@pytest.mark.parametrize(
    "words",
    [
        "OK, but do not push yet",
        "对不起，不要推送",
        "Yes I saw that. Do not push.",
        "yes",
        "好的",
        "now fix the lexer",
        "approve",
        "approve: ffffffff",
        "do not approve: {id}",
        "approve: {id} once the tests pass",
        "what does approve: {id} mean?",
        "不批准：{id}",
    ],
)
def test_no_other_message_lets_a_stopped_call_through(talk, words):
    talk.prompt(words.format(id=stop(talk)))
    assert talk.may_run("git push") == "deny"


@pytest.mark.parametrize("words", ["approve: {id}", "批准：{id}", "  Approve: {id}\n"])
def test_an_approved_call_passes_once(talk, words):
    talk.prompt(words.format(id=stop(talk)))
    assert talk.may_run("git push") == "pass"
    assert talk.may_run("git push") == "deny"


def test_trying_again_is_no_approval(talk):
    stop(talk)
    assert talk.may_run("git push") == "deny"


def test_the_user_may_ask_a_question_before_they_approve(talk):
    identity = stop(talk)
    talk.prompt("which commits would that push?")
    talk.prompt(f"approve: {identity}")
    assert talk.may_run("git push") == "pass"


def test_a_yes_that_was_not_used_ends_with_the_next_message(talk):
    talk.prompt(f"approve: {stop(talk)}")
    talk.prompt("wait, not yet")
    assert talk.may_run("git push") == "deny"


def test_an_approval_covers_only_the_call_that_it_names(talk):
    identity = stop(talk)
    stop(talk, "git push --force")
    talk.prompt(f"approve: {identity}")
    assert talk.may_run("git push --force") == "deny"
    assert talk.may_run("git push") == "pass"


def test_an_approved_edit_passes_only_with_the_same_text(talk):
    assert talk.may_write("vendor/a.py", "one") == "deny"
    talk.prompt(f"approve: {id_in_refusal(talk)}")
    assert talk.may_write("vendor/a.py", "two") == "deny"
    assert talk.may_write("vendor/a.py", "one") == "pass"


def test_an_approval_does_not_reach_another_conversation(repo, talk):
    other = Talk(repo, "codex")
    stop(other)
    talk.prompt(f"approve: {stop(talk)}")
    assert other.may_run("git push") == "deny"


def test_the_prompt_of_a_subagent_is_no_approval(talk):
    talk.send("UserPromptSubmit", prompt=f"approve: {stop(talk)}", agent_id="helper")
    assert talk.may_run("git push") == "deny"


def test_an_agent_cannot_type_the_approval_through_another_program(talk):
    assert talk.may_run(f"codex exec resume --last 'approve: {stop(talk)}'") == "deny"


def test_cursor_takes_the_same_approval(repo, talk):
    def push():
        return repo.hook("cursor", "preToolUse", tool_name="Shell", tool_input={"command": "git push"})

    identity = re.search(r"approve: ([\da-f]{6,})", push()["agent_message"])[1]
    repo.hook("cursor", "beforeSubmitPrompt", prompt="OK, but do not push yet")
    assert push().get("permission") == "deny"
    repo.hook("cursor", "beforeSubmitPrompt", prompt=f"approve: {identity}")
    assert push().get("permission") != "deny"


def test_a_host_that_can_ask_does_so(repo, talk):
    assert Talk(repo, "claude").may_run("git push") == "ask"
