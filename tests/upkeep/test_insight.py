"""What memory did and what it cost: stats, impact and the report."""

import re

import pytest
from doors import Talk

import rsi


def summary(project, period):
    return project.call("rsi_stats", period=period)["summary"]


def adoption(project, period):
    return summary(project, period)["adoption_rate"]


def impact(project, **arguments):
    result = project.call("rsi_impact", **arguments)
    return result.get("data", result)


def characters_recalled(project):
    return impact(project)["recall_value"]["surfaced_chars"]


def tokens_sent(project):
    return sum(row["est_tokens"] for row in impact(project)["sent"])


def recalls_by_day(project):
    return [point["recalls"] for point in impact(project, period="week")["curve"]["points"]]


def saving(project, **arguments):
    return impact(project, **arguments)["token_savings_ab"].get("saved_pct")


def report(repo):
    repo.run("report", repo / "../report.html")
    return repo.read("../report.html")


def test_with_no_feedback_there_is_no_adoption_rate(repo, project):
    assert summary(project, "day")["recalls"] == 0
    assert adoption(project, "day") is None
    assert "%" not in repo.run("stats").stdout


@pytest.fixture
def used(project, clock):
    """A recall that was accepted two days ago, and one that was rejected today."""
    project.add("Helm", "Deploy with helm")
    for action in ("accepted", "rejected"):
        clock.advance(days=2)
        project.call("rsi_feedback", feedback_token=project.recall("helm").feedback_token, action=action)
    return project


@pytest.mark.parametrize(("period", "recalls", "rate"), [("day", 1, 0), ("week", 2, 0.5), ("month", 2, 0.5)])
def test_the_figures_cover_their_period(used, period, recalls, rate):
    assert summary(used, period)["recalls"] == recalls
    assert adoption(used, period) == rate


def test_the_curve_has_a_point_for_each_day(used):
    assert recalls_by_day(used) == [0, 0, 0, 0, 1, 0, 1]


def test_impact_counts_the_characters_that_were_recalled(repo, project):
    project.add("Helm", "Deploy with helm")
    sent = project.recall("helm").text
    project.recall("unrelated weather")
    assert characters_recalled(project) == len(sent)


def test_impact_counts_all_that_a_conversation_was_sent(stocked, project):
    project.add("Dates", "Store dates in UTC", "convention", on_text=["datetime.now"])
    talk = Talk(stocked)
    texts = [
        talk.prompt("deploy the chart to staging"),
        talk.write("app.py", "datetime.now()"),
        talk.fail("make serve", "error: port is taken"),
        Talk(stocked).start(),
    ]
    assert all(texts)
    assert tokens_sent(project) == pytest.approx(len("".join(texts)) / 4, rel=0.1)


def test_a_saving_is_claimed_only_from_the_users_own_figures(used):
    assert saving(used) is None
    assert saving(used, ab={"baseline": {"tokens": 1000, "tasks": 2}, "treatment": {"tokens": 800, "tasks": 2}}) == 0.2


def test_a_measurement_of_no_tasks_is_refused(project):
    with pytest.raises(rsi.Error):
        saving(project, ab={"baseline": {"tokens": 1, "tasks": 0}, "treatment": {"tokens": 1, "tasks": 1}})


def test_a_memorys_text_cannot_become_markup_in_the_report(repo, project):
    markup = "</script><img src=x onerror=alert(1)><!--"
    project.add(markup, markup)
    project.recall("img onerror alert")
    page = report(repo)
    assert "onerror" in page
    assert "<img" not in page
    assert "innerHTML" not in page


def test_the_report_loads_nothing_from_elsewhere(repo, used):
    assert not re.search(r"\b(?:href|src)=|url\(|@import", report(repo))


def test_the_report_leaves_out_what_is_personal_or_was_rejected(repo, used):
    rejected = used.call("rsi_knowledge_add", title="Espresso", content="Bring espresso", content_type="convention")
    repo.run("review", "reject", rejected["id"])
    used.add("Matcha", "I drink matcha", personal=True)
    repo.run("knowledge", "delete", used.add("Oolong", "I drink oolong", personal=True).id)
    page = report(repo).lower()
    assert "helm" in page
    assert re.findall("espresso|matcha|oolong", page) == []
