import json
import threading

from helpers import SECRET

import rsi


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
    old = rsi.Store(rsi.Workspace(str(repo.path)), clock)
    new = rsi.Store(rsi.Workspace(str(repo.path)), lambda: clock() + 100 * 86_400)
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
