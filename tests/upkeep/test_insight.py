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
    return project.call("rsi_impact", **arguments)


def saving(project, **arguments):
    return impact(project, **arguments).get("saved_rate")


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
    curve = impact(used, period="week")["tokens_by_day"]
    assert [tokens > 0 for tokens in curve.values()] == [False, False, False, False, True, False, True]


def test_impact_counts_the_characters_that_were_recalled(repo, project):
    project.add("Helm", "Deploy with helm")
    sent = project.recall("helm").text
    project.recall("unrelated weather")
    assert impact(project)["chars"] == len(sent)


def test_impact_counts_all_that_a_conversation_was_sent(stocked, project):
    reasons = " It has gone wrong before." * 20  # too long to come whole in the opening
    project.add("Dates", "Store dates in UTC." + reasons, "convention", on_text=["datetime.now"])
    project.add("Disk", "Prune the images." + reasons, "teaching_case", error_signature="error: no space left")
    talk = Talk(stocked)
    texts = [
        talk.prompt("deploy the chart to staging"),
        talk.write("app.py", "datetime.now()"),
        talk.fail("make image", "error: no space left"),
        Talk(stocked).start(),
    ]
    assert all(texts)
    assert impact(project)["est_tokens"] == pytest.approx(len("".join(texts)) / 4, rel=0.1)


def test_a_saving_is_claimed_only_from_the_users_own_figures(used):
    assert saving(used) is None
    assert saving(used, before_tokens=1000, before_tasks=2, after_tokens=800, after_tasks=2) == 0.2


def test_a_measurement_of_no_tasks_is_refused(project):
    with pytest.raises(rsi.Error):
        saving(project, before_tokens=1, before_tasks=0, after_tokens=1, after_tasks=1)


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


def test_stats_need_no_options(used):
    assert used.call("rsi_stats")["summary"]["recalls"] == 2


@pytest.mark.parametrize("command", ["stats", "impact"])
def test_figures_are_not_exported(repo, used, command):
    repo.run(command, "--export", code=2)


def test_the_report_has_a_chart_and_no_script(repo, used):
    page = report(repo)
    assert "<svg" in page
    assert "<script" not in page


def test_a_proposal_does_not_bring_a_personal_memory_into_the_report(repo, used):
    memory = used.add("Tea", "I drink oolong", personal=True)
    change = '{"content": "I drink matcha"}'
    repo.run("harness", "propose", "knowledge", memory.id, change, "--reason", "it has changed", code=None)
    page = report(repo)
    assert "oolong" not in page
    assert "matcha" not in page
