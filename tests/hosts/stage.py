"""One user's scratch home and repository, in which rsi.py and a real host are run as that user would run them."""

import copy
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import offline
import pinned
from mock_model import ANSWER

SCRIPT = Path(os.environ.get("RSI_SCRIPT") or Path(__file__).parents[2] / "rsi.py").resolve()
UP, DOWN, ENTER = "\x1b[A", "\x1b[B", "\r"
GATEWAY = {"mode": "local", "bind": "loopback", "port": 8472, "auth": {"mode": "token", "token": "dummy"}}
GATEWAY_SESSION = """
"$0" gateway run &
until python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:8472/readyz')" 2>/dev/null; do
    kill -0 $! && sleep 1 || exit 1
done
"$0" agent --agent main --message "$1" && kill $! && wait
"""


def load_script():
    """rsi.py as a module, for tests that hold its rows against the real hosts."""
    spec = importlib.util.spec_from_file_location("rsi", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


rsi = load_script()


def long(text):
    """A memory too long to stand whole in the opening, so that its end comes only when something calls for it."""
    return "This holds in every case. " * 18 + text


class Stage:
    def __init__(self, folder, driver, clone_of=None):
        self.folder, self.driver = folder, driver
        self.home, self.root = folder / "home", folder / "My Projects" / "web shop"
        self.env = environment(folder, driver)
        self.root.mkdir(parents=True)
        self.set_host_up()
        if clone_of:
            self.run("git", "clone", "-q", clone_of.root, ".")
        else:
            self.run("git", "init", "-q")
            shutil.copy(SCRIPT, self.root / "rsi.py")

    def beside(self, driver):
        """The same person and repository, in another host."""
        other = copy.copy(self)
        other.folder, other.driver = self.folder / driver.name, driver
        other.home = other.folder / "home"
        other.env = environment(other.folder, driver)
        other.set_host_up()
        return other.install()

    def set_host_up(self):
        for name, content in self.driver.settings(str(self.root)).items():
            if self.driver.has_plugins and isinstance(content, str):
                content = content.replace("plugins = false", "plugins = true")
            self.write(self.home / name, content)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))

    def has(self, name):
        return (self.root / name).exists()

    def run(self, *words):
        done = subprocess.run(words, cwd=self.root, env=self.env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def rsi(self, *words):
        return self.run("python", "rsi.py", *words)

    def install(self, *hosts):
        self.rsi("install", *(hosts or [self.driver.host]))
        return self

    def add(self, kind, title, content, *flags):
        self.rsi("knowledge", "add", "--type", kind, "--title", title, "--content", content, *flags)

    def commit(self):
        self.run("git", "add", "-A")
        self.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Share memory")

    def pending(self, kind):
        return json.loads(self.rsi("review", "--type", kind, "--json"))["items"]

    def sent(self, cause):
        return [row for row in self.events("sent") if row.get("cause") == cause]

    def events(self, kind):
        path = self.root / ".rsi/logs/events.jsonl"
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [row for row in rows if row["kind"] == kind]

    def prompt(self, text, *calls, cwd=".", resume=False, subagent=()):
        """One turn in a process of its own, in which the model makes these calls, and a subagent those."""
        command = [pinned.program(self.driver.name), *self.driver.words(text, resume)]
        return self.launch(command, calls, cwd, subagent=subagent)

    def prompt_gateway(self, text, *calls, subagent=()):
        """As `prompt`, through OpenClaw's gateway, which is started away from the repository."""
        settings = self.home / ".openclaw/openclaw.json"
        self.write(settings, {**json.loads(settings.read_text()), "gateway": GATEWAY})
        command = ["sh", "-c", GATEWAY_SESSION, pinned.program("openclaw"), text]
        return self.launch(command, calls, cwd=self.home, subagent=subagent)

    def type_into_claude(self, text, until=ANSWER, calls=(), before_leaving=()):
        """Pass the trust dialogs, type one prompt when the status line is up, and leave once `until` is shown."""
        dialogue = [("trust this folder", [DOWN, ENTER])]
        if self.has(".mcp.json"):
            dialogue.append(("MCP server", [UP, UP, ENTER]))
        dialogue += [("🧠", [text, ENTER]), *before_leaving, (until, ["/exit", ENTER])]
        return self.launch([pinned.program("claude"), "--permission-mode", "default"], calls, dialogue=dialogue)

    def launch(self, command, calls=(), cwd=".", dialogue=(), subagent=()):
        scripts = {"main": calls, "subagent": subagent}
        result = offline.run(command, self.root / cwd, {**self.env, "PWD": str(self.root / cwd)}, scripts, dialogue)
        record = self.folder / f"run-{len(list(self.folder.glob('run-*')))}.json"
        self.write(record, result)
        report = f"{result['output'][-3000:]}\nThe requests are in {record}"
        assert result["code"] == 0, f"{self.driver.name}: {result['code']}\n{report}"
        assert self.events("error") == [], report
        assert not re.search(r"hook: .* Failed", result["output"]), report  # Codex says so, and still exits with 0
        return Run(result)


class Run:
    """What a host printed, and what it sent to the model."""

    def __init__(self, result, agent="main"):
        self.result = result
        self.output = result["output"]
        self.requests = [request for request in result["requests"] if request["agent"] == agent]

    @property
    def subagent(self):
        return Run(self.result, "subagent")

    def sent(self, step=0):
        """All the text of the request that came after this many tool calls."""
        bodies = [request["body"] for request in self.requests if request["step"] == step]
        assert bodies, f"the host stopped before step {step}:\n{self.output[-3000:]}"
        return "\n".join(texts_in(bodies[0]))

    def sent_by_the_host(self):
        """The first request without what the hooks added."""
        return re.sub(r"(?s)rsi-memory(>|&gt;)\n.*?/rsi-memory", "", self.sent())

    def sent_last(self):
        """All the text of the last request, which holds what sent the agent back."""
        return "\n".join(texts_in(self.requests[-1]["body"]))

    def first_step_with(self, text):
        """After how many tool calls the model first saw this text; None if it never did."""
        steps = sorted({request["step"] for request in self.requests})
        return next((step for step in steps if text in self.sent(step)), None)


def texts_in(value):
    if isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)
    elif isinstance(value, str):
        yield value


def environment(folder, driver):
    """Built from nothing, so that no key, account or setting of the person who runs the tests reaches a host."""
    for name in ("bin", "home", "tmp"):
        (folder / name).mkdir(parents=True)
    python = Path(sys.executable).resolve()
    for name, target in {"python": python, "python3": python, "node": pinned.node()}.items():
        (folder / "bin" / name).symlink_to(target)
    return {
        "PATH": f"{folder / 'bin'}:/usr/bin:/bin",
        "HOME": str(folder / "home"),
        "TMPDIR": str(folder / "tmp"),
        "LANG": "C.UTF-8",
        "SHELL": "/bin/bash",
        "TERM": "xterm-256color",
        "DO_NOT_TRACK": "1",
        "RSI_UNATTENDED": "0",  # a headless run stands in for a person at the keyboard
        "npm_config_offline": "true",  # else OpenCode spends a minute trying to fetch its plugin kit
        **driver.variables,
    }
