"""Hooks, servers and people work side by side, so a file that was just listed may be gone when it is used."""

import builtins
import contextlib
import itertools
import json
import os
import shutil
from fnmatch import fnmatch
from unittest import mock

import pytest
from doors import Repo, Talk, lines_of

USES = [(builtins, "open"), *((os, name) for name in ("stat", "listdir", "scandir", "remove", "rename", "replace"))]


def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)


@contextlib.contextmanager
def vanishing(pattern, step):
    """Remove a file that matches just before its nth use, as another process may. Give a list of what went."""
    gone = []
    steps = itertools.count()

    def watched(use):
        def call(path=".", *values, **named):
            matches = isinstance(path, str) and fnmatch(path.rstrip("/"), pattern)
            if matches and os.path.lexists(path) and next(steps) == step:
                gone.append(path)
                remove(path)
            return use(path, *values, **named)

        return call

    with contextlib.ExitStack() as stack:
        for module, name in USES:
            stack.enter_context(mock.patch.object(module, name, watched(getattr(module, name))))
        yield gone


@pytest.fixture
def busy(stocked):
    """A repository in the midst of a conversation, with a file of every kind that something else removes."""
    stocked.commit()
    stocked.write(".rsi/cache/other.db-journal", "x")
    stocked.write(".rsi/state/passes/other/once", "once\n")
    stocked.write(".rsi/memory/pending/conventions/candidate.md", "Deploy on Mondays")
    stocked.write("transcript.jsonl", lines_of({"cwd": str(stocked.path)}))
    talk = Talk(stocked)
    talk.session = "chat"
    talk.prompt("Deploy it")
    talk.run("make")
    stocked.write("built.txt", "x")
    stocked.write(".rsi/memory/local/prohibitions/own.md", "Never deploy on Fridays")
    return stocked


def talk_in(repo, host="claude"):
    talk = Talk(repo, host, transcript_path=str(repo / "transcript.jsonl"))
    talk.session = "chat"
    return talk


def dream(repo):
    repo.run("dream")


def end_turn(repo):
    talk_in(repo).stop()


def start_codex(repo):
    talk = talk_in(repo, "codex")
    talk.session = "new"
    assert "Stop the old server" in talk.start()


def recall(repo):
    reply = repo.project().call("rsi_recall", task="deploy with helm")
    assert "Use pnpm add" in reply["text"]
    assert "problems" not in reply


def refuse(repo):
    assert talk_in(repo).may_run("npm install") == "deny"


def ask(repo):
    assert talk_in(repo).may_run("rsi wipe --yes") == "ask"


def faults_in(repo):
    """What hooks and upkeep have logged, and what they have left for `rsi restore`."""
    events = map(json.loads, repo.read(".rsi/logs/events.jsonl").splitlines())
    empty = [path.name for path in (repo / ".git").rglob("kept/**/*.md") if not path.read_bytes()]
    return [event["comment"] for event in events if event["kind"] == "error"] + empty


def at_every_step(make_repo, pattern, job):
    for step in itertools.count():
        repo = make_repo(step)
        with vanishing(pattern, step) as gone:
            job(repo)
        assert faults_in(repo) == [], gone
        if not gone:
            break
    assert step > 0


@pytest.mark.parametrize(
    ("pattern", "job"),
    [
        ("*-journal", dream),
        ("*/passes/other/once", dream),
        ("*/conversations/*.json", dream),
        ("*/conversations/*.json", recall),
        ("*/candidate.md", dream),
        ("*/built.txt", end_turn),
        ("*/transcript.jsonl", start_codex),
        ("*/.rsi/*/own.md", recall),
        ("*/.rsi/*/own.md", refuse),
        ("*/.rsi/memory/local/prohibitions", recall),
    ],
)
def test_a_file_that_goes_at_any_moment_breaks_nothing(busy, tmp_path, pattern, job):
    at_every_step(lambda step: Repo(shutil.copytree(busy.path, tmp_path / str(step)), init=False), pattern, job)


def test_two_conversations_may_both_drop_the_spare_copy_of_a_committed_memory(stocked, tmp_path):
    stocked.commit()
    stocked.git("rm", "-rq", ".rsi/memory/conventions")

    def copy(step):
        return Repo(shutil.copytree(stocked.path, tmp_path / str(step)), init=False)

    at_every_step(copy, "*/kept/memory/conventions/*.md", start_codex)


def test_two_hooks_may_both_bring_in_a_conversation_from_before_the_first_save(tmp_path, home):
    def first_save(step):
        repo = Repo(tmp_path / str(step))
        talk_in(repo).prompt("Never use npm")
        repo.project().add("No npm", "Use pnpm add", "prohibition", deny_command=["npm install"])
        return repo

    at_every_step(first_save, f"{home}/.rsi/state/conversations/*", ask)


def test_two_hooks_may_both_bring_in_a_worktrees_personal_memories(stocked, tmp_path):
    stocked.commit()

    def worktree(step):
        stocked.git("worktree", "add", "-q", str(tmp_path / f"tree{step}"))
        tree = Repo(tmp_path / f"tree{step}", init=False)
        tree.write(".rsi/memory/local/conventions/own.md", "Deploy on Mondays")
        return stocked, tree

    for step in itertools.count():
        main, tree = worktree(step)
        with vanishing(f"{tree.path}/*/own.md", step) as gone:
            refuse(tree)
        if not gone:
            break
    assert step > 0
    assert faults_in(main) == []


@pytest.mark.parametrize("step", range(12))
def test_a_guard_binds_at_every_moment_of_being_shared(repo, step):
    rule = "---\nid: abcdef\ndeny_command: [npm install]\n---\nNever use npm"
    repo.project().add("Other", "Never use yarn", "prohibition")
    personal = repo.write(".rsi/memory/local/prohibitions/npm.md", rule)
    refuse(repo)
    repo.write(".rsi/memory/conventions/new.md", "So that the index is out of date")

    def share(_):
        repo.write(".rsi/memory/prohibitions/npm.md", rule)
        personal.unlink()

    with mock.patch(f"{__name__}.remove", share), vanishing("*/.rsi/memory*", step):
        refuse(repo)
