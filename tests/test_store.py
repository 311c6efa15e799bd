"""The store: memory files, the write path and the event log."""

import json
import subprocess
import threading

import pytest
from helpers import SECRET, titles

import rsi


@pytest.mark.parametrize("kind", rsi.TYPES)
@pytest.mark.parametrize("title", ["enable/disable", "../../x", "CON", 'a: "b" # c', "---", "yes", "😀"])
def test_a_title_is_kept_as_typed_and_its_file_stays_in_the_store(repo, project, kind, title):
    memory = project.add(title, "---\nbody: text\n---", kind)
    assert [(m.title, m.content, m.type) for m in repo.project().memories()] == [(title, "---\nbody: text\n---", kind)]
    assert memory.path.startswith(f"memory/{rsi.FOLDERS[kind]}/")
    assert all(name.startswith(".rsi/") for name in repo.files())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< HEAD\nhelm one\n=======\nhelm two\n>>>>>>> other\n", "conflict markers"),
        ("---\ntitle: 'helm\n---\nhelm", ":2: unclosed quote"),
        ("---\ndeny_commands: helm\n---\nhelm", "deny_commands is empty or unknown"),
        ("---\ndeny_text: # noqa\n---\nhelm", "deny_text is empty or unknown"),
        ("helm " * 500_000, "larger than"),
    ],
    ids=range(5),
)
def test_one_bad_file_is_reported_and_the_rest_still_serve(repo, project, text, cause):
    project.add("Helm", "Deploy with helm")
    repo.write(".rsi/memory/prohibitions/bad.md", text)
    assert titles(project.recall("helm")) == ["Helm"]
    (problem,) = project.call("rsi_memory_health", action="scan")["unreadable"]
    assert "bad.md" in problem
    assert cause in problem


def test_a_clone_recalls_the_same_and_recall_leaves_git_clean(repo, project, tmp_path):
    for number, word in enumerate(["helm charts", "helm values", "kubectl", "helm hooks"]):
        project.add(f"Rule {number}", f"Deploy with {word}", source="ops", position=number)
    project.add("Mine", "My own notes on tea", personal=True)
    project.call("rsi_knowledge_delete", id=project.add("Old", "Private and retired", personal=True).id)
    rejected = project.call("rsi_knowledge_add", title="Bad", content="Junk about coffee", content_type="convention")
    project.call("rsi_knowledge_review", action="reject", id=rejected["id"])
    project.call("rsi_knowledge_review", action="reject", all_pending=True, include_archived=True)
    repo.commit()
    clone = repo.clone(tmp_path / "clone")
    recalled = titles(project.recall("deploy the helm chart"))
    assert recalled != []
    assert titles(clone.project().recall("deploy the helm chart")) == recalled
    assert len(clone.project().memories()) == 4
    assert repo.git("status", "--porcelain") == clone.git("status", "--porcelain") == ""
    assert subprocess.run(["git", "grep", "-qF", str(repo.path)], cwd=repo.path).returncode == 1


def test_two_branches_that_add_memories_merge_cleanly(repo):
    repo.commit()
    for branch in ("one", "two"):
        repo.git("checkout", "-q", "-b", branch, "main")
        repo.run("knowledge", "add", "--title", "Same title", "--content", f"From branch {branch}")
        repo.run("recall", "branch")
        repo.git("add", ".rsi")
        repo.git("commit", "-qm", branch)
    repo.git("merge", "-q", "--no-edit", "one")
    assert len(repo.project().search("branch")) == 2


def test_the_cue_list_follows_the_store(repo, project):
    first = project.add("First [rule]", "One")
    project.add("Second", "Two", "prohibition")
    assert f"- [First \\[rule\\]](<{first.path}>) (convention)" in repo.read(".rsi/MEMORY.md")
    (repo / ".rsi" / first.path).unlink()
    project.add("Third", "Three")
    assert [line.split("]")[0] for line in repo.read(".rsi/MEMORY.md").splitlines()[2:]] == ["- [Second", "- [Third"]


def test_wipe_moves_everything_to_a_backup_that_its_command_restores(repo, project):
    project.add("Helm", "Deploy with helm")
    repo.run("wipe", code=2)
    restore = repo.run("wipe", "--yes").stdout.partition(": ")[2]
    assert project.memories() == []
    assert (repo / ".rsi/identity.json").exists()
    assert "backup" not in repo.git("status", "--porcelain", "-uall")
    subprocess.run(restore, shell=True, check=True)
    assert titles(project.search("helm")) == ["Helm"]


def logged_tasks(repo):
    paths = [*(repo / ".rsi/archive").glob("*.jsonl"), repo / ".rsi/logs/events.jsonl"]
    return sorted(
        json.loads(line).get("task", "")
        for path in paths
        for line in path.read_text().splitlines()
        if '"recall"' in line
    )


def test_events_over_90_days_old_move_to_their_month_and_still_count(repo, clock):
    project = repo.project(clock=clock)
    token = project.recall("january").feedback_token
    clock.advance(days=31)
    project.recall("february")
    clock.advance(days=89)
    project.dream()
    assert [path.name for path in (repo / ".rsi/archive").iterdir()] == ["202701.jsonl"]
    assert [event["task"] for event in repo.events("recall")] == ["february"]
    assert project.call("rsi_feedback", feedback_token=token, action="accepted")["action"] == "accepted"
    clock.advance(days=-119)
    assert project.call("rsi_stats", period="week")["summary"]["recalls"] == 1


def test_archiving_loses_nothing_that_is_appended_meanwhile(repo, clock):
    old = rsi.open_store(rsi.Workspace(str(repo.path)), clock)
    new = rsi.open_store(rsi.Workspace(str(repo.path)), lambda: clock() + 100 * 86_400)
    writer = threading.Thread(target=lambda: [new.log.append("recall", task=f"new {n:03}") for n in range(300)])
    writer.start()
    for number in range(40):
        old.log.append("recall", task=f"old {number:03}")
        new.log.archive()
    writer.join()
    assert logged_tasks(repo) == [f"new {n:03}" for n in range(300)] + [f"old {n:03}" for n in range(40)]


def test_a_torn_line_spoils_no_other(repo, project):
    project.recall("before")
    with open(repo / ".rsi/logs/events.jsonl", "ab") as log:
        log.write(b'\xff\x00[]\n{"id":"x","ts":"2026-')
    project.recall("after")
    assert project.call("rsi_stats", period="week")["summary"]["recalls"] == 2


def test_the_task_is_redacted_and_a_search_logs_nothing(repo, project):
    project.search("quiet")
    project.recall(f"push with {SECRET}")
    assert [event["task"] for event in repo.events("recall")] == ["push with [REDACTED]"]
