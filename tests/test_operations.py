"""The tools, through the library and the command line."""

import json

import pytest
from helpers import Client, pending

import rsi


@pytest.mark.parametrize(
    ("kind", "review", "status"),
    [("documentation", "rules", "active"), ("lesson", "rules", "active"), ("documentation", "all", "pending_review")]
    + [(kind, "rules", "pending_review") for kind in ("prohibition", "convention", "experience", "skill")],
)
def test_where_an_agents_memory_lands(repo, kind, review, status):
    repo.write(".rsi/config.yaml", f"review: {review}")
    assert (
        repo.project().call("rsi_knowledge_add", title="T", content="C", content_type=kind, source_url="a.md")[
            "new_status"
        ]
        == status
    )


def test_what_an_agent_decides_alone_shows_in_the_next_review(repo, project):
    identity = project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")["id"]
    assert project.call("rsi_knowledge_review", action="approve", id=identity)["by"] == "agent"
    assert "The agent decided alone" in repo.run("review").stdout
    assert "Nothing awaits" in repo.run("review").stdout


def test_merge_keeps_the_longest_shared_one_and_records_edges(project):
    short, long = (
        project.add("A", "Short", domain="ops/ci", tags=["a"]),
        project.add("B", "The longer one", domain="ops"),
    )
    mine = project.add("C", "The longest one, but personal", personal=True)
    reply = project.call("rsi_knowledge_update", action="merge", ids=[short.id, long.id, mine.id])
    assert (reply["kept"], reply["archived"]) == (long.id, [short.id, mine.id])
    data = project.call("rsi_explore", path="ops")["data"]
    assert (data["related"][0]["rel"], data["related"][0]["id"], data["total"]) == ("supersedes", short.id, 1)
    assert project.call("rsi_explore", path="nowhere")["data"]["exists"] is False


def test_explore_counts_the_domain_tree(project):
    for domain in ("backend/api", "backend/db", ""):
        project.add("T", "C", domain=domain)
    children = project.call("rsi_explore")["data"]["children"]
    assert [(row["name"], row["total"], len(row["children"])) for row in children] == [
        ("backend", 2, 2),
        ("general", 1, 0),
    ]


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


def test_a_recall_starts_no_store_and_feedback_on_it_still_works(repo):
    token = repo.json("recall", "anything")["feedback_token"]
    assert not repo.files()
    repo.run(
        "call", "rsi_feedback", json.dumps({"feedback_token": token, "action": "rejected", "comment": "Never use npm"})
    )
    assert len(pending(repo.project())) == 1


@pytest.mark.parametrize("name", rsi.commands())
def test_every_command_has_help(name, capsys, home):
    assert rsi.main([*name.split(), "--help"]) == 0
    assert name.split()[0] in capsys.readouterr().out


@pytest.mark.parametrize(
    "words", [[], ["nope"], ["memory"], ["recall"], ["recall", "x", "--nope"], ["knowledge", "add", "--title", "T"]]
)
def test_wrong_usage_exits_2(repo, words):
    assert repo.run(*words, code=2).stderr


def test_messages_come_in_chinese_by_flag_variable_or_locale(repo):
    for words, env in ((["--lang", "zh"], {}), ([], {"RSI_LANG": "zh"}), ([], {"LC_ALL": "zh_CN.UTF-8"})):
        assert "没有 id 为" in repo.run(*words, "knowledge", "delete", "nothing", env=env, code=1).stderr
