"""Operations: checked arguments, doors that agree, and what needs a person."""

import json

import pytest
from helpers import Client, refused

import rsi


@pytest.mark.parametrize("tags", ['["api", "auth"]', "api, auth", ["api", "auth"]])
def test_what_is_unambiguous_is_converted(project, tags):
    project.call("rsi_knowledge_add", title=7, content="C", tags=tags, personal="false", unknown=1, domain=None)
    assert project.memories()[0].fields["tags"] == ["api", "auth"]
    assert len(project.call("rsi_knowledge_search", query="api", top_k="3")["items"]) == 1


@pytest.mark.parametrize(
    ("tool", "arguments", "named"),
    [
        ("rsi_recall", {}, "task"),
        ("rsi_recall", {"task": ["x"]}, "task"),
        ("rsi_recall", {"task": "x" * 8193}, "8192"),
        ("rsi_recall", {"task": "x", "top_k": 2.5}, "top_k"),
        ("rsi_stats", {"period": "year"}, "period"),
        ("rsi_knowledge_add", {"title": "T", "content": "C", "tags": [{}]}, "tags"),
        ("rsi_knowledge_add", {"title": "T", "content": "x" * 1501}, "1500"),
        ("rsi_knowledge_add", {"title": "T", "content": "C", "deny_path": "a"}, "only a prohibition"),
        ("rsi_knowledge_delete", {"id": "../../x"}, "no memory"),
        ("rsi_knowledge_review", {"action": "approve"}, "id"),
        ("rsi_feedback", {"feedback_token": "nope", "action": "accepted"}, "feedback_token"),
        ("wipe", {"yes": True}, "unknown tool"),
    ],
)
def test_a_bad_call_names_its_cause(project, tool, arguments, named):
    with pytest.raises(rsi.Error, match=named):
        project.call(tool, **arguments)


def test_the_three_doors_give_the_same_result(repo, project):
    project.add("Helm", "Deploy with helm")
    with Client(repo.path) as client:
        served = client.call("rsi_knowledge_search", query="helm")
    assert served == project.call("rsi_knowledge_search", query="helm") == repo.json("knowledge", "search", "helm")
    assert served == json.loads(repo.run("call", "rsi_knowledge_search", '{"query": "helm"}').stdout)


def test_only_a_person_adds_weakens_or_retires_a_guard(repo, project):
    waiting = project.call(
        "rsi_knowledge_add", title="No npm", content="Use pnpm", content_type="prohibition", deny_command="npm"
    )["id"]
    with pytest.raises(rsi.Error, match="person"):
        project.call("rsi_knowledge_review", action="approve", id=waiting)
    assert not refused(repo, "npm i")
    repo.run("review", "approve", waiting)
    rival = project.call("rsi_knowledge_add", title="Fine", content="npm is fine", supersedes=[waiting])["id"]
    for tool, arguments in (
        ("rsi_knowledge_update", {"id": waiting, "deny_command": []}),
        ("rsi_knowledge_delete", {"id": waiting}),
        ("rsi_knowledge_review", {"action": "approve", "id": rival}),
    ):
        with pytest.raises(rsi.Error, match="person"):
            project.call(tool, **arguments)
    assert refused(repo, "npm i")
    repo.run("knowledge", "delete", waiting)
    assert not refused(repo, "npm i")
