"""What programs and people may rely on: the library, the tools, the commands and the exit codes. All else may change."""

import inspect
import json
import re

import pytest
from doors import SECRET, Client, Clock, Repo, pending

import rsi

# ---- The library


def test_the_public_names():
    assert sorted(rsi.__all__) == [
        *("Candidate", "Error", "Hit", "Memory", "Project", "Recall"),
        *("extract", "main", "redact"),
    ]
    assert all(hasattr(rsi, name) for name in rsi.__all__)


def test_a_saved_memory_has_its_parts(repo):
    memory = rsi.Project(repo.path).add("Package manager", "Use pnpm.", type="convention", terms=["dependency"])
    assert isinstance(memory, rsi.Memory)
    assert re.fullmatch(r"[\da-f]{8,}", memory.id)
    assert (memory.type, memory.status) == ("convention", "active")
    assert (memory.title, memory.content) == ("Package manager", "Use pnpm.")
    assert memory.fields["terms"] == ["dependency"]
    assert "Use pnpm." in repo.read(f".rsi/{memory.path}")
    assert [each.id for each in rsi.Project(str(repo.path)).memories()] == [memory.id]


def test_a_recall_has_hits_a_text_and_a_token(project):
    memory = project.add("Package manager", "Use pnpm.", terms=["dependency"])
    recall = project.recall("add a dependency")
    assert isinstance(recall, rsi.Recall)
    assert [hit.memory.id for hit in recall.hits] == [memory.id]
    assert "Use pnpm." in recall.text
    assert recall.feedback_token


def test_a_search_gives_the_best_hits_first_and_at_most_top_k(project):
    for text in ("Helm deploys the chart.", "Helm keeps a history.", "The chart has a schema."):
        project.add("", text, "documentation")
    best, second = project.search("helm chart", top_k=2)
    assert isinstance(best, rsi.Hit)
    assert best.memory.content == "Helm deploys the chart."
    assert best.score > second.score > 0


def test_a_project_tells_the_time_by_its_clock(repo):
    clock = Clock()
    project = rsi.Project(repo.path, clock=clock)
    project.call("rsi_knowledge_add", title="", content="Never use npm.", content_type="prohibition")
    project.dream()
    assert len(pending(project)) == 1
    clock.advance(days=31)
    project.dream()
    assert pending(project) == []


def test_extract_gives_candidates():
    (candidate,) = rsi.extract("remember: never commit on a Friday")
    assert isinstance(candidate, rsi.Candidate)
    assert (candidate.type, candidate.sure) == ("prohibition", True)
    assert "commit on a Friday" in candidate.text


def test_redact_masks_a_secret_and_keeps_the_rest():
    masked = rsi.redact(f"push with {SECRET} today")
    assert SECRET not in masked
    assert re.fullmatch("push with .+ today", masked)


def test_a_failure_is_an_error(repo, project):
    assert issubclass(rsi.Error, Exception)
    with pytest.raises(rsi.Error):
        rsi.Project(repo / "missing")
    with pytest.raises(rsi.Error):
        project.call("rsi_no_such_tool")
    with pytest.raises(rsi.Error):
        project.call("rsi_knowledge_delete", id="ffffffff")


def test_main_needs_no_argument():
    inspect.signature(rsi.main).bind()


# ---- The tools

ON_SAVE = "title content content_type said terms paths on_text on_command guard pack_id"
ON_UPDATE = "id title content terms paths guard ids"
TOOLS = {  # each with the arguments and the actions that it must list
    "rsi_recall": ("task", ""),
    "rsi_explore": ("path", ""),
    "rsi_feedback": ("feedback_token action comment ids missed", "accepted rejected ignored"),
    "rsi_learn": ("id lesson", "pack_list pack_open pack_done teach_catch teach_record"),
    "rsi_knowledge_add": (ON_SAVE, ""),
    "rsi_knowledge_search": ("query", ""),
    "rsi_knowledge_delete": ("id", ""),
    "rsi_knowledge_update": (ON_UPDATE, "merge"),
    "rsi_knowledge_review": ("", "approve reject"),
    "rsi_conflicts": ("", "list"),
    "rsi_memory_health": ("", "scan resolve"),
    "rsi_memory": ("id", "index open graph source"),
    "rsi_review": ("", "list generate propose approve rollback"),
    "rsi_stats": ("", ""),
    "rsi_impact": ("", ""),
}


def test_the_server_lists_the_fifteen_tools_with_their_arguments_and_actions(repo):
    with Client(repo.path) as client:
        client.initialize()
        listed = {tool["name"]: tool["inputSchema"] for tool in client.request("tools/list")["result"]["tools"]}
    assert sorted(listed) == sorted(TOOLS)
    for name, (arguments, actions) in TOOLS.items():
        properties = listed[name].get("properties", {})
        assert set(arguments.split()) <= properties.keys(), name
        assert set(actions.split()) <= set(properties.get("action", {}).get("enum", ())), name


def test_a_save_gives_a_status_an_id_and_the_memorys_new_status(project):
    result = project.call("rsi_knowledge_add", title="", content="Never use npm.", content_type="prohibition")
    assert result["status"] == "success"
    assert result["new_status"] == "pending_review"
    assert [memory.id for memory in project.memories()] == [result["id"]]


def test_a_save_takes_terms_triggers_a_guard_and_what_it_supersedes(project):
    old = project.add("", "Install with npm.")
    fields = {"terms": ["dependency"], "paths": ["web/**"], "on_text": ["npm i"], "on_command": ["npm"]}
    fields["supersedes"] = [old.id]
    rule = {"title": "", "content": "Never use npm.", "content_type": "prohibition"}
    project.call("rsi_knowledge_add", **rule, **fields, guard={"deny_command": ["npm install"]})
    (saved,) = pending(project)
    assert {name: saved.fields[name] for name in fields} == fields
    assert saved.fields["deny_command"] == ["npm install"]


def test_an_update_takes_terms_and_triggers(project):
    saved = project.call("rsi_knowledge_add", title="", content="The gateway is on port 4000.")
    fields = {"terms": ["proxy"], "paths": ["web/**"], "on_text": ["4000"], "on_command": ["curl"]}
    project.call("rsi_knowledge_update", id=saved["id"], **fields)
    (memory,) = project.memories()
    assert {name: memory.fields[name] for name in fields} == fields


def test_feedback_names_the_memories_that_served_and_those_that_were_missed(project):
    served = project.add("", "Helm deploys the chart.")
    missed = project.add("", "Staging needs a VPN.")
    token = project.recall("helm chart").feedback_token
    result = project.call("rsi_feedback", feedback_token=token, action="accepted", ids=[served.id], missed=[missed.id])
    assert result["status"] == "success"


def test_the_statistics_count_the_recalls(project):
    project.add("", "Helm deploys the chart.")
    project.call("rsi_recall", task="helm chart")
    assert project.call("rsi_stats", period="week")["summary"]["recalls"] == 1


def test_a_tool_that_fails_over_mcp_has_the_status_error(repo):
    with Client(repo.path) as client:
        client.initialize()
        assert client.call("rsi_knowledge_delete", id="ffffffff")["status"] == "error"


# ---- The commands

FIELD_FLAGS = """--title --content --terms --paths --on-text --on-command --always --domain --tags --roles
    --deny-command --deny-path --deny-text --deny-regex --require-command --require-change --before --when --unless
    --branches --ask --agents-only --must-stop --must-pass"""
COMMANDS = {  # each with the flags that its help must name
    **dict.fromkeys(["init", "uninstall", "doctor", "sync", "serve", "call", "recall", "why", "import"], ""),
    **dict.fromkeys(["conflicts", "health", "restore", "stats", "impact", "report"], ""),
    **dict.fromkeys(["review approve", "review reject", "review share", "review undo", "review walk"], ""),
    **dict.fromkeys(["knowledge list", "knowledge search", "knowledge merge", "knowledge delete"], ""),
    **dict.fromkeys(["memory open", "memory reindex", "memory migrate"], ""),
    **dict.fromkeys(["harness list", "harness approve", "harness reject", "harness rollback"], ""),
    **dict.fromkeys(["harness export", "harness import"], ""),
    "install": "--dry-run --statusline",
    "hook": "--host",
    "statusline": "--style --lang --no-rsi --no-quip --plain --validate-quips --preview",
    "check": "--base --staged --message --command --history --format",
    "bootstrap": "--consent --host-judge --local-judge --dry-run --force --strict",
    "learn history": "--consent",
    "dream": "--undo",
    "wipe": "--yes",
    "review": "--type --source",
    "knowledge add": f"{FIELD_FLAGS} --type --personal --supersedes --refs",
    "knowledge update": FIELD_FLAGS,
    "harness propose": "--reason",
}


@pytest.mark.parametrize(("command", "flags"), COMMANDS.items(), ids=COMMANDS)
def test_a_command_has_help_that_names_its_flags(repo, command, flags):
    printed = repo.run(*command.split(), "--help").stdout
    assert command.split()[-1] in printed
    assert set(flags.split()) <= set(re.findall(r"--[a-z-]+", printed))


def test_help_names_every_command_and_explains_one(repo):
    assert {command.split()[0] for command in COMMANDS} <= set(re.findall(r"[a-z]+", repo.run("help").stdout))
    assert "--staged" in repo.run("help", "check").stdout


def test_rsi_alone_says_where_things_stand(repo):
    assert repo.run().stdout.strip()


@pytest.mark.parametrize(
    "line",
    ["init", "sync", "recall helm", "why", "check", "conflicts", "health", "dream", "stats", "impact", "review"]
    + ["knowledge list", "knowledge search helm", "memory reindex", "harness list"],
)
def test_json_prints_one_value(repo, project, line):
    project.add("", "Helm deploys the chart.")
    repo.commit()
    assert isinstance(repo.json(*line.split()), (dict, list))


def test_call_runs_a_tool(repo):
    printed = repo.run("call", "rsi_knowledge_add", json.dumps({"title": "", "content": "Never use npm."})).stdout
    assert [memory.id for memory in repo.project().memories()] == [json.loads(printed)["id"]]


def test_lang_and_its_variable_choose_chinese(repo):
    assert not re.search("[\u4e00-\u9fff]", repo.run().stdout)
    assert re.search("[\u4e00-\u9fff]", repo.run("--lang", "zh").stdout)
    assert re.search("[\u4e00-\u9fff]", repo.run(env={"RSI_LANG": "zh"}).stdout)


def test_project_root_and_its_variable_lead_to_another_repository(repo, tmp_path):
    other = Repo(tmp_path / "other")
    repo.run("knowledge", "add", "--content", "Use pnpm.", "--project-root", other.path)
    repo.run("knowledge", "add", "--content", "Use helm.", env={"RSI_PROJECT_ROOT": str(other.path)})
    assert sorted(memory.content for memory in other.project().memories()) == ["Use helm.", "Use pnpm."]
    assert repo.files() == {}


def test_personal_keeps_a_memory_out_of_git(repo):
    repo.run("knowledge", "add", "--content", "Answer briefly.", "--personal")
    assert [memory.status for memory in repo.project().memories()] == ["active"]
    assert not [name for name in repo.shared_files() if "Answer briefly." in repo.read(name)]


# ---- Exit codes


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["check", "--command", "pnpm install"], 0),
        (["check", "--command", "npm install"], 1),
        (["knowledge", "delete", "ffffffff"], 1),
        (["no-such-command"], 2),
        (["recall", "helm", "--no-such-flag"], 2),
        (["knowledge", "delete"], 2),
    ],
)
def test_the_exit_code_says_done_failed_or_wrong_usage(guarded, words, code):
    assert guarded.run(*words, code=None).returncode == code


@pytest.mark.parametrize("stdin", ["", "{not json", "[1]"])
@pytest.mark.parametrize(
    "line", ["hook", "hook --host nobody", "hook --no-such-flag", "statusline", "statusline --nope"]
)
def test_a_hook_and_the_status_line_always_exit_0(guarded, line, stdin):
    guarded.write(".rsi/config.yaml", "retrieval: [broken\n")
    assert guarded.run(*line.split(), stdin=stdin, code=None).returncode == 0
