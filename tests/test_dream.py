"""Dream: upkeep, on request and unattended."""

import pytest
from helpers import pending, with_status

import rsi


@pytest.fixture
def untidy(repo, project):
    for identity in ("bbbbbb", "aaaaaa"):
        project.add("Helm", "Deploy every service with helm", id=identity, tags=[identity])
    repo.write(".rsi/memory/conventions/misfiled.md", "---\ntype: prohibition\n---\nNever skip review\n")
    repo.write(".rsi/memory/conventions/broken.md", '---\ntitle: "Unclosed\n---\nKeep commits small\n')
    repo.commit()
    return repo


def test_dream_repairs_and_folds_and_a_second_run_changes_nothing(untidy, project):
    project.dream()
    active = {memory.title: memory for memory in with_status(project, "active")}
    assert sorted(active) == ["Helm", "Never skip review", "Unclosed"]
    assert (active["Helm"].id, sorted(active["Helm"].fields["tags"])) == ("aaaaaa", ["aaaaaa", "bbbbbb"])
    assert active["Never skip review"].path.startswith("memory/prohibitions/")
    assert [memory.id for memory in with_status(project, "archived")] == ["bbbbbb"]
    after = untidy.files(".rsi/memory")
    assert project.dream()["done"] == []
    assert untidy.files(".rsi/memory") == after


def test_a_dry_run_changes_nothing_and_undo_takes_a_run_back(untidy):
    assert len(untidy.json("dream", "--dry-run")["proposed"]) >= 3
    assert untidy.git("status", "--porcelain") == ""
    untidy.run("dream")
    untidy.run("dream")
    untidy.run("dream", "--undo")
    assert untidy.git("status", "--porcelain") == ""


def test_undo_keeps_a_later_edit(untidy, project):
    project.dream()
    project.call("rsi_knowledge_update", id="aaaaaa", content="Edited since")
    assert untidy.json("dream", "--undo")["kept"] == ["memory/conventions/helm--aaaaaa.md"]


def test_after_five_conversations_it_runs_unattended_and_only_proposes(untidy):
    for number in range(5):
        assert "fold" not in untidy.run("review").stdout
        untidy.hook("claude", "SessionEnd", f"s{number}")
    assert "fold duplicates" in untidy.run("review").stdout
    assert untidy.git("status", "--porcelain") == ""


@pytest.mark.parametrize(("days", "due"), [(0.9, False), (1.1, True), (-30, True)])
def test_it_is_due_after_a_day_or_when_the_clock_jumps_back(untidy, clock, days, due):
    store = rsi.open_store(rsi.Workspace(str(untidy.path)), clock)
    rsi.upkeep_if_due(store, 60)
    clock.advance(days=days)
    rsi.upkeep_if_due(store, 60)
    assert bool(store.workspace.load("state/dream.json").get("proposed")) == due


@pytest.mark.parametrize(
    ("field", "one", "other"),
    [
        ("paths", ["api/**"], ["web/**"]),
        ("roles", ["backend"], ["frontend"]),
        ("trigger_condition", "in new code", "in a hotfix"),
        ("expiry_condition", "the rewrite", "the next release"),
        ("type", "convention", "documentation"),
        ("personal", True, False),
    ],
)
def test_rules_of_different_scope_are_not_duplicates(project, field, one, other):
    project.add("", "Keep every handler under fifty lines", **{field: one})
    project.add("", "Keep every handler under fifty lines", **{field: other})
    assert project.dream()["done"] == []


def test_near_duplicates_become_a_pack_and_opposites_do_not(project):
    ids = {
        project.add("", f"Retry a failed webhook delivery five times with {word}").id for word in ("backoff", "jitter")
    }
    project.add("", "Indent shell scripts with tabs")
    project.add("", "Never indent shell scripts with tabs")
    project.dream()
    sources = project.call("rsi_learn", action="pack_open", id="dream-0000")["data"]["sources"]
    assert [set(source["ids"]) for source in sources] == [ids]
    assert len(with_status(project, "active")) == 4


def test_an_old_candidate_expires_and_an_old_memory_does_not(repo, clock):
    project = repo.project(clock=clock)
    project.add("Old", "Approved long ago")
    project.call("rsi_knowledge_add", title="Waits", content="Use tabs", content_type="convention")
    for days, waiting in ((29, 1), (2, 0)):
        clock.advance(days=days)
        project.dream()
        assert len(pending(project)) == waiting
        assert len(with_status(project, "active")) == 1
