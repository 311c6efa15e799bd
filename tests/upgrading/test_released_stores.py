"""A repository that a release stored to and set up keeps working, whole, when only its rsi.py is replaced.

Each released/store-*.json holds such a repository's files, and the memories that the release read from them. If a test
here fails, fix rsi.py and not the recording. released/record.py makes a new one.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from doors import CHECKOUT, SCRIPT, Client, Talk, decision, pending

both = pytest.mark.parametrize("release", ["1.0.0", "b0945d9"], indirect=True)
newer = pytest.mark.parametrize("release", ["b0945d9"], indirect=True)  # for what 1.0.0 could not store

# Fields that a release wrote for itself. The files keep them, but `Memory.fields` need not show them.
BOOKKEEPING = {"cites", "guard_for", "name", "passage", "passage_id", "personal", "retired", "review", "weight"}
GATEWAY = "The gateway listens on port 4000."


@pytest.fixture
def release(request):
    return json.loads((CHECKOUT / f"tests/released/store-{request.param}.json").read_text(encoding="utf-8"))


@pytest.fixture
def repo(release, repo):
    for name, lines in release["files"].items():
        repo.write(name, "\n".join(lines))
    repo.commit()
    return repo


@pytest.fixture
def project(release, repo):
    """The project, a minute after it was recorded."""
    return repo.project(clock=lambda: release["time"] + 60)


def by_id(project):
    return {memory.id: memory for memory in project.memories()}


def assert_whole(project, rows):
    memories = by_id(project)
    for row in rows:
        memory = memories[row["id"]]
        for part in ("type", "status", "title", "content"):
            assert getattr(memory, part) == row[part], row["title"]
        fields = {name: value for name, value in row["fields"].items() if name not in BOOKKEEPING}
        assert {name: memory.fields.get(name) for name in fields} == fields


def with_status(release, status):
    return [row for row in release["memories"] if row["status"] == status]


def superseded(release):
    """The library of b0945d9 left such a memory among the active ones."""
    ids = {old for row in with_status(release, "active") for old in row["fields"].get("supersedes", ())}
    return [row for row in release["memories"] if row["id"] in ids]


def found(project, row):
    """Return True if a search for its words gives the memory. A guarded copy is found as the passage that it repeats."""
    hits = [hit.memory for hit in project.search(f"{row['title']} {row['content']}") if hit.memory.status == "active"]
    if "passage_id" in row["fields"]:
        return row["content"] in [memory.content for memory in hits]
    return row["id"] in [memory.id for memory in hits]


def private_rows(release):
    """Personal memories, candidates and rejected candidates."""
    marked = [row for row in release["memories"] if row["fields"].keys() & {"personal", "review"}]
    return marked + with_status(release, "pending_review")


# ---- Memories


@both
def test_every_memory_opens_as_it_was_stored(release, project):
    assert_whole(project, release["memories"])


@both
def test_each_active_memory_is_found(release, project):
    rows = [row for row in with_status(release, "active") if row not in superseded(release)]
    assert [row["title"] for row in rows if not found(project, row)] == []


@both
def test_nothing_pending_archived_or_superseded_is_recalled(release, project):
    rows = with_status(release, "pending_review") + with_status(release, "archived") + superseded(release)
    recalled = {hit.memory.id for row in rows for hit in project.recall(row["content"]).hits}
    assert recalled & {row["id"] for row in rows} == set()


@both
def test_what_was_private_stays_out_of_git(release, repo, project):
    project.add("Zebras", "Never feed the zebras.", "prohibition")
    repo.run("sync")
    shared = "\n".join(repo.read(name) for name in repo.shared_files() if (repo / name).exists())
    assert [row["content"] for row in private_rows(release) if row["content"] in shared] == []


@both
def test_a_teammate_gets_the_shared_memories(release, repo, tmp_path):
    shared = [row for row in release["memories"] if row not in private_rows(release)]
    assert_whole(repo.clone(tmp_path / "clone").project(), shared)


@both
def test_a_personal_memory_can_still_be_shared(release, repo):
    row = next(row for row in with_status(release, "active") if row["fields"].get("personal"))
    repo.run("review", "share", row["id"])
    assert any(row["content"] in repo.read(name) for name in repo.shared_files() if name.startswith(".rsi/memory/"))


@newer
def test_personal_memories_and_candidates_come_back_after_a_clean(release, repo):
    repo.git("clean", "-xdfq")
    repo.run("restore")
    assert_whole(repo.project(), private_rows(release))


@both
def test_a_lesson_still_has_its_source(release, project):
    assert "started it twice" in json.dumps(project.call("rsi_memory", action="source", id=release["named"]["traced"]))


@both
def test_reading_changes_no_tracked_file(release, repo, project):
    project.memories()
    project.search("gateway")
    project.call("rsi_recall", task="which port does the gateway listen on")
    project.call("rsi_explore")
    project.call("rsi_memory", action="open", id=release["named"]["traced"])
    project.call("rsi_conflicts", action="list")
    for line in ("", "knowledge list", "review", "harness list", "stats", "impact", "check", "memory reindex"):
        repo.run(*line.split())
    talk = Talk(repo)
    talk.start()
    talk.prompt("which port does the gateway listen on")
    talk.stop()
    assert repo.git("status", "--porcelain") == ""


@both
def test_writing_loses_nothing(release, repo, project):
    edited, *others = with_status(release, "active")
    waiting, *still_waiting = with_status(release, "pending_review")
    project.add("Zebras", "Never feed the zebras.", "prohibition")
    repo.run("knowledge", "update", edited["id"], "--title", "Edited")
    repo.run("review", "approve", waiting["id"])
    changed = [{**edited, "title": "Edited"}, {**waiting, "status": "active"}]
    assert_whole(project, changed + others + still_waiting)


@both
def test_sync_rewrites_the_released_block_in_place(repo, project):
    project.add("Zebras", "Never feed the zebras.", "prohibition")
    repo.run("sync")
    rules = repo.read("AGENTS.md")
    assert rules.startswith("# Working here\n")
    assert rules.count("Never feed the zebras.") == 1
    assert rules.count("不要手改生成的客户端。") == 1
    assert (repo / ".rsi/memory/skills/active-routine/scripts/tag.sh").is_file()


# ---- Guards and triggers


@both
def test_path_and_text_guards_still_bind(repo):
    for name in ("generated/client.ts", "src/app.js", "tools/debug.js"):
        repo.write(name, "console.log(1)\n")
    repo.git("add", "-A")
    printed = repo.run("check", "--staged", code=1).stdout
    assert set(re.findall(r"(?m)^(\S+\.[jt]s):", printed)) == {"generated/client.ts", "src/app.js"}


@newer
def test_a_guard_that_asks_still_asks(repo):
    assert Talk(repo).may_run("git push") == "ask"


@newer
def test_a_requirement_still_falls_due(repo):
    talk = Talk(repo)
    talk.start()
    talk.write("lib/a.py")
    repo.git("add", "-A")
    assert talk.may_run("git commit -m x") == "deny"
    talk.run("make check")
    assert talk.may_run("git commit -m x") == "pass"


@newer
def test_a_guard_on_a_passage_still_refuses(repo):
    assert Talk(repo).may_run("terraform destroy") == "deny"


@newer
def test_a_passage_keeps_its_trigger(repo):
    talk = Talk(repo)
    talk.start()
    assert "jitter" in talk.write("job.py", "time.sleep(1)\n")


@newer
def test_a_passage_keeps_its_terms(project):
    assert "jitter" in project.recall("quux").text


@newer
def test_a_guard_that_waits_for_a_rule_binds_once_it_is_approved(release, repo, project):
    assert Talk(repo).may_run("yarn add left-pad") == "pass"
    repo.run("review", "approve", release["named"]["guard_candidate"])
    assert Talk(repo).may_run("yarn add left-pad") == "deny"
    assert [each.status for each in project.memories() if "Never use yarn" in each.content].count("active") == 1
    assert not [each for each in pending(project) if "Never use yarn" in each.content]


@newer
def test_an_agents_request_to_retire_a_guard_is_not_granted_by_the_upgrade(repo, project):
    repo.run("review")
    project.dream()
    assert Talk(repo).may_run("npm install left-pad") == "deny"


# ---- Settings, tuning and decisions


def rows_in(value):
    """Yield every object with an id in a result, the innermost first."""
    if isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from rows_in(part)
    if isinstance(value, dict) and "id" in value:
        yield value


def proposal_about(repo, word):
    """Return the id under which a proposal is listed now, which need not be the one that the release gave it."""
    return next(row["id"] for row in rows_in(repo.json("harness", "list")) if word in json.dumps(row))


@both
def test_the_settings_still_apply(project):
    assert project.add("Badge", "Ask EMP-1234.").content == "Ask [badge]."


@both
def test_the_template_and_a_synonym_are_in_force(project):
    text = project.recall("zorp").text
    assert text.startswith("House rules:")
    assert GATEWAY in text


@newer
def test_the_strategy_is_in_force(project):
    for colour in ("red", "amber", "violet"):
        project.add(f"Canary {colour}", f"Canary builds may go to the {colour} cluster.", "documentation")
    assert len(project.recall("canary builds cluster").hits) == 2


@both
def test_the_waiting_proposal_can_be_approved(repo, project):
    assert project.recall("blip").hits == []
    repo.run("harness", "approve", proposal_about(repo, "blip"))
    assert GATEWAY in project.recall("blip").text
    assert GATEWAY in project.recall("zorp").text


@both
def test_the_applied_proposal_can_be_rolled_back(repo, project):
    repo.run("harness", "rollback", proposal_about(repo, "prompt_template"))
    text = project.recall("zorp").text
    assert "House rules:" not in text
    assert GATEWAY in text


@both
def test_the_settled_conflict_stays_settled_and_the_open_one_open(release, project):
    project.dream()
    listed = json.dumps(project.call("rsi_conflicts", action="list"))
    (still_open,) = [row for row in release["memories"] if row["content"] == "Indent with tabs."]
    assert still_open["id"][:8] in listed
    assert release["named"]["settled"][:8] not in listed


# ---- The log


@both
def test_the_recalls_of_the_log_count_in_the_statistics(project):
    assert project.call("rsi_stats", period="week")["summary"]["recalls"] >= 2


@both
def test_a_vote_still_counts(release, project):
    scores = {hit.memory.id: hit.score for hit in project.search("canary builds")}
    assert scores[release["named"]["voted"]] > scores[release["named"]["passed_over"]]


@both
def test_a_recall_from_before_the_upgrade_takes_feedback(release, project):
    token = release["named"]["feedback_token"]
    assert project.call("rsi_feedback", feedback_token=token, action="accepted")["status"] == "success"


# ---- The commands that the release wrote into the hosts' settings

HOOK_FILES = {  # each with its host, and that host's names for the event before a tool and for its shell tool
    ".claude/settings.json": ("claude", "PreToolUse", "Bash"),
    ".claude/settings.local.json": ("claude", "PreToolUse", "Bash"),
    ".codex/hooks.json": ("codex", "PreToolUse", "Bash"),
    ".cursor/hooks.json": ("cursor", "preToolUse", "Shell"),
    ".gemini/settings.json": ("gemini", "BeforeTool", "run_shell_command"),
    ".github/hooks/rsi.json": ("copilot", "PreToolUse", "Bash"),
    ".opencode/plugins/rsi.js": ("opencode", "before", "bash"),
    ".pi/extensions/rsi.js": ("pi", "before", "bash"),
    ".qoder/settings.json": ("qoder", "PreToolUse", "Bash"),
    ".qwen/settings.json": ("qwen", "PreToolUse", "run_shell_command"),
}


@pytest.fixture
def upgraded(repo, tmp_path, monkeypatch):
    """The repository with this rsi.py in it. The `python3` of its commands is the Python that runs now."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to(os.path.realpath(sys.executable))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    shutil.copy(SCRIPT, repo / "rsi.py")
    repo.commit()
    return repo


def shim_words(repo, name):
    """Return the words that a JavaScript shim puts before "hook"."""
    shim = repo.read(name)
    spread = re.search(r"= \[\.\.\.(\[.*\]), fileURLToPath", shim)  # as in 1.0.0
    target = (repo / name).parent / re.search(r'new URL\("(.*?)"', shim)[1]
    return [*(json.loads(spread[1]) if spread else ["python3", "-IS"]), str(target.resolve())]


def printed_by(repo, command, payload):
    done = subprocess.run(
        command, cwd=repo.path, input=json.dumps(payload), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def hook_refuses(repo, name, line):
    host, event, tool = HOOK_FILES[name]
    if name.endswith(".js"):
        command = [*shim_words(repo, name), "hook", "--host", host]
    else:
        (entry,) = json.loads(repo.read(name))["hooks"][event]
        (hook,) = entry.get("hooks", [entry])
        command = ["sh", "-c", hook["command"]]
    call = {"tool_name": tool, "tool_input": {"command": line}}
    payload = {"hook_event_name": event, "session_id": name, "cwd": str(repo.path), **call}
    reply = json.loads(printed_by(repo, command, payload) or "{}")
    if host in ("opencode", "pi"):
        return bool(reply.get("deny"))
    if host == "cursor":
        return reply.get("permission") == "deny"
    return reply.get("decision") == "deny" if host == "gemini" else decision(reply) == "deny"


@both
def test_the_released_commands_still_guard_serve_and_show_a_status_line(release, upgraded):
    """One test has them all, since each new copy of rsi.py must first be compiled."""
    names = [name for name in HOOK_FILES if name in release["files"]]
    assert len(names) >= 8
    assert [name for name in names if not hook_refuses(upgraded, name, "npm install left-pad")] == []
    assert [name for name in names if hook_refuses(upgraded, name, "pnpm install")] == []

    server = json.loads(upgraded.read(".mcp.json"))["mcpServers"]["rsi"]
    with Client(upgraded.path, command=[server["command"], *server["args"]]) as client:
        client.initialize()
        reply = client.request("tools/call", name="rsi_recall", arguments={"task": "the port of the gateway"})
    assert GATEWAY in json.dumps(reply)

    line = json.loads(upgraded.read(".claude/settings.local.json"))["statusLine"]["command"]
    assert "Kimi K3" in printed_by(upgraded, ["sh", "-c", line], {"model": {"display_name": "Kimi K3"}})
    assert upgraded.git("status", "--porcelain") == ""


@both
def test_install_leaves_one_set_of_hooks(repo):
    repo.run("install", "codex")
    assert len(json.loads(repo.read(".codex/hooks.json"))["hooks"]["PreToolUse"]) == 1


@both
def test_uninstall_knows_the_released_entries(release, repo):
    names = [name for name in HOOK_FILES if name in release["files"]]
    repo.run("uninstall", *{HOOK_FILES[name][0] for name in names})
    left = [name for name in [*names, ".mcp.json", ".codex/config.toml"] if (repo / name).exists()]
    assert [name for name in left if "rsi.py" in repo.read(name)] == []
