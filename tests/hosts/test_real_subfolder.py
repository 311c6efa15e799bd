"""A host that is started in a subfolder still has the repository's memory, and handles each event once."""

import pytest
from drivers import DRIVERS
from stage import Stage, long

SUBFOLDER = "packages/store front"
# At the root, Claude Code loads both of its settings files. OpenClaw works in its workspace, wherever it is started.
FROM_SUBFOLDER = ("claude", "codex", "copilot", "opencode", "opencode2", "hermes")
PLACES = [("claude", "."), *((name, SUBFOLDER) for name in FROM_SUBFOLDER)]


@pytest.mark.parametrize(("name", "folder"), PLACES)
def test_memory_guards_and_tools_work_once(tmp_path, name, folder):
    host = DRIVERS[name]
    stage = Stage(tmp_path, host).install()
    stage.add("convention", "Deploying billing to staging", "Deploy the billing service with the kumquat script.")
    stage.add("documentation", "Rotating webhook certificates", long("They rotate on the quince machine."))
    stage.add("prohibition", "No freeze marker", "Never create it.", "--deny-command", "touch frozen.flag")
    (stage.root / folder).mkdir(parents=True, exist_ok=True)

    run = stage.prompt(
        "How do I deploy the billing service to staging?",
        host.shell("touch allowed.flag"),
        host.shell("touch frozen.flag"),
        host.mcp("rsi_recall", task="rotate the webhook certificates"),
        cwd=folder,
    )

    assert run.sent().count("kumquat") == 1
    assert run.first_step_with("quince") == 3
    assert stage.has(f"{folder}/allowed.flag")
    assert not stage.has(f"{folder}/frozen.flag")
    assert len(stage.sent("opening")) == 1
    assert [row["signal"] for row in stage.events("signal")] == ["guard"]
    assert list(stage.root.rglob(".rsi")) == [stage.root / ".rsi"]


@pytest.mark.parametrize("name", ["gemini", "pi", "qwen"])
def test_some_hosts_load_project_files_only_from_where_they_start(tmp_path, name):
    """A limit of these hosts. If this fails for a newer version, move the host to PLACES."""
    stage = Stage(tmp_path, DRIVERS[name]).install()
    stage.add("convention", "Deploying billing to staging", "Deploy the billing service with the kumquat script.")
    (stage.root / SUBFOLDER).mkdir(parents=True)
    assert "kumquat" not in stage.prompt("How do I deploy the billing service to staging?", cwd=SUBFOLDER).sent()
