"""What each host's row says that it can do, or the fallback where it cannot: ask, send back, tell of a failure.

No guard asks or requires anything, so the tests add both to the copy of rsi.py that they install.
"""

import json

import pytest
from drivers import CLAUDE, COPILOT, DRIVERS, GEMINI
from mock_model import FULL_CONTEXT
from offline import squeezed
from stage import ENTER, Stage, rsi

ADDITIONS = """
def denial_for(store, event):
    asks = event.kind == BEFORE_TOOL and "asked.flag" in event.command
    return Denial("Is a lychee wanted?", user_may_allow=True) if asks else Denial()


def after_tool(hook):
    if "exit" in hook.event.command:
        hook.store.log.note("finished", command=hook.event.command, failed=str(hook.event.failed))
    if "owing.flag" in hook.event.command:
        hook.state.reminder = "Remember: never leave out the rambutan."


Hook.after_tool = after_tool
"""


def extended(folder, driver):
    stage = Stage(folder, driver)
    stage.write("rsi.py", (stage.root / "rsi.py").read_text() + ADDITIONS)
    stage.write("exit.sh", 'exit "$1"')
    return stage.install()


@pytest.fixture(scope="module", params=DRIVERS)
def stage(request, tmp_path_factory):
    return extended(tmp_path_factory.mktemp(request.param), DRIVERS[request.param])


@pytest.fixture(scope="module")
def run(stage):
    host = stage.driver
    calls = [host.shell(line) for line in ("touch asked.flag", "sh exit.sh 0", "sh exit.sh 3", "touch owing.flag")]
    run = stage.prompt("Do the chores.", *calls, host.write(stage.root / "notes.py", "done = True"))
    run.ran_unasked = stage.has("asked.flag")
    return run


@pytest.fixture(scope="module")
def resumed(stage, run):
    return stage.prompt("Yes, go ahead.", stage.driver.shell("touch asked.flag"), resume=True)


def row_of(stage):
    return rsi.HOSTS[stage.driver.host]


def test_with_nobody_to_ask_the_tool_does_not_run_and_the_model_hears_why(run):
    assert not run.ran_unasked
    assert run.first_step_with("lychee") == 1


def test_only_where_the_host_cannot_ask_the_users_next_message_lets_it_through(stage, run, resumed):
    assert ("will pass once" in run.sent(1)) == (not row_of(stage).can_ask)
    assert stage.has("asked.flag") == (not row_of(stage).can_ask)


def test_a_finished_command_is_reported_with_whether_it_failed(stage, run):
    outcomes = [(row["command"], row["failed"]) for row in stage.events("finished")]
    assert outcomes == [("sh exit.sh 0", "False"), ("sh exit.sh 3", "True")]


def test_the_agent_is_sent_back_once_or_else_reminded_at_the_next_prompt(stage, run, resumed):
    reminded = ["rambutan" in json.dumps(request["body"]) for request in run.requests]
    assert sum(reminded) == (1 if row_of(stage).can_send_back else 0)
    assert any(reminded) or "rambutan" in resumed.sent()


def test_what_sent_it_back_is_not_taken_for_the_users_words(stage, resumed):
    assert "rambutan" not in stage.rsi("knowledge", "list")


def test_claude_shows_a_notice_and_a_question_and_a_yes_runs_the_tool(tmp_path):
    stage = extended(tmp_path, CLAUDE)
    stage.write(".rsi/memory/prohibitions/medlar.md", "---\ndeny_command: [touch\n---\nNever touch a file.\n")
    calls = [CLAUDE.shell("touch asked.flag")]
    run = stage.type_into_claude("Do the chores.", calls=calls, before_leaving=[("Is a lychee wanted?", [ENTER])])
    assert "medlar.md" in squeezed(run.output)
    assert stage.has("asked.flag")


@pytest.mark.parametrize("name", ["copilot", "qwen", "claude", "codex", "gemini"])
def test_without_its_launcher_a_host_works_as_if_we_were_not_there(tmp_path, name):
    stage = Stage(tmp_path, DRIVERS[name]).install()
    (stage.root / ".rsi" / rsi.LAUNCHER).unlink()
    stage.prompt("Leave a mark.", stage.driver.shell("touch allowed.flag"))
    assert stage.has("allowed.flag")


def test_copilot_refuses_nothing_when_python_cannot_run(tmp_path):
    stage = Stage(tmp_path, COPILOT).install("claude", "copilot")
    (stage.folder / "bin/python3").unlink()
    stage.write(stage.folder / "bin/python3", "#!/bin/sh\nexit 127\n")
    (stage.folder / "bin/python3").chmod(0o755)
    stage.prompt("Leave a mark.", COPILOT.shell("touch allowed.flag"))
    assert stage.has("allowed.flag")


def test_after_gemini_compresses_by_itself_the_prohibitions_come_again(tmp_path):
    stage = Stage(tmp_path, GEMINI).install()
    stage.add("prohibition", "No tamarind", "Never serve it.", "--personal")
    stage.prompt("Look around.", GEMINI.shell("seq 500"))
    run = stage.prompt("Go on.", GEMINI.shell(f"echo {FULL_CONTEXT}"), GEMINI.shell("true"), resume=True)
    last = json.dumps(run.requests[-1]["body"])
    assert "Never use this summary" in last
    assert last.count("tamarind") == 1
    assert stage.pending("prohibition") == []


@pytest.mark.parametrize(("name", "command"), [("copilot", "/compact"), ("qwen", "/compress")])
def test_after_a_compaction_the_prohibitions_come_again(tmp_path, name, command):
    stage = Stage(tmp_path, DRIVERS[name]).install()
    stage.add("prohibition", "No tamarind", "Never serve it.", "--personal")
    stage.add("convention", "Deploying billing", "Deploy the billing service with the kumquat script.")
    stage.prompt("How do I deploy the billing service?", stage.driver.shell("seq 2000"))
    stage.prompt(command, resume=True)
    run = stage.prompt("Again: how do I deploy the billing service?", resume=True)
    assert run.sent().count("tamarind") == run.sent().count("kumquat") == 1
    assert len(stage.events("recall")) == 2


@pytest.mark.parametrize("name", ["codex", "gemini", "hermes"])
def test_our_variables_reach_the_server(tmp_path, name):
    stage = Stage(tmp_path, DRIVERS[name])
    stage.env["RSI_REVIEW"] = "all"
    stage.install()
    note = {"title": "Ports", "content": "The API listens on 8080.", "content_type": "documentation"}
    stage.prompt("Save a note.", stage.driver.mcp("rsi_knowledge_add", **note))
    assert len(stage.pending("documentation")) == 1
