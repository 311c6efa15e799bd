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
from helpers import CHECKOUT, SECRET, Repo, claude_turn, lines_of, titles

import rsi

ROUNDS = 12
LESSON = {"error_signature": "port is taken", "wrong_action": "start a second server", "correct_fix": "reuse the first"}
# In each round a writer adds a note of its own, then adds one to the count of a lesson that all writers share.
WRITER = f"""import sys; sys.path.append({str(CHECKOUT)!r}); import rsi
project = rsi.Project()
print("ready", flush=True)
sys.stdin.read()
for number in range({ROUNDS}):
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


def test_eight_writers_lose_nothing_while_one_is_killed_and_dream_runs(repo, project):
    project.call("rsi_learn", action="teach_record", lesson=LESSON)
    victim, *survivors = start_writers_together(repo, 8)
    acknowledged = [victim.stdout.readline().strip()]
    victim.kill()
    project.dream()
    for writer in (victim, *survivors):
        with writer:
            acknowledged += writer.stdout.read().split()
    assert [writer.returncode for writer in survivors] == [0] * 7
    assert len(acknowledged) > 7 * ROUNDS
    assert set(acknowledged) <= {memory.id for memory in project.memories()}
    (lesson,) = [memory for memory in project.memories() if memory.type == "teaching_case"]
    repeats = lesson.fields["seen"] - 1
    assert repeats - len(acknowledged) in (0, 1)  # the victim may have counted and not yet said so
    assert project.call("rsi_memory_health", action="scan")["unreadable"] == []


def run_until_step(step, words):
    """Run a command in a child that dies, with no clean-up, just before its nth change to the file system."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    steps = itertools.count()

    def dying(function):
        return lambda *arguments, **options: os._exit(9) if next(steps) == step else function(*arguments, **options)

    try:
        os.replace, os.remove, os.rmdir, rsi.append_line = map(
            dying, (os.replace, os.remove, os.rmdir, rsi.append_line)
        )
        rsi.main(words)
    finally:
        os._exit(0)


def outcome(repo):
    memories = sorted((memory.content, memory.status) for memory in repo.project().memories())
    logs = b"".join(
        data
        for name, data in {**repo.files(".rsi/logs"), **repo.files(".rsi/archive")}.items()
        if name.endswith(".jsonl")
    )
    outside = {
        name: data for name, data in repo.files().items() if not name.startswith(".rsi/") and not name.endswith(".tmp")
    }
    return set(memories), logs.count(b"ancient"), repo.files(".rsi/harness").get(".rsi/harness/strategy.yaml"), outside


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
        "harness rollback",
        "install claude",
    ],
)
def test_a_kill_at_any_step_loses_nothing_and_the_next_run_finishes(repo, project, tmp_path, monkeypatch, command):
    for identity in ("aaaaaa", "bbbbbb"):
        project.add("Helm", "Deploy every service with helm", id=identity)
    repo.write(".rsi/memory/pending/skills/s/SKILL.md", "---\nid: cccccc\nname: ship\n---\nShip it")
    repo.write(".rsi/memory/conventions/old.yaml", "id: dddddd\ntitle: Old\ncontent: From rsi-boot\n")
    repo.write(
        ".rsi/logs/events.jsonl",
        lines_of(*({"id": n, "ts": f"2020-0{n}-01T00:00:00Z", "kind": "ancient"} for n in (1, 2))),
    )
    proposal = repo.json("harness", "propose", "strategy", "top_n", "3", "--reason", "test")["proposal_id"]
    repo.run("harness", "approve", proposal)
    words = command.split()
    if command.startswith("harness"):
        words.append(proposal)
    results = []
    for step in itertools.count():
        copy = Repo(shutil.copytree(repo.path, tmp_path / str(step)), init=False)
        monkeypatch.chdir(copy.path)
        killed = run_until_step(step, words)
        identities = [memory.id for memory in copy.project().memories() if len(memory.id) == 6]
        assert sorted(identities) == ["aaaaaa", "bbbbbb", "cccccc", "dddddd"]
        if killed:
            rsi.main(words)
        results.append(outcome(copy))
        if not killed:
            break
    assert step > 1
    assert results == [results[-1]] * len(results)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_gives_a_clear_error_and_recall_goes_on(repo, project, monkeypatch, number):
    memory = project.add("Helm", "Deploy with helm", "prohibition", deny_command=["kubectl"])
    before = repo.files()

    def refusing(path, mode="r", *arguments, **options):
        if mode != "rb":
            raise OSError(number, os.strerror(number))
        return open(path, mode, *arguments, **options)

    monkeypatch.setattr(rsi, "open", refusing, raising=False)
    for write in (
        lambda: project.add("New", "New"),
        lambda: project.call("rsi_knowledge_update", id=memory.id, title="x"),
        project.dream,
    ):
        with pytest.raises(rsi.Error, match=os.strerror(number)):
            write()
    assert titles(repo.project().recall("helm")) == ["Helm"]
    for event, expected in (("UserPromptSubmit", "Deploy with helm"), ("PreToolUse", "deny")):
        payload = {
            "hook_event_name": event,
            "cwd": str(repo.path),
            "prompt": "helm",
            "tool_name": "Bash",
            "tool_input": {"command": "kubectl"},
        }
        assert expected in rsi.answer_hook("claude", json.dumps(payload).encode())
    assert repo.files() == before


def use_everything(repo, text, session):
    """Send a text through every door."""
    project = repo.project()
    memory = project.add(f"Helm {text}", f"Deploy with helm {text}", tags=[text], extra={text: text})
    token = project.recall(f"helm {text}").feedback_token
    project.call(
        "rsi_feedback",
        feedback_token=token,
        action="rejected",
        comment=f"Never deploy with helm {text}",
        missed=[memory.id],
    )
    project.call("rsi_knowledge_update", id=memory.id, description=text, domain=text)
    project.call(
        "rsi_review", action="propose", slot="intent_rule", target=f"synonyms.{text}", after=[text], reason=text
    )
    project.call("rsi_learn", action="teach_catch", trigger={"x": text})
    project.call(
        "rsi_learn",
        action="teach_record",
        lesson={"error_signature": text, "wrong_action": text, "correct_fix": "x " * 30 + text},
    )
    project.call("rsi_learn", action="audit_start", scope="full", scope_id=text)
    repo.write("AGENTS.md", f"- Never deploy with helm {text}\n")
    project.call("rsi_learn", action="bootstrap")
    commands = (
        (f"psql --host database {text}", f"fatal: missing --user {text}"),
        f"psql --host database {text} --user me",
        f"make {text}",
    )
    transcript = repo.write(f"../{session}.jsonl", claude_turn(f"Always deploy with {text}", *commands))
    for event in ("UserPromptSubmit", "PostToolUseFailure", "Stop"):
        payload = {
            "hook_event_name": event,
            "session_id": session,
            "cwd": str(repo.path),
            "prompt": f"remember: {text} opens it",
            "error": text,
        }
        rsi.answer_hook(
            "claude",
            json.dumps({**payload, "transcript_path": str(transcript), "tool_input": {"command": text}}).encode(),
        )
    project.dream()
    assert not (repo / ".rsi/logs/errors.jsonl").exists()
    assert rsi.main(["report", "--project-root", str(repo.path)]) == 0
    return project


def test_a_planted_secret_appears_in_no_file_or_name_of_the_store(repo):
    use_everything(repo, SECRET, "s")
    files = repo.files(".rsi")
    assert len(files) > 20
    assert [name for name, data in files.items() if SECRET[4:12].lower().encode() in name.encode() + data.lower()] == []


@pytest.mark.parametrize("damage", [b"", b"\x00\xff{", b"[1]", None])
def test_damaged_caches_and_state_files_mend_themselves(repo, damage):
    count = len(use_everything(repo, "one", "s").memories())
    dice = random.Random(6)
    for name, data in {**repo.files(".rsi/state"), **repo.files(".rsi/cache")}.items():
        at = dice.randrange(len(data) or 1)
        repo.write(name, data[:at] + b"7" + data[at + 1 :] if damage is None else damage)
    project = use_everything(repo, "two", "s")
    assert len(project.memories()) > count
    assert "Helm one" in titles(project.search("helm one"))


def test_a_cache_from_another_place_is_not_believed(repo, project, tmp_path):
    project.add("Helm", "Deploy with helm")
    repo.run("memory", "reindex")
    store = rsi.open_store(rsi.Workspace(str(Repo(tmp_path / "other").path)))
    (data,) = repo.files(".rsi/cache").values()
    assert rsi.Index(data, project._store.owner()).paths
    assert not rsi.Index(data, store.owner()).paths


@pytest.mark.parametrize(
    "link",
    [
        "memory/conventions",
        "memory/conventions/a.md",
        "memory/pending",
        "logs",
        "state",
        "cache",
        "sources",
        "MEMORY.md",
        "harness",
        "",
    ],
)
def test_no_link_leads_a_read_or_a_write_outside(repo, tmp_path, monkeypatch, capsys, link):
    outside = Repo(tmp_path / "outside", init=False)
    outside.write("a.md", "Outside text about helm")
    path = repo / ".rsi" / link
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(outside / "a.md" if link.endswith(".md") else outside.path)
    monkeypatch.chdir(repo.path)
    for command in (
        "knowledge add --content helm",
        "recall helm",
        "memory index",
        "dream",
        "harness export b",
        "report",
        "wipe --yes",
    ):
        assert rsi.main(command.split()) in (0, 1)
    assert outside.files() == {"a.md": b"Outside text about helm"}
    assert "Outside text" not in capsys.readouterr().out


def test_ids_sources_and_skill_names_are_only_data(repo, project, tmp_path):
    secret_file = repo.write(tmp_path / "outside.md", "Outside text")
    for number, source in enumerate([str(secret_file), "../../outside.md", ".rsi/sources/../../../../outside.md"]):
        repo.write(
            f".rsi/memory/pending/skills/{number}/SKILL.md",
            f"---\nname: ../../../../x{number}\nid: ../../y{number}\nsource: {source}\n---\nSteps {number}",
        )
    repo.run("install", "claude")
    repo.run("review", "approve", "--all")
    assert sorted(path.name for path in (repo / ".claude/skills").iterdir()) == ["x0", "x1", "x2"]
    for memory in project.memories():
        code = 1 if memory.text("source").startswith(".rsi") else 0
        assert "Outside text" not in repo.run("memory", "source", memory.id, code=code).stdout
    repo.write("bundle/genome.json", '{"slots": {"knowledge": "../../../outside.json"}}')
    assert "outside" in repo.run("harness", "import", "bundle", code=1).stderr
