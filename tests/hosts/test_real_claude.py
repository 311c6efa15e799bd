"""Claude Code: the status line on a real terminal, and the two forms that a user may write by hand."""

import shutil

import pytest
from drivers import CLAUDE
from offline import squeezed
from stage import Stage

TOKENS = "in 1.2k"  # what the mock model reports for each request


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path, CLAUDE)


def test_serve_works_as_a_handwritten_mcp_entry(stage):
    stage.write(".mcp.json", {"mcpServers": {"rsi": {"command": "python", "args": ["rsi.py", "serve"]}}})
    stage.add("documentation", "Rotating webhook certificates", "Webhook certificates rotate on the quince machine.")
    run = stage.prompt("Look it up.", CLAUDE.mcp("rsi_recall", task="rotate the webhook certificates"))
    assert run.first_step_with("quince") == 1


def test_statusline_works_as_a_handwritten_setting(stage):
    stage.write(".claude/settings.json", {"statusLine": {"type": "command", "command": "python rsi.py statusline"}})
    run = stage.type_into_claude("Say something.", until=TOKENS)
    assert "ctxleft" in squeezed(run.output)


def test_the_installed_status_line_counts_the_recalls(stage):
    stage.install().add("convention", "Deploying billing", "Deploy the billing service with the kumquat script.")
    run = stage.type_into_claude("Say something.", until=TOKENS)
    assert squeezed("RSI recalls 1") in squeezed(run.output)


def test_a_memory_comes_again_after_compaction(stage):
    stage.install().add("convention", "Deploying billing", "Deploy the billing service with the kumquat script.")
    stage.prompt("How do I deploy the billing service?")
    stage.prompt("/compact", resume=True)
    run = stage.prompt("Again: how do I deploy the billing service?", resume=True)
    assert run.sent().count("kumquat") == 1
    assert len(stage.sent("opening")) == 2


def test_the_guards_hold_when_the_repositorys_script_has_gone(stage):
    stage.install().add("prohibition", "No freeze marker", "Never create it.", "--deny-command", "touch frozen.flag")
    (stage.root / "rsi.py").unlink()
    stage.prompt("Leave a mark.", CLAUDE.shell("touch allowed.flag"), CLAUDE.shell("touch frozen.flag"))
    assert stage.has("allowed.flag")
    assert not stage.has("frozen.flag")


def test_a_teammate_who_has_not_installed_is_told_and_can_work(stage):
    (stage.root / "rsi.py").rename(stage.folder / "rsi.py")
    stage.run("python", stage.folder / "rsi.py", "install", "claude")
    shutil.rmtree(stage.root / ".git/rsi")
    stage.write(".claude/settings.local.json", {"statusLine": {"type": "command", "command": "echo 🧠"}})
    run = stage.type_into_claude("Say something.")
    assert squeezed("rsi install") in squeezed(run.output)
