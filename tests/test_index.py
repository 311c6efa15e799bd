"""The index: a cache that stays true to the files."""

import random

import pytest
from helpers import titles

import rsi


def test_a_guard_added_in_place_binds_at_once_in_a_large_store(repo, project):
    for number in range(rsi.SMALL_STORE + 20):
        repo.write(f".rsi/memory/prohibitions/{number}.md", f"Never do thing {number}")
    call = {"tool_name": "Bash", "tool_input": {"command": "yarn"}}
    assert repo.hook("claude", "PreToolUse", **call) is repo.hook("claude", "PreToolUse", **call) is None
    repo.write(".rsi/memory/prohibitions/7.md", "---\ndeny_command: yarn\n---\nNever use yarn")
    assert repo.hook("claude", "PreToolUse", **call)


def test_a_saved_an_updated_and_a_rebuilt_index_rank_alike(repo, project):
    dice = random.Random(4)
    words = ["helm", "chart", "deploy", "cache", "token", "branch", "merge", "table", "缓存", "部署"]
    added = [project.add("", " ".join(dice.choices(words, k=6)), source="s", position=n) for n in range(60)]
    repo.project().search("save the index")
    for memory in added[::5]:
        project.call("rsi_knowledge_delete", id=memory.id)

    def ranks(project):
        return [[(hit.memory.id, hit.score) for hit in project.search(f"{word} chart")] for word in words]

    updated = ranks(project)
    saved = ranks(repo.project())
    for path in (repo / ".rsi/cache").iterdir():
        path.unlink()
    assert updated == saved == ranks(repo.project())


@pytest.mark.parametrize("size", [3, rsi.SMALL_STORE + 20])
def test_a_running_process_sees_edits_deletions_checkouts_and_other_writers(repo, project, size):
    for number in range(size):
        repo.write(f".rsi/memory/documentation/{number}.md", f"Filler note {number}")
    best = project.add("Best", "helm helm")
    second = project.add("Second", "Deploy with helm and care")
    repo.commit()
    for _ in range(3):
        assert titles(project.search("helm", 1)) == ["Best"]
    (repo / ".rsi" / best.path).unlink()
    assert titles(project.search("helm", 1)) == ["Second"]
    repo.write(".rsi/memory/documentation/1.md", "Now about zebras")
    assert titles(project.search("zebra")) == ["Now about zebras"]
    repo.run("knowledge", "add", "--content", "Walrus operators are fine")
    repo.run("knowledge", "delete", second.id)
    assert titles(project.search("walrus helm")) == ["Walrus operators are fine"]
    repo.git("checkout", "-q", "--", ".")
    assert titles(project.search("helm zebra", 1)) == ["Best"]
