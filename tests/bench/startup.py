"""Start-up beside an earlier release, in alternating runs on one interpreter.

    git show 10efa30:rsi.py > /tmp/release.py
    python tests/bench/startup.py /tmp/release.py

Each side gets a repository of its own with 1,000 memories and 30 guards, and runs the commands that it installed.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from statistics import median

from common import CHECKOUT, store_of

ROUNDS = 60
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


def invented_memories(count):
    dice = random.Random(1)
    words = [f"{dice.choice(['build', 'cache', 'queue', 'token'])}{number}" for number in range(2000)]
    return [{"title": "", "content": " ".join(dice.sample(words, 20))} for _ in range(count)]


def set_up(script, memories):
    """A repository with this rsi.py installed for Claude Code, and the shell line and input of each thing to time."""
    folder = store_of(memories, "md", guards=30)
    shutil.copy(script, folder / "rsi.py")
    subprocess.run([sys.executable, "rsi.py", "install", "claude"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    settings = json.loads((folder / ".claude/settings.json").read_text())
    hook = settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    session = {"session_id": "s", "cwd": str(folder)}
    edit = {"file_path": "src/app.py", "old_string": "", "new_string": "total += 1\n" * 50}
    before = {**session, "hook_event_name": "PreToolUse", "tool_name": "Edit", "tool_input": edit}
    prompt = {**session, "hook_event_name": "UserPromptSubmit", "prompt": memories[500]["content"][:60]}
    return folder, {
        "before-tool hook, as installed": (hook, before),
        "prompt hook, as installed": (hook, prompt),
        "status line, as installed": (settings["statusLine"]["command"], session),
        "python -m rsi statusline": ("python3 -m rsi statusline", session),
        "python -m rsi serve, to tools/list": ("python3 -m rsi serve", LIST_TOOLS),
        "python rsi.py statusline": ("python3 rsi.py statusline", session),
        "python rsi.py serve, to tools/list": ("python3 rsi.py serve", LIST_TOOLS),
    }


def milliseconds(folder, line, payload):
    started = time.perf_counter()
    subprocess.run(line, shell=True, cwd=folder, input=json.dumps(payload).encode(), capture_output=True, check=True)
    return (time.perf_counter() - started) * 1000


def main():
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    memories = invented_memories(1000)
    sides = [set_up(script, memories) for script in (CHECKOUT / "rsi.py", sys.argv[1])]
    for name in sides[0][1]:
        rounds = [[milliseconds(folder, *uses[name]) for folder, uses in sides] for _ in range(ROUNDS)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        ratio = median(now / then for now, then in rounds)
        print(f"{name:<36} {ours:6.1f} ms against {theirs:6.1f} ms: {ratio:.2f} times as long", flush=True)


if __name__ == "__main__":
    main()
