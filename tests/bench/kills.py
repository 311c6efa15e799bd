"""Kill each writing command at random points, then run it again: python tests/bench/kills.py [KILLS [CASE...]]

A command runs in a fork, which kills itself at a seeded change to the file system, or some calls after it. Nothing may
then be lost, and a second run must end as an unkilled one does. A last trial kills writers that share a store.
The exit code is 1 if anything failed.
"""

import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from common import SCRATCH, Repo, Talk

WORLD = Path(SCRATCH.name).resolve() / "world"  # all that a command can change; it is put back before each kill
SAVED = WORLD.with_name("saved")
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.chmod"}
CALLS_AFTER = (0, 10, 100, 1000)  # the most between the change and the kill; each is chosen as often
NOT_COMPARED = r"/\.git/(?!info/|rsi/pin/rsi\.py)|\.tmp$|/\.rsi/(?:backup/wipe[^/]*/)?(?:cache|logs|state|sources|audit|MEMORY\.md)"
VARYING = rb'"?\b(?:[\da-f]{32}|[\da-f]{8})\b"?|\d{4}-\d\d-\d\dT[\d:]{8}Z'  # new ids, quoted or not, and times
WRITERS = 8
NPM, HELM, CHART, SHIP, MINE = (letter * 32 for letter in "abcde")

APPROVE = "review approve --all"
PROPOSE = "harness propose strategy top_n 2 --reason noise"
APPLY = "harness approve PROPOSAL"
CASES = {  # the last command is killed, after those before it have run
    "add": ["knowledge add --content Indent-with-tabs"],
    "add-guard": ["knowledge add --content No-yarn --deny-command yarn"],
    "add-personal": ["knowledge add --content French --personal"],
    "replace": [f"knowledge add --content Kustomize --supersedes {HELM}"],
    "agent-add": ['call rsi_knowledge_add {"content":"No-yarn","said":"never,use,yarn","deny_command":["yarn"]}'],
    "update": [f"knowledge update {NPM} --content No-npx --deny-command npx"],
    "merge": [f"knowledge merge {HELM} {CHART}"],
    "delete-guard": [f"knowledge delete {NPM}"],
    "delete-skill": [f"knowledge delete {SHIP}"],
    "approve": [APPROVE],
    "reject": ["review reject --all"],
    "share": [f"review share {MINE}"],
    "undo": [APPROVE, "review undo"],
    "remember": ["PROMPT remember: never push to main"],
    "bootstrap": ["bootstrap --local-judge"],
    "import": ["import notes"],
    "migrate": ["memory migrate"],
    "dream": ["dream"],
    "dream-undo": ["dream", "dream --undo"],
    "propose": [PROPOSE],
    "apply": [PROPOSE, APPLY],
    "rollback": [PROPOSE, APPLY, "harness rollback PROPOSAL"],
    "export": [PROPOSE, APPLY, "harness export bundle"],
    "import-bundle": [PROPOSE, APPLY, "harness export bundle", "harness rollback PROPOSAL", "harness import bundle"],
    "install": ["uninstall", "install claude codex cursor opencode --statusline"],
    "uninstall": ["uninstall"],
    "restore": ["CLEAN", "restore"],
    "wipe": ["wipe --yes"],
}
FILES = {
    "AGENTS.md": "# Notes\n\nWritten by a person.\n",
    "CONTRIBUTING.md": "- Always format SQL with `sqlfluff`.\n- Never edit `gen/`.\n",
    ".claude/settings.local.json": '{\n  "statusLine": {"type": "command", "command": "date"},\n  "model": "mine"\n}\n',
    ".codex/config.toml": '# Mine\nmodel = "mine"\n',
    "notes/redis.md": "Sessions are in Redis.\n",
    "notes/utc.md": "Store times in UTC.\n",
    ".rsi/memory/skills/ship/tag.sh": "git tag next\n",
    ".rsi/memory/conventions/misfiled.md": "---\ntype: prohibition\n---\nNever skip review.\n",
    ".rsi/memory/conventions/lapsed.md": "---\nuntil: 2020-01-01\n---\nWait for the freeze to end.\n",
    ".rsi/memory/pending/prohibitions/helm.md": f"---\nsupersedes: [{HELM}]\ndeny_command: [helm]\n---\nNever run helm.\n",
    ".rsi/memory/pending/skills/rotate/SKILL.md": "---\nname: rotate\n---\nRotate the signing keys.\n",
}


def new_world():
    shutil.rmtree(WORLD, ignore_errors=True)
    repo = Repo(WORLD / "repo")
    project = repo.project()
    project.add("No npm", "Never use npm; use pnpm.", "prohibition", id=NPM, deny_command=["npm install"])
    project.add("Helm", "Deploy every service with helm.", id=HELM)
    project.add("Charts", "The helm charts are under deploy.", id=CHART)
    project.add("ship", "Tag the release and push it.", "skill", id=SHIP)
    project.add("Mine", "I like short answers.", id=MINE, personal=True)
    for name, text in FILES.items():
        repo.write(name, text)
    repo.run("install", "claude", "codex", "cursor")
    return repo


def prepare(repo, line):
    """Return one step of a case as a function."""
    if line == "CLEAN":
        return lambda: repo.git("clean", "-fdX")
    if line.startswith("PROMPT "):
        return lambda: Talk(repo).prompt(line.removeprefix("PROMPT "))
    if line == "memory migrate":
        repo.write(".rsi/memory/prohibitions/old.yaml", "id: old1\ntitle: Old\ncontent: Never use FTP.\n")
        repo.write(".rsi/memory/skills/old/skill.yaml", "id: old2\ntitle: older\ncontent: Copy the files.\n")
    if "PROPOSAL" in line:
        line = line.replace("PROPOSAL", proposals(repo)[0]["id"])
    return lambda: repo.run(*line.split(), code=None)


def proposals(repo):
    return repo.json("harness", "list")["proposals"]


def held_lines():
    """Each line with its file, read without rsi.py, which might repair something. In the store a line may move."""
    lines = set()
    for path in WORLD.rglob("*"):
        name = path.relative_to(WORLD).as_posix()
        if path.is_file() and not re.search(NOT_COMPARED, name):
            place = "store" if re.search(r"/\.rsi/(?:memory|backup)/", name) else name
            lines.update((place, line) for line in re.sub(VARYING, b"*", path.read_bytes()).splitlines())
    return lines


def outcome(repo):
    """What a user can see: the files, the memories, the queue and the proposals."""
    seen = Counter(held_lines())
    seen.update(("waits", item["kind"]) for item in repo.json("review")["items"])
    seen.update(("proposal", item["status"]) for item in proposals(repo))
    seen.update((each.status, each.type, each.content) for each in repo.project().memories())
    return seen


def run_killed(step, changes, calls):
    """Run a step in a fork that dies so many calls after its so-manieth change. Return how many changes it made."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes_made = itertools.count(1)
    calls_made = itertools.count()

    def on_call(*_):
        if next(calls_made) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(changes_made) == changes:
            sys.setprofile(on_call)

    try:
        sys.addaudithook(on_event)
        step()
    finally:
        os._exit(min(next(changes_made) - 1, 255))


def put_back():
    shutil.rmtree(WORLD)
    shutil.copytree(SAVED, WORLD)


def kill_case(name, kills):
    """Print each distinct fault, and return the number of kills that had one."""
    repo = new_world()
    for line in CASES[name][:-1]:
        prepare(repo, line)()
    step = prepare(repo, CASES[name][-1])
    shutil.rmtree(SAVED, ignore_errors=True)
    shutil.copytree(WORLD, SAVED)
    before = held_lines()
    untouched = outcome(repo)
    put_back()
    changes = run_killed(step, 0, 0)
    staying = before & held_lines()
    finished = outcome(repo)
    assert finished != untouched, f"{name} changes nothing"
    faults = Counter()
    dice = random.Random(name)
    for _ in range(kills):
        put_back()
        run_killed(step, dice.randint(1, changes), dice.randint(0, dice.choice(CALLS_AFTER)))
        lost = staying - held_lines()
        step()
        found = outcome(repo)
        if lost or found != finished:
            parts = {"lost": lost, "missing": finished - found, "extra": found - finished}
            faults["; ".join(f"{label} {sorted(rows)[:3]}" for label, rows in parts.items() if rows)] += 1
    print(f"{name}: {changes} changes, {faults.total()} of {kills} kills failed", flush=True)
    for fault, count in faults.items():
        print(f"    {count} x {fault}")
    return faults.total()


def start_writer(repo, receipts):
    """A fork that adds, edits and retires memories, and writes down each add that has returned."""
    if child := os.fork():
        return child
    try:
        project = repo.project()
        while True:
            memory = project.add("Note", os.urandom(8).hex(), "documentation")
            os.write(receipts, f"{memory.content}\n".encode())
            project.call("rsi_knowledge_update", id=memory.id, tags=["edited"])
            project.call("rsi_knowledge_delete", id=memory.id)
    except Exception as error:
        print(f"a writer failed: {error!r}", flush=True)
    finally:
        os._exit(1)


def had_failed(child):
    """Kill a writer, and return True if it had ended by itself."""
    os.kill(child, signal.SIGKILL)
    return not os.WIFSIGNALED(os.waitpid(child, 0)[1])


def kill_writers(kills):
    """These kills go by the clock, so no two runs are the same."""
    repo = new_world()
    receipts = os.open(WORLD / "receipts", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    writers = [start_writer(repo, receipts) for _ in range(WRITERS)]
    faults = Counter()
    try:
        for _ in range(kills):
            time.sleep(random.uniform(0, 0.2))
            faults["writers that failed"] += had_failed(writers.pop(random.randrange(WRITERS)))
            writers.append(start_writer(repo, receipts))
    finally:
        faults["writers that failed"] += sum(map(had_failed, writers))
    acknowledged = (WORLD / "receipts").read_text().split()
    faults["unreadable"] = len(repo.json("health", code=None)["problems"])  # this also brings the index up to date
    project = repo.project()
    for memory in project.memories():
        if memory.status == "active" and memory.title == "Note":  # a killed delete may have left both files
            project.call("rsi_knowledge_delete", id=memory.id)
    stored = [memory.content for memory in project.memories()]
    faults["lost"] = len(set(acknowledged) - set(stored))
    faults["doubled"] = len(stored) - len(set(stored))
    print(f"{kills} kills among {WRITERS} writers, {len(acknowledged)} acknowledged adds: {json.dumps(faults)}")
    return faults.total()


def main(kills="400", *only):
    for name in set(os.environ) - {"PATH"}:  # a host's variable could lead rsi.py out of the scratch folder
        del os.environ[name]
    os.environ.update(HOME=str(WORLD / "home"), LANG="C.UTF-8")
    names = only or CASES
    each = -(-int(kills) // len(names))
    failed = sum(kill_case(name, each) for name in names)
    print(f"{each * len(names)} kills of {len(names)} commands: {failed} failed")
    if not only:
        failed += kill_writers(int(kills) // 4)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
