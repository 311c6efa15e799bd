"""Asking why: what a conversation was sent, and why a memory comes for a task or does not."""

import pytest
from helpers import Talk, nominate


def sent(repo):
    """The reason for each text that the last conversation was sent."""
    return {row["text"]: row["reason"] for each in repo.json("why")["sent"] for row in each["memories"]}


def test_before_any_conversation_it_says_how_to_try_a_task(stocked):
    assert 'rsi why "your task"' in stocked.run("why").stdout


def test_it_tells_each_thing_that_the_last_conversation_was_sent_and_why(stocked, project):
    project.add("Dates", "Store dates in UTC", "convention", on_text=["datetime.now"])
    talk = Talk(stocked)
    talk.start()
    talk.prompt("deploy the chart to staging")
    talk.edit("app.py", "datetime.now()")
    talk.fail("make serve", "error: port is taken")
    talk.run("npm install")
    text = stocked.run("why").stdout
    titles = ["At the start", "For the task “deploy the chart", "At an edit", "After a failed", "Stopped by a guard"]
    assert sorted(titles, key=text.index) == titles
    reasons = " ".join(sent(stocked).values())
    for reason in ("deploy", "an edit added `datetime.now`", "the output holds its error"):
        assert reason in reasons


def test_an_earlier_conversation_is_left_out(stocked):
    stocked.hook("claude", "UserPromptSubmit", session="old", prompt="deploy the chart to staging")
    stocked.hook("claude", "UserPromptSubmit", session="new", prompt="rename the billing variable")
    assert "to staging" not in stocked.run("why").stdout


def test_a_task_gets_what_a_recall_would_and_nothing_is_logged(stocked, project):
    log = stocked.read(".rsi/logs/events.jsonl")
    explained = stocked.json("why", "deploy the chart")["sent"]
    assert stocked.read(".rsi/logs/events.jsonl") == log
    assert [row["id"] for row in explained] == [hit.memory.id for hit in project.recall("deploy the chart").hits]
    assert "deploy" in explained[0]["reason"]


def test_a_memory_that_shares_no_word_gets_the_command_that_adds_terms(stocked, project):
    memory = project.add("Dates", "Store dates in UTC", "convention")
    answer = stocked.json("why", memory.id[:8], "fix the birthday reminder")
    assert answer["comes"] is False
    assert f"rsi knowledge update {memory.id[:8]}" in answer["reasons"][-1]
    stocked.run("knowledge", "update", memory.id, "--terms", "birthday reminder")
    assert stocked.json("why", memory.id[:8], "fix the birthday reminder")["comes"] is True


@pytest.mark.parametrize(("decision", "reason"), [("", "waits for review"), ("reject", "it is archived")])
def test_a_memory_that_is_not_active_says_so(repo, project, decision, reason):
    identity = nominate(project, "Store dates in UTC")
    if decision:
        repo.run("review", decision, identity)
    assert reason in repo.run("why", identity, "store dates in UTC").stdout


def test_a_memory_that_was_outranked_says_so(repo, project):
    memories = [project.add(f"Helm {name}", f"Deploy the {name} chart with helm") for name in ("web", "api", "jobs")]
    env = {"RSI_TOP_N": "2"}
    answers = [repo.json("why", memory.id, "deploy the chart with helm", env=env) for memory in memories]
    (left,) = [answer for answer in answers if not answer["comes"]]
    assert "top_n lets only 2 through" in left["reasons"][0]


def test_with_no_task_it_asks_about_the_last_conversation(stocked, project):
    dates = project.add("Dates", "Store dates in UTC", "convention")
    Talk(stocked).prompt("deploy the chart to staging")
    assert "It does not come for “deploy the chart to staging”" in stocked.run("why", dates.id).stdout


def test_an_unknown_id_is_an_error(stocked):
    assert "abcdef12" in stocked.run("why", "abcdef12", code=1).stderr
