"""Where each host keeps its settings, and how it runs the commands that it finds there."""

import json
import os
import py_compile
import re
import shutil
import subprocess
import tempfile
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
from typing import NamedTuple

from doors import SCRIPT, Client

BEGIN = "<!-- rsi-boot:begin -->"
END = "<!-- rsi-boot:end -->"
NO_NPM = "---\ndeny_command: [npm install]\n---\nNever use npm; use pnpm add.\n"


class Host(NamedTuple):
    name: str
    hooks_file: str = ""  # none where the host loads a plugin
    server_file: str = ""
    server_key: str = "mcpServers"
    status_file: str = ""  # the person's own settings, which get the status line
    status_key: str = "statusLine"
    folder_variable: str = ""
    start: str = "SessionStart"
    before_tool: str = "PreToolUse"
    turn_end: str = "Stop"
    shell_tool: str = "Bash"


ROWS = [
    Host(
        "claude",
        ".claude/settings.json",
        ".mcp.json",
        status_file=".claude/settings.local.json",
        folder_variable="CLAUDE_PROJECT_DIR",
    ),
    Host("codex", ".codex/hooks.json", ".codex/config.toml", "mcp_servers"),
    Host("copilot", ".github/hooks/rsi.json", ".mcp.json", folder_variable="COPILOT_PROJECT_DIR"),
    Host(
        "cursor",
        ".cursor/hooks.json",
        ".cursor/mcp.json",
        status_file="~/.cursor/cli-config.json",
        folder_variable="CURSOR_PROJECT_DIR",
        start="sessionStart",
        before_tool="preToolUse",
        turn_end="stop",
        shell_tool="Shell",
    ),
    Host(
        "qoder",
        ".qoder/settings.json",
        ".mcp.json",
        status_file=".qoder/settings.local.json",
        folder_variable="QODER_PROJECT_DIR",
    ),
    Host(
        "qwen",
        ".qwen/settings.json",
        ".qwen/settings.json",
        status_file="~/.qwen/settings.json",
        status_key="ui.statusLine",
        folder_variable="QWEN_PROJECT_DIR",
        shell_tool="run_shell_command",
    ),
    Host(
        "gemini",
        ".gemini/settings.json",
        ".gemini/settings.json",
        folder_variable="GEMINI_PROJECT_DIR",
        before_tool="BeforeTool",
        turn_end="AfterAgent",
        shell_tool="run_shell_command",
    ),
    Host("opencode", server_file="opencode.json", server_key="mcp"),
    Host("pi"),
    Host("hermes", server_file="~/.hermes/config.yaml", server_key="mcp_servers"),
    Host("openclaw", server_file="~/.openclaw/openclaw.json", server_key="mcp.servers"),
]
HOSTS = {host.name: host for host in ROWS}
WITH_COMMANDS = [host.name for host in ROWS if host.hooks_file]
IN_SUBFOLDERS = ["claude", "codex", "copilot", "qoder"]  # the others run hooks in the root
IN_PROJECT = [host.name for host in ROWS if not host.server_file.startswith("~")]


def vendor(repo, *hosts):
    """Set a repository up with rsi.py in it, and with a guard against `npm install`."""
    shutil.copy2(SCRIPT, repo / "rsi.py")
    repo.write(".rsi/memory/prohibitions/npm.md", NO_NPM)
    repo.run("install", *hosts)
    for pinned in repo.path.glob(".git/rsi/*/rsi.py"):
        repo.write(cache_from_source(pinned), bytecode())
    return repo


@cache
def bytecode():
    """Compiling is most of a test's time. Python uses this only for a file with the same text."""
    with tempfile.TemporaryDirectory() as folder:
        mode = py_compile.PycInvalidationMode.CHECKED_HASH
        return Path(py_compile.compile(SCRIPT, f"{folder}/rsi.pyc", invalidation_mode=mode)).read_bytes()


def without_ours(repo):
    return {name: data for name, data in repo.files().items() if not name.startswith((".rsi/", "rsi.py"))}


def everything(repo):
    """The files of the repository and of the user, but for the store and the program."""
    paths = [path for path in Path.home().rglob("*") if path.is_file() and ".rsi" not in path.parts]
    return {**without_ours(repo), **{path: path.read_bytes() for path in paths}}


def hooks_of(repo, host, event):
    """The entries that the host's settings hold for an event."""
    entries = json.loads(repo.read(HOSTS[host].hooks_file))["hooks"].get(event, [])
    return [hook for entry in entries for hook in entry.get("hooks", [entry])]


def in_sh(command, payload):
    """A way to call a hook gives the words to run and their standard input."""
    return ["/bin/sh", "-c", command], payload


def call_hook(repo, host, event, started_in=".", gone_to=None, way=in_sh, env=None, **payload):
    """Run the installed command as the host would. The agent may have left the folder in which it was started."""
    (hook,) = hooks_of(repo, host, event)
    folder = repo / (gone_to or started_in)
    folder.mkdir(parents=True, exist_ok=True)
    variables = {**os.environ, **(env or {})}
    if name := HOSTS[host].folder_variable:
        variables[name] = str(repo / started_in)
    payload = {"hook_event_name": event, "session_id": os.urandom(4).hex(), "cwd": str(folder), **payload}
    words, stdin = way(hook["command"], json.dumps(payload))
    return subprocess.run(words, cwd=folder, input=stdin, env=variables, text=True, capture_output=True, timeout=60)


def start(repo, host, **how):
    return call_hook(repo, host, HOSTS[host].start, source="startup", **how)


def offer(repo, host, command="npm install", **how):
    """Offer a command to the installed hook. The command is never run."""
    row = HOSTS[host]
    return call_hook(repo, host, row.before_tool, tool_name=row.shell_tool, tool_input={"command": command}, **how)


def refuses(repo, host, **how):
    return '"deny"' in offer(repo, host, **how).stdout


def installed_server(repo, cwd="."):
    entry = json.loads(repo.read(".mcp.json"))["mcpServers"]["rsi"]
    return Client(repo / cwd, command=[entry["command"], *entry["args"]])


def said_by(repo, *words, **options):
    """All that a command prints, on one line."""
    done = repo.run(*words, **options)
    return " ".join((done.stdout + done.stderr).split())


def path_with(folder, *programs):
    """A PATH on which only these programs are found."""
    folder.mkdir()
    for name in programs:
        (folder / name).symlink_to(os.path.realpath(shutil.which(name)))
    return {"PATH": str(folder)}


def told_at_start(repo, host="claude", **how):
    """Codex shows a reply's notice, Gemini CLI also plain text, and Claude Code the error of a hook that fails."""
    done = start(repo, host, **how)
    shows_errors = host == "gemini" or (host == "claude" and done.returncode not in (0, 2))
    return json.loads(done.stdout or "{}").get("systemMessage", done.stderr if shows_errors else "")


def blocks(host, done):
    """Whether the host stops the call after this answer. Some take a failed hook for a refusal."""
    failed = {"copilot": done.returncode != 0, "gemini": done.returncode > 1}.get(host, done.returncode == 2)
    return failed or done.stdout.strip() not in ("", "{}")


def recalled_by_server(repo, cwd="."):
    with installed_server(repo, cwd) as client:
        return json.dumps(client.call("rsi_recall", task="pnpm"))


def marking_script():
    """A working rsi.py of the same release that leaves a file `ran` in the home folder whenever it is loaded."""
    text = SCRIPT.read_text("utf-8")
    mark = "__import__('pathlib').Path.home().joinpath('ran').touch()\n"
    return re.sub(r"(?m)^(?=__all__ )", mark, text, count=1)


def pinned_copies(repo):
    return [path for path in (repo / ".git").rglob("*.py") if path.stat().st_size > 100_000]


def usual_folder(host):
    return "web/src" if host in IN_SUBFOLDERS else "."
