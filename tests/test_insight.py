"""Insight: usage figures, impact and the report."""

import csv
import json
import re

import pytest
from helpers import Talk, lines_of

import rsi


def test_a_figure_without_data_says_so(repo, project):
    summary = project.call("rsi_stats", period="day")["summary"]
    assert (summary["recalls"], summary["adoption_rate"], summary["prohibition_compliance"]) == (0, None, None)
    assert "Feedback      none yet" in repo.run("stats").stdout
    assert "No data" in project.call("rsi_impact")["data"]["headline"]


def test_periods_groups_and_dormant_memories(repo, clock):
    project = repo.project(clock=clock)
    project.add("Helm", "Deploy with helm")
    project.add("Unused", "Nobody asks about fax machines")
    clock.advance(days=40)
    for task, action in (("helm error", "accepted"), ("explain helm", "rejected")):
        clock.advance(days=2)
        project.call("rsi_feedback", feedback_token=project.recall(task).feedback_token, action=action)
    assert project.call("rsi_stats", period="day")["summary"]["recalls"] == 1
    week = project.call("rsi_stats", period="week", group_by="intent", include_stale=True)
    assert week["summary"]["adoption_rate"] == 0.5
    assert [row["recalls"] for row in week["trend"]] == [0, 0, 0, 0, 1, 0, 1]
    assert [(row["intent"], row["adoption_rate"]) for row in week["groups"]] == [("debug", 1), ("explain", 0)]
    assert [row["title"] for row in week["stale"]["candidates"]] == ["Unused"]


def test_impact_counts_what_was_sent_and_claims_a_saving_only_from_the_users_numbers(repo, project):
    project.add("Helm", "Deploy with helm")
    sent = project.recall("helm").text
    repo.hook("claude", "UserPromptSubmit", prompt="unrelated weather")
    data = project.call("rsi_impact")["data"]
    assert (data["recall_value"]["surfaced_chars"], data["recall_value"]["hit_rate"]) == (len(sent), 0.5)
    assert data["token_savings_ab"]["measured"] is False
    flags = ["--before-tokens", "1000", "--before-tasks", "2", "--after-tokens", "800", "--after-tasks", "2"]
    assert repo.json("impact", *flags)["token_savings_ab"]["saved_pct"] == 0.2
    with pytest.raises(rsi.Error, match="above 0"):
        project.call("rsi_impact", ab={"baseline": {"tokens": 1, "tasks": 0}})


def test_text_stays_text_in_csv(repo, project):
    project.add('=HYPERLINK("x"), y', "Old", created_at="2001-01-01")
    with open(
        project.call("rsi_stats", period="week", format="csv", include_stale=True)["exported"], encoding="utf-8-sig"
    ) as file:
        assert dict(csv.reader(file))["stale.candidates.0.title"] == '\'=HYPERLINK("x"), y'


def test_the_report_is_one_page_whose_data_cannot_become_markup(repo, project):
    hostile = "</script><img src=x onerror=alert(1)><!--"
    project.add(hostile, hostile)
    project.add("Mine", "Personal taste", personal=True)
    repo.write(".rsi/logs/events.jsonl", lines_of({"kind": "recall", "ts": rsi.iso_time(rsi.time.time())}))
    page = repo.read(repo.run("report").stdout.strip())
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert [row[3] for row in data["memories"]] == [hostile]
    assert data["impact"]["behavior"]["recalls"] == 1
    assert "<img" not in page
    assert "innerHTML" not in page
    assert not re.search(r"https?://|href=", page)


def test_the_report_leaves_out_rejected_candidates_and_retired_personal_memories(repo, project):
    project.add("Helm", "Deploy with helm")
    project.call("rsi_knowledge_add", title="Tabs", content="Indent with tabs", content_type="convention")
    rejected = project.call("rsi_knowledge_add", title="Coffee", content="Bring espresso", content_type="convention")
    repo.run("review", "reject", rejected["id"])
    repo.run("knowledge", "delete", project.add("Tea", "I drink oolong", personal=True).id)
    page = repo.read(repo.run("report").stdout.strip())
    assert "Deploy with helm" in page
    assert "Indent with tabs" in page
    assert "espresso" not in page
    assert "oolong" not in page


def test_impact_counts_all_that_a_conversation_was_sent(stocked, project):
    project.add("Dates", "Store dates in UTC", "convention", on_text=["datetime.now"])
    talk = Talk(stocked)
    texts = [
        rsi.translate("en", rsi.WHAT_TO_SAVE),  # which `Talk` leaves out
        talk.start(),
        talk.prompt("deploy the chart to staging"),
        talk.edit("app.py", "datetime.now()"),
        talk.fail("make serve", "error: port is taken"),
    ]
    assert all(texts)
    impact = stocked.json("impact")
    counted = sum(row["est_tokens"] for row in impact["sent"])
    assert counted == pytest.approx(sum(map(rsi.estimate_tokens, texts)), rel=0.03)
    assert f"about {counted:,} tokens" in impact["headline"]
    assert "No saving has been measured" in stocked.run("impact", "--md").stdout
