"""Recall and the status line, where a test must wait for a time-out or take many turns."""

import contextlib
import sqlite3
import time

from doors import Talk, titles
from remembering import test_recalling as recalling
from running.test_status_line import quips

best = recalling.best
databases = recalling.databases
embedding = recalling.embedding
endpoint = recalling.endpoint


def test_a_running_process_soon_sees_changes_in_a_large_store(repo, project):
    recalling.test_a_running_process_sees_edits_deletions_checkouts_and_other_writers(repo, project, recalling.LARGE)


def test_a_locked_index_switches_no_guard_off_not_even_a_new_one(stocked, databases):
    stocked.write(".rsi/memory/prohibitions/yarn.md", "---\ndeny_command: yarn\n---\nNever use yarn")
    with contextlib.ExitStack() as locks:
        for path in databases:
            database = locks.enter_context(contextlib.closing(sqlite3.connect(path, isolation_level=None)))
            database.execute("begin exclusive")
        for command in ("npm install", "yarn"):
            began = time.monotonic()
            assert Talk(stocked).may_run(command) == "deny"
            assert time.monotonic() - began < 4


def test_reindex_waits_for_a_server_that_is_loading_its_model(repo, embedding):
    def refusal(texts):
        embedding.delay = 0

    embedding.delay = 2.5
    embedding.refusal = refusal
    repo.run("memory", "reindex")
    assert best(repo.project(), "feline") == ["Pets"]


def test_a_slow_endpoint_leaves_the_work_to_keywords_and_is_then_left_alone(repo, embedding):
    embedding.delay = 30
    for _ in range(2):
        assert titles(repo.project().recall("helm")) == ["Helm"]
    assert len(embedding.requests) == 1


def test_300_short_quips_come_before_one_is_repeated(repo):
    shown = quips(repo, 300)
    assert len(set(shown)) == 300
    assert max(map(len, shown)) <= 80
