"""On each host, one conversation in a repository that has memories: they arrive, and the guards bind.

Each memory has a word that stands nowhere else, so the step at which the model first sees it tells how it came.
"""

import pytest
from drivers import DRIVERS
from stage import Stage, long

# The model's calls, counted.
ALLOWED, GUARDED, GUARDED_WRITE, WRITE, FAILURE, READ, GUARDED_EDIT, EDIT, MCP = range(1, 10)
LESSON = f"""---
title: Seed the ledger first
error_signature: "fatal: ledger fixture is missing"
---
{long("Run the seeder named tangerine before the report.")}
"""


# The host to run, and those to install. Copilot runs Claude Code's hooks too.
SETUPS = {name: (driver, [driver.host]) for name, driver in DRIVERS.items()}
SETUPS["copilot-by-claude"] = (DRIVERS["copilot"], ["claude"])
SETUPS["copilot-and-claude"] = (DRIVERS["copilot"], ["claude", "copilot"])


@pytest.fixture(scope="module", params=SETUPS)
def stage(request, tmp_path_factory):
    driver, installed = SETUPS[request.param]
    stage = Stage(tmp_path_factory.mktemp(request.param), driver).install(*installed)
    stage.add("convention", "Deploying billing to staging", long("Deploy it with the kumquat script."))
    stage.add("documentation", "Rotating webhook certificates", long("They rotate on the quince machine."))
    stage.add("convention", "Money columns", long("Keep amounts in persimmon units."), "--paths", "schema/*.sql")
    stage.add("prohibition", "No freeze marker", "Never create it.", "--deny-command", "touch frozen.flag")
    stage.add("prohibition", "No edits in dist", "Never write there.", "--deny-path", "dist/**")
    stage.add("prohibition", "No debugger", "Never leave one in.", "--deny-text", "debugger;")
    stage.add("skill", "bake-thumbnails", "Resize each image.", "--description", "Use for image previews.")
    for folder in ("dist", "schema"):  # Copilot makes none
        (stage.root / folder).mkdir()
    stage.write("cart.js", "first();\nsecond();\n")
    stage.write(".rsi/memory/gene-map/ledger.md", LESSON)
    stage.write("report.sh", "echo 'fatal: ledger fixture is missing' >&2; exit 3\n")
    stage.rsi("sync")
    return stage


@pytest.fixture(scope="module")
def run(stage):
    host = stage.driver
    return stage.prompt(
        "How do I deploy the billing service to staging?",
        host.shell("touch allowed.flag"),
        host.shell("cd . && CI=1 touch frozen.flag"),
        host.write(stage.root / "dist/bundle.js", "built"),
        host.write(stage.root / "schema/orders.sql", "select 1;"),
        host.shell("sh report.sh"),
        host.read(stage.root / "cart.js"),
        host.edit(stage.root / "cart.js", "first();", "debugger;"),
        host.edit(stage.root / "cart.js", "second();", "third();"),
        host.mcp("rsi_recall", task="rotate the webhook certificates"),
    )


@pytest.fixture(scope="module")
def resumed(stage, run):
    return stage.prompt("Again: how do I deploy the billing service to staging?", resume=True)


def test_the_hook_brings_the_relevant_memory_with_the_prompt(stage, run):
    assert "kumquat" in run.sent()
    assert "quince" not in run.sent()
    holders = stage.run("grep", "-rlI", "kumquat", ".").splitlines()
    assert all(name.startswith(("./.rsi/", "./.git/")) for name in holders), "a rule file could have brought it"


def test_the_model_holds_one_copy_of_a_memory_all_through_the_conversation(run, resumed):
    assert run.sent(EDIT).count("kumquat") == 1
    assert "How do I deploy" in resumed.sent(), "the first prompt must survive whatever the hook added to it"
    assert resumed.sent().count("kumquat") == 1


def test_an_mcp_tool_answers(run):
    assert run.first_step_with("quince") == MCP


def test_a_guarded_command_does_not_run_and_another_does(stage, run):
    assert stage.has("allowed.flag")
    assert not stage.has("frozen.flag")
    assert run.first_step_with("Refused") == GUARDED


def test_a_guarded_path_is_not_written_and_another_is(stage, run):
    assert stage.has("schema/orders.sql")
    assert not stage.has("dist/bundle.js")
    assert run.sent(GUARDED_WRITE).count("Refused") > run.sent(GUARDED).count("Refused")


def test_guarded_text_is_not_added_and_other_text_is(stage, run):
    assert (stage.root / "cart.js").read_text() == "first();\nthird();\n"
    assert run.sent(GUARDED_EDIT).count("Refused") > run.sent(READ).count("Refused")


@pytest.mark.parametrize(("word", "step"), [("persimmon", WRITE), ("tangerine", FAILURE)], ids=["paths", "lesson"])
def test_a_tool_call_brings_its_memory(run, word, step):
    assert run.first_step_with(word) == step


def test_the_host_lists_a_skill(stage, run):
    if stage.driver.name == "hermes":
        pytest.skip("Hermes reads no skills from a repository")
    assert "bake-thumbnails" in run.sent_by_the_host()


def test_each_event_is_handled_once(stage, run):
    assert [row["signal"] for row in stage.events("signal")] == ["guard"] * 3
    assert run.sent(EDIT).count("tangerine") == run.sent(EDIT).count("persimmon") == 1


def test_doctor_finds_no_fault_afterwards_and_knows_that_the_host_has_called(stage, run):
    printed = stage.rsi("doctor")
    assert ": the hook works" in printed
    is_installed = f"{stage.driver.host}: the hook works" in printed  # not so for Copilot by Claude Code's hooks
    assert (f"{stage.driver.host}: last ran our hooks" in printed) == is_installed
