"""Start-up beside a bare Python, and beside an earlier release if one is given, in alternating runs.

    git show 10efa30:rsi.py > /tmp/release.py
    python tests/bench/startup.py [/tmp/release.py]

Each side gets a repository of its own with 1,000 memories and 30 guards, and runs the commands that it installed.
Ours is then timed again with 100,000 more files, 50 of them rule files.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from statistics import median

from common import CHECKOUT, rows_of, store_of

PROMPTS = [row["task"] for row in rows_of(CHECKOUT / "tests/ranking/tasks.en.jsonl")]  # one for each round
BARE_PYTHON = 'python3 -IS -c "import json, re, os"'
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


def invented_memories(count):
    """Each is two of the ranking test's memories, so that words are as common as in real text."""
    dice = random.Random(1)
    rows = rows_of(CHECKOUT / "tests/ranking/memories.en.jsonl")
    pairs = (dice.sample(rows, 2) for _ in range(count))
    return [{"title": one["title"], "content": f"{one['content']} {other['content']}"} for one, other in pairs]


def set_up(script, memories):
    """A repository with this rsi.py installed for Claude Code, and the shell line and input of each thing to time."""
    folder = store_of(memories, "md", guards=30)
    shutil.copy(script, folder / "rsi.py")
    subprocess.run([sys.executable, "rsi.py", "install", "claude"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    settings = json.loads((folder / ".claude/settings.local.json").read_text())
    hook = settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    session = {"session_id": "s", "cwd": str(folder)}
    edit = {"file_path": "packages/p7/src/app.py", "old_string": "", "new_string": "total += 1\n" * 50}
    before = {**session, "hook_event_name": "PreToolUse", "tool_name": "Edit", "tool_input": edit}
    prompt = {**session, "hook_event_name": "UserPromptSubmit", "prompt": ""}
    return folder, {
        "before-tool hook, as installed": (hook, before),
        "prompt hook, as installed": (hook, prompt),
        "status line, as installed": (settings["statusLine"]["command"], session),
        "python -m rsi statusline": ("python3 -m rsi statusline", session),
        "python -m rsi serve, to tools/list": ("python3 -m rsi serve", LIST_TOOLS),
        "python rsi.py statusline": ("python3 rsi.py statusline", session),
        "python rsi.py serve, to tools/list": ("python3 rsi.py serve", LIST_TOOLS),
    }


def enlarge(folder):
    """Fifty packages of 2,000 files, each with a rule file."""
    rules = iter(invented_memories(50 * 20))
    for package in range(50):
        for number in range(2000):
            path = folder / f"packages/p{package}/src/m{number // 20}/f{number}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        text = "".join(f"- {next(rules)['content']} See `check_{package}_{number}`.\n" for number in range(20))
        (folder / f"packages/p{package}/AGENTS.md").write_text(text)
    subprocess.run(["git", "add", "packages"], cwd=folder, check=True)


def milliseconds(folder, line, payload, prompt):
    """A prompt opens a new conversation each time, since a second one would get no memories."""
    if "prompt" in payload:
        payload = {**payload, "session_id": os.urandom(8).hex(), "prompt": prompt}
    data = json.dumps(payload).encode()
    variables = {**os.environ, "CLAUDE_PROJECT_DIR": str(folder)}
    started = time.perf_counter()
    subprocess.run(line, shell=True, cwd=folder, env=variables, input=data, capture_output=True, check=True)
    return (time.perf_counter() - started) * 1000


def compare(name, ours, theirs):
    rounds = [(milliseconds(*ours, prompt), milliseconds(*theirs, prompt)) for prompt in PROMPTS]
    times = "{:6.1f} ms against {:6.1f} ms".format(*map(median, zip(*rounds, strict=True)))
    print(f"{name:<36} {times}: {median(now / then for now, then in rounds):.2f} times as long", flush=True)


def main():
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    memories = invented_memories(1000)
    folder, uses = set_up(CHECKOUT / "rsi.py", memories)
    installed = [name for name in uses if "as installed" in name]
    for name in installed:
        compare(name, (folder, *uses[name]), (folder, BARE_PYTHON, {}))
    for earlier in sys.argv[1:]:
        print(f"Beside {earlier}:")
        old_folder, old_uses = set_up(earlier, memories)
        for name in uses:
            compare(name, (folder, *uses[name]), (old_folder, *old_uses[name]))
    enlarge(folder)
    print(
        f"With 100,000 files, the first prompt takes {milliseconds(folder, *uses[installed[1]], PROMPTS[0]):.0f} ms; then:"
    )
    for name in installed:
        compare(name, (folder, *uses[name]), (folder, BARE_PYTHON, {}))


if __name__ == "__main__":
    main()
