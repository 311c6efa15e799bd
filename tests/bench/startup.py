"""What a host waits for, with 1,000 memories and 30 guards, in alternating runs: python tests/bench/startup.py

The commands that `install` writes are set against a bare Python, and `python rsi.py statusline` against rsi-boot's.
"""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from statistics import median

from common import BOOT, CHECKOUT, OURS, new_repository, rows_of, store_of, timed

PROMPTS = [row["task"] for row in rows_of(CHECKOUT / "tests/ranking/tasks.en.jsonl")]  # one for each round
BARE_PYTHON = 'python3 -IS -c "import json, re, os"'


def installed_repository():
    """Each memory is two of the ranking test's, so that words are as common as in real text."""
    dice = random.Random(1)
    rows = rows_of(CHECKOUT / "tests/ranking/memories.en.jsonl")
    pairs = (dice.sample(rows, 2) for _ in range(1000))
    memories = [{"title": one["title"], "content": f"{one['content']} {two['content']}"} for one, two in pairs]
    folder = store_of(memories, "md", guards=30)
    shutil.copy(CHECKOUT / "rsi.py", folder)
    subprocess.run([*OURS, "install", "claude"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return folder


def run(folder, line, payload):
    data = json.dumps({"cwd": str(folder), **payload})
    variables = {**os.environ, "CLAUDE_PROJECT_DIR": str(folder)}
    done = subprocess.run(line, shell=True, cwd=folder, env=variables, input=data, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compare(name, ours, other, payloads):
    rounds = [(timed(run, *ours, payload), timed(run, *other, payload)) for payload in payloads]
    first, second = (1000 * median(times) for times in zip(*rounds, strict=True))
    ratio = median(one / two for one, two in rounds)
    print(f"{name}: {first:.1f} ms against {second:.1f} ms, {ratio:.2f} times as long", flush=True)


def main():
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    folder = installed_repository()
    settings = json.loads((folder / ".claude/settings.local.json").read_text())
    hook = (folder, settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"])
    bare = (folder, BARE_PYTHON)
    sessions = [{"session_id": f"s{number}"} for number in range(len(PROMPTS))]  # a memory comes once in each

    def events(name, **fields):
        return [{**session, "hook_event_name": name, **fields} for session in sessions]

    prompts = [{**event, "prompt": text} for event, text in zip(events("UserPromptSubmit"), PROMPTS, strict=True)]
    edit = {"file_path": str(folder / "src/app.py"), "old_string": "", "new_string": "total += 1\n" * 50}
    forbidden = events("PreToolUse", tool_name="Bash", tool_input={"command": "tool7 run"})[0]
    assert '"deny"' in run(*hook, {**forbidden, "session_id": "earlier"})  # a hook that cannot start is fast too
    compare("start of a conversation", hook, bare, events("SessionStart", source="startup"))
    compare("prompt", hook, bare, prompts)
    compare("before an edit", hook, bare, events("PreToolUse", tool_name="Edit", tool_input=edit))
    command = {"command": "cd web && make test"}
    compare("before a command", hook, bare, events("PreToolUse", tool_name="Bash", tool_input=command))
    compare("status line", (folder, settings["statusLine"]["command"]), bare, sessions)
    if BOOT:
        boot = (new_repository(), shlex.join([*BOOT, "statusline"]))
        compare("python rsi.py statusline, against rsi-boot's", (folder, "python3 rsi.py statusline"), boot, sessions)


if __name__ == "__main__":
    main()
