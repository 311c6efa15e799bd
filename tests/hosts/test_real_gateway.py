"""OpenClaw as most people run it: a gateway, started away from the repository, to which a client sends the prompt."""

from drivers import OPENCLAW
from stage import Stage, long


def test_the_gateway_recalls_guards_and_learns_in_the_agents_workspace(tmp_path):
    stage = Stage(tmp_path, OPENCLAW).install()
    stage.add("convention", "Deploying billing to staging", "Deploy the billing service with the kumquat script.")
    stage.add("documentation", "Rotating webhook certificates", long("They rotate on the quince machine."))
    stage.add("prohibition", "No freeze marker", "Never create it.", "--deny-command", "touch frozen.flag")
    prompt = "Deploy the billing service to staging. From now on never use npm in this repo, use pnpm."
    calls = [
        OPENCLAW.shell("touch allowed.flag"),
        OPENCLAW.shell("touch frozen.flag"),
        OPENCLAW.mcp("rsi_recall", task="rotate the webhook certificates"),
    ]

    run = stage.prompt_gateway(prompt, *calls)

    assert run.first_step_with("kumquat") == 0
    assert run.first_step_with("quince") == 3
    assert stage.has("allowed.flag")
    assert not stage.has("frozen.flag")
    assert len(stage.pending("prohibition")) == 1
