"""Candidates: their traces, repeats, and rejections that stand."""

import pytest
from helpers import RULE, claude_turn, end_turn, pending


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


def object_to_npm(project):
    token = project.recall("add a dependency").feedback_token
    project.call("rsi_feedback", feedback_token=token, action="rejected", comment=RULE)


def put_off(project):
    project.call("rsi_knowledge_review", action="skip", id=pending(project)[0].id)


@pytest.mark.parametrize("renew", [object_to_npm, put_off])
def test_a_candidate_that_is_repeated_or_put_off_waits_another_30_days(repo, clock, renew):
    project = repo.project(clock=clock)
    object_to_npm(project)
    clock.advance(days=20)
    renew(project)
    clock.advance(days=29)
    project.dream()
    assert [memory.content for memory in pending(project)] == [RULE]
    clock.advance(days=2)
    project.dream()
    assert pending(project) == []
