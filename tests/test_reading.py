"""The tools that read: recall, search, explore, open and graph."""

import json

from helpers import pending


def test_text_stays_text_in_mermaid(project):
    project.add('A "x"] --> <b>', "One", refs=[project.add("B", "Two").id])
    lines = project.call("rsi_memory", action="graph")["data"]["mermaid"].splitlines()
    assert len(lines) == 4
    assert lines[1].endswith('["A #34;x#34;#93; #45;#45;#62; #60;b#62;"]')


def test_explore_counts_the_domain_tree(project):
    for domain in ("backend/api", "backend/db", ""):
        project.add("T", "C", domain=domain)
    children = project.call("rsi_explore")["data"]["children"]
    counts = [(row["name"], row["total"], len(row["children"])) for row in children]
    assert counts == [("backend", 2, 2), ("general", 1, 0)]


def test_a_recall_starts_no_store_and_feedback_on_it_still_works(repo):
    token = repo.json("recall", "anything")["feedback_token"]
    assert not repo.files()
    repo.run(
        "call", "rsi_feedback", json.dumps({"feedback_token": token, "action": "rejected", "comment": "Never use npm"})
    )
    assert len(pending(repo.project())) == 1
