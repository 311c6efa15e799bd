"""Kill every writing command at random points, then run it again: python tests/bench/kills.py [KILLS]

A command runs in a fork of this process, which sends itself SIGKILL at a seeded step that changes the file system, or
some lines of Python after it. Nothing that was there may then be lost, and a second run must end as an unkilled one
does. To save time, the second run is made in this process, and only once for all the kills that leave the same files
(but see --rerun-all). A last trial kills writers that share a store. The exit code is 1 if anything failed.
"""

import argparse
import gc
import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from common import rsi

TMPFS = "/dev/shm"
SCRATCH = tempfile.TemporaryDirectory(prefix="rsi-kills-", dir=TMPFS if os.access(TMPFS, os.W_OK) else None)
WORLD = Path(SCRATCH.name).resolve() / "world"  # all that a command can change; put back before each kill
HOME = WORLD / "home"
REPO = WORLD / "repo"
PRINTED = WORLD.with_name("printed")
ERRORS = WORLD.with_name("errors")
PAYLOAD = WORLD.with_name("payload")

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.utime", "os.truncate", "os.link"}
LINES_AFTER = (0, 3, 10, 100, 1000)  # the most lines between the step and the kill; each is chosen as often
HANG_SECONDS = 60
WRITERS = 8
KILLS_PER_SHARED_KILL = 10
VARYING = rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ|bootstrap_run_id:\w+"
RANDOM = rb"[0-9a-f]{12,}|--[0-9a-f]{8}|\d+\.\d+"  # ids, and times in seconds
MEMORY_FILE = r"repo/\.rsi/memory/.*\.(?:md|yaml)"
COMPARED_FIELDS = ("tags", "terms", "paths", "supersedes", "personal", "deny_command", "deny_path", "deny_text")

NPM, HELM, CHART, SHIP, MINE = (digit * 32 for digit in "abcde")
HOSTS = ("claude", "codex", "cursor")


# ---- Running a command -----------------------------------------------------------------------------------------------


@dataclass
class Command:
    words: list[str]
    payload: dict | None = None  # a hook's input
    may_double: bool = False  # it adds, so if it was never acknowledged its memory may be there twice
    listing: Callable[[], list] = list  # what else must end the same, such as the states of the proposals


def command(*words, **options):
    return Command(list(words), **options)


def hook(event, session="s1", **fields):
    payload = {"hook_event_name": event, "session_id": session, "cwd": str(REPO), **fields}
    return command("hook", "--host", "claude", payload=payload)


@contextmanager
def streams_of(command):
    PAYLOAD.write_text(json.dumps(command.payload))
    with open(PAYLOAD) as payload, open(PRINTED, "w") as printed, open(ERRORS, "w") as errors:
        os.dup2(payload.fileno(), 0)
        with open(0, closefd=False) as sys.stdin, redirect_stdout(printed), redirect_stderr(errors):
            yield


def run_in_process(command):
    """Give its exit code. This also leaves its modules imported and its patterns compiled for the forks."""
    signal.alarm(HANG_SECONDS)
    try:
        with streams_of(command):
            return rsi.main(command.words)
    finally:
        signal.alarm(0)


def run_or_raise(command):
    if code := run_in_process(command):
        raise RuntimeError(f"{command.words} exited with {code}: {ERRORS.read_text()}{PRINTED.read_text()}")


def run(*words):
    run_or_raise(command(*words, "--json"))
    return json.loads(PRINTED.read_text())


def run_forked(command, work):
    """The exit code of `work` in a fork; minus the signal if it was killed."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.alarm(HANG_SECONDS)
        with streams_of(command):
            code = work()
        os._exit(code)
    except BaseException:
        ERRORS.write_text(traceback.format_exc())
    finally:
        os._exit(os.EX_SOFTWARE)


def is_step(event, arguments):
    """Whether an audit event announces a change to the file system."""
    if event == "open":
        return bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if event == "os.mkdir":
        return not os.path.isdir(arguments[0])
    return event in CHANGES


def count_steps(command):
    """Run it to its end, and say how many steps that took."""

    def work():
        steps = []
        sys.addaudithook(lambda event, arguments: steps.append(is_step(event, arguments)))
        code = rsi.main(command.words)
        print(f"\n{sum(steps)}")
        return code

    if run_forked(command, work):
        raise RuntimeError(f"{command.words} failed: {ERRORS.read_text()}")
    return int(PRINTED.read_text().split()[-1])


class Killer:
    """Runs a command until so many lines after one of its steps. If it ends first, it is killed as it exits."""

    def __init__(self, command, step, lines):
        self.command = command
        self.steps_left = step
        self.lines_left = lines

    def run(self):
        sys.addaudithook(self.on_event)
        code = rsi.main(self.command.words)
        if code == 0:
            print("done", flush=True)  # a hook may acknowledge by its exit alone
            self.die(sys._getframe())
        return code

    def on_event(self, event, arguments):
        if self.steps_left and is_step(event, arguments):
            self.steps_left -= 1
            if not self.steps_left:
                self.count_lines_from(sys._getframe(1))

    def count_lines_from(self, frame):
        if not self.lines_left:
            self.die(frame)
        for caller, _ in traceback.walk_stack(frame):
            caller.f_trace = self.on_line
        sys.settrace(self.on_line)

    def on_line(self, frame, event, _):
        if event == "line":
            self.lines_left -= 1
            if not self.lines_left:
                self.die(frame)
        return self.on_line

    def die(self, frame):
        ours = [
            f"{caller.f_code.co_name}:{line}"
            for caller, line in traceback.walk_stack(frame)
            if caller.f_code.co_filename == rsi.__file__
        ]
        print(" < ".join(ours[:6]) or "its exit", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


# ---- What a run leaves behind ----------------------------------------------------------------------------------------


def read_tree(folder=WORLD, prefix=""):
    """Each file's bytes by its relative name, and None for a folder, which comes before its files."""
    tree = {}
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            tree[prefix + entry.name] = None
            tree.update(read_tree(entry.path, f"{prefix}{entry.name}/"))
        else:
            descriptor = os.open(entry.path, os.O_RDONLY)  # `open` would make three times the system calls
            tree[prefix + entry.name] = os.read(descriptor, entry.stat().st_size)
            os.close(descriptor)
    return tree


def restore(tree):
    """Put the files back, touching only those that differ."""
    present = read_tree()
    for name in reversed(present):
        if name not in tree:
            remove = os.rmdir if present[name] is None else os.remove
            remove(WORLD / name)
    for name, data in tree.items():
        if name in present and present[name] == data:
            continue
        if data is None:
            os.mkdir(WORLD / name)
        else:
            (WORLD / name).write_bytes(data)


def is_compared(name):
    """People's files, the harness's slots, triggers and skills' scripts; not logs, caches or git's objects."""
    if "/.rsi/" in name:
        return bool(re.fullmatch(r"repo/\.rsi/(harness/\w+\.\w+|memory/.*\.sh|triggers/.*|\.gitignore)", name))
    return "/.git/" not in name or name.endswith("/info/exclude")


@lru_cache(1000)
def parse(name, data):
    """The memory in a file; None if it is unreadable."""
    try:
        return rsi.parse_memory(name.removeprefix("repo/.rsi/"), data.decode())
    except (rsi.Error, UnicodeError):
        return None


class State:
    """The files as they are now. It opens no store, which could repair what the second run has to repair."""

    def __init__(self):
        self.tree = read_tree()
        files = {name: data for name, data in self.tree.items() if data is not None}
        self.files = {name: data for name, data in files.items() if is_compared(name)}
        parsed = [parse(name, data) for name, data in files.items() if re.fullmatch(MEMORY_FILE, name)]
        self.memories = [memory for memory in parsed if memory]
        self.unreadable = len(parsed) - len(self.memories)


def outcome(state, before, listing):
    """What must be the same after any finished run, with the memories as the library gives them.

    Times and the ids of new memories vary, so they are masked. Those ids also decide the order of lines in AGENTS.md.
    """
    memories = project().memories()
    new_ids = {memory.id for memory in memories} - {memory.id for memory in before.memories}

    def masked(data):
        for identity in new_ids:
            data = data.replace(identity.encode(), b"*").replace(identity[:8].encode(), b"*")
        data = re.sub(VARYING, b"*", data)
        return b"".join(sorted(data.splitlines(keepends=True))) if new_ids else data

    parts = Counter(("listing", str(row), b"") for row in listing())
    for memory in memories:
        fields = [memory.fields.get(name) for name in COMPARED_FIELDS]
        facts = json.dumps([memory.id, memory.type, memory.content, fields]).encode()
        parts["memory", f"{memory.title[:40]!r} {memory.status}", masked(facts)] += 1
    for name, data in state.files.items():
        parts["file", re.sub(r"[0-9a-f]{8,}", "*", name), data if data == before.tree.get(name) else masked(data)] += 1
    return parts


def fingerprint(tree, before):
    """The same for two kills that left the same files, apart from ids, times and what a cache holds."""
    changes = [name.encode() for name in before.keys() - tree.keys()]
    for name, data in tree.items():
        if name not in before or data != before[name]:
            held = b"cached" if data and "/cache/" in name else data or b""
            changes.append(re.sub(VARYING + b"|" + RANDOM, b"*", name.encode() + b"=" + held))
    return tuple(sorted(changes))


def differences(found, wanted):
    extra = {f"{kind} {name}" for kind, name, _ in found - wanted}
    missing = {f"{kind} {name}" for kind, name, _ in wanted - found}
    return [
        *(f"{name} differs" for name in sorted(extra & missing)),
        *(f"{name} is missing" for name in sorted(missing - extra)),
        *(f"{name} is extra" for name in sorted(extra - missing)),
    ]


def losses(state, before, after):
    """What is gone that the command was not to remove. A memory that it does remove must be in a backup."""
    found = []
    held = {(memory.id, memory.content) for memory in state.memories}
    final = {memory.id: memory.content for memory in after.memories}
    for memory in before.memories:
        if memory.id in final:
            kept = (memory.id, memory.content) in held or (memory.id, final[memory.id]) in held
        else:
            kept = any(memory.content.encode() in data for data in state.tree.values() if data)
        if not kept:
            found.append(f"memory {memory.title!r} is lost")
    if state.unreadable > max(before.unreadable, after.unreadable):
        found.append("a memory file is unreadable")
    for name, data in before.files.items():
        now = state.tree.get(name) or b""
        if now != data:
            staying = set(data.splitlines()) & set((after.tree.get(name) or b"").splitlines())
            if not staying <= set(now.splitlines()):
                found.append(f"file {name} lost lines")
    return found


# ---- The repository that each case starts from -----------------------------------------------------------------------


def write(name, text):
    path = REPO / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return str(path)


def git(*words):
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.com"]
    subprocess.run(["git", *identity, *words], cwd=REPO, check=True, capture_output=True)


def project():
    return rsi.Project(REPO)


def start_world():
    """A guard, two rules, a skill with a script, a personal note and a person's own settings."""
    shutil.rmtree(WORLD, ignore_errors=True)
    HOME.mkdir(parents=True)
    write("AGENTS.md", "# Notes\n\nWritten by a person.\n")
    write(".claude/settings.json", json.dumps({"statusLine": {"type": "command", "command": "date"}}, indent=2) + "\n")
    write(".codex/config.toml", '# Mine\nmodel = "mine"\n')
    os.chdir(REPO)
    git("init", "-q", "--template=")
    project().add("No npm", "Never use npm; use pnpm.", "prohibition", id=NPM, deny_command=["npm install"])
    project().add("Helm", "Deploy every service with helm.", id=HELM)
    project().add("Charts", "The helm charts are under deploy.", id=CHART)
    project().add("Mine", "I like short answers.", id=MINE, personal=True)
    skill = project().add("ship", "Tag the release and push it.", "skill", id=SHIP)
    write(f".rsi/{os.path.dirname(skill.path)}/tag.sh", "git tag next\n")


def nominate_three():
    """Two prohibitions and a skill, of which one replaces an active rule."""
    add = project().call
    add("rsi_knowledge_add", title="No force", content="Never force a push.", content_type="prohibition")
    add("rsi_knowledge_add", title="rotate", content="Rotate the signing keys.", content_type="skill")
    fields = f"type: prohibition\ntitle: No helm\nsupersedes: [{HELM}]\ndeny_command: [helm]"
    write(".rsi/memory/pending/prohibitions/no-helm.md", f"---\n{fields}\n---\nNever run helm by hand.\n")


def make_untidy():
    project().add("No npm", "Never use npm; use pnpm.", "prohibition", id="f" * 32, deny_command=["npm install"])
    project().add("Helm", "Deploy every service with helm.", id="1" * 32, tags=["twin"])
    write(".rsi/memory/conventions/misfiled.md", "---\ntype: prohibition\n---\nNever skip review.\n")
    write(".rsi/memory/conventions/broken.md", '---\ntitle: "Unclosed\n---\nKeep commits small.\n')
    old = {"id": "old", "ts": "2020-01-01T00:00:00Z", "kind": "recall"}
    with open(REPO / ".rsi/logs/events.jsonl", "a") as log:
        log.write(json.dumps(old) + "\n")
    run("sync")


def write_guides():
    write("CLAUDE.md", "- Never run helm by hand.\n- Keep the charts small.\n")
    write("CONTRIBUTING.md", "- Always format SQL with `sqlfluff`.\n- Never edit `gen/`.\n")


def write_transcript():
    """A turn with a standing rule and a command that was fixed."""
    said = {"content": "Never use yarn in this repo. Now fix the build."}
    rows = [{"type": "user", "cwd": str(REPO), "sessionId": "s1", "message": said}]
    failure = "Exit code 1\nModuleNotFoundError: No module named 'yaml'"
    for number, (line, output) in enumerate([("pytest", failure), ("pip install pyyaml", "ok"), ("pytest", "ok")]):
        use = {"type": "tool_use", "id": f"t{number}", "name": "Bash", "input": {"command": line}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "is_error": output == failure, "content": output}
        rows.append({"type": "assistant", "message": {"content": [use]}})
        rows.append({"type": "user", "message": {"content": [result]}})
    return write(HOME / ".claude/projects/repo/s1.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def propose(slot, target, after):
    reply = project().call("rsi_review", action="propose", slot=slot, target=target, after=after, reason="a trial")
    return reply["proposal"]["id"]


def propose_rule():
    return propose("knowledge", NPM, {"content": "Never use npm or npx; use pnpm."})


def proposals():
    rows = project().call("rsi_review", action="list")["proposals"]
    return [(row["slot"], row["status"]) for row in rows]


def cue_lines():
    return (REPO / ".rsi/MEMORY.md").read_text().splitlines()


def conflicts():
    return [row["status"] for row in project().call("rsi_conflicts", action="list", status="all")["data"]["conflicts"]]


def findings():
    return [row["status"] for row in project().call("rsi_memory_health", action="list")["findings"]]


# ---- The cases: each prepares the repository, and gives the command to kill ------------------------------------------

CASES = {}


def case(prepare):
    CASES[prepare.__name__.replace("_", "-")] = prepare
    return prepare


@case
def init():
    shutil.rmtree(REPO / ".rsi")
    return command("init")


@case
def first_add():
    shutil.rmtree(REPO / ".rsi")
    return command("knowledge", "add", "--content", "Indent with tabs.", may_double=True)


@case
def add_guard():
    flags = ["--type", "prohibition", "--content", "Never use yarn.", "--deny-command", "yarn"]
    return command("knowledge", "add", *flags, may_double=True)


@case
def add_personal():
    return command("knowledge", "add", "--content", "Answer me in French.", "--personal", may_double=True)


@case
def add_replacement():
    flags = ["--content", "Deploy with kustomize.", "--supersedes", HELM]
    return command("knowledge", "add", *flags, may_double=True)


@case
def agent_add():
    arguments = {"title": "Ports", "content": "The API listens on 8080.", "content_type": "documentation"}
    return command("call", "rsi_knowledge_add", json.dumps(arguments), may_double=True)


@case
def update():
    return command("knowledge", "update", NPM, "--content", "Never use npm or npx.", "--deny-command", "npx")


@case
def merge():
    other = project().add("No npx", "Never use npx.", "prohibition", deny_command=["npx"], tags=["node"])
    return command("knowledge", "merge", NPM, other.id, CHART, "--keep-id", NPM)


@case
def delete_guard():
    return command("knowledge", "delete", NPM)


@case
def delete_skill():
    return command("knowledge", "delete", SHIP)


@case
def approve_all():
    nominate_three()
    return command("review", "approve", "--all")


@case
def approve_named():
    nominate_three()
    waiting = [memory.id for memory in project().memories() if memory.status == "pending_review"]
    return command("review", "approve", *waiting)


@case
def review_undo():
    run_or_raise(approve_all())
    return command("review", "undo")


@case
def reject():
    nominate_three()
    return command("review", "reject", "--all")


@case
def remember_hook():
    return hook("UserPromptSubmit", prompt="remember: never push to main")


@case
def turn_end_hook():
    return hook("Stop", transcript_path=write_transcript())


@case
def end_hook():
    make_untidy()
    for number in range(4):  # upkeep is due at the fifth
        run_or_raise(hook("SessionEnd", f"earlier{number}"))
    return hook("SessionEnd", transcript_path=write_transcript())


@case
def learn_history():
    write_transcript()
    return command("learn", "history", "--consent")


@case
def teach():
    lesson = {"error_signature": "port is taken", "wrong_action": "Retried", "correct_fix": "Stop the old server"}
    return command("learn", "teach_record", "--lesson", json.dumps(lesson), may_double=True)


@case
def feedback():
    token = project().recall("deploy with helm").feedback_token
    arguments = {"feedback_token": token, "action": "rejected", "comment": "Never deploy on Fridays"}
    return command("call", "rsi_feedback", json.dumps(arguments))


@case
def bootstrap():
    write_guides()
    return command("bootstrap", "--local-judge")


@case
def accept():
    run_or_raise(bootstrap())
    return command("knowledge", "accept")


@case
def relearn():
    run_or_raise(accept())
    write("CONTRIBUTING.md", "- Always format SQL with `pgformatter`.\n")
    return command("bootstrap", "--local-judge", "--relearn")


@case
def triggers():
    write_guides()
    passages = rsi.passage_memories("CLAUDE.md", "- Never run helm by hand.\n- Keep the charts small.\n", [], {})
    return command(
        "knowledge", "triggers", "--rules", json.dumps([{"id": each.id, "terms": ["ship"]} for each in passages])
    )


@case
def tidy():
    run_or_raise(triggers())
    write("CLAUDE.md", "- Keep the charts small.\n")
    return command("knowledge", "tidy")


@case
def import_markdown():
    for name, text in (("redis", "Sessions are in Redis."), ("utc", "Store times in UTC."), ("ci", "CI runs nightly.")):
        write(f"notes/{name}.md", text + "\n")
    return command("import", "notes")


@case
def migrate():
    for digit, kind, path in (("2", "prohibition", "prohibitions/p.yaml"), ("3", "skill", "skills/old/skill.yaml")):
        write(f".rsi/memory/{path}", f"id: '{digit * 32}'\ntype: {kind}\ntitle: old-{kind}\ncontent: An old {kind}\n")
    write(".rsi/catalog.yaml", f"edges:\n- from: '{'2' * 32}'\n  to: {HELM}\n  rel: supersedes\n")
    with closing(sqlite3.connect(REPO / ".rsi/rsi.db")) as database, database:
        database.execute("create table knowledge_items (id, title, content, content_type, tags, status)")
        rows = [("7", "One", "The first row", "faq", "[]", "active"), ("8", "Two", "Another", "faq", "[]", "active")]
        database.executemany("insert into knowledge_items values (?, ?, ?, ?, ?, ?)", rows)
    run("sync")
    return command("memory", "migrate")


@case
def reindex():
    write(".rsi/memory/conventions/by-hand.md", "Keep commits small.\n")
    return command("memory", "reindex", listing=cue_lines)


@case
def dream():
    make_untidy()
    return command("dream")


@case
def dream_undo():
    run_or_raise(dream())
    return command("dream", "--undo")


@case
def harness_propose():
    return command(
        "harness", "propose", "strategy", "top_n", "4", "--reason", "noise", listing=proposals, may_double=True
    )


@case
def harness_generate():
    token = project().recall("the padlock went red").feedback_token
    project().call("rsi_feedback", feedback_token=token, action="ignored", missed=[HELM])
    return command("harness", "generate", listing=proposals)


@case
def harness_approve_setting():
    return command("harness", "approve", propose("strategy", "top_n", 2), listing=proposals)


@case
def harness_approve_rule():
    return command("harness", "approve", propose_rule(), listing=proposals)


@case
def harness_approve_skill():
    identity = propose("skill", "", {"title": "rotate-keys", "content": "1. Rotate the keys"})
    return command("harness", "approve", identity, listing=proposals)


@case
def harness_reject():
    return command("harness", "reject", propose_rule(), listing=proposals)


@case
def harness_rollback():
    identity = propose_rule()
    run("harness", "approve", identity)
    return command("harness", "rollback", identity, listing=proposals)


@case
def harness_switch():
    run("harness", "approve", propose("strategy", "top_n", 2))
    run("harness", "approve", propose_rule())
    return command("harness", "switch", "1", listing=proposals)


@case
def harness_export():
    run("harness", "approve", propose("strategy", "top_n", 2))
    return command("harness", "export", "bundle")


@case
def harness_import():
    run_or_raise(harness_export())
    shutil.rmtree(REPO / ".rsi")
    return command("harness", "import", "bundle", listing=proposals)


@case
def conflicts_resolve():
    project().add("Tabs", "Indent with tabs", created_at="2021-01-01T00:00:00Z")
    project().add("No tabs", "Never indent with tabs", "prohibition", created_at="2020-01-01T00:00:00Z")
    run("conflicts", "scan")
    (conflict,) = run("conflicts", "list")["data"]["conflicts"]
    return command("conflicts", "resolve", conflict["id"], "keep_item", listing=conflicts)


@case
def health_resolve():
    write("ops.md", "Never keep logs past fourteen days.\n")
    project().add("Logs", "Never keep logs past fourteen days.", "prohibition", source="ops.md")
    os.remove(REPO / "ops.md")
    run("health", "scan")
    (finding,) = run("health", "list")["findings"]
    return command("health", "resolve", finding["id"], "archive", listing=findings)


@case
def install():
    run("uninstall")
    return command("install", *rsi.HOSTS, "--statusline")


@case
def uninstall():
    run_or_raise(install())
    return command("uninstall", *rsi.HOSTS)


@case
def uninstall_detected():
    return command("uninstall")


@case
def sync():
    write(".rsi/memory/prohibitions/by-hand.md", "Never commit build output.\n")
    write(".rsi/memory/skills/lint/SKILL.md", "---\nname: lint\ndescription: Lint it\n---\nRun the linter.\n")
    shutil.rmtree(REPO / ".rsi/memory/skills/ship")
    return command("sync")


@case
def report():
    return command("report", "report.html")


@case
def wipe():
    nominate_three()
    return command("wipe", "--yes")


# ---- Killing one command ---------------------------------------------------------------------------------------------


class Trial:
    """One case, with what it looks like before and after a run that is left alone."""

    def __init__(self, prepare, rerun_all):
        self.rerun_all = rerun_all
        self.verdicts = {}  # the faults of the second run, by the fingerprint of what the kill left
        start_world()
        run("install", *HOSTS)
        os.remove(REPO / "rsi.py")  # no case runs this copy, and comparing it after each kill takes time
        self.command = prepare()
        self.before = State()
        untouched = self.outcome(self.before)
        restore(self.before.tree)
        run_or_raise(self.command)
        self.after = State()
        self.finished = self.outcome(self.after)
        if self.finished == untouched:
            raise RuntimeError(f"{self.command.words} changes nothing that is compared")
        self.allowed = [self.finished]
        if self.command.may_double:
            run_in_process(self.command)
            self.allowed.append(self.outcome(State()))
        restore(self.before.tree)
        self.steps = count_steps(self.command)
        if varying := differences(self.outcome(State()), self.finished):
            raise RuntimeError(f"two unkilled runs of {self.command.words} disagree: {varying}")

    def outcome(self, state):
        return outcome(state, self.before, self.command.listing)

    def kill(self, seed):
        """Where it was killed, and what went wrong."""
        dice = random.Random(seed)
        killer = Killer(self.command, dice.randint(1, self.steps), dice.randint(0, dice.choice(LINES_AFTER)))
        restore(self.before.tree)
        code = run_forked(self.command, killer.run)
        place = last_error()
        if code != -signal.SIGKILL:
            return place, [f"it ended by itself with {code}"]
        try:
            return place, self.check_acknowledged() if PRINTED.stat().st_size else self.check_interrupted()
        except Exception as error:
            return place, [f"the second run, or reading the store, raised {error!r}"]

    def check_acknowledged(self):
        return [f"acknowledged, but {fault}" for fault in differences(self.outcome(State()), self.finished)]

    def check_interrupted(self):
        state = State()
        left = fingerprint(state.tree, self.before.tree)
        faults = [f"after the kill, {loss}" for loss in losses(state, self.before, self.after)]
        if self.rerun_all or left not in self.verdicts:
            self.verdicts[left] = self.check_second_run()
        return faults + self.verdicts[left]

    def check_second_run(self):
        faults = []
        code = run_in_process(self.command)
        if code not in (0, 1):  # 1 may say that it is done already, and the state shows whether that is true
            faults.append(f"the second run ended with {code}: {last_error()}")
        state = State()
        faults += losses(state, self.before, self.after)
        found = self.outcome(state)
        if found not in self.allowed:
            faults += differences(found, self.finished)
        return faults


def last_error():
    return ERRORS.read_text().strip().rpartition("\n")[2]


def kill_case(name, seeds, rerun_all):
    """Print the case's line and each distinct failure, and give the number of kills that failed."""
    trial = Trial(CASES[name], rerun_all)
    gc.freeze()  # or a fork's first collection copies every page
    started = time.monotonic()
    failures = defaultdict(list)
    for seed in seeds:
        place, faults = trial.kill(seed)
        if faults:
            failures["; ".join(faults[:4])].append((seed, place))
    failed = sum(map(len, failures.values()))
    counts = f"{trial.steps:>5} {len(seeds):>5} {len(trial.verdicts):>6} {failed:>6}"
    print(f"{name:<24} {counts} {time.monotonic() - started:>7.1f}", flush=True)
    for faults, kills in failures.items():
        seed, place = kills[0]
        print(f"    {len(kills)} x {faults}\n        kills.py 1 --only {name} --seed {seed}   killed in {place}")
    return failed


# ---- Killing writers that share a store ------------------------------------------------------------------------------


def start_writer(receipts):
    """A child that adds, edits and retires memories, and writes down each add that returned."""
    if child := os.fork():
        return child
    try:
        shared = project()
        while True:
            memory = shared.add("Note", os.urandom(8).hex(), "documentation")
            os.write(receipts, f"{memory.id} {memory.content}\n".encode())
            shared.call("rsi_knowledge_update", id=memory.id, tags=["edited"])
            shared.call("rsi_knowledge_delete", id=memory.id)
    finally:
        os._exit(1)


def kill_writer(child):
    """Whether it was still running, and had not failed by itself."""
    os.kill(child, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def kill_writers(count, seed):
    """Print the result, and give the number of faults. These kills go by the clock, so a seed does not repeat them."""
    start_world()
    dice = random.Random(seed)
    receipts = os.open(WORLD / "receipts", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    writers = [start_writer(receipts) for _ in range(WRITERS)]
    failed = 0
    try:
        for _ in range(count):
            time.sleep(dice.uniform(0, 0.08))
            failed += not kill_writer(writers.pop(dice.randrange(WRITERS)))
            writers.append(start_writer(receipts))
    finally:
        failed += sum(not kill_writer(child) for child in writers)
    acknowledged = (WORLD / "receipts").read_text().splitlines()
    stored = [f"{memory.id} {memory.content}" for memory in project().memories()]
    lost = len(set(acknowledged) - set(stored))
    doubled = len(stored) - len(set(stored))
    unreadable = len(project().call("rsi_memory_health", action="scan")["unreadable"])
    print(f"{count} more kills among {WRITERS} writers, {len(acknowledged)} acknowledged adds:", end=" ")
    print(f"{lost} lost, {doubled} doubled, {unreadable} unreadable, {failed} writers failed")
    return lost + doubled + unreadable + failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=10_000, help="how many, shared among the cases")
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help=f"of: {' '.join(CASES)}")
    parser.add_argument("--seed", type=int, default=0, help="that of the first kill; each later one adds 1")
    parser.add_argument("--rerun-all", action="store_true", help="make a second run after every kill")
    options = parser.parse_args()

    for name in set(os.environ) - {"PATH"}:  # a host's variable could lead rsi.py out of the scratch folder
        del os.environ[name]
    os.environ.update(HOME=str(HOME), LANG="C.UTF-8")

    names = options.only or list(CASES)
    seeds = range(options.seed, options.seed + options.kills)
    print(f"{'Case':<24} Steps Kills States Failed Seconds")
    failed = sum(kill_case(name, seeds[number :: len(names)], options.rerun_all) for number, name in enumerate(names))
    print(f"{options.kills} kills of {len(names)} commands: {failed} failed")
    if not options.only:
        failed += kill_writers(options.kills // KILLS_PER_SHARED_KILL, options.seed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
