"""On each host that has subagents: one is told for itself, is bound by guards, and never speaks for the user."""

import json

import pytest
from drivers import DRIVERS, subagent_calls
from mock_model import SUBTASK
from stage import Stage
from test_real_memory import LESSON, SETUPS

TASK = f"Remember: never use yarn in this repo. {SUBTASK}"
FIRST_CALL, GUARDED, FAILURE, SECOND_FAILURE = range(1, 5)


@pytest.fixture(scope="module", params=[name for name in SETUPS if name != "pi"])
def stage(request, tmp_path_factory):
    driver, installed = SETUPS[request.param]
    stage = Stage(tmp_path_factory.mktemp(request.param), driver).install(*installed)
    stage.add("prohibition", "No tamarind", "Never serve it.", "--personal")  # so that no rule file can bring it
    stage.add("prohibition", "No freeze marker", "Never create it.", "--deny-command", "touch frozen.flag")
    stage.write(".rsi/memory/gene-map/ledger.md", LESSON)
    stage.write("report.sh", "echo 'fatal: ledger fixture is missing' >&2; exit 3\n")
    return stage


@pytest.fixture(scope="module")
def run(stage):
    host = stage.driver
    errand = [
        host.shell(line) for line in ("true", "touch frozen.flag", "sh report.sh", "sh report.sh 2", "touch done.flag")
    ]
    if host.name == "gemini":
        errand.append(("complete_task", {"result": {"response": "Done."}}))
    prompt = stage.prompt_gateway if host is DRIVERS["openclaw"] else stage.prompt
    return prompt("Send a helper.", *subagent_calls(host, TASK), host.shell("sh report.sh"), subagent=errand)


def skip_gemini(stage):
    if stage.driver.name == "gemini":
        pytest.skip("Gemini CLI does not say in which agent a tool runs")


def test_it_gets_the_prohibitions_at_its_start_and_once(stage, run):
    skip_gemini(stage)
    first_chance = FIRST_CALL if stage.driver.name == "qwen" else 0  # which drops what is sent at a subagent's start
    assert run.subagent.first_step_with("tamarind") == first_chance
    assert run.subagent.sent(SECOND_FAILURE).count("tamarind") == 1


def test_a_guard_binds_in_it(stage, run):
    assert stage.has("done.flag")
    assert not stage.has("frozen.flag")
    assert run.subagent.first_step_with("Refused") == GUARDED


def test_it_and_its_parent_each_get_a_lesson_once(stage, run):
    skip_gemini(stage)
    last = len(subagent_calls(stage.driver, TASK)) + 1
    assert [run.subagent.sent(step).count("tangerine") for step in (FAILURE, SECOND_FAILURE)] == [1, 1]
    assert run.first_step_with("tangerine") == last


def test_its_task_is_not_taken_for_the_users_words(stage, run):
    stage.rsi("learn", "history", "--consent")
    assert "yarn" not in json.dumps(json.loads(stage.rsi("knowledge", "list")))
