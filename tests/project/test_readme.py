"""The README: its commands run as written, and print what it shows."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from doors import CHECKOUT, SCRIPT, Screen, Talk, reason

README = (CHECKOUT / "README.md").read_text("utf-8")


def blocks(kind):
    return re.findall(rf"(?s)```{kind}\n(.*?)```", README)


def without_ids(text):
    return re.sub(r"\b[\da-f]{8}(?:[\da-f]{24})?\b", "ID", text)


def run(repo, *words):
    done = subprocess.run(words, cwd=repo.path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def copied(repo, monkeypatch):
    """A repository with rsi.py in it."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    shutil.copy(SCRIPT, repo.path)
    repo.commit()
    return repo


def test_the_transcript_is_what_the_hooks_say(copied):
    lines = re.findall(r"(?m)^  (you|rsi|agent) +(.*)", blocks("text")[0])
    said = lines[0][1]
    copied.run("install", "claude", "codex")
    first = Talk(copied)
    first.prompt(said)
    rule = {"content": "Never use npm; install with pnpm add.", "guard": {"deny_command": ["npm install"]}}
    request = copied.project().call("rsi_knowledge_add", said=said, **rule)["to_approve"]
    first.send("PostToolUse", tool_name="mcp__rsi__rsi_knowledge_add", tool_input=rule)
    printed = [first.notice]
    first.prompt(re.search(r"approve: \w+", request)[0])
    later = Talk(copied, "codex")
    printed += [first.notice, later.start()]
    later.may_run("npm i lodash")
    printed.append(reason(later.reply))
    for shown, text in zip([text for who, text in lines if who == "rsi"], printed, strict=True):
        assert without_ids(shown.removesuffix(" …")) in without_ids(text)


def test_the_terminal_session_prints_what_it_shows(repo):
    steps = re.findall(r"(?m)^\$ python3 rsi.py (.*)\n((?:[^$].*\n)*)", blocks("console")[0])
    assert len(steps) == 3
    for words, shown in steps:
        assert without_ids(Screen(repo, *shlex.split(words), env={"COLUMNS": "120"}).read()) == without_ids(shown)


def test_the_commands_run_in_order_and_the_guards_stop_what_they_say(copied):
    """The test command is what is running now."""
    for block in blocks("sh"):
        if block != "tests/run\n":
            run(copied, "/bin/sh", "-ec", block)
    added = [memory for memory in copied.project().memories() if memory.status == "active"]
    assert len([memory for memory in added if re.search("deny_|require_", " ".join(memory.fields))]) == 5
    copied.commit()
    copied.write("src/app.js", "console.log(1)\n")
    copied.write("schema.sql", "create table a (b int);\n")
    found = copied.run("check", code=1).stdout
    assert "src/app.js:1: Log with the logger" in found
    assert "A schema change needs a migration" in found


def test_the_library_example_recalls_its_rule(copied):
    assert "Use pnpm." in run(copied, sys.executable, "-B", "-c", blocks("python")[0])


def test_the_memory_file_is_a_working_guard_and_the_settings_are_all_known(repo):
    repo.write(".rsi/memory/prohibitions/example.md", blocks("markdown")[0])
    repo.write(".rsi/config.yaml", blocks("yaml")[-1])
    assert "Never use yarn" in repo.run("check", "--command", "yarn add a", code=1).stdout
    keys = re.findall(r"(?m)^ *(\w+):", blocks("yaml")[-1])
    assert set(keys) & set(re.findall(r"\w+", repo.run("doctor").stdout)) <= {"review"}  # as in "items to review"
    repo.write(".rsi/config.yaml", blocks("yaml")[-1] + "no_such_setting: 1\n")
    assert "no_such_setting" in repo.run("doctor", code=None).stdout


def test_every_command_that_it_names_exists_with_its_flags(repo):
    named = set(re.findall(r"`rsi ((?!help)[a-z][^`]*)`", README))
    assert len(named) > 15
    for line in named:
        words = re.match(r"[a-z]+(?: [a-z]+)?", line)[0].split()
        explained = repo.run(*words, "--help").stdout
        assert {*words, *re.findall(r"--[a-z-]+", line)} <= set(re.findall(r"[a-z-]+", explained)), line


def test_every_host_is_named(repo):
    named = re.findall(r"`(\w+)`", re.search("The agents are (.*)", README)[1])
    assert set(named) == set(re.search(r"(?s)any of:(.*?)\n\n", repo.run("install", "--help").stdout)[1].split())


def test_it_stays_short():
    assert len(README.encode()) <= 18_000


def test_every_link_has_a_heading():
    headings = {heading.lower().replace(" ", "-") for heading in re.findall(r"(?m)^## (.*)", README)}
    assert set(re.findall(r"\]\(#(.*?)\)", README)) <= headings
