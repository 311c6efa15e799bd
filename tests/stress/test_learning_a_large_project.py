"""Learning a large project stays within what a model can read and a person can review."""

import json

import pytest

import rsi


def unread_packs(repo):
    repo.run("bootstrap", "--host-judge")
    return [pack["id"] for pack in repo.project().call("rsi_learn", action="pack_list")["data"]["packs"]]


@pytest.mark.parametrize(
    "rule",
    ['Never call `old_{}` from a "handler".', "禁止在处理函数里直接调用 `old_{}`，请改用新的封装。"],
    ids=["en", "zh"],
)
def test_a_large_repository_costs_at_most_25000_tokens(repo, project, rule):
    for name in ("AGENTS.md", "web/AGENTS.md", "CONTRIBUTING.md"):
        repo.write(name, "".join(f"- {rule.format(f'{name[0]}{number}')}\n" for number in range(1500)))
    packs = [project.call("rsi_learn", action="pack_open", id=key) for key in unread_packs(repo)]
    tokens = sum(0.25 if character.isascii() else 1 for character in json.dumps(packs, ensure_ascii=False))
    assert 5000 < tokens < 25_000


def test_a_job_leaves_at_most_sixty_things_to_review(repo, project):
    repo.write("CONTRIBUTING.md", "You must run `make lint` before a commit.\n")
    given = {"title": "", "content_type": "convention", "pack_id": unread_packs(repo)[0]}
    for number in range(60):
        project.call("rsi_knowledge_add", content=f"Fact {number}", **given)
    with pytest.raises(rsi.Error, match="60"):
        project.call("rsi_knowledge_add", content="One more", **given)
