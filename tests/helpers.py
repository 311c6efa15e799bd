"""What the tests share: a repository to act in, a clock, and an MCP client."""

import json
import os
import pty
import queue
import select
import subprocess
import sys
import threading
from pathlib import Path

import rsi

CHECKOUT = Path(__file__).resolve().parent.parent
SCRIPT = CHECKOUT / "rsi.py"
# A real process that runs from bytecode; compiling for each of the suite's processes would triple its time.
RSI = [sys.executable, "-IS", "-c", f"import sys; sys.path.append({str(CHECKOUT)!r}); import rsi; sys.exit(rsi.main())"]
DAY = 86_400
RULE = "Never use npm in this repo."
SECRET = "ghp" + "_" + "Zx81Qw72Er63Ty54Ui45Op36As27Df18Gh09"  # in pieces, so that no scanner takes it for a real one


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        return self.now

    def advance(self, days=0, seconds=0):
        self.now += days * DAY + seconds


class Repo:
    def __init__(self, path, init=True):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        if init:
            self.git("init", "-q", "-b", "main")

    def __truediv__(self, name):
        return self.path / name

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(
            ["git", *identity, *words], cwd=self.path, check=True, capture_output=True, text=True
        ).stdout

    def commit(self, message="change"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)

    def clone(self, target):
        self.git("clone", "-q", ".", str(target))
        return Repo(target, init=False)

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
        data = stdin.encode() if isinstance(stdin, str) else stdin
        environment = {**os.environ, **(env or {})}
        done = subprocess.run(
            [*RSI, *words], cwd=self.path / cwd, input=data, capture_output=True, env=environment, timeout=120
        )
        done.stdout = done.stdout.decode()
        done.stderr = done.stderr.decode()
        assert "Traceback" not in done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def hook(self, host, event, session="s1", **payload):
        """The host's reply to one event; None if the hook printed nothing."""
        payload = {"hook_event_name": event, "session_id": session, "cwd": str(self.path), **payload}
        if host == "qwen" and "prompt" in payload:
            payload.setdefault("submitted_prompt", payload["prompt"])
        printed = self.run("hook", "--host", host, stdin=json.dumps(payload)).stdout
        return json.loads(printed) if printed else None

    def events(self, kind):
        rows = map(json.loads, self.read(".rsi/logs/events.jsonl").splitlines())
        return [row for row in rows if row["kind"] == kind]


def titles(hits):
    return [hit.memory.title for hit in getattr(hits, "hits", hits)]


def with_status(project, status):
    return [memory for memory in project.memories() if memory.status == status]


def pending(project):
    return with_status(project, "pending_review")


def context(reply):
    """The text for the model in any host's reply, without the advice on saving that opens every conversation."""
    text = whole_context(reply).replace(f"{rsi.translate('en', rsi.WHAT_TO_SAVE)}\n", "")
    return text.replace("<rsi-memory>\n</rsi-memory>", "")


def whole_context(reply):
    reply = reply or {}
    return (
        reply.get("hookSpecificOutput", {}).get("additionalContext")
        or reply.get("additional_context")
        or reply.get("context", "")
    )


def lines_of(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def claude_turn(said, *commands):
    """A Claude Code transcript's rows for one turn. A command is its text, or its text and the error that it met."""
    rows = [{"type": "user", "origin": {"kind": "human"}, "promptSource": "typed", "message": {"content": said}}]
    for command in commands:
        text, error = (command, "") if isinstance(command, str) else command
        call = f"toolu_{os.urandom(4).hex()}"
        use = {"type": "tool_use", "id": call, "name": "Bash", "input": {"command": text}}
        output = f"Exit code 1\n{error}" if error else "ok"
        result = {"type": "tool_result", "tool_use_id": call, "is_error": bool(error), "content": output}
        rows += [
            {"type": "assistant", "message": {"content": [use]}},
            {"type": "user", "message": {"content": [result]}},
        ]
    return lines_of(*rows)


def end_turn(repo, text, session="s1", host="claude", event="Stop"):
    path = repo.path.parent / f"{session}.jsonl"
    with open(path, "a", encoding="utf-8") as transcript:
        transcript.write(text)
    return repo.hook(host, event, session, transcript_path=str(path))


def refused(repo, command="", *changes):
    store = rsi.open_store(rsi.Workspace(str(repo.path)))
    action = rsi.Action(store.workspace, command, changes)
    return any(any(rsi.breaches_of(guard, action)) for guard in rsi.binding_guards(store.refresh()).values())


def name_of(host, kind):
    return next(name for name, held in rsi.HOSTS[host].events.items() if held == kind)


def reply_to(repo, kind, host="claude", **more):
    """What the hook prints for one event, run in this process."""
    payload = {"hook_event_name": name_of(host, kind), "session_id": "s1", "cwd": str(repo.path), **more}
    return rsi.answer_hook(host, json.dumps({**payload, "submitted_prompt": more.get("prompt")}).encode())


def decision(repo, tool, **given):
    """What Claude Code's hook says to this call: "deny", "ask" or "pass"."""
    reply = json.loads(reply_to(repo, rsi.BEFORE_TOOL, tool_name=tool, tool_input=given) or "{}")
    return reply.get("hookSpecificOutput", {}).get("permissionDecision", "pass")


def denies(repo, command):
    """Whether Claude Code's hook stops this shell command."""
    reply = repo.hook("claude", "PreToolUse", tool_name="Bash", tool_input={"command": command}) or {}
    return reply.get("hookSpecificOutput", {}).get("permissionDecision") == "deny"


def without_ours(repo):
    return {name: data for name, data in repo.files().items() if not name.startswith((".rsi/", "rsi.py"))}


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
        data = (
            message
            if isinstance(message, bytes)
            else json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode()
        )
        self.process.stdin.write(data + b"\n")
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


class Talk:
    """One conversation, run in this process. Each step gives the text that the hooks add for the model."""

    def __init__(self, repo, host="claude"):
        self.repo = repo
        self.host = host
        self.session = os.urandom(4).hex()

    def send(self, kind, **more):
        return context(json.loads(reply_to(self.repo, kind, self.host, session_id=self.session, **more) or "{}"))

    def start(self, source="startup"):
        return self.send(rsi.START, source=source)

    def prompt(self, text):
        return self.send(rsi.PROMPT, prompt=text)

    def use(self, tool, **given):
        call = {"tool_name": tool, "tool_input": given}
        return self.send(rsi.BEFORE_TOOL, **call) + self.send(rsi.AFTER_TOOL, **call, tool_response="")

    def read(self, path):
        return self.use("Read", file_path=path)

    def edit(self, path, new="x", old=""):
        return self.use("Edit", file_path=path, old_string=old, new_string=new)

    def run(self, command):
        return self.use("Bash", command=command)

    def fail(self, command, error):
        return self.send(
            rsi.AFTER_TOOL,
            hook_event_name="PostToolUseFailure",
            tool_name="Bash",
            tool_input={"command": command},
            error=error,
        )

    def stop(self, **more):
        """The whole reply at the end of a turn."""
        return json.loads(reply_to(self.repo, rsi.TURN_END, self.host, session_id=self.session, **more) or "{}")


def passage_with(project, words):
    (found,) = [memory for memory in project.memories() if memory.is_passage and words in memory.content]
    return found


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
            try:
                piece = os.read(self.ours, 65536)
            except OSError:  # how Linux says that the other end has closed
                piece = b""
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


def on_terminal(repo, *words, env=None):
    return Screen(repo, *words, env=env).read()


def nominate(project, content, kind="convention", **more):
    """Give the id of a candidate that an agent proposed."""
    return project.call("rsi_knowledge_add", title="", content=content, content_type=kind, **more)["id"]
