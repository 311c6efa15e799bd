"""Hooks, servers and people work at once. Each test makes another process act at every awkward moment in turn."""

import builtins
import contextlib
import fcntl
import itertools
import json
import os
import shutil
import sqlite3
import time
from fnmatch import fnmatch
from unittest import mock

import pytest
from doors import Repo, Talk, lines_of, titles

SETTLING = 0.03  # seconds; a file that is indexed any sooner after a write is read again next time

# === Files that go

USES = [(builtins, "open"), *((os, name) for name in ("stat", "listdir", "scandir", "remove", "rename", "replace"))]


def remove(path):
    if os.path.isdir(path):
        shutil.rmtree(path)
    else:
        os.remove(path)


@contextlib.contextmanager
def vanishing(pattern, step, remove=remove):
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


def test_a_link_to_a_file_that_has_gone_for_good_is_named(stocked):
    (stocked / ".rsi/memory/prohibitions/link.md").symlink_to("gone.md")
    refuse(stocked)
    assert "link.md" in stocked.run("doctor", code=1).stdout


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
    for step in itertools.count():
        stocked.git("worktree", "add", "-q", str(tmp_path / f"tree{step}"))
        tree = Repo(tmp_path / f"tree{step}", init=False)
        tree.write(".rsi/memory/local/conventions/own.md", "Deploy on Mondays")
        with vanishing(f"{tree.path}/*/own.md", step) as gone:
            refuse(tree)
        if not gone:
            break
    assert step > 0
    assert faults_in(stocked) == []


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_guard_binds_at_every_moment_of_being_shared(tmp_path, home, is_edited):
    rule = "---\nid: abcdef\ndeny_command: [npm install]\n---\nNever use npm"

    def personal_guard(step):
        repo = Repo(tmp_path / str(step))
        repo.project().add("Other", "Never use yarn", "prohibition")
        repo.write(".rsi/memory/local/prohibitions/npm.md", rule)
        time.sleep(SETTLING)
        refuse(repo)
        repo.write(".rsi/memory/conventions/new.md", "So that the index is out of date")
        if is_edited:
            repo.write(".rsi/memory/local/prohibitions/npm.md", f"{rule} here")
        return repo

    def share(_):
        (repo / ".rsi/memory/local/prohibitions/npm.md").rename(repo / ".rsi/memory/prohibitions/npm.md")

    for step in itertools.count():
        repo = personal_guard(step)
        with vanishing("*/.rsi/memory*", step, share) as moved:
            refuse(repo)
        if not moved:
            break
    assert step > 0


def test_a_memory_that_was_approved_during_the_search_for_lost_ones_is_not_among_them(tmp_path, home):
    def approve(_):
        repo.spawn("review", "approve", candidate)

    for step in itertools.count():
        repo = Repo(tmp_path / str(step))
        candidate = repo.project().call("rsi_knowledge_add", content="Always deploy on Mondays")["id"]
        with vanishing("*/.rsi/memory/pending/*.md", step, approve) as moved:
            assert repo.json("status")["faults"] == []
        if not moved:
            break
    assert step > 0


# === One index


@contextlib.contextmanager
def before_query(step, *jobs):
    """From the nth statement outside a transaction on, do one job before each. Give a list of those statements."""
    reached = []
    steps = itertools.count(-step)
    connect = sqlite3.connect

    class Connection(sqlite3.Connection):
        def execute(self, query, *values):
            self.wait_for_other(query)
            return super().execute(query, *values)

        def executemany(self, query, *values):
            self.wait_for_other(query)
            return super().executemany(query, *values)

        def wait_for_other(self, query):
            if not self.in_transaction and 0 <= (at := next(steps)) < len(jobs):
                reached.append(query)
                with mock.patch("sqlite3.connect", connect):
                    jobs[at]()

    with mock.patch("sqlite3.connect", lambda *given, **named: connect(*given, **named, factory=Connection)):
        yield reached


@pytest.mark.parametrize("is_searched", [False, True])
def test_a_memory_that_is_swapped_during_a_search_lends_its_words_to_no_other(tmp_path, home, is_searched):
    def swap():
        (repo / ".rsi/memory/conventions/a.md").unlink()
        repo.write(".rsi/memory/conventions/b.md", "Indent with tabs")
        time.sleep(SETTLING)
        repo.project().memories()
        if is_searched:
            repo.project().search("tabs")

    for step in itertools.count():
        repo = Repo(tmp_path / str(step))
        repo.write(".rsi/memory/conventions/a.md", "Deploy with helm")
        with before_query(step, swap) as reached:
            assert "Indent with tabs" not in titles(repo.project().search("helm")), reached
        if not reached:
            break
        assert list((repo / ".rsi/cache").glob("index-*.db")), reached
        assert titles(repo.project().search("helm")) == [], reached
        assert titles(repo.project().search("tabs")) == ["Indent with tabs"], reached
    assert step > 0


def test_a_search_does_not_fail_while_others_read_its_only_memory_again(repo, project):
    def reread():
        repo.write(".rsi/memory/conventions/a.md", "Deploy with helm")
        repo.project().memories()

    for step in itertools.count():
        reread()
        with before_query(step, reread, lambda: repo.project().search("helm")) as reached:
            assert set(titles(project.search("helm"))) <= {"Deploy with helm"}
        if not reached:
            break
    assert step > 0


def test_a_search_finds_its_memory_although_the_index_turns_out_to_be_damaged(repo, project):
    project.add("Helm", "Deploy with helm")
    time.sleep(SETTLING)
    project.search("helm")
    (path,) = (repo / ".rsi/cache").glob("index-*.db")
    with contextlib.closing(sqlite3.connect(path)) as database:
        ((page,),) = database.execute("select rootpage from sqlite_master where name = 'postings'")
        ((size,),) = database.execute("pragma page_size")
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))
    assert titles(project.search("helm")) == ["Helm"]


# === Two locks


def test_a_save_that_waits_for_a_conversation_lets_its_hook_write_to_the_store(stocked, project):
    Talk(stocked).prompt("Always deploy on Mondays")
    (lock,) = (stocked / ".rsi/state/conversations").glob("*.lock")

    def finish_hook(_):
        with (stocked / ".rsi/state/lock").open() as store_lock:
            fcntl.flock(store_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held.close()

    with lock.open() as held, mock.patch("time.sleep", finish_hook):
        fcntl.flock(held, fcntl.LOCK_EX)
        reply = project.call("rsi_knowledge_add", content="Deploy on Mondays", said="Always deploy on Mondays")
        assert held.closed
    assert reply["new_status"] == "active"


def test_the_model_tells_of_a_save_if_the_conversation_stays_locked(stocked, project):
    Talk(stocked).prompt("Always deploy on Mondays")
    (lock,) = (stocked / ".rsi/state/conversations").glob("*.lock")
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        reply = project.call("rsi_knowledge_add", content="Deploy on Mondays", said="Always deploy on Mondays")
    assert "Deploy on Mondays" in reply["tell_user"]
