"""Lessons and skills: what is learned from commands."""

import pytest
from helpers import Talk, pending

import rsi
from rsi import Step

MISSING = Step("failed", "python check.py", "Exit code 1\nerror: missing --env at line 12")


def learn(repo, *steps):
    return rsi.learn_steps(rsi.open_store(rsi.Workspace(str(repo.path))), "c", rsi.Conversation(), list(steps))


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


def test_a_lesson_comes_back_with_its_error_and_says_if_it_still_waits(repo):
    (lesson,) = learn(repo, MISSING, Step("ran", "python check.py --env test"))
    assert Talk(repo).fail("x", "error: disk is full") == ""
    assert "python check.py --env test` [unreviewed]" in Talk(repo).fail("x", MISSING.output)
    repo.run("review", "approve", lesson.id)
    text = Talk(repo).fail("x", "Exit code 2\nerror: missing --env at line 99")
    assert "python check.py --env test" in text
    assert "unreviewed" not in text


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


def test_the_same_error_from_another_command_is_another_lesson(project):
    for action in ("docker ps", "./run.sh"):
        lesson = {"error_signature": "permission denied", "wrong_action": action, "correct_fix": f"mend {action}"}
        project.call("rsi_learn", action="teach_record", lesson=lesson)
    assert len(project.memories()) == 2
