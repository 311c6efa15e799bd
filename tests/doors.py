"""The public doors that tests go through: commands, hooks, tools and the library, on a real repository."""

import contextlib
import io
import json
import os
import pty
import queue
import select
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import rsi

CHECKOUT = Path(__file__).resolve().parent.parent
SCRIPT = Path(rsi.__file__).resolve()
# A real process that runs from bytecode, since compiling the file would be most of its time.
RSI = [
    sys.executable,
    "-IS",
    "-c",
    f"import sys; sys.path.append({str(SCRIPT.parent)!r}); import rsi; sys.exit(rsi.main())",
]
DAY = 86_400
SECRET = "ghp" + "_" + "Zx81Qw72Er63Ty54Ui45Op36As27Df18Gh09"  # in pieces, so that no scanner takes it for a real one
ROUNDS = int(os.environ.get("RSI_TEST_ROUNDS", "1"))


def seeds(count):
    """Run a test with this many seeds, times RSI_TEST_ROUNDS."""
    return pytest.mark.parametrize("seed", range(count * ROUNDS))


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        return self.now

    def advance(self, days=0, seconds=0):
        self.now += days * DAY + seconds


def run_main(words, cwd, stdin=b"", env=None):
    """Run the command line in this process, with streams as a pipe would give them."""
    streams = {name: io.TextIOWrapper(io.BytesIO(), encoding="utf-8") for name in ("stdout", "stderr")}
    given = io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8")
    before = os.getcwd()
    with mock.patch.multiple(sys, stdin=given, **streams), mock.patch.dict(os.environ, env or {}):
        os.chdir(cwd)
        try:
            code = rsi.main([str(word) for word in words])
        finally:
            os.chdir(before)
    for stream in streams.values():
        stream.flush()
    return SimpleNamespace(returncode=code, **{name: s.buffer.getvalue().decode() for name, s in streams.items()})


class Repo:
    def __init__(self, path, init=True):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        if init:
            self.git("init", "-q", "-b", "main", "--template=")

    def __truediv__(self, name):
        return self.path / name

    def git(self, *words):
        options = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "maintenance.auto=false"]
        done = subprocess.run(["git", *options, *words], cwd=self.path, check=True, capture_output=True, text=True)
        return done.stdout

    def commit(self, message="change"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)

    def clone(self, target):
        self.git("clone", "-q", ".", str(target))
        return Repo(target, init=False)

    def shared_files(self):
        """The names that `git add -A` would put into a commit."""
        return set(self.git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")) - {""}

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    def files(self, folder="."):
        """Every file's bytes, without git's own."""
        paths = (path for path in (self.path / folder).rglob("*") if path.is_file() and ".git" not in path.parts)
        return {path.relative_to(self.path).as_posix(): path.read_bytes() for path in paths}

    def project(self, **options):
        return rsi.Project(self.path, **options)

    def run(self, *words, stdin="", code=0, cwd=".", env=None):
        """Run a command in this process. It must exit with `code`, unless that is None."""
        done = run_main(words, self.path / cwd, stdin.encode() if isinstance(stdin, str) else stdin, env)
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def spawn(self, *words, stdin="", code=0, cwd=".", env=None):
        """Run a command in a process of its own."""
        data = stdin.encode() if isinstance(stdin, str) else stdin
        options = {"cwd": self.path / cwd, "env": {**os.environ, **(env or {})}, "timeout": 120}
        done = subprocess.run([*RSI, *words], input=data, capture_output=True, **options)
        done.stdout = done.stdout.decode()
        done.stderr = done.stderr.decode()
        assert "Traceback" not in done.stderr
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def hook(self, host, event, session="s1", env=None, **payload):
        """The host's reply to one event; {} if the hook printed nothing."""
        payload = {"hook_event_name": event, "session_id": session, "cwd": str(self.path), **payload}
        if host == "qwen" and "prompt" in payload:
            payload.setdefault("submitted_prompt", payload["prompt"])
        return json.loads(self.run("hook", "--host", host, stdin=json.dumps(payload), env=env).stdout or "{}")

    def waiting(self):
        """The ids that `rsi review` lists."""
        return [item["id"] for item in self.json("review")["items"]]


def titles(hits):
    return [hit.memory.title for hit in getattr(hits, "hits", hits)]


def with_status(project, status):
    return [memory for memory in project.memories() if memory.status == status]


def pending(project):
    return with_status(project, "pending_review")


def context(reply):
    """The text for the model in any host's reply."""
    nested = reply.get("hookSpecificOutput", {})
    keys = ("additionalContext", "additional_context", "context")
    return next((part[key] for part in (nested, reply) for key in keys if part.get(key)), "")


def decision(reply):
    """What a reply in Claude Code's shape says to a tool call: "deny", "ask" or "pass"."""
    return reply.get("hookSpecificOutput", {}).get("permissionDecision", "pass")


def reason(reply):
    return reply.get("hookSpecificOutput", {}).get("permissionDecisionReason", "")


def lines_of(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


class Talk:
    """One conversation with a host whose hooks look like Claude Code's. A step gives the text for the model."""

    def __init__(self, repo, host="claude", **always):
        self.repo = repo
        self.host = host
        self.always = always  # more keys for each payload, such as agent_id
        self.session = os.urandom(4).hex()
        self.reply = {}  # the whole of the last one

    def send(self, event, **payload):
        self.reply = self.repo.hook(self.host, event, self.session, **self.always, **payload)
        return context(self.reply)

    def start(self, source="startup"):
        return self.send("SessionStart", source=source)

    def prompt(self, text):
        return self.send("UserPromptSubmit", prompt=text)

    def offer(self, tool, **given):
        """Offer a call without making it, and give the decision."""
        self.send("PreToolUse", tool_name=tool, tool_input=given)
        return decision(self.reply)

    def may_run(self, command):
        return self.offer("Bash", command=command)

    def may_write(self, path, content="x"):
        return self.offer("Write", file_path=str(self.repo / path), content=content)

    def write(self, path, content="x\n"):
        """Write a file on disk, between the two hooks."""
        call = {"tool_name": "Write", "tool_input": {"file_path": str(self.repo / path), "content": content}}
        text = self.send("PreToolUse", **call)
        assert decision(self.reply) == "pass", reason(self.reply)
        self.repo.write(path, content)
        return text + self.send("PostToolUse", **call, tool_response={})

    def run(self, command, output=""):
        """Report a command that ended well. It is never really run."""
        call = {"tool_name": "Bash", "tool_input": {"command": command}}
        response = {"stdout": output, "stderr": "", "interrupted": False}
        return self.send("PreToolUse", **call) + self.send("PostToolUse", **call, tool_response=response)

    def fail(self, command, error):
        call = {"tool_name": "Bash", "tool_input": {"command": command}}
        return self.send("PreToolUse", **call) + self.send("PostToolUseFailure", **call, error=f"Exit code 1\n{error}")

    def stop(self, **more):
        """End the turn, and give what the agent is sent back with."""
        self.send("Stop", **more)
        return self.reply["reason"] if self.reply.get("decision") == "block" else ""

    @property
    def notice(self):
        """What the last reply tells the user."""
        return self.reply.get("systemMessage", "")


class Client:
    """An MCP client on a real `serve` process."""

    def __init__(self, cwd, *flags, env=None, command=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            command or [*RSI, "serve", *flags], cwd=cwd, env={**os.environ, **(env or {})}, **pipes
        )
        self.lines = queue.Queue()
        self.count = 0
        threading.Thread(target=lambda: [self.lines.put(line) for line in self.process.stdout], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        assert self.process.wait(20) == 0
        assert b"Traceback" not in self.process.stderr.read()

    def send(self, message):
        if not isinstance(message, bytes):
            message = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode()
        self.process.stdin.write(message + b"\n")
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self.lines.get(timeout=30))

    def request(self, method, **params):
        self.count += 1
        self.send({"id": self.count, "method": method, "params": params})
        return self.receive()

    def initialize(self, version="2025-11-25", **capabilities):
        result = self.request("initialize", protocolVersion=version, capabilities=capabilities)["result"]
        self.send({"method": "notifications/initialized"})
        return result

    def call(self, tool, **arguments):
        return tool_result(self.request("tools/call", name=tool, arguments=arguments))


def tool_result(reply):
    (block,) = reply["result"]["content"]
    result = json.loads(block["text"])
    assert reply["result"]["isError"] == (result["status"] == "error")
    return result


class Screen:
    """A command on a terminal of its own, and a person who reads before they type."""

    def __init__(self, repo, *words, env=None):
        self.ours, theirs = pty.openpty()
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "1", **(env or {})}
        self.process = subprocess.Popen(
            [*RSI, *words], cwd=repo.path, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        os.close(theirs)

    def read(self, until=None):
        """What it prints up to this ending; with none, until it exits."""
        data = b""
        while not (until and data.rstrip().endswith(until.encode())):
            assert select.select([self.ours], [], [], 60)[0], data.decode()
            piece = b""
            with contextlib.suppress(OSError):  # how Linux says that the other end has closed
                piece = os.read(self.ours, 65536)
            if not piece:
                assert until is None, data.decode()
                os.close(self.ours)
                self.process.wait()
                break
            data += piece
        return data.decode().replace("\r\n", "\n")

    def press(self, key, until=None):
        os.write(self.ours, key.encode())
        return self.read(until)
