"""Asking: the lessons, skills and upkeep that the host's model is asked for, and the checks on its answers."""

import re

import pytest
from helpers import Talk, pending, with_status

import rsi


def answer_id(asked):
    return re.search(r"id (\S+-\w+)", asked)[1]


def repair(repo, talk=None, error="error: missing --env"):
    talk = talk or Talk(repo)
    talk.prompt("Run the check")
    talk.fail("python check.py", error)
    talk.run("python check.py --env test")
    return talk


def test_after_a_repair_the_models_lesson_takes_the_place_of_the_bare_one(repo, project):
    asked = repair(repo).stop()["reason"]
    assert "`python check.py`: error: missing --env; then `python check.py --env test`" in asked
    lesson = {
        "title": "The check needs an environment",
        "cause": "It has no default.",
        "correct_fix": "Pass --env test.",
    }
    saved = project.call("rsi_learn", action="teach_record", id=answer_id(asked), lesson=lesson)["data"]
    assert pending(project) == []
    assert "Cause: It has no default." in Talk(repo).fail("python check.py", "error: missing --env")
    assert "$ python check.py --env test" in project.call("rsi_memory", action="source", id=saved["id"])["data"]["text"]


def test_with_no_answer_the_bare_lesson_waits_and_nobody_is_asked_again(repo, project):
    talk = repair(repo)
    assert talk.stop()["decision"] == "block"
    assert talk.stop(stop_hook_active=True) == {}
    assert repair(repo).stop() == {}
    assert [memory.type for memory in pending(project)] == ["teaching_case"]


def test_a_lesson_that_the_model_declines_need_not_be_reviewed(repo, project):
    project.call("rsi_learn", action="skip", id=answer_id(repair(repo).stop()["reason"]))
    assert pending(project) == []


def test_nothing_is_asked_while_the_agent_waits_for_the_users_answer(repo, project):
    talk = repair(repo)
    assert talk.stop(last_assistant_message="Should I keep the old API? Please confirm.") == {}
    talk.prompt("yes")
    assert "teach_record" in talk.stop(last_assistant_message="Done.")["reason"]


def test_a_shared_lesson_holds_no_argument_that_the_model_did_not_write(repo, project):
    talk = Talk(repo)
    talk.fail("python /srv/acme/load.py --user alice", "error: missing --env")
    talk.run("python /srv/acme/load.py --user alice --env test")
    project.call(
        "rsi_learn", action="teach_record", id=answer_id(talk.stop()["reason"]), lesson={"correct_fix": "Pass --env."}
    )
    assert [memory.fields["wrong_action"] for memory in with_status(project, "active")] == ["python load.py"]


def test_a_conversation_is_asked_at_most_twice(repo, project):
    talk = Talk(repo)
    errors = [f"error: missing --env {word}" for word in ("alpha beta", "gamma delta", "iota kappa")]
    assert [bool(repair(repo, talk, error).stop()) for error in errors] == [True, True, False]


def test_nothing_is_asked_with_asking_off_or_beside_a_requirement(repo, project, monkeypatch):
    project.add("", "Run make check.", require_command=["make check"])
    talk = repair(repo)
    talk.edit("a.py")
    assert "teach_record" not in talk.stop()["reason"]
    monkeypatch.setenv("RSI_ASKING", "false")
    assert repair(repo, error="error: missing --env for another reason").stop() == {}


def test_a_host_that_cannot_send_back_is_asked_with_the_next_prompt(repo, project):
    talk = repair(repo, Talk(repo, "qoder"))
    assert talk.stop() == {}
    assert "for when the user's task is done" in talk.prompt("Now the footer")


# ---- Skills ----------------------------------------------------------------------------------------------------------


def release(repo, number, *more, fails=""):
    talk = Talk(repo)
    talk.prompt(f"Release version 1.{number}")
    talk.edit("package.json")
    talk.edit("CHANGELOG.md")
    for line in ("ls", "npm run build", f"git tag v1.{number}", *more):
        talk.run(line)
    if fails:
        talk.fail(fails, "error: the tag must be signed")
    return talk.stop().get("reason", "")


def write_skill(project, asked, content="1. Edit CHANGELOG.md.\n2. `npm run build`\n3. `git tag vX`", **more):
    given = {"title": "release", "description": "To release a version", "content_type": "skill", **more}
    return project.call("rsi_knowledge_add", content=content, pack_id=answer_id(asked), **given)["id"]


@pytest.fixture
def skill(repo, project):
    key = write_skill(project, [release(repo, number) for number in range(3)][-1])
    repo.run("review", "approve", key)
    return key


def test_a_routine_of_three_conversations_is_handed_over_with_its_edits_and_leaves_no_skill_by_itself(repo, project):
    assert release(repo, 1) == release(repo, 2) == ""
    assert "Release version 1.3: edit package.json; edit CHANGELOG.md; npm run build; git tag v1.3" in release(repo, 3)
    assert release(repo, 4) == ""
    assert project.memories() == []


def test_the_models_skill_waits_needs_a_description_and_cites_the_runs(repo, project):
    note = project.add("Releasing", "npm run build, then git tag")
    asked = [release(repo, number) for number in range(3)][-1]
    with pytest.raises(rsi.Error, match="description"):
        write_skill(project, asked, description="")
    key = write_skill(project, asked)
    assert [memory.id for memory in pending(project)] == [key]
    assert "git tag v1.0" in project.call("rsi_memory", action="source", id=key)["data"]["text"]
    repo.run("review", "approve", key)
    assert project.call("rsi_memory", id=note.id)["data"]["refs"] == [key]


@pytest.mark.parametrize(
    ("tasks", "lines"),
    [
        (["fix the footer", "translate menus", "speed up search"], ["make lint", "make test"]),
        (["fix parser bug 1", "fix parser bug 2", "fix parser bug 3"], ["make test"]),
    ],
)
def test_the_same_steps_for_unlike_tasks_or_an_edit_and_a_test_are_no_routine(repo, project, tasks, lines):
    for task in tasks:
        talk = Talk(repo)
        talk.prompt(task)
        talk.edit("parser.py")
        for line in lines:
            talk.run(line)
        assert talk.stop() == {}


def test_a_run_that_departs_from_a_skill_brings_a_revision_under_its_name(repo, project, skill):
    assert release(repo, 4) == ""
    asked = release(repo, 5, "gh release create")
    assert f"departed from the skill {skill[:8]}" in asked
    revised = write_skill(project, asked, "1. `npm run build`\n2. `git tag vX`\n3. `gh release create`", title="other")
    repo.run("review", "approve", revised)
    assert [(memory.id, memory.path) for memory in with_status(project, "active")] == [
        (revised, "memory/skills/release/SKILL.md")
    ]
    assert release(repo, 6, "gh release create") == ""


def test_a_run_that_fails_brings_one_too_but_only_once(repo, project, skill):
    assert "the tag must be signed" in release(repo, 4, fails="git tag v1.5")
    assert release(repo, 5, fails="git tag v1.6") == ""


# ---- Upkeep ----------------------------------------------------------------------------------------------------------

NOTES = ["Invoices are numbered by `next_number`.", "Invoices round to 2 places.", "Never delete invoices."]
TOPIC = "Invoices are numbered by `next_number` and round to 2 places. Never delete one."


def due_items(repo, project):
    project.dream()
    asked = Talk(repo).stop()["reason"]
    return project.call("rsi_learn", action="pack_open", id=answer_id(asked))["data"]["sources"]


def answer(project, item, verdict, **more):
    return project.call("rsi_learn", action="upkeep", items=[{"ids": item["ids"], "verdict": verdict, **more}])


def test_related_memories_become_one_topic_that_waits_keeps_their_sources_and_can_be_undone(repo, project):
    for number, note in enumerate(NOTES):
        project.add("", note, source=f"https://example.com/{number}", terms=[f"term{number}"])
    repo.commit()
    (item,) = due_items(repo, project)
    answer(project, item, "merge", title="Invoices", content=TOPIC)
    (topic,) = pending(project)
    assert (len(topic.fields["sources"]), len(topic.fields["terms"])) == (3, 3)
    assert repo.git("status", "--porcelain") == ""
    repo.run("review", "approve", topic.id)
    assert [memory.content for memory in with_status(project, "active")] == [TOPIC]
    repo.run("dream", "--undo")
    assert repo.git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("`next_number`", "a counter", "next_number"),
        ("2", "20", "2"),
        ("Never delete one.", "Delete one; no need to ask.", "Never delete"),
        ("Never", "Do", "Never delete"),
    ],
)
def test_an_answer_that_loses_a_fact_is_refused(repo, project, old, new, lost):
    for note in NOTES:
        project.add("", note)
    (item,) = due_items(repo, project)
    assert lost in answer(project, item, "merge", content=TOPIC.replace(old, new))["failed"][0]["reason"]
    assert pending(project) == []


def test_personal_memories_are_merged_at_once_and_can_be_had_back(repo, project):
    for note in NOTES:
        project.add("", note, personal=True)
    answer(project, due_items(repo, project)[0], "merge", content=TOPIC)
    assert [memory.content for memory in with_status(project, "active")] == [TOPIC]
    repo.run("dream", "--undo")
    assert sorted(memory.content for memory in with_status(project, "active")) == sorted(NOTES)


def test_a_stale_memory_is_retired_only_by_a_person(repo, project):
    project.add("", "Sessions are checked there.", source="src/gone.py")
    (item,) = due_items(repo, project)
    assert "src/gone.py is gone" in item["excerpt"]
    answer(project, item, "retire")
    assert with_status(project, "archived") == []
    repo.run("review", "approve", repo.json("review")["proposals"][0])
    assert len(with_status(project, "archived")) == 1


def test_a_conflict_that_the_model_confirms_is_opened_and_outlasts_a_scan(repo, project):
    project.add("", "Always commit the generated files of the schema")
    project.add("", "Never commit generated files")
    answer(project, due_items(repo, project)[0], "conflict")
    project.dream()
    assert project.call("rsi_conflicts", action="list")["data"]["count"] == 1


def test_only_the_packs_own_items_can_be_answered_and_a_declined_one_never_comes_again(repo, project):
    other = project.add("", "Deploy with helm.")
    for note in NOTES:
        project.add("", note)
    due_items(repo, project)
    assert answer(project, {"ids": [other.id]}, "retire")["failed"]
    project.add("", "Sessions are checked there.", source="src/gone.py")
    assert [item["kind"] for item in due_items(repo, project)] == ["stale"]
    project.dream()
    assert Talk(repo).stop() == {}


@pytest.mark.parametrize(
    "pair", [("接口超时时间是 10 秒", "接口超时时间是 30 秒"), ("状态管理用 Zustand", "状态管理用 Redux")]
)
def test_another_value_is_a_conflict_with_both_sides_and_no_merge(project, pair):
    for text in pair:
        project.add("", text)
    assert project.dream()["proposed"] == []
    (conflict,) = project.call("rsi_conflicts", action="list")["data"]["conflicts"]
    assert {conflict["item_title"], conflict["user_rule_excerpt"]} == set(pair)
