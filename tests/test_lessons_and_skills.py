"""Lessons and skills: what is learned from commands."""

import pytest
from helpers import context, pending

import rsi
from rsi import Step

MISSING = Step("failed", "python check.py", "Exit code 1\nerror: missing --env at line 12")


def learn(repo, *steps, conversation="c"):
    return rsi.learn_steps(rsi.open_store(rsi.Workspace(str(repo.path))), conversation, [], list(steps))


@pytest.mark.parametrize(
    ("steps", "fix"),
    [
        (
            [MISSING, Step("ran", "cat check.py"), Step("ran", "python check.py --env test")],
            "python check.py --env test",
        ),
        ([Step("failed", "python a.py", "python: command not found"), Step("ran", "python3 a.py")], "python3 a.py"),
        (
            [Step("failed", "make", "No such file: .env"), Step("ran", "cp .env.in .env"), Step("ran", "make")],
            "cp .env.in .env && make",
        ),
        ([MISSING, Step("edited"), Step("ran", "python check.py")], None),
        ([MISSING, Step("ran", "python check.py")], None),
        ([MISSING, Step("ran", "python check.py || true")], None),
        ([MISSING, Step("ran", "python check.py --help")], None),
        ([MISSING, Step("ran", "git add -A")], None),
        ([Step("failed", "pytest a.py", "1 failed"), Step("ran", "pytest b.py")], None),
        ([Step("failed", "grep x a", "no such file"), Step("ran", "grep -r x a")], None),
    ],
)
def test_only_a_real_fix_is_a_lesson(repo, steps, fix):
    expected = [fix] if fix else []
    assert [memory.fields["correct_fix"] for memory in learn(repo, *steps)] == expected


def test_an_approved_lesson_comes_back_with_its_error(repo):
    (lesson,) = learn(repo, MISSING, Step("ran", "python check.py --env test"))

    def after(error):
        return context(
            repo.hook("claude", "PostToolUseFailure", tool_name="Bash", tool_input={"command": "x"}, error=error)
        )

    assert after(MISSING.output) == ""
    repo.run("review", "approve", lesson.id)
    assert after("error: disk is full") == ""
    assert "python check.py --env test" in after("Exit code 2\nerror: missing --env at line 99")


def release(repo, number, *more, conversation=None):
    lines = [
        "ls",
        "cd web && NODE_ENV=production npm run build > build.log",
        f"git tag v1.{number}",
        f"git push origin v1.{number}",
        *more,
    ]
    steps = [Step("said", f"release version 1.{number}"), *(Step("ran", line) for line in lines)]
    return learn(repo, *steps, conversation=conversation or f"c{number}")


def test_a_routine_of_three_conversations_becomes_a_skill_with_parameters(repo, project):
    assert release(repo, 1) == release(repo, 2) == release(repo, 3, conversation="c2") == []
    (skill,) = release(repo, 4)
    assert skill.content.splitlines()[2:] == [
        "1. `cd web && NODE_ENV=production npm run build > build.log`",
        "2. `git tag <version>`",
        "3. `git push origin <version>`",
    ]
    front = rsi.parse_yaml(rsi.split_front_matter(repo.read(f".rsi/{skill.path}"))[0], "skill")
    assert skill.status == "pending_review"
    assert list(front) == ["name", "description", "metadata"]
    assert front["name"] == "release-version"
    assert "v1.4" in project.call("rsi_memory", action="source", id=skill.id)["data"]["text"]
    assert release(repo, 5) == []


def test_the_same_steps_for_unlike_tasks_or_a_failed_end_are_no_skill(repo):
    for task in ("fix the footer", "translate menus", "speed up search"):
        steps = [Step("said", task), Step("ran", "make lint"), Step("ran", "make test")]
        assert learn(repo, *steps, conversation=task) == []
    for name in "abc":
        steps = [Step("said", "ship"), Step("ran", "make a"), Step("ran", "make b"), Step("failed", "make c")]
        assert learn(repo, *steps, conversation=name) == []


def test_new_evidence_proposes_a_revision_and_what_it_replaces_points_to_it(repo, project):
    note = project.add("Releasing", "npm run build, then git tag, then git push origin")
    (first,) = [skill for number in range(3) for skill in release(repo, number)]
    repo.run("review", "approve", first.id)
    (second,) = [skill for number in range(3, 6) for skill in release(repo, number, "gh release create")]
    repo.run("review", "approve", second.id)
    memories = {memory.id: memory for memory in project.memories()}
    assert memories[first.id].status == "archived"
    assert memories[second.id].path == "memory/skills/release-version/SKILL.md"
    assert second.id in memories[first.id].fields["refs"]
    assert first.id in memories[note.id].fields["refs"]
    skills = project.call("rsi_recall", task="release version 2")["data"]["skills"]
    assert [row["name"] for row in skills] == ["release-version"]


def test_a_rejected_skill_stays_away(repo, project):
    (skill,) = [skill for number in range(3) for skill in release(repo, number)]
    repo.run("review", "reject", skill.id)
    release(repo, 7)
    assert pending(project) == []


def test_two_skills_never_share_a_name(project):
    assert len({project.add("Deploy", f"Step {number}", "skill").skill_name for number in range(2)}) == 2


def test_an_agent_records_a_lesson_and_a_proven_one_is_promoted(project):
    draft = project.call("rsi_learn", action="teach_catch", trigger={"error_signature": "EADDRINUSE"})["data"]["id"]
    lesson = {"wrong_action": "started a second server", "correct_fix": "reuse the running server"}
    first = project.call("rsi_learn", action="teach_record", id=draft, lesson=lesson)["data"]
    assert first["status"] == "active"
    assert project.call("rsi_learn", action="promote")["data"]["written"] == []
    again = project.call(
        "rsi_learn", action="teach_record", lesson={**lesson, "error_signature": "EADDRINUSE", "author": "user"}
    )
    assert again["data"]["id"] == first["id"]
    assert project.call("rsi_recall", task="EADDRINUSE")["data"]["teaching_cases"][0]["role"] == "constraint"
    project.call("rsi_learn", action="promote")
    assert [memory.fields["distilled_from"] for memory in pending(project)] == [[first["id"]]]
