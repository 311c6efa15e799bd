"""Kills, a full or read-only disk, damaged files, links and secrets."""

import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
from doors import RSI, SCRIPT, SECRET, Repo, Talk, lines_of, titles

# === Kills

NOTES = 12
LESSON = {"error_signature": "port is taken", "wrong_action": "start a second server", "correct_fix": "reuse the first"}
# In each round a writer adds a note of its own, then records a lesson that all writers share.
WRITER = f"""import sys; sys.path.append({str(SCRIPT.parent)!r}); import rsi
project = rsi.Project(".")
print("ready", flush=True)
sys.stdin.read()
for number in range({NOTES}):
    note = project.add("Note " + sys.argv[1], f"Text {{sys.argv[1]}}x{{number}}")
    project.call("rsi_learn", action="teach_record", lesson={LESSON!r})
    print(note.id, flush=True)
"""


def start_writers_together(repo, count):
    options = {"cwd": repo.path, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, str(number)], **options) for number in range(count)]
    for writer in writers:
        assert writer.stdout.readline() == "ready\n"
    for writer in writers:
        writer.stdin.close()
    return writers


def test_eight_writers_lose_and_double_nothing_while_one_is_killed_and_dream_runs(repo, project):
    victim, *survivors = start_writers_together(repo, 8)
    acknowledged = [victim.stdout.readline().strip()]
    victim.kill()
    project.dream()
    for writer in (victim, *survivors):
        with writer:
            acknowledged += writer.stdout.read().split()
    assert [writer.returncode for writer in survivors] == [0] * 7
    assert len(acknowledged) > 7 * NOTES
    assert set(acknowledged) <= {memory.id for memory in project.memories()}
    assert [memory.type for memory in project.memories()].count("teaching_case") == 1
    repo.run("doctor")


def is_killed_at_step(repo, step, words):
    """Run a command in a child that dies, with no clean-up, just before its nth change to the file system."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    steps = itertools.count()

    def die(event, given):
        is_change = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and given[2] & os.O_APPEND)
        if is_change and next(steps) == step:
            os._exit(9)

    try:
        sys.addaudithook(die)
        repo.run(*words)
    finally:
        os._exit(0)


def outcome(repo):
    repo.run("sync", code=None)  # it fails for as long as a file waits for `memory migrate`
    files = {name: data for name, data in repo.files().items() if not name.endswith(".tmp")}
    return {
        "memories": sorted((memory.content, memory.status) for memory in repo.project().memories()),
        "old events": sum(data.count(b"ancient") for name, data in files.items() if name.endswith(".jsonl")),
        "tuning": files.get(".rsi/harness/strategy.yaml"),
        "outside the store": {name: data for name, data in files.items() if not name.startswith(".rsi/")},
    }


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "command",
    [
        "knowledge add --content New",
        "review approve cccccc",
        "knowledge merge aaaaaa bbbbbb",
        "knowledge delete aaaaaa",
        "dream",
        "memory migrate",
        "harness rollback PROPOSAL",
        "install claude",
    ],
)
def test_a_kill_at_any_step_loses_nothing_and_the_next_run_finishes(repo, tmp_path, command):
    proposal = repo.json("harness", "propose", "strategy", "top_n", "3", "--reason", "test")["id"]
    repo.run("harness", "approve", proposal)
    for name in ("aaaaaa", "bbbbbb"):
        repo.write(f".rsi/memory/conventions/{name}.md", f"---\nid: {name}\n---\nDeploy every service with helm\n")
    repo.write(".rsi/memory/pending/skills/s/SKILL.md", "---\nid: cccccc\nname: ship\n---\nShip it")
    repo.write(".rsi/memory/conventions/old.yaml", "id: dddddd\ntitle: Old\ncontent: From rsi-boot\n")
    old_events = lines_of(*({"id": n, "ts": f"2020-0{n}-01T00:00:00Z", "kind": "ancient"} for n in (1, 2)))
    repo.write(".rsi/logs/events.jsonl", old_events + repo.read(".rsi/logs/events.jsonl"))
    words = command.replace("PROPOSAL", proposal).split()
    results = []
    for step in itertools.count():
        copy = Repo(shutil.copytree(repo.path, tmp_path / str(step)), init=False)
        killed = is_killed_at_step(copy, step, words)
        assert {"aaaaaa", "bbbbbb", "cccccc"} <= {memory.id for memory in copy.project().memories()}
        if killed:
            copy.run(*words, code=None)
        results.append(outcome(copy))
        if not killed:
            break
    assert step > 1
    assert [step for step, result in enumerate(results) if result != results[-1]] == []


# === A disk that takes nothing

# Each runs in the child before rsi.py. Permissions would not stop root.
DISKS = {
    errno.EFBIG: "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
    errno.EROFS: f"""import os, sys
def refuse(event, given):
    writes = event == "open" and isinstance(given[0], str) and given[2] & (os.O_WRONLY | os.O_RDWR)
    if writes and given[0] != os.devnull:
        raise OSError({errno.EROFS}, os.strerror({errno.EROFS}), given[0])
sys.addaudithook(refuse)""",
}


@pytest.mark.parametrize("number", DISKS, ids=errno.errorcode.get)
def test_a_disk_that_takes_nothing_gives_a_clear_error_and_recall_and_guards_go_on(repo, project, number):
    def run(*words, **payload):
        command = [sys.executable, "-ISBc", f"{DISKS[number]}\n{RSI[-1]}", *words]
        return subprocess.run(command, cwd=repo.path, input=json.dumps(payload), capture_output=True, text=True)

    memory = project.add("Helm", "Deploy with helm", "prohibition", deny_command=["kubectl"])
    repo.commit()
    for words in (["knowledge", "add", "--content", "New"], ["knowledge", "update", memory.id, "--title", "x"]):
        done = run(*words)
        assert done.returncode == 1
        assert os.strerror(number) in done.stderr
        assert "Traceback" not in done.stderr
    assert "Deploy with helm" in run("recall", "helm").stdout
    hook = ["hook", "--host", "claude"]
    reply = json.loads(run(*hook, hook_event_name="UserPromptSubmit", prompt="helm").stdout)
    assert os.strerror(number) in reply["systemMessage"]
    call = {"tool_name": "Bash", "tool_input": {"command": "kubectl"}}
    assert '"deny"' in run(*hook, hook_event_name="PreToolUse", **call).stdout
    assert repo.git("status", "--porcelain") == ""


# === Secrets and damage


def use_everything(repo, text):
    """Send a text through every door."""
    project = repo.project()
    memory = project.add(f"Helm {text}", f"Deploy with helm {text}", tags=[text], domain=text)
    token = project.recall(f"helm {text}").feedback_token
    project.call("rsi_feedback", feedback_token=token, action="rejected", comment=f"Never deploy with helm {text}")
    project.call("rsi_feedback", feedback_token=token, action="ignored", missed=[memory.id])
    project.call("rsi_knowledge_update", id=memory.id, terms=[text])
    repo.run("harness", "propose", "strategy", "top_n", "3", "--reason", text)
    for word, synonym in (("chart", text), (text, "chart")):
        repo.run("harness", "propose", "intent_rule", f"synonyms.{word}", synonym, "--reason", "missed", code=None)
    project.call("rsi_learn", action="teach_catch", trigger={"x": text})
    lesson = {"error_signature": text, "wrong_action": text, "correct_fix": "x " * 30 + text}
    project.call("rsi_learn", action="teach_record", lesson=lesson)
    repo.write("AGENTS.md", f"- Never deploy with helm {text}\n")
    repo.run("bootstrap", "--host-judge")
    talk = Talk(repo)
    talk.start()
    talk.prompt(f"Always deploy with {text}")
    talk.prompt(f"remember: {text} opens it")
    talk.fail(f"psql --host database {text}", f"fatal: missing --user {text}")
    talk.run(f"psql --host database {text} --user me")
    talk.write("notes.txt")
    talk.stop(last_assistant_message=f"I used {text}")
    project.dream()
    repo.run("report")
    return project


def private_files(repo):
    """What the store keeps for itself, beside memories and the log."""
    names = sorted(repo.files(".rsi").keys() - repo.shared_files())
    return {name: (repo / name).read_bytes() for name in names if not name.startswith((".rsi/memory/", ".rsi/logs/"))}


def test_a_planted_secret_appears_in_no_file_that_we_write_and_in_no_name(repo, tmp_path):
    use_everything(repo, SECRET)
    part = SECRET[4:12].lower().encode()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if part in (bytes(path) + path.read_bytes()).lower()] == [repo / "AGENTS.md"]


@pytest.mark.parametrize("damage", [b"", b"\x00\xff{", b"[1]", "one byte"])
def test_damaged_private_files_mend_themselves_and_switch_no_guard_off(stocked, damage):
    count = len(use_everything(stocked, "one").memories())
    dice = random.Random(6)
    for name, data in private_files(stocked).items():
        at = dice.randrange(len(data) or 1)
        stocked.write(name, data[:at] + b"7" + data[at + 1 :] if damage == "one byte" else damage)
    assert Talk(stocked).may_run("npm install") == "deny"
    project = use_everything(stocked, "two")
    assert len(project.memories()) > count
    assert "Helm one" in titles(project.search("helm one"))


def test_a_cache_from_another_place_is_not_believed(repo, project, tmp_path):
    project.add("Helm", "Deploy with helm")
    repo.run("memory", "reindex")
    other = Repo(tmp_path / "other")
    other.project().add("Kustomize", "Deploy with kustomize")
    for name, data in private_files(repo).items():
        other.write(name, data)
    assert titles(other.project().search("deploy")) == ["Kustomize"]


# === Links and names


LINKS = ["memory/conventions", "memory/conventions/a.md", "memory/pending", "logs", "state", "cache", "sources"]


@pytest.mark.parametrize("link", [*LINKS, "MEMORY.md", "harness", "."])
def test_no_link_leads_a_read_or_a_write_outside(repo, tmp_path, link):
    outside = Repo(tmp_path / "outside", init=False)
    outside.write("a.md", "Outside text about helm")
    path = repo / ".rsi" / link
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(outside / "a.md" if link.endswith(".md") else outside.path)
    commands = ["knowledge add --content helm", "recall helm", "knowledge list", "dream", "harness export b", "report"]
    for command in [*commands, "wipe --yes"]:
        done = repo.run(*command.split(), code=None)
        assert done.returncode in (0, 1)
        assert "Outside text" not in done.stdout
    assert outside.files() == {"a.md": b"Outside text about helm"}


def test_ids_sources_and_skill_names_are_only_data(repo, project, tmp_path):
    outside = repo.write(tmp_path / "outside.md", "Outside text")
    for number, source in enumerate([outside, "../../outside.md", ".rsi/sources/../../../outside.md"]):
        fields = f"name: ../../../../x{number}\nid: ../../y{number}\nsource: {source}\n"
        repo.write(f".rsi/memory/pending/skills/{number}/SKILL.md", f"---\n{fields}---\nSteps {number}")
    repo.run("install", "claude")
    repo.run("review", "approve", *repo.waiting())
    copies = [path for path in tmp_path.rglob("SKILL.md") if not {".rsi", ".git"} & set(path.parts)]
    assert [path.parent.parent for path in copies] == [repo / ".claude/skills"] * 3
    for memory in project.memories():
        done = repo.run("call", "rsi_memory", json.dumps({"action": "source", "id": memory.id}), code=None)
        assert "Outside text" not in done.stdout
