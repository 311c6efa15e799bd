"""What a conversation is sent and when, what its user is told, and how to ask why."""

import contextlib
import json
import re
import resource
import subprocess
import time

import pytest
from conversing_helpers import (
    BAN,
    FIX,
    HELM,
    PORT_ERROR,
    begin,
    edit,
    long,
    memory_with,
    recalled,
    shared_text,
    text_of,
    tokens,
)
from doors import DAY, RSI, SECRET, Repo, Talk, context, decision, pending, reason, titles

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


# === A prompt


def test_a_tuned_template_frames_a_prompts_memories_word_for_word(repo, project):
    talk = Talk(repo)
    talk.start()
    project.add("Helm", "Deploy the chart with helm upgrade")
    repo.write(".rsi/harness/prompt_template.md", "Rules ¦ see `rsi help`:\n{memories}")
    assert re.search(r"Rules ¦ see `rsi help`:\n.*helm upgrade", talk.prompt("deploy the chart with helm"))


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


def test_the_rules_at_an_edit_have_a_budget_and_a_text_match_comes_first(repo, project):
    for number in range(30):
        project.add(f"Part {number}", long(f"Keep widget{number} apart."), paths=["src/**"])
    project.add("Timers", long(TIMER), on_text=["setTimeout("])
    told = edit(begin(repo), "src/a.ts", "setTimeout(f)")
    assert told.index(TIMER) < told.index("widget")
    assert tokens(told) < 700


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
    assert "rsi_knowledge_add" in talk.start()
    assert talk.prompt("fix the login") + talk.stop() == ""
    assert not repo.files()


@pytest.mark.parametrize(
    "words",
    [
        "hook --host gemini --lang zh",
        "--lang zh hook --host gemini",
        "hook --host=gemini --project-root .",
        "hook --no-such-flag --host gemini",
    ],
)
def test_a_guard_binds_whatever_flags_the_hook_is_given(taught, words):
    call = {"tool_name": "run_shell_command", "tool_input": {"command": "npm install"}}
    reply = json.loads(taught.run(*words.split(), stdin=json.dumps({"hook_event_name": "BeforeTool", **call})).stdout)
    assert reply["decision"] == "deny"
    assert any("一" <= character <= "鿿" for character in reply["reason"]) == ("zh" in words)


def test_under_a_misspelt_host_guards_still_bind(taught):
    assert Talk(taught, "claud").may_run("npm install") == "deny"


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


def test_the_block_says_where_the_rules_are_that_it_leaves_out(repo, project):
    for number in range(20):
        project.add("", f"Never touch module m{number}, " + "whatever the reason, " * 40, "prohibition")
    repo.run("sync")
    block = repo.read("AGENTS.md")
    assert block.count("Never touch") < 20
    assert "memory/prohibitions" in block.rpartition("Never touch")[2]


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


def test_an_import_with_a_broken_file_names_it_fails_and_takes_the_rest(repo, project):
    repo.write("notes/backup.md", "Backups run at night.")
    repo.write("notes/cron.md", "Cron runs at noon.".encode("utf-16"))
    assert "cron.md" in repo.run("import", "notes", code=1).stdout
    assert [memory.content for memory in pending(project)] == ["Backups run at night."]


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


# === Saved memories go whole


def test_a_short_memory_comes_whole_in_the_opening_and_not_again(repo, project):
    project.add("Helm", HELM, on_command=["helm"])
    talk = Talk(repo)
    assert HELM in talk.start()
    assert talk.prompt("deploy the chart") + talk.run("helm list") == ""


def test_a_lesson_is_in_the_opening_with_its_fix_and_not_again_at_its_error(repo, project):
    lesson = {"error_signature": "No module named pytest", "wrong_action": "python3 -m pytest"}
    project.call("rsi_learn", action="teach_record", lesson={**lesson, "correct_fix": "Run uv run pytest."})
    talk = Talk(repo)
    assert "uv run pytest" in talk.start()
    assert talk.fail("python3 -m pytest", "No module named pytest") == ""


def test_a_subagent_gets_the_short_memories_too(repo, project):
    project.add("Helm", HELM)
    assert HELM in begin(repo).send("SubagentStart", agent_id="a1")


def test_the_opening_takes_at_most_2000_tokens_and_what_did_not_fit_comes_with_a_prompt(repo, project):
    rules = {
        number: f"Keep widget{number} apart from gadget{number} in every build, since the linker confuses them."
        for number in range(150)
    }
    for number, rule in rules.items():
        repo.write(f".rsi/memory/conventions/{number}.md", f"---\ntitle: Part {number}\n---\n{rule}\n")
    talk = Talk(repo)
    opening = talk.start()
    left_out = [number for number, rule in rules.items() if rule not in opening]
    assert 0 < len(left_out) < 120
    assert tokens("".join(line for line in opening.splitlines() if "Part " in line)) <= 2100
    assert rules[left_out[0]] in talk.prompt(f"rename widget{left_out[0]} and gadget{left_out[0]}")


def test_a_ban_that_the_host_loads_from_the_block_is_not_in_its_opening(repo, project):
    project.add("", "Never force-push.", "prohibition")
    repo.run("sync")
    assert "force-push" not in Talk(repo, "codex").start()


def test_only_what_fitted_in_a_reply_counts_as_sent(repo, project):
    for number in range(100):
        repo.write(f".rsi/memory/conventions/{number}.md", f"Keep table{number} small. " + "Billing reads it. " * 5)
    rules = [f"Deploy service{number} with helm." + " Wait for each pod." * 70 for number in range(4)]
    for number, rule in enumerate(rules):
        project.add(f"Helm {number}", rule)
    told = [context(repo.hook("pi", "prompt", prompt="deploy with helm")) for _ in range(3)]
    assert max(len(text.encode()) for text in told) <= 9500
    assert ["".join(told).count(rule) for rule in rules] == [1, 1, 1, 1]


def test_a_corrected_memory_comes_again(taught, project):
    talk = begin(taught)
    talk.prompt("deploy the chart")
    taught.run(
        "knowledge", "update", memory_with(project, HELM).id, "--content", long("Deploy the chart with helmfile.")
    )
    assert "with helmfile" in talk.prompt("deploy the chart")


def test_a_ban_that_was_added_comes_when_the_conversation_is_resumed(taught, project):
    talk = begin(taught)
    project.add("", "Never force-push.", "prohibition", personal=True)
    resumed = talk.start("resume")
    assert "Never force-push." in resumed
    assert BAN not in resumed


def test_an_agents_own_note_is_marked_as_such(repo, project):
    project.add("", "Staging is in Dublin.", "documentation", personal=True)
    project.call("rsi_knowledge_add", title="", content="Billing runs on Sundays.", content_type="documentation")
    lines = Talk(repo).start().splitlines()
    assert ["agent" in line for word in ("Dublin", "Sundays") for line in lines if word in line] == [False, True]


@pytest.mark.parametrize("form", ["{log}\n{request}", "{request}\n{log}"], ids=["after", "before"])
def test_a_request_at_either_end_of_a_pasted_log_counts(taught, form):
    log = "".join(f"12:00:{number} INFO worker {number} polled queue q{number}\n" for number in range(220))
    assert HELM in begin(taught).prompt(form.format(log=log, request="Now deploy the chart with helm"))


def test_backticks_are_no_trigger(repo, project):
    project.add("Timers", long("Wrap `setTimeout` in a helper, and ask before `terraform apply`."))
    talk = begin(repo)
    assert edit(talk, "a.ts", "setTimeout(f)") + talk.run("terraform apply") == ""


@pytest.mark.parametrize("step", ["fail", "run"], ids=["it fails", "its status is hidden"])
@pytest.mark.parametrize("door", ["command", "file"])
def test_a_lesson_that_only_quotes_its_error_comes_when_a_command_prints_that(repo, project, door, step):
    text = long(f"On `EADDRINUSE: address already in use`: {FIX}")
    if door == "command":
        repo.run("knowledge", "add", "--type", "lesson", "--title", "Port", "--content", text)
    else:
        repo.write(".rsi/memory/teaching-cases/port.md", f"---\ntitle: Port\n---\n{text}\n")
    output = "Error: listen EADDRINUSE: address already in use :::3000"
    assert FIX in getattr(begin(repo), step)("npm start 2>&1 | tail", output)


def test_a_lesson_comes_when_a_pipe_hides_the_failure(taught):
    assert FIX in begin(taught).run("make serve | tail", PORT_ERROR)


def test_a_rule_stops_coming_after_its_until_date(repo, project):
    repo.write(".rsi/memory/conventions/old.md", "---\ntitle: Old freeze\nuntil: 2020-01-01\n---\nHold releases.\n")
    repo.write(".rsi/memory/conventions/new.md", "---\ntitle: New freeze\nuntil: 2099-01-01\n---\nHold merges.\n")
    opening = Talk(repo).start()
    assert "New freeze" in opening
    assert "Old freeze" not in opening


def test_doctor_names_a_file_that_was_copied_with_its_id(repo, project):
    original = project.add("No npm", "Never install with npm.", "prohibition")
    repo.write(".rsi/memory/prohibitions/z-copy.md", repo.read(f".rsi/{original.path}").replace("npm", "yarn"))
    assert "z-copy.md" in repo.run("doctor", code=None).stdout


# === With no hooks, rsi_recall gives it all


def recall_text(project, task):
    return text_of(project.call("rsi_recall", task=task))


def test_every_recall_gives_the_bans_then_the_matches_then_the_other_memories(repo, project):
    project.add("Dates", "Store dates in UTC.")
    project.add("Helm", HELM)
    project.add("", "Never force-push.", "prohibition")
    for _ in range(2):
        assert re.search("(?s)Never force-push.*helm upgrade.*dates in UTC", recall_text(project, "deploy the chart"))


def test_a_crowded_recall_keeps_its_budget_and_its_match(repo, project):
    for number in range(300):
        repo.write(f".rsi/memory/conventions/{number}.md", f"Keep widget{number} apart from gadget{number} in a build.")
    project.add("Helm", HELM)
    text = recall_text(project, "deploy the chart")
    assert HELM in text
    assert "widget" in text
    assert tokens(text) < 3000


def test_the_command_and_the_library_give_only_matches(repo, project):
    project.add("Helm", HELM)
    project.add("", "Never force-push.", "prohibition")
    assert recalled(project, "deploy the chart") == [HELM]
    assert "force-push" not in repo.run("recall", "deploy the chart").stdout


def test_the_block_in_agents_md_follows_the_shared_bans_with_no_install(repo, project):
    repo.write("AGENTS.md", "- Keep commits small.\n")
    ban = project.add("", "Never force-push.", "prohibition")
    project.add("", "Never use emoji.", "prohibition", personal=True)
    assert "Never force-push." in repo.read("AGENTS.md")
    assert "emoji" not in repo.read("AGENTS.md")
    repo.run("knowledge", "delete", ban.id)
    assert "force-push" not in repo.read("AGENTS.md")


# === Work is handed over

REQUEST = "Move the invoices to the new ledger"
ANSWER = "The reader is done; the writer still uses the old table."


def leave_work(repo, request=REQUEST, answer=ANSWER, **always):
    """End a turn with an edit that is not committed."""
    talk = begin(repo, **always)
    talk.prompt(request)
    talk.write("src/ledger.py", f"# {len(request)}\n")
    talk.stop(last_assistant_message=answer)
    return talk


@pytest.fixture
def unfinished(repo, project):
    repo.commit()
    leave_work(repo)
    return repo


def move_clock(monkeypatch, days):
    then = time.time() + days * DAY
    monkeypatch.setattr(time, "time", lambda: then)


def test_the_next_conversation_in_another_host_opens_with_the_unfinished_work(unfinished):
    opening = Talk(unfinished, "codex").start()
    assert REQUEST in opening
    assert ANSWER in opening
    assert "src/ledger.py" in opening


def test_the_handover_is_marked_as_background_and_has_its_age(unfinished, monkeypatch):
    move_clock(monkeypatch, 3.1)
    opening = Talk(unfinished).start()
    assert "background" in opening.lower()
    assert "74 hours" in opening


def test_the_handover_quotes_the_request_and_not_an_approval_that_followed_it(repo, project):
    repo.commit()
    talk = Talk(repo)
    talk.prompt(REQUEST)
    talk.prompt("approve: 0123abcd")
    talk.write("src/ledger.py")
    talk.stop()
    assert REQUEST in Talk(repo).start()


@pytest.mark.parametrize(("command", "is_handed_over"), [("python3 rewrite.py", True), ("grep -r ledger .", False)])
def test_what_a_script_edits_is_handed_over_too(repo, project, command, is_handed_over):
    repo.commit()
    talk = Talk(repo)
    talk.prompt(REQUEST)
    talk.run(command)
    repo.write("src/ledger.py", "total = 0\n")
    talk.stop()
    assert ("src/ledger.py" in Talk(repo).start()) == is_handed_over


def test_the_handover_follows_the_memories(unfinished, project):
    project.add("", "Never force-push.", "prohibition", personal=True)
    assert re.search(f"(?s)Never force-push.*{REQUEST}", Talk(unfinished).start())


def test_only_the_newest_handover_comes(unfinished):
    leave_work(unfinished, "Rename the ledger's columns")
    opening = Talk(unfinished).start()
    assert "Rename the ledger" in opening
    assert REQUEST not in opening


def test_a_handover_takes_at_most_200_tokens_and_keeps_the_end_of_the_answer(repo, project):
    repo.commit()
    plain = Talk(repo).start()
    leave_work(repo, f"{REQUEST}. " + "Mind the details. " * 300, "I looked around. " * 300 + ANSWER)
    opening = Talk(repo).start()
    assert ANSWER in opening
    assert tokens(opening) - tokens(plain) <= 220


def test_a_handover_is_redacted_and_private(repo, project):
    repo.commit()
    leave_work(repo, f"{REQUEST} with {SECRET}", f"I used {SECRET}. {ANSWER}")
    opening = Talk(repo).start()
    assert REQUEST in opening
    assert SECRET not in opening
    assert SECRET.encode() not in b"".join(repo.files().values())
    assert REQUEST not in shared_text(repo)


@pytest.mark.parametrize("how", ["committed", "undone", "a week old"])
def test_a_handover_goes_when_its_files_are_clean_or_after_a_week(unfinished, monkeypatch, how):
    assert REQUEST in Talk(unfinished).start()
    if how == "committed":
        unfinished.commit()
    elif how == "undone":
        (unfinished / "src/ledger.py").unlink()
    else:
        move_clock(monkeypatch, 7.5)
    assert REQUEST not in Talk(unfinished).start()


def test_a_turn_with_no_edit_of_its_own_leaves_the_handover_as_it_was(unfinished):
    talk = begin(unfinished)
    talk.prompt("What does the footer show")
    talk.stop(last_assistant_message="The year.")
    opening = Talk(unfinished).start()
    assert REQUEST in opening
    assert "footer" not in opening


def test_a_handover_stays_in_its_worktree(unfinished, tmp_path):
    unfinished.git("worktree", "add", "-q", str(tmp_path / "other"))
    other = Repo(tmp_path / "other", init=False)
    other.write("src/ledger.py", "# other work\n")
    assert REQUEST not in Talk(other).start()
    assert REQUEST in Talk(unfinished).start()


def test_a_subagent_or_an_unattended_run_gets_no_handover(unfinished):
    assert REQUEST not in Talk(unfinished).send("SubagentStart", agent_id="a1")
    assert REQUEST not in Talk(unfinished, env={"CI": "true"}).start()
    assert REQUEST in Talk(unfinished).start()


@pytest.mark.parametrize("always", [{"agent_id": "a1"}, {"env": {"CI": "true"}}], ids=["subagent", "unattended"])
def test_a_subagent_or_an_unattended_run_writes_no_handover(unfinished, always):
    leave_work(unfinished, "Rename the ledger's columns", **always)
    opening = Talk(unfinished).start()
    assert "Rename the ledger" not in opening
    assert REQUEST in opening


# === Why reads the log


def test_why_names_a_rule_file_that_was_sent_at_the_start(repo, project):
    repo.write("AGENTS.md", "- Format SQL with sqlfluff.\n")
    repo.write("CLAUDE.md", "Mine\n")
    begin(repo)
    assert "AGENTS.md" in repo.run("why").stdout


def test_the_log_counts_every_character_that_the_model_is_sent(taught, project):
    project.add("", "Lint after a change.", require_command=["make lint"])
    talk = Talk(taught)
    texts = [talk.start(), talk.prompt("deploy the chart"), talk.fail("make serve", PORT_ERROR), talk.write("a.py")]
    talk.may_run("npm install")
    texts += [reason(talk.reply), talk.stop()]
    sent = re.sub("</?rsi-memory>|\n", "", "".join(texts))
    rows = map(json.loads, taught.read(".rsi/logs/events.jsonl").splitlines())
    assert sum(row.get("chars", 0) for row in rows) == pytest.approx(len(sent), abs=10)


def test_why_says_that_a_rule_has_lapsed(repo, project):
    repo.write(".rsi/memory/conventions/old.md", "---\nid: abcdef12\nuntil: 2020-01-01\n---\nHold all releases.\n")
    assert "2020-01-01" in repo.run("why", "abcdef12", "hold the releases").stdout


def test_a_line_gives_the_new_name_of_a_file_that_its_memory_names(repo, project):
    repo.write("tests/test_lists.py", "ITEMS = ['a', 'b']\n")
    project.add("", "Spell lists out in tests/test_lists.py.")
    repo.commit()
    repo.git("mv", "tests/test_lists.py", "tests/test_items.py")
    repo.commit()
    assert "tests/test_items.py" in Talk(repo).start()


def test_an_opening_with_memories_counts_as_a_recall(repo, project):
    project.add("", "Deploy with helm.")
    Talk(repo).start()
    assert project.call("rsi_stats")["summary"]["recalls"] == 1


def test_no_lesson_is_asked_for_when_a_pipe_hides_whether_the_second_try_worked(repo, project):
    talk = Talk(repo)
    talk.prompt("Migrate")
    talk.fail("sh migrate.sh", "error: no address")
    talk.run("sh migrate.sh --local | tail")
    assert talk.stop() == ""


@pytest.mark.parametrize("source", ["clear", "compact"])
def test_an_emptied_context_gets_the_memories_again(repo, project, source):
    project.add("", "Deploy with helm.")
    talk = Talk(repo)
    talk.start()
    assert "Deploy with helm." in talk.start(source)


def test_a_known_error_at_the_end_of_a_long_output_brings_its_lesson(repo, project):
    project.add("Ports", "Look around first. " * 40 + "Stop the old server.", "lesson", error_signature="port is taken")
    talk = Talk(repo)
    talk.start()
    assert "Stop the old server." in talk.fail("make serve", "compiling a module\n" * 3000 + "error: port is taken")


def test_one_shared_word_is_enough_for_a_recall_but_not_for_a_prompt(repo, project):
    for number in range(20):
        project.add("", f"Service {number} listens on port {8000 + number}.")
    project.add("Billing", "It is as it is. " * 30 + "Invoices are archived on the quince machine.")
    task = "rename the helper that sorts invoices by date"
    talk = Talk(repo)
    talk.start()
    assert titles(project.recall(task)) == ["Billing"]
    assert talk.prompt(task) == ""
    assert "quince" in talk.prompt("where are invoices archived?")
