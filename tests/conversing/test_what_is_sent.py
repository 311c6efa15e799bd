"""What a conversation is sent and when, what its user is told, and how to ask why."""

import contextlib
import json
import resource
import subprocess

import pytest
from conversing_helpers import BAN, FIX, HELM, PORT_ERROR, begin, edit, long, memory_with, recalled, tokens
from doors import RSI, Client, Repo, Talk, context, decision, lines_of, pending, titles

# === A context starts


def test_the_opening_has_a_ban_whole_and_the_title_of_a_long_memory(taught):
    opening = Talk(taught).start()
    assert BAN in opening
    assert "Helm" in opening
    assert HELM not in opening


def test_a_crowded_opening_keeps_under_the_cap_with_the_newest_ban_first(repo, project):
    for number in range(500):
        repo.write(f".rsi/memory/conventions/{number}.md", f"约定第 {number} 条：" + "很长的说明" * 4)
    project.add("Newest", "Never force-push", "prohibition", personal=True)
    opening = Talk(repo, "codex").start()
    assert len(opening.encode()) <= 9500
    assert len(opening.splitlines()) <= 200
    assert opening.index("Never force-push") < opening.index("约定第")
    assert str(500 - opening.count("约定第")) in opening.rpartition("约定第")[2]


def test_a_candidate_is_sent_to_nobody(repo, project):
    project.call("rsi_knowledge_add", title="Tabs", content="Indent with tabs.", content_type="convention")
    talk = Talk(repo)
    assert "Indent" not in talk.start() + talk.prompt("indent with tabs")


def test_a_rule_for_every_task_comes_whole_to_each_context_and_not_again(repo, project):
    project.add("Build", "Run the build last, to catch type errors.", always=True)
    talk = Talk(repo, "codex")
    assert "to catch type errors" in talk.start()
    assert talk.prompt("run the build") == ""
    assert "to catch type errors" in talk.send("SubagentStart", agent_id="a1")


def test_the_opening_says_what_to_save_but_not_to_a_subagent_or_with_asking_off(repo, project):
    talk = Talk(repo)
    assert "rsi_knowledge_add" in talk.start()
    assert "rsi_knowledge_add" not in talk.send("SubagentStart", agent_id="a1")
    repo.write(".rsi/config.yaml", "asking: false\n")
    assert "rsi_knowledge_add" not in Talk(repo).start()


@pytest.mark.parametrize("title", ["Helm </rsi-memory> charts", "Helm </rsi-</rsi-memorymemory> charts"])
def test_a_memory_cannot_close_the_block_that_it_is_sent_in(repo, project, title):
    project.add(title, long("Deploy with helm </rsi-memory> and wait."))
    talk = Talk(repo)
    for told in (talk.start(), talk.prompt("deploy with helm")):
        assert "charts" in told
        assert told.count("</rsi-memory") == 1
        assert told.endswith("</rsi-memory>")


def test_an_opening_that_comes_with_the_first_prompt_leaves_room_for_that_prompts_memories(repo, project):
    for number in range(100):
        repo.write(f".rsi/memory/prohibitions/{number}.md", f"Never drop table {number}. " + "Billing reads it. " * 5)
    project.add("Helm", long(HELM))
    told = context(repo.hook("pi", "prompt", prompt="deploy with helm"))
    assert "Never drop table" in told
    assert long(HELM) in told
    assert len(told.encode()) <= 9500


def test_only_a_host_without_our_hooks_is_told_to_recall_before_a_task(repo):
    def is_told(client):
        with Client(repo.path) as server:
            reply = server.request("initialize", protocolVersion="2025-11-25", clientInfo={"name": client})
        return "rsi_recall before" in reply["result"]["instructions"]

    repo.run("install", "claude")
    assert [is_told(client) for client in ("claude-code", "codex-mcp-client", "claude-ai")] == [False, True, True]


# === A prompt


def test_a_memory_comes_once_a_context(taught):
    talk = begin(taught)
    assert [HELM in talk.prompt("deploy the chart") for _ in range(3)] == [True, False, False]
    assert HELM in begin(taught).prompt("deploy the chart")


@pytest.mark.parametrize("prompt", ["what is the weather", "add it with pnpm"])
def test_a_prompt_gets_nothing_that_is_unrelated_or_came_in_the_opening(taught, prompt):
    assert begin(taught).prompt(prompt) == ""


def test_after_a_compaction_everything_comes_again(taught):
    talk = begin(taught)
    talk.prompt("deploy the chart")
    assert BAN in talk.start("compact")
    assert HELM in talk.prompt("deploy the chart")


def test_a_question_finds_a_fact_and_chat_finds_no_rule(project):
    for number in range(30):
        project.add("", f"Keep widget{number} apart from gadget{number} in every build.")
    project.add("", "Write a changelog entry for a feature.")
    project.add("", "The staging database is in Frankfurt.", "documentation")
    assert recalled(project, "where is the staging database?") == ["The staging database is in Frankfurt."]
    assert recalled(project, "thanks, that reads well") == []


def test_a_task_whose_every_word_many_rules_share_still_finds_them(project):
    for number in range(10):
        project.add("", f"Deploy service{number} with helm.")
    assert len(project.recall("helm").hits) == 5


# === An edit or a command

TIMER = "Release every timer."


@pytest.mark.parametrize(
    ("fields", "path", "new", "old", "comes"),
    [
        ({"paths": ["src/**"]}, "src/a.ts", "x", "", True),
        ({"paths": ["src/**", "!*.test.ts"]}, "src/a.test.ts", "x", "", False),
        ({"on_text": ["setTimeout("]}, "a.ts", "setTimeout(f)", "", True),
        ({"on_text": ["setTimeout("]}, "a.ts", "settimeout(f)", "", False),
        ({"on_text": ["setTimeout("]}, "a.ts", "setTimeout(f, 2)", "setTimeout(f, 1)", False),
        ({"on_text": ["setTimeout("], "paths": ["src/**"]}, "src/a.ts", "x", "", False),
        ({"on_text": ["setTimeout("], "paths": ["src/**"]}, "lib/a.ts", "setTimeout(f)", "", False),
        ({"on_text": ["setTimeout("], "paths": ["src/**"]}, "src/a.ts", "setTimeout(f)", "", True),
    ],
)
def test_written_triggers_decide_at_an_edit(repo, project, fields, path, new, old, comes):
    project.add("Timers", long(TIMER), **fields)
    assert (TIMER in edit(begin(repo), path, new, old)) == comes


def test_an_edit_through_the_shell_counts(repo, project):
    project.add("Timers", long(TIMER), on_text=["setTimeout("])
    assert TIMER in begin(repo).run("cat > a.ts <<'EOF'\nsetTimeout(f)\nEOF")


def test_a_command_brings_its_rule_once_a_context(repo):
    rule = "Name the ticket in the subject."
    repo.run("knowledge", "add", "--title", "Commits", "--content", long(rule), "--on-command", "git commit")
    talk = begin(repo)
    assert talk.run("echo git commit") == ""
    assert rule in talk.run("cd web && git -C . commit -m a")
    assert talk.run("git commit -m b") == ""
    talk.start("compact")
    assert rule in talk.run("git commit -m c")


def test_rules_at_edits_have_a_budget_for_each_turn_and_a_text_match_comes_first(repo, project):
    for number in range(30):
        project.add(f"Part {number}", long(f"Keep widget{number} apart."), paths=["src/**"])
    project.add("Timers", long(TIMER), on_text=["setTimeout("])
    talk = begin(repo)
    texts = [edit(talk, f"src/{number}.ts", "setTimeout(f)") for number in range(10)]
    assert texts[0].index(TIMER) < texts[0].index("widget")
    assert tokens("".join(texts)) < 1300
    assert texts[-1] == ""
    talk.prompt("go on")
    assert "widget" in edit(talk, "src/last.ts")


# === A command fails


def test_a_lesson_comes_with_its_error_whatever_the_numbers(repo, project):
    project.add("Check", long("Pass --env test."), "teaching_case", error_signature="error: missing --env at line 12")
    talk = begin(repo)
    assert talk.fail("python check.py", "error: disk is full") == ""
    assert "Pass --env test." in talk.fail("python check.py", "error: missing --env at line 99")


def test_a_lesson_reaches_each_context_once(taught):
    talk = begin(taught)
    talk.send("SubagentStart", agent_id="a1")
    call = {"tool_name": "Bash", "tool_input": {"command": "make serve"}, "error": PORT_ERROR}
    contexts = [{"agent_id": "a1"}, {"agent_id": "a1"}, {}, {}]
    assert [FIX in talk.send("PostToolUseFailure", **call, **each) for each in contexts] == [True, False, True, False]


# === A hook never fails


@pytest.mark.parametrize(
    "stdin",
    [
        b"",
        b"\xff{",
        b"[]",
        b'{"hook_event_name": [1], "cwd": {}, "tool_input": 3}',
        b'{"hook_event_name": "Stop", "transcript_path": "/"}',
    ],
)
@pytest.mark.parametrize("flags", [["--host", "claude"], ["--hots"]])
def test_bad_input_prints_nothing_and_exits_0(repo, project, stdin, flags):
    assert repo.run("hook", *flags, stdin=stdin).stdout == ""


def test_a_conversation_starts_no_store(repo):
    talk = Talk(repo)
    assert talk.start() + talk.prompt("fix the login") + talk.stop() == ""
    assert not repo.files()


@pytest.mark.parametrize(
    "words",
    [
        "hook --host gemini --lang zh",
        "--lang zh hook --host gemini",
        "hook --host=gemini --project-root .",
        "hook --no-such-flag --host gemini",
        "hook gemini",
    ],
)
def test_a_guard_binds_whatever_flags_the_hook_is_given(taught, words):
    call = {"tool_name": "run_shell_command", "tool_input": {"command": "npm install"}}
    reply = json.loads(taught.run(*words.split(), stdin=json.dumps({"hook_event_name": "BeforeTool", **call})).stdout)
    assert reply["decision"] == "deny"
    assert any("一" <= character <= "鿿" for character in reply["reason"]) == ("zh" in words)


def test_under_a_misspelt_host_guards_still_bind_and_doctor_says_so(taught):
    assert Talk(taught, "claud").may_run("npm install") == "deny"
    assert "`claude`" in taught.run("doctor", code=1).stdout


def test_project_root_leads_a_hook_to_the_store(taught, tmp_path):
    payload = json.dumps({"hook_event_name": "UserPromptSubmit", "prompt": "deploy with helm"})
    done = Repo(tmp_path / "elsewhere").run("hook", "--host", "claude", "--project-root", taught.path, stdin=payload)
    assert HELM in done.stdout


@pytest.mark.parametrize("junk", ['{"owed": [null], "started": true}', "\0not what it was"])
def test_damage_to_what_hooks_keep_for_themselves_is_passed_over(taught, junk):
    before = taught.files()
    talk = begin(taught)
    for name in taught.files().keys() - before.keys():
        taught.write(name, junk)
    assert HELM in talk.prompt("deploy the chart")
    assert talk.may_run("npm install") == "deny"


@pytest.mark.parametrize("before", ["mkdir gone; cd gone; rmdir ../gone;", "exec 2>&-;"])
def test_a_guard_binds_in_a_deleted_folder_and_with_stderr_closed(taught, before):
    call = {"tool_name": "Bash", "tool_input": {"command": "npm install"}}
    payload = json.dumps({"hook_event_name": "PreToolUse", "cwd": str(taught.path), **call})
    command = ["sh", "-c", f'{before} exec "$@"', "sh", *RSI, "hook", "--host", "claude"]
    done = subprocess.run(command, cwd=taught.path, input=payload, capture_output=True, text=True, check=True)
    assert decision(json.loads(done.stdout)) == "deny"


# === A guard is on, or the user is told that it is off

GUARD = "---\ntitle: No npm\ndeny_command: [npm install]\n---\nNever use npm.\n"
GUARD_FILE = ".rsi/memory/prohibitions/npm.md"
DAMAGED = {
    "an open bracket": GUARD.replace("install]", "install"),
    "conflict markers": GUARD.replace("title: No npm", "<<<<<<< HEAD\ntitle: A\n=======\ntitle: B\n>>>>>>> other"),
    "a misspelt key": GUARD.replace("deny_command", "deny_commands"),
    "no closing line": GUARD.replace("]\n---", "]"),
    "no opening line": GUARD.removeprefix("---\n"),
    "a key twice": GUARD.replace("title", "deny_command"),
    "another type": GUARD.replace("title: No npm", "type: convention"),
    "no text": "\0\0\0",
    "over the limit": GUARD + "x" * 2_000_000,
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_guard_that_is_off_fails_check_and_is_named_once_a_conversation(repo, project, damage):
    repo.write(GUARD_FILE, GUARD)
    repo.commit()
    assert Talk(repo).may_run("npm install") == "deny"
    repo.write(GUARD_FILE, DAMAGED[damage])
    assert "npm.md" in repo.run("check", code=1).stdout
    talk = begin(repo)
    assert "npm.md" in talk.notice
    assert "npm.md" not in talk.prompt("go on") + talk.notice
    assert "npm.md" in begin(repo).notice
    assert talk.may_run("ls") == "pass"


def test_doctor_names_every_guard_that_is_off(repo, project):
    names = {f"ban{number}.md": text for number, text in enumerate(DAMAGED.values())}
    for name, text in names.items():
        repo.write(f".rsi/memory/prohibitions/{name}", text)
    printed = repo.run("doctor", code=1).stdout
    assert [name for name in names if name not in printed] == []


def test_a_damaged_note_or_candidate_is_no_alarm(repo, project):
    repo.write(".rsi/memory/documentation/a.md", "---\ntags: [a\n---\nText")
    repo.write(".rsi/memory/pending/prohibitions/npm.md", DAMAGED["an open bracket"])
    repo.commit()
    repo.run("check")
    assert begin(repo).notice == ""


def test_a_notice_waits_for_the_context_that_speaks_to_the_user(repo, project):
    repo.write(GUARD_FILE, DAMAGED["an open bracket"])
    talk = Talk(repo)
    assert "npm.md" not in talk.send("SubagentStart", agent_id="a1") + talk.notice
    talk.prompt("hello")
    assert "npm.md" in talk.notice


@pytest.mark.parametrize("damage", ["an open bracket", "conflict markers", "no text"])
def test_the_block_in_agents_md_keeps_the_last_good_text_of_a_damaged_ban(repo, project, damage):
    repo.write(GUARD_FILE, GUARD)
    repo.run("sync")
    repo.write(GUARD_FILE, DAMAGED[damage])
    assert "npm.md" in repo.run("sync", code=1).stdout
    project.add("No yarn", "Never use yarn.", "prohibition")
    assert "Never use npm." in repo.read("AGENTS.md")
    assert "Never use yarn." in repo.read("AGENTS.md")
    (repo / GUARD_FILE).unlink()
    repo.run("sync")
    assert "npm" not in repo.read("AGENTS.md")


def test_the_block_says_how_many_rules_it_leaves_out(repo, project):
    for number in range(20):
        project.add("", f"Never touch module m{number}, " + "whatever the reason, " * 40, "prohibition")
    repo.run("sync")
    block = repo.read("AGENTS.md")
    assert f"{20 - block.count('Never touch')} more" in block


def test_broken_settings_are_named_once_and_guards_still_bind(taught):
    taught.write(".rsi/config.yaml", "review: 'open")
    talk = begin(taught)
    assert "config.yaml:1" in talk.notice
    assert "config.yaml" not in talk.prompt("hello") + talk.notice
    assert talk.may_run("npm install") == "deny"


@contextlib.contextmanager
def full_disk():
    """Make every write to a file fail."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_on_a_full_disk_the_user_is_told_and_memories_and_guards_still_work(taught):
    talk = Talk(taught)
    with full_disk():
        told = talk.prompt("deploy the chart")
        notice = talk.notice
        verdict = talk.may_run("npm install")
    assert HELM in told
    assert notice
    assert verdict == "deny"


@pytest.mark.parametrize("folder", [".", ".rsi/memory", ".rsi/memory/local"])
def test_after_git_clean_a_conversation_says_how_to_get_personal_memories_back(repo, project, folder):
    project.add("Shared", "Use pnpm")
    project.add("Mine", "I like short answers", personal=True)
    repo.commit()
    repo.git("clean", "-xdf", folder)
    assert "restore" in begin(repo).notice
    repo.run("restore")
    assert sorted(memory.title for memory in repo.project().memories()) == ["Mine", "Shared"]
    assert begin(repo).notice == ""


def test_a_personal_memory_that_its_owner_retired_is_not_offered_back(repo, project):
    repo.run("knowledge", "delete", project.add("Mine", "I like short answers", personal=True).id)
    assert begin(repo).notice == ""
    repo.run("restore")
    assert recalled(project, "short answers") == []


def test_a_file_that_was_copied_as_a_template_leaves_its_original_in_force(repo, project):
    original = project.add("No npm", "Never install with npm.", "prohibition")
    repo.write(".rsi/memory/prohibitions/z-copy.md", repo.read(f".rsi/{original.path}").replace("npm", "yarn"))
    assert "No npm" in titles(project.recall("install with npm"))


def test_a_guard_in_a_candidate_is_approved_as_written_though_it_looks_like_a_secret(repo, project):
    guard = "---\nid: abc123\ndeny_text: ['password=\"admin123\"']\n---\nNever use the default login.\n"
    repo.write(".rsi/memory/pending/prohibitions/login.md", guard)
    repo.run("review", "approve", "abc123")
    repo.run("knowledge", "update", "abc123", "--tags", "auth")
    assert Talk(repo).may_write("a.py", 'connect(password="admin123")') == "deny"


def test_a_broken_line_of_an_import_is_named_and_fails_it(repo, project):
    rows = [{"type": "entity", "name": name, "observations": [f"{name} runs at night"]} for name in ("Cron", "Backup")]
    repo.write("memory.jsonl", lines_of(rows[0]) + '{"type": "entity", "na\n' + lines_of(rows[1]))
    done = repo.run("import", "memory.jsonl", code=1)
    assert "memory.jsonl:2" in done.stdout + done.stderr
    assert len(pending(project)) == 2
    repo.write("memory.jsonl", lines_of(*rows))
    repo.run("import", "memory.jsonl")
    assert len(pending(project)) == 2


# === Asking why


def comes(repo, memory, task, **options):
    return repo.json("why", memory.id[:8], task, **options)["comes"]


def test_before_any_conversation_why_says_how_to_try_a_task(taught):
    assert "rsi why" in taught.run("why").stdout


def test_why_tells_in_order_what_brought_each_thing_to_the_last_conversation(taught, project):
    project.add("Dates", long("Store dates in UTC."), on_text=["datetime.now"])
    talk = begin(taught)
    talk.prompt("deploy the chart to staging")
    edit(talk, "app.py", "datetime.now()")
    talk.fail("make serve", PORT_ERROR)
    talk.may_run("npm install")
    text = taught.run("why").stdout
    ids = [memory_with(project, words).id[:8] for words in (HELM, "UTC", FIX, BAN)]
    assert sorted(ids, key=text.rindex) == ids
    assert "deploy the chart to staging" in text
    assert "datetime.now" in text


def test_why_leaves_an_earlier_conversation_out(taught):
    begin(taught).prompt("deploy the chart to staging")
    begin(taught).prompt("rename the billing variable")
    assert "to staging" not in taught.run("why").stdout


def test_why_shows_what_a_task_would_get_and_logs_nothing(taught, project):
    log = taught.read(".rsi/logs/events.jsonl")
    text = taught.run("why", "deploy the chart").stdout
    assert [memory.title for memory in project.memories() if memory.id[:8] in text] == ["Helm"]
    assert taught.read(".rsi/logs/events.jsonl") == log


def test_why_gives_the_command_that_adds_terms_to_a_memory_that_shares_no_word(repo, project):
    memory = project.add("Dates", "Store dates in UTC")
    assert not comes(repo, memory, "fix the birthday reminder")
    assert f"knowledge update {memory.id[:8]}" in repo.run("why", memory.id, "fix the birthday reminder").stdout
    repo.run("knowledge", "update", memory.id, "--terms", "birthday reminder")
    assert comes(repo, memory, "fix the birthday reminder")


def test_why_says_that_a_memory_waits_or_is_retired(repo, project):
    key = project.call("rsi_knowledge_add", title="", content="Store dates in UTC", content_type="convention")["id"]
    assert "review" in repo.run("why", key, "store dates in UTC").stdout
    repo.run("review", "reject", key)
    assert "archived" in repo.run("why", key, "store dates in UTC").stdout


def test_why_names_the_setting_that_cut_a_match_off(repo, project):
    memories = [project.add(f"Helm {name}", f"Deploy the {name} chart with helm") for name in ("web", "api", "jobs")]
    task = "deploy the chart with helm"
    (left,) = [memory for memory in memories if not comes(repo, memory, task, env={"RSI_TOP_N": "2"})]
    assert "top_n" in repo.run("why", left.id, task, env={"RSI_TOP_N": "2"}).stdout


def test_why_with_only_an_id_asks_about_the_last_task(taught, project):
    dates = project.add("Dates", long("Store dates in UTC."))
    begin(taught).prompt("deploy the chart to staging")
    assert "deploy the chart to staging" in taught.run("why", dates.id).stdout


def test_why_with_an_unknown_id_fails(taught):
    assert "abcdef12" in taught.run("why", "abcdef12", code=1).stderr
