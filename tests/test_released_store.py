"""A repository that a release stored to and set up keeps working, whole, once its rsi.py is replaced by this one.

Each released/store-VERSION.json holds such a repository's files and what that release read from them. If a test here
fails, fix rsi.py, not the recording. released/record.py says how to record a new release.
"""

import json
import re
from pathlib import Path

import pytest
from helpers import Client, context, without_ours
from released.running import HOST_WORDS, command_event, fresh_account, prompt_event, result_of, run, run_process
from released.store import HOSTS, lay_out, listings

import rsi

RECORDINGS = sorted((Path(__file__).parent / "released").glob("store-*.json"))
GUARDED, INNOCENT = "npm install left-pad", "pnpm install"


@pytest.fixture(scope="module", params=RECORDINGS, ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


@pytest.fixture(scope="module", autouse=True)
def account(tmp_path_factory):
    """One home for all the tests, because the installed commands keep their bytecode there."""
    with fresh_account(tmp_path_factory.mktemp("account")):
        yield


@pytest.fixture
def repo(release, tmp_path):
    return lay_out(release, tmp_path / "My Projects" / "app (1)")


@pytest.fixture
def project(release, repo):
    """The project, a minute after it was recorded."""
    return repo.project(clock=lambda: release["time"] + 60)


def by_id(project):
    return {memory.id: memory for memory in project.memories()}


def recallable(release):
    """The active memories, without those that another supersedes."""
    replaced = {old for row in release["memories"] for old in row["fields"].get("supersedes", ())}
    return [row for row in release["memories"] if row["status"] == "active" and row["id"] not in replaced]


def assert_memories_are_whole(project, rows):
    memories = by_id(project)
    for row in rows:
        memory = memories[row["id"]]
        for name in ("type", "status", "title", "content"):
            assert getattr(memory, name) == row[name], row["title"]
        assert {name: memory.fields.get(name) for name in row["fields"]} == row["fields"]


def assert_all_is_listed(project, release):
    now = listings(project)
    for name, rows in release["listings"].items():
        assert rows, f"the recording has no {name}"
        assert [row for row in rows if row not in now[name]] == [], name


# ---- Reading ----------------------------------------------------------------------------------------------------------


def test_every_memory_opens_as_it_was_stored(release, project):
    assert_memories_are_whole(project, release["memories"])


def test_findings_packs_proposals_snapshots_and_notices_are_listed_with_their_states(release, project):
    assert_all_is_listed(project, release)


def test_recall_finds_each_active_memory_with_no_new_warning(release, project):
    for row in recallable(release):
        hits = {hit.memory.id: hit for hit in project.recall(f"{row['title']} {row['content']}").hits}
        assert row["id"] in hits, row["title"]
        if not row["warned"]:
            assert hits[row["id"]].doubts == [], row["title"]


def test_recall_gives_nothing_that_is_pending_archived_or_rejected(release, project):
    for row in release["memories"]:
        if row["status"] != "active":
            assert row["id"] not in [hit.memory.id for hit in project.recall(row["content"]).hits], row["title"]


def test_a_passage_mark_still_finds_its_passage_and_notices_an_edit(release, repo, project):
    marked = [row for row in release["memories"] if "passage" in row["fields"]]
    for row in marked:
        assert project.call("rsi_memory", action="source", id=row["id"])["data"]["text"], row["title"]
    (timeout,) = [row for row in marked if "1.5 seconds" in row["content"]]
    repo.write("AGENTS.md", repo.read("AGENTS.md").replace("1.5 seconds", "30 seconds"))
    assert project.call("rsi_memory", action="open", id=timeout["id"])["data"]["warnings"]


def test_a_lesson_still_has_its_trace(release, project):
    assert (
        "started it twice" in project.call("rsi_memory", action="source", id=release["named"]["traced"])["data"]["text"]
    )


def test_the_configuration_and_the_harness_still_apply(project):
    recall = project.recall("zorp")
    assert recall.text.startswith("House rules:")
    assert "The gateway listens on port 4000." in recall.text
    assert project.add("Badge", "Ask EMP-1234.").content == "Ask [badge]."


def test_a_vote_still_counts(release, project):
    scores = {hit.memory.id: hit.score for hit in project.search("canary builds")}
    assert scores[release["named"]["voted"]] > scores[release["named"]["passed_over"]]


def test_the_event_log_still_gives_figures_and_takes_feedback_on_an_old_recall(release, project):
    assert project.call("rsi_stats", period="week")["summary"]["adoption_rate"] == 1
    project.call("rsi_feedback", feedback_token=release["named"]["feedback_token"], action="rejected")
    assert project.call("rsi_stats", period="week")["summary"]["adoption_rate"] == 0.5


def test_reading_changes_no_tracked_file(release, repo, project):
    project.memories()
    project.search("helm")
    project.recall("which port does the gateway listen on")
    listings(project)
    project.call("rsi_explore")
    project.call("rsi_memory", action="graph")
    project.call("rsi_memory", action="open", id=release["named"]["traced"])
    for line in ("knowledge list", "review", "stats", "impact", "check", "report", "memory reindex"):
        result_of(repo.path, *line.split())
    assert repo.git("status", "--porcelain") == ""


# ---- Going on from there ----------------------------------------------------------------------------------------------


def test_scans_reopen_no_resolved_conflict_and_find_nothing_newly_stale(release, project):
    project.call("rsi_conflicts", action="scan")
    project.call("rsi_memory_health", action="scan")
    now = listings(project)
    settled = [row for row in now["conflicts"] if release["named"]["settled"] in (row["item_id"], row["peer_id"])]
    assert [row["status"] for row in settled] == ["coexist"]
    assert now["findings"] == release["listings"]["findings"]


def test_the_active_proposal_rolls_back(release, repo, project):
    assert (
        result_of(repo.path, "harness", "rollback", release["named"]["active_proposal"])["new_status"] == "rolled_back"
    )
    text = project.recall("zorp").text
    assert "port 4000" in text
    assert "House rules:" not in text


def test_the_waiting_proposal_can_be_approved(release, repo, project):
    assert project.recall("blip").hits == []
    result_of(repo.path, "harness", "approve", release["named"]["waiting_proposal"])
    assert "port 4000" in project.recall("blip").text


def test_the_first_snapshot_can_be_switched_to(repo, project):
    result_of(repo.path, "harness", "switch", "1")
    assert project.recall("zorp").hits == []


def test_the_dream_can_be_undone(release, repo, project):
    twins = release["named"]["twins"]
    assert sorted(by_id(project)[key].status for key in twins) == ["active", "archived"]
    assert result_of(repo.path, "dream", "--undo")["kept"] == []
    assert [by_id(project)[key].status for key in twins] == ["active", "active"]


def test_the_store_can_be_written_to_and_loses_nothing(release, repo, project):
    edited, *others = recallable(release)
    waiting = next(row for row in release["memories"] if row["status"] == "pending_review")
    added = project.add("Zebras", "Never feed the zebras.", "prohibition")
    result_of(repo.path, "knowledge", "update", edited["id"], "--title", "Edited")
    result_of(repo.path, "review", "approve", waiting["id"])
    memories = by_id(project)
    assert memories[added.id].status == "active"
    assert memories[edited["id"]].title == "Edited"
    assert memories[waiting["id"]].status == "active"
    assert_memories_are_whole(project, others)
    assert_all_is_listed(project, release)


def test_sync_rewrites_the_released_block_in_place_and_keeps_a_skills_other_file(repo, project):
    project.add("Zebras", "Never feed the zebras.", "prohibition")
    result_of(repo.path, "sync")
    rules = repo.read("AGENTS.md")
    assert rules.startswith("# Working here\n")
    assert rules.count("Never feed the zebras.") == 1
    assert rules.count("Never commit a customer's invoice.") == 1
    assert (repo / ".rsi/memory/skills/active-routine/scripts/tag.sh").is_file()


def test_path_and_text_guards_still_bind(repo):
    repo.write("generated/client.ts", "export {}\n")
    repo.write("src/app.js", "console.log(1)\n")
    repo.write("tools/debug.js", "console.log(1)\n")
    repo.git("add", "-A")
    breaches = json.loads(run(repo.path, ["check", "--staged", "--json"]).stdout)["breaches"]
    assert sorted(row["file"] for row in breaches) == ["generated/client.ts", "src/app.js"]


def test_uninstall_still_knows_the_released_entries(repo):
    result_of(repo.path, "uninstall", *HOSTS)
    left = [name for name in {*HOOK_FILES, *SERVER_FILES} if (repo / name).exists() and "rsi.py" in repo.read(name)]
    assert left == []


# ---- The commands that the release wrote into the hosts' settings -----------------------------------------------------

HOOK_FILES = {
    ".claude/settings.json": "claude",
    ".claude/settings.local.json": "claude",
    ".codex/hooks.json": "codex",
    ".cursor/hooks.json": "cursor",
    ".qoder/settings.json": "qoder",
    ".gemini/settings.json": "gemini",
    ".opencode/plugins/rsi.js": "opencode",
    ".pi/extensions/rsi.js": "pi",
}
SERVER_FILES = (
    ".mcp.json",
    ".codex/config.toml",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    "opencode.json",
    ".pi/extensions/rsi.js",
)


@pytest.fixture(scope="module")
def wired(release, account, tmp_path_factory):
    """One copy for the tests below, so that its rsi.py is compiled once."""
    return lay_out(release, tmp_path_factory.mktemp("wired") / "My Projects" / "app (1)")


def shim_launcher(repo, name):
    """The words that a JavaScript shim puts before "hook" or "serve"."""
    found = re.search(r'= \[\.\.\.(\[.*\]), fileURLToPath\(new URL\("(.*?)"', repo.read(name))
    return [*json.loads(found[1]), str(((repo / name).parent / found[2]).resolve())]


def hook_command(repo, name, event):
    if name.endswith(".js"):
        return [*shim_launcher(repo, name), "hook", "--host", HOOK_FILES[name]]
    (entry,) = json.loads(repo.read(name))["hooks"][event]
    (hook,) = entry.get("hooks", [entry])
    return ["sh", "-c", hook["command"]]


def server_command(repo, name):
    if name.endswith(".js"):
        return [*shim_launcher(repo, name), "serve"]
    if name.endswith(".toml"):  # Python 3.10 has no TOML reader, and these two values are also JSON
        entry = {key: json.loads(value) for key, value in re.findall(r"(?m)^(\w+) = (.*)", repo.read(name))}
    elif name == "opencode.json":
        return json.loads(repo.read(name))["mcp"]["rsi"]["command"]
    else:
        entry = json.loads(repo.read(name))["mcpServers"]["rsi"]
    return [entry["command"], *(word.replace("${workspaceFolder}", str(repo.path)) for word in entry["args"])]


def reply_to(repo, command, event):
    done = run_process(repo.path, command, event)
    assert done.returncode == 0
    return json.loads(done.stdout or "{}")


def refuses(host, reply):
    """Whether this host reads the reply as a refusal."""
    if host in ("opencode", "pi"):
        return bool(reply.get("deny"))
    if host == "cursor":
        return reply.get("permission") == "deny"
    if host == "gemini":
        return reply.get("decision") == "deny"
    return reply.get("hookSpecificOutput", {}).get("permissionDecision") == "deny"


@pytest.mark.parametrize(("name", "host"), HOOK_FILES.items())
def test_a_released_hook_refuses_a_guarded_command_and_passes_an_innocent_one(wired, name, host):
    event, _, _ = HOST_WORDS[host]
    command = hook_command(wired, name, event)
    assert refuses(host, reply_to(wired, command, command_event(host, wired.path, GUARDED)))
    assert not refuses(host, reply_to(wired, command, command_event(host, wired.path, INNOCENT)))


@pytest.mark.parametrize(("name", "host"), HOOK_FILES.items())
def test_a_released_hook_brings_memory_to_a_prompt_and_changes_no_tracked_file(wired, name, host):
    _, _, event = HOST_WORDS[host]
    prompt = prompt_event(host, wired.path, "which port does the gateway listen on")
    assert "port 4000" in context(reply_to(wired, hook_command(wired, name, event), prompt))
    assert wired.git("status", "--porcelain") == ""


@pytest.mark.parametrize("name", SERVER_FILES)
def test_a_released_server_command_lists_the_tools_and_recalls(wired, name):
    with Client(wired.path, command=server_command(wired, name)) as client:
        client.initialize()
        tools = client.request("tools/list")["result"]["tools"]
        items = client.call("rsi_recall", task="which port does the gateway listen on")["data"]["items"]
    assert "rsi_recall" in [tool["name"] for tool in tools]
    assert "The gateway listens on port 4000." in [item["content"] for item in items]


@pytest.mark.parametrize("name", [".claude/settings.json", ".claude/settings.local.json", ".qoder/settings.json"])
def test_a_released_status_line_prints(wired, name):
    command = json.loads(wired.read(name))["statusLine"]["command"]
    done = run_process(wired.path, ["sh", "-c", command], '{"model": {"display_name": "Kimi K3"}}')
    assert done.returncode == 0
    assert "Kimi K3" in done.stdout


def test_install_upgrades_the_released_entries_and_says_who_must_trust_them_again(release, tmp_path):
    wired = lay_out(release, tmp_path / "app")
    assert "set up by release 1.0.0" in wired.run("doctor").stdout
    hosts = sorted(set(HOOK_FILES.values()))
    notes = wired.json("install", *hosts)["notes"]
    assert [note.split(":")[0] for note in notes if "trust them again" in note] == ["codex"]
    assert [name for name, data in without_ours(wired).items() if b"SourceFileLoader" in data] == []
    assert wired.read(".codex/hooks.json").count('"command":') == len(rsi.HOSTS["codex"].events)
    assert "release 1.0.0" not in wired.run("doctor").stdout
    assert wired.json("install", *hosts)["files"] == []


def test_uninstall_removes_the_released_entries(release, tmp_path):
    wired = lay_out(release, tmp_path / "app")
    wired.run("uninstall")
    assert [name for name, data in without_ours(wired).items() if b"SourceFileLoader" in data] == []
