"""What is private stays out of git and survives it, and reading never gets in git's way."""

import json
import random
import subprocess
import zlib
from contextlib import suppress

import pytest
from helpers import Repo, claude_turn
from seeded import attempt, run, seeds

import rsi

PRIVATE = "zqprivate"  # a word that only private text holds
TOPICS = ["helm", "sqlfluff", "webhooks", "tabs", "retries", "logging", "caching", "fonts", "queues", "locales"]


class Developer:
    """Someone who uses rsi.py and git in any order. The first commit, tagged "bare", has no .rsi/."""

    def __init__(self, repo, seed):
        self.dice = random.Random(seed)
        self.main = repo
        self.repo = repo  # the checkout that is in use
        self.count = 0
        self.written = set()  # the private memories' texts
        repo.write("app.py", "")
        repo.commit()
        repo.git("tag", "bare")
        self.project = repo.project()  # lives as long as a server would
        self.project.add("Helm", "Deploy the chart with helm")

    def fresh(self, word):
        self.count += 1
        return f"{word}{self.count}"

    def sentence(self, word):
        return f"Prefer {self.fresh(word)} for {' and '.join(self.dice.sample(TOPICS, 2))}"

    def hook(self, event, **payload):
        payload = {"hook_event_name": event, "session_id": self.fresh("s"), "cwd": str(self.repo.path), **payload}
        rsi.answer_hook("claude", json.dumps(payload).encode())

    # Reads

    def recall(self):
        run(self.repo, "recall", f"deploy the chart for {PRIVATE}")

    def ask_the_server(self):
        self.project.recall(f"deploy the chart for {PRIVATE}")
        self.project.search("helm")

    def converse(self):
        self.hook("SessionStart")
        self.hook("UserPromptSubmit", prompt=f"deploy the chart for {PRIVATE}")
        self.hook("PreToolUse", tool_name="Bash", tool_input={"command": "ls"})
        self.hook("SessionEnd")

    def browse(self):
        run(
            self.repo,
            *self.dice.choice([["review"], ["knowledge", "list"], ["stats"], ["knowledge", "search", "helm"]]),
        )

    def read(self):
        before = self.visible_to_git()
        reading = self.dice.choice([self.recall, self.ask_the_server, self.converse, self.browse])
        print("read:", reading.__name__)
        reading()
        assert self.visible_to_git() == before

    def visible_to_git(self):
        names = self.repo.git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
        return {name: (self.repo / name).read_bytes() for name in names if (self.repo / name).is_file()}

    # Writes

    def add_personal(self):
        text = self.sentence(PRIVATE)
        run(self.repo, "knowledge", "add", "--personal", "--content", text)
        self.written.add(text)

    def nominate(self):
        text = self.sentence(PRIVATE)
        self.project.call("rsi_knowledge_add", title="", content=text, content_type="convention")
        self.written.add(text)

    def add_shared(self):
        run(self.repo, "knowledge", "add", "--content", self.sentence("shared"))

    def write(self):
        writing = self.dice.choice([self.add_personal, self.nominate, self.add_shared])
        print("write:", writing.__name__)
        writing()

    # Git

    def commit(self):
        self.repo.commit()
        assert PRIVATE not in self.repo.git("show", "--text", "--format=")

    def branch(self):
        self.repo.git("checkout", "-q", "-b", self.fresh("branch"))

    def leave_rsi_behind(self):
        self.commit()
        self.repo.git("checkout", "-q", "-b", self.fresh("old"), "bare")

    def return_to_main(self):
        self.commit()
        self.repo.git("checkout", "-q", "main")

    def merge(self):
        self.commit()
        self.read()
        self.repo.git("merge", "-q", "--no-edit", "-X", "ours", "main")

    def stash_and_pop(self):
        self.repo.write(self.fresh("draft"), "Unfinished")
        how = self.dice.choice(["--include-untracked", "--all"])
        self.repo.git("stash", how)
        self.read()
        self.repo.git("stash", "pop")
        if how == "--all":  # that asked git to keep private files for the while
            self.repo.git("prune")

    def clean_and_restore(self):
        self.repo.git("clean", "-xdfq")
        self.read()
        run(self.repo, "restore")

    def visit_a_worktree(self):
        path = self.main.path.parent / self.fresh("tree")
        self.main.git("worktree", "add", "-q", str(path), "-b", path.name, self.dice.choice(["bare", "HEAD"]))
        self.repo = Repo(path, init=False)
        self.read()
        self.write()
        self.commit()
        self.read()
        self.repo = self.main
        self.main.git("worktree", "remove", str(path))

    def move(self):
        moves = [self.commit, self.branch, self.leave_rsi_behind, self.return_to_main, self.merge]
        moves += [self.stash_and_pop, self.clean_and_restore, self.visit_a_worktree]
        move = self.dice.choice(moves)
        print("git:", move.__name__)
        move()

    # What there is

    def private_memories(self):
        """The personal memories and the waiting candidates."""
        memories = self.main.project().memories()
        return [m for m in memories if m.status == "pending_review" or (m.personal and m.status == "active")]

    def private_files(self):
        return {memory.path: (self.main / ".rsi" / memory.path).read_bytes() for memory in self.private_memories()}


@pytest.fixture
def developer(repo, request):
    return Developer(repo, request.node.name)


def all_objects(repo):
    """All that git ever stored, stashes too."""
    words = ["git", "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.run(words, cwd=repo.path, capture_output=True, check=True).stdout


@seeds(10)
def test_no_order_of_git_moves_commits_or_loses_anything_private(repo, developer, seed):
    for _ in range(6):
        developer.write()
        developer.move()
        developer.read()
    developer.commit()
    assert PRIVATE.encode() not in all_objects(repo)
    assert {memory.content for memory in developer.private_memories()} == developer.written


@seeds(2)
def test_reading_on_a_branch_without_a_store_does_not_stop_a_merge(repo, developer, seed):
    developer.add_personal()
    developer.leave_rsi_behind()
    for _ in range(4):
        developer.read()
    assert repo.git("status", "--porcelain") == ""
    repo.git("merge", "-q", "main")
    assert developer.project.recall("deploy the chart").hits


def test_a_conversation_during_a_stash_of_all_files_stops_no_pop_and_stays_in_the_log(repo, developer):
    developer.add_personal()
    developer.commit()
    developer.converse()
    before = len(repo.events("recall"))
    run(repo, "doctor")
    repo.git("stash", "--all")
    developer.converse()
    developer.recall()
    developer.ask_the_server()
    attempt(repo, "doctor")
    repo.git("stash", "pop")
    assert {memory.content for memory in developer.private_memories()} == developer.written
    run(repo, "dream")
    assert len(repo.events("recall")) == before + 3


def test_a_teammates_private_files_are_ignored_on_every_branch_too(repo, developer, tmp_path):
    developer.commit()
    clone = repo.clone(tmp_path / "clone")
    developer.repo = clone
    developer.converse()
    developer.add_personal()
    clone.git("checkout", "-q", "bare")
    assert clone.git("status", "--porcelain") == ""


def test_what_a_conversation_taught_is_ignored_on_every_branch(repo, developer, tmp_path):
    transcript = repo.write(tmp_path / "turn.jsonl", claude_turn(f"Never use {PRIVATE} in this repo."))
    developer.hook("Stop", transcript_path=str(transcript))
    assert len(developer.private_memories()) == 1
    developer.leave_rsi_behind()
    assert repo.git("status", "--porcelain") == ""


# ---- Getting it back --------------------------------------------------------------------------------------------------


def live_a_little(developer):
    """Add private memories, and then edit, approve or retire some of them."""
    for _ in range(3):
        developer.add_personal()
        developer.nominate()
    for memory in developer.dice.sample(developer.private_memories(), 4):
        choices = [["knowledge", "update", memory.id, "--content", developer.sentence(PRIVATE)]]
        if memory.personal:
            choices += [["knowledge", "delete", memory.id]]
        else:
            choices += [["review", "approve", memory.id], ["review", "reject", memory.id]]
        run(developer.repo, *developer.dice.choice(choices))


@seeds(4)
def test_restore_brings_back_exactly_what_a_clean_took(repo, developer, seed):
    live_a_little(developer)
    if developer.dice.random() < 0.7:
        repo.commit()
    before = developer.private_files()
    for _ in range(developer.dice.randint(1, 2)):
        repo.git("clean", "-xdfq")
        developer.read()
    run(repo, "restore")
    assert developer.private_files() == before
    run(repo, "restore")
    assert developer.private_files() == before


@seeds(3)
def test_a_write_after_a_clean_costs_nothing_that_could_be_restored(repo, developer, seed):
    developer.add_personal()
    developer.nominate()
    developer.commit()
    repo.git("clean", "-xdfq")
    developer.write()
    run(repo, "dream")
    run(repo, "restore")
    assert {memory.content for memory in developer.private_memories()} == developer.written


def test_restore_brings_back_a_persons_own_edit_once_a_conversation_has_seen_it(repo, developer):
    developer.add_personal()
    (edited,) = developer.private_memories()
    repo.write(f".rsi/{edited.path}", repo.read(f".rsi/{edited.path}") + "Edited by hand.\n")
    repo.write(".rsi/memory/local/by-hand.md", "# 我的习惯\r\n\r\nShort answers".encode("gbk"))
    developer.converse()
    developer.commit()
    before = developer.private_files()
    repo.git("clean", "-xdfq")
    run(repo, "restore")
    assert developer.private_files() == before


@pytest.mark.parametrize("committed", [True, False])
def test_doctor_names_restore_for_as_long_as_something_is_missing(repo, developer, committed):
    developer.add_personal()
    if committed:
        developer.commit()
    repo.git("clean", "-xdfq")
    assert "rsi restore" in attempt(repo, "doctor")[1]
    run(repo, "restore")
    assert "rsi restore" not in attempt(repo, "doctor")[1]


def holds_private_text(path):
    data = path.read_bytes()
    with suppress(zlib.error):
        data = zlib.decompress(data)
    return PRIVATE.encode() in data or PRIVATE in path.name


@seeds(1)
@pytest.mark.parametrize("cleaned", [False, True])
def test_wipe_leaves_no_copy_with_git(repo, developer, cleaned, seed):
    developer.commit()
    live_a_little(developer)
    developer.converse()
    if cleaned:
        repo.git("clean", "-xdfq")
    run(repo, "wipe", "--yes")
    assert [path for path in (repo / ".git").rglob("*") if path.is_file() and holds_private_text(path)] == []
    attempt(repo, "restore")
    assert developer.private_memories() == []
