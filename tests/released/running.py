"""Run the imported rsi.py as a program would: by its command line, or as an MCP server.

In the tests `rsi` is this checkout's; under record.py it is a release.
"""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import rsi

SCRIPT = Path(rsi.__file__)
LAUNCH = f"import sys; sys.path.append({str(SCRIPT.parent)!r}); import rsi; sys.exit(rsi.main())"
PROCESS = [sys.executable, "-IS", "-c", LAUNCH]  # an import runs from bytecode, and a script does not
READ_STDIN = {"serve", "--then-start", "hook", "statusline", "-"}  # a command line with one of these words


@contextmanager
def fresh_account(folder):
    """An empty home and no stray variables. The `python3` of installed commands is the Python that runs now."""
    for name in ("home", "bin"):
        (folder / name).mkdir()
    (folder / "bin/python3").symlink_to(os.path.realpath(sys.executable))
    path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    with mock.patch.dict(os.environ, {"HOME": str(folder / "home"), "PATH": path, "LANG": "C.UTF-8"}, clear=True):
        yield


def run(folder, words, stdin=""):
    """One command line, with its output piped. It gets a process only if it reads stdin: there are hundreds."""
    if READ_STDIN.intersection(words):
        return run_process(folder, [*PROCESS, *words], stdin)
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    stderr = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    before = os.getcwd()
    os.chdir(folder)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            code = rsi.main(list(words))
    finally:
        os.chdir(before)
    return subprocess.CompletedProcess(words, code, written_to(stdout), written_to(stderr))


def written_to(stream):
    stream.flush()
    return stream.buffer.getvalue().decode()


def run_process(folder, command, stdin=""):
    variables = dict(os.environ)  # an inherited environment may also hold the COLUMNS that readline sets
    done = subprocess.run(
        command, cwd=folder, env=variables, input=stdin, capture_output=True, encoding="utf-8", timeout=60
    )
    assert "Traceback" not in done.stderr
    return done


def result_of(folder, *words):
    """The JSON of a command that must succeed."""
    done = run(folder, [*words, "--json"])
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


# Each host's names for the event before a tool, for its shell tool, and for the event at a prompt.
HOST_WORDS = {
    "claude": ("PreToolUse", "Bash", "UserPromptSubmit"),
    "codex": ("PreToolUse", "Bash", "UserPromptSubmit"),
    "cursor": ("preToolUse", "Shell", "beforeSubmitPrompt"),
    "qoder": ("PreToolUse", "Bash", "UserPromptSubmit"),
    "gemini": ("BeforeTool", "run_shell_command", "BeforeAgent"),
    "opencode": ("before", "bash", "prompt"),
    "pi": ("before", "bash", "prompt"),
    "hermes": ("before", "terminal", "prompt"),
    "openclaw": ("before", "exec", "prompt"),
}


def command_event(host, folder, command):
    """What a host sends before it runs a shell command."""
    name, tool, _ = HOST_WORDS[host]
    return host_event(name, folder, tool_name=tool, tool_input={"command": command})


def prompt_event(host, folder, prompt):
    _, _, name = HOST_WORDS[host]
    return host_event(name, folder, prompt=prompt)


def host_event(name, folder, **details):
    """Each event opens a conversation of its own, so that none is taken for a repeat."""
    return json.dumps({"hook_event_name": name, "session_id": os.urandom(8).hex(), "cwd": str(folder), **details})
