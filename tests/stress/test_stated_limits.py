"""The limits that the README states: what is past one is named, and never cut or let through in silence."""

import json
import random
import subprocess

import pytest
from doors import RSI, SECRET, Talk

import rsi

# === A hook's input


@pytest.mark.parametrize("words", [["hook", "--host", "claude"], ["statusline"]])
def test_a_whole_payload_is_answered_although_stdin_stays_open(stocked, words):
    payload = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "npm install"}}
    with subprocess.Popen([*RSI, *words], cwd=stocked.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(json.dumps({**payload, "cwd": str(stocked.path)}).encode())
        process.stdin.flush()
        assert process.wait(10) == 0
        assert process.stdout.read()


@pytest.mark.parametrize("path", ["src/gen/a.txt", "src/a.js"])
def test_a_guard_binds_a_write_of_over_16_mb(guarded, path):
    half = '"file_path": "decoy" ' * 400_000
    assert Talk(guarded).offer("Write", content=f"{half}\nconsole.log(1)\n{half}", file_path=path) == "deny"


def test_no_part_of_a_secret_is_kept_where_a_long_output_is_cut(stocked):
    talk = Talk(stocked)
    for padding in range(0, len(SECRET), 8):
        for middle in (f"error: {SECRET} " * 3000, f"<private>{'error: mine ' * 9000}</private>"):
            talk.fail("make serve", f"{'a' * padding} {middle} {'c' * padding}")
    talk.run("make serve PORT=2")
    kept = talk.stop().encode() + b"".join(stocked.files().values())
    assert [part for part in (SECRET[4:12], SECRET[-8:], "error: mine") if part.encode() in kept] == []


# === "Saved" means saved, whole

WORDS = ["deploy", "the", "Helm", "chart", "部署", "之前", "`cp -R`", "naïve", "#12", "a: b", "'x'", '"y"', "\\n", "🚀"]
JOINTS = [" ", " ", " ", ", ", ". ", "\n", "\n\n", "\n- ", "\n---\n", "\t"]
LENGTHS = [1400, 1600, 19_000, 21_000]  # on both sides of each limit


def prose(length):
    dice = random.Random(length)
    text = f"Note{length}"
    while len(text) < length:
        text += dice.choice(JOINTS) + dice.choice(WORDS)
    return f"{text} end{length}"


def succeeds(repo, *words):
    return repo.run(*words, code=None).returncode == 0


def calls(repo, tool, **arguments):
    return succeeds(repo, "call", tool, json.dumps(arguments))


def a_note(repo):
    project = repo.project()
    return project.add("", f"Shelf{len(project.memories())} is upstairs", "documentation").id


def through_the_library(repo, text):
    try:
        return bool(repo.project().add("", text))
    except rsi.Error:
        return False


def through_a_prompt(repo, text):
    """The user is told the id of what was saved."""
    before = {memory.id for memory in repo.project().memories()}
    talk = Talk(repo)
    told = talk.prompt(f"remember: {text}") + talk.notice
    assert told
    return any(memory.id[:8] in told for memory in repo.project().memories() if memory.id not in before)


def through_a_proposal(repo, text):
    after = json.dumps({"content": text})
    proposal = repo.json("harness", "propose", "knowledge", a_note(repo), after, "--reason", "clearer", code=None)
    return "id" in proposal and succeeds(repo, "harness", "approve", proposal["id"])


def through_a_lesson(repo, text):
    lesson = {"error_signature": f"E{len(repo.project().memories())}", "wrong_action": "Retried", "correct_fix": text}
    return calls(repo, "rsi_learn", action="teach_record", lesson=lesson)


# Each way in for new words gives whether it said that they were saved.
WAYS_IN = {
    "a flag": lambda repo, text: succeeds(repo, "knowledge", "add", f"--content={text}"),
    "the library": through_the_library,
    "a tool": lambda repo, text: calls(repo, "rsi_knowledge_add", title="", content=text),
    "an edit": lambda repo, text: succeeds(repo, "knowledge", "update", a_note(repo), f"--content={text}"),
    "an agent's edit": lambda repo, text: calls(repo, "rsi_knowledge_update", id=a_note(repo), content=text),
    "a merge": lambda repo, text: succeeds(repo, "knowledge", "merge", a_note(repo), a_note(repo), f"--content={text}"),
    "a prompt": through_a_prompt,
    "a lesson": through_a_lesson,
    "a proposal": through_a_proposal,
    "an import": lambda repo, text: succeeds(repo, "import", repo.write("note.md", text)),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_words_of_any_length_are_saved_whole_or_said_not_to_be(repo, project, way):
    repo.run("init")
    outcomes = set()
    for length in LENGTHS:
        text = prose(length)
        if way == "a prompt":  # its rule ends at a blank line
            text = text.replace("\n\n", "\n")
        saved = WAYS_IN[way](repo, text)
        assert any(text in memory.content for memory in project.memories()) == saved, length
        outcomes.add(saved)
    assert outcomes == {True, False}


@pytest.mark.parametrize("way", WAYS_IN)
def test_words_that_differ_in_one_name_are_no_duplicates(repo, project, way):
    repo.run("init")
    opening = " ".join(prose(200).split())
    texts = [f"{opening}, and call it {name}" for name in ("`userId`", "`UserId`", "`user_id`")]
    for text in texts:
        assert WAYS_IN[way](repo, text)
    repo.run("dream")
    held = [memory.content for memory in project.memories() if memory.status != "archived"]
    assert [text for text in texts if not any(text in content for content in held)] == []
