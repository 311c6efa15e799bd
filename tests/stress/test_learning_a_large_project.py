"""Learning a large project stays within what a model can read."""

import json

import pytest


def unread_packs(repo):
    repo.run("bootstrap", "--host-judge")
    return [pack["id"] for pack in repo.project().call("rsi_learn", action="pack_list")["packs"]]


@pytest.mark.parametrize(
    "rule",
    ['Never call `old_{}` from a "handler".', "禁止在处理函数里直接调用 `old_{}`，请改用新的封装。"],
    ids=["en", "zh"],
)
def test_a_large_repository_costs_at_most_15000_tokens(repo, project, rule):
    for name in ("AGENTS.md", "web/AGENTS.md", "CONTRIBUTING.md"):
        repo.write(name, "".join(f"- {rule.format(f'{name[0]}{number}')}\n" for number in range(1500)))
    packs = [project.call("rsi_learn", action="pack_open", id=key) for key in unread_packs(repo)]
    tokens = sum(0.25 if character.isascii() else 1 for character in json.dumps(packs, ensure_ascii=False))
    assert 5000 < tokens < 15_000
