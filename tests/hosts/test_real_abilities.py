"""What each host's row says that it can do, or the fallback where it cannot: ask, send back, tell of a failure."""

import json
import re
import shutil

import pytest
from drivers import CLAUDE, COPILOT, DRIVERS, GEMINI
from mock_model import FULL_CONTEXT
from offline import squeezed
from stage import ENTER, Stage, rsi

QUESTION = "`touch asked.flag` needs the user"
REMINDER = "a rule requires you to"


def guarded(folder, driver):
    stage = Stage(folder, driver).install()
    stage.write("exit.sh", 'exit "$1"')
    stage.add("prohibition", "Flags", "Ask before you raise one.", "--deny-command", "touch asked.flag", "--ask")
    checks = ["--require-command", "sh exit.sh 0,sh exit.sh 3", "--paths", "owing.flag"]
    stage.add("convention", "Checks", "Never leave out the rambutan.", *checks)
    return stage


@pytest.fixture(scope="module", params=DRIVERS)
def stage(request, tmp_path_factory):
    return guarded(tmp_path_factory.mktemp(request.param), DRIVERS[request.param])


@pytest.fixture(scope="module")
def run(stage):
    host = stage.driver
    calls = [host.shell(line) for line in ("touch asked.flag", "touch owing.flag", "sh exit.sh 0", "sh exit.sh 3")]
    run = stage.prompt("Do the chores.", *calls, host.write(stage.root / "notes.py", "done = True"))
    run.ran_unasked = stage.has("asked.flag")
    return run


@pytest.fixture(scope="module")
def resumed(stage, run):
    code = re.search(r"approve: (\w+)", run.sent(1))
    return stage.prompt(code[0] if code else "Go ahead.", stage.driver.shell("touch asked.flag"), resume=True)


def row_of(stage):
    return rsi.HOSTS[stage.driver.host]


def test_with_nobody_to_ask_the_tool_does_not_run_and_the_model_hears_why(run):
    assert not run.ran_unasked
    assert run.first_step_with(QUESTION) == 1


def test_only_where_the_host_cannot_ask_a_typed_approval_lets_it_through(stage, run, resumed):
    assert ("approve: " in run.sent(1)) == (not row_of(stage).asks_at)
    assert stage.has("asked.flag") == (not row_of(stage).asks_at)


def test_a_required_command_that_failed_is_still_owed_and_one_that_succeeded_is_not(run, resumed):
    told = json.dumps([request["body"] for request in run.requests + resumed.requests])
    assert "requires you to run `sh exit.sh 3` (" in told


def test_the_agent_is_sent_back_once_or_else_reminded_at_the_next_prompt(stage, run, resumed):
    reminded = [REMINDER in json.dumps(request["body"]) for request in run.requests]
    assert sum(reminded) == (1 if row_of(stage).can_send_back else 0)
    assert any(reminded) or REMINDER in resumed.sent()


def test_what_sent_it_back_is_not_taken_for_the_users_words(stage, resumed):
    assert stage.pending("prohibition") + stage.pending("convention") == []


def test_an_agent_writes_a_guard_and_the_user_approves_it_in_the_conversation(stage, resumed):
    host = stage.driver
    guard = {"deny_command": ["touch banned.flag"], "must_stop": "touch banned.flag", "must_pass": "touch other.flag"}
    rule = {"title": "Bans", "content": "Never raise that flag.", "content_type": "prohibition", "guard": guard}
    saving = stage.prompt(
        "Save it.", host.shell("sleep 3"), host.mcp("rsi_knowledge_add", **rule)
    )  # a server may start late
    code = re.findall(r"approve: (\w+)", saving.sent(2))[-1]
    run = stage.prompt(f"approve: {code}", host.shell("touch banned.flag"), resume=True)
    assert "now in force" in run.sent()
    assert "Refused: `touch banned.flag`" in run.sent(1)
    assert not stage.has("banned.flag")


def test_claude_shows_a_notice_and_a_question_and_a_yes_runs_the_tool(tmp_path):
    stage = guarded(tmp_path, CLAUDE)
    stage.write(".rsi/memory/prohibitions/medlar.md", "---\ndeny_command: [touch\n---\nNever touch a file.\n")
    calls = [CLAUDE.shell("touch asked.flag")]
    run = stage.type_into_claude("Do the chores.", calls=calls, before_leaving=[("Ask before you raise one", [ENTER])])
    assert "medlar.md" in squeezed(run.output)
    assert stage.has("asked.flag")


@pytest.mark.parametrize("name", ["copilot", "qwen", "claude", "codex", "gemini"])
def test_without_its_code_a_host_works_as_if_we_were_not_there(tmp_path, name):
    stage = Stage(tmp_path, DRIVERS[name]).install()
    shutil.rmtree(stage.root / ".git/rsi")
    (stage.root / "rsi.py").unlink()
    stage.prompt("Leave a mark.", stage.driver.shell("touch allowed.flag"))
    assert stage.has("allowed.flag")


def test_copilot_refuses_nothing_when_python_cannot_run(tmp_path):
    stage = Stage(tmp_path, COPILOT).install()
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
    assert len(stage.sent("opening")) >= 2


@pytest.mark.parametrize("name", ["codex", "gemini", "hermes"])
def test_our_variables_reach_the_server(tmp_path, name):
    stage = Stage(tmp_path, DRIVERS[name])
    stage.env["RSI_REVIEW"] = "all"
    stage.install()
    note = {"title": "Ports", "content": "The API listens on 8080.", "content_type": "documentation"}
    stage.prompt("Save a note.", stage.driver.mcp("rsi_knowledge_add", **note))
    assert len(stage.pending("documentation")) == 1
