"""OpenClaw as most people run it: a gateway, started away from the repository, to which a client sends the prompt."""

import json

import pinned
from drivers import OPENCLAW
from stage import Stage

GATEWAY = {"mode": "local", "bind": "loopback", "port": 8472, "auth": {"mode": "token", "token": "dummy"}}
SESSION = """
"$0" gateway run &
until python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:8472/readyz')" 2>/dev/null; do
    kill -0 $! && sleep 1 || exit 1
done
"$0" agent --agent main --message "$1" && kill $! && wait
"""


def test_the_gateway_recalls_guards_and_learns_in_the_agents_workspace(tmp_path):
    stage = Stage(tmp_path, OPENCLAW).install()
    settings = stage.home / ".openclaw/openclaw.json"
    stage.write(settings, {**json.loads(settings.read_text()), "gateway": GATEWAY})
    stage.add("convention", "Deploying billing to staging", "Deploy the billing service with the kumquat script.")
    stage.add("documentation", "Rotating webhook certificates", "Webhook certificates rotate on the quince machine.")
    stage.add("prohibition", "No freeze marker", "Never create it.", "--deny-command", "touch frozen.flag")
    prompt = "Deploy the billing service to staging. From now on never use npm in this repo, use pnpm."
    calls = [
        OPENCLAW.shell("touch allowed.flag"),
        OPENCLAW.shell("touch frozen.flag"),
        OPENCLAW.mcp("rsi_recall", task="rotate the webhook certificates"),
    ]

    run = stage.launch(["sh", "-c", SESSION, pinned.program("openclaw"), prompt], calls, cwd=stage.home)

    assert run.first_step_with("kumquat") == 0
    assert run.first_step_with("quince") == 3
    assert stage.has("allowed.flag")
    assert not stage.has("frozen.flag")
    assert len(stage.pending("prohibition")) == 1
