"""A guard is on, or the user knows that it is off; and "saved" means saved, whole."""

import errno
import json
import tempfile

import pytest
from helpers import RULE, claude_turn, context, denies, end_turn, lines_of, pending, titles

import rsi

GUARD = "---\ntitle: No npm\ndeny_command: [npm install]\n---\nNever use npm.\n"
PLACE = ".rsi/memory/prohibitions/npm.md"
DAMAGED = {
    "an open bracket": GUARD.replace("install]", "install"),
    "conflict markers": GUARD.replace("title: No npm", "<<<<<<< HEAD\ntitle: A\n=======\ntitle: B\n>>>>>>> other"),
    "a misspelt key": GUARD.replace("deny_command", "deny_commands"),
    "no closing line": GUARD.replace("]\n---", "]"),
    "no opening line": GUARD.removeprefix("---\n"),
    "a key twice": GUARD.replace("title", "deny_command"),
    "another type": GUARD.replace("title: No npm", "type: convention"),
    "no text": "\0\0\0",
    "over the limit": GUARD + "x" * rsi.MAX_FILE,
}


def prompt(repo, text="hello there", session="s1", host="claude"):
    event = next(name for name, kind in rsi.HOSTS[host].events.items() if kind == rsi.PROMPT)
    return repo.hook(host, event, session, prompt=text)


def answer(repo, text, session="s1"):
    """In this process, so that a fault can be put in its way."""
    payload = {"hook_event_name": "UserPromptSubmit", "session_id": session, "cwd": str(repo.path), "prompt": text}
    return context(json.loads(rsi.answer_hook("claude", json.dumps(payload).encode()) or "{}"))


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_guard_that_is_off_fails_check_and_is_named_once_a_conversation(repo, project, damage):
    repo.write(PLACE, GUARD)
    repo.commit()
    assert denies(repo, "npm install")
    repo.run("check")
    repo.write(PLACE, DAMAGED[damage])
    assert "npm.md" in repo.run("check", code=1).stdout
    assert "npm.md" in repo.run("doctor", code=1).stdout
    reply = prompt(repo)
    assert "npm.md" in reply["systemMessage"]
    assert "npm.md" in context(reply)
    assert "is off" not in str(prompt(repo, "go on"))
    assert "is off" in context(prompt(repo, session="s2"))
    assert not denies(repo, "ls")


@pytest.mark.parametrize("host", rsi.HOSTS)
def test_every_host_is_told_of_a_guard_that_is_off(repo, project, host):
    repo.write(PLACE, DAMAGED["an open bracket"])
    assert "npm.md" in context(prompt(repo, host=host))


def test_a_damaged_note_or_candidate_is_no_alarm(repo, project):
    repo.write(".rsi/memory/documentation/a.md", "---\ntags: [a\n---\nText")
    repo.write(".rsi/memory/pending/prohibitions/npm.md", DAMAGED["an open bracket"])
    repo.commit()
    repo.run("check")
    assert "is off" not in str(prompt(repo))


@pytest.mark.parametrize("damage", ["an open bracket", "conflict markers", "no text"])
def test_sync_keeps_the_last_good_text(repo, project, damage):
    repo.write(PLACE, GUARD)
    repo.run("install", "cursor")
    rules = repo.files(".cursor/rules")
    repo.write(PLACE, DAMAGED[damage])
    assert "npm.md" in repo.run("sync", code=1).stdout
    assert "rsi doctor" in repo.run("knowledge", "delete", "abc123", code=1).stderr
    project.add("No yarn", "Never use yarn.", "prohibition")
    assert "Never use npm." in repo.read("AGENTS.md")
    assert "Never use yarn." in repo.read("AGENTS.md")
    assert rules.items() < repo.files(".cursor/rules").items()
    (repo / PLACE).unlink()
    repo.run("sync")
    assert "npm" not in repo.read("AGENTS.md")


def test_a_broken_configuration_is_told_once_and_each_unsaved_rule_every_time(repo, project):
    repo.write(".rsi/config.yaml", "review: 'open")
    assert "config.yaml:1" in repo.hook("claude", "SessionStart")["systemMessage"]
    assert prompt(repo) is None
    for text in ("use tabs", "use spaces"):
        assert "NOT saved" in context(prompt(repo, f"remember: {text}"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_store_that_cannot_be_written_is_told_once_and_still_gives_memories(stocked, monkeypatch, tmp_path, code):
    def open_unless_writing(path, mode="r"):
        if mode != "rb" and str(path).startswith(str(stocked.path)):
            raise OSError(code, "the disk says no", path)
        return open(path, mode)

    monkeypatch.setattr(rsi, "open", open_unless_writing, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first = answer(stocked, "deploy the chart")
    assert "the disk says no" in first
    assert "helm upgrade" in first
    assert "the disk says no" not in answer(stocked, "deploy it again")
    assert "NOT saved" in answer(stocked, "remember: use tabs")


def test_a_cleaning_is_told_in_the_conversation(repo, project):
    project.add("Shared", "Use pnpm")
    project.add("Mine", "I like short answers", personal=True)
    repo.commit()
    repo.git("clean", "-xdf")
    assert "rsi restore" in context(prompt(repo))
    repo.run("restore", "--discard")
    assert "rsi restore" not in str(prompt(repo, session="s2"))
    assert "nothing to restore" in repo.run("restore").stdout


def test_a_personal_memory_that_its_owner_deleted_is_not_offered_back(repo, project):
    (repo / ".rsi" / project.add("Mine", "I like short answers", personal=True).path).unlink()
    assert project.memories() == []
    assert not [path for path in (repo / ".git/rsi").rglob("*") if path.is_file()]


# ---- Saved, whole -----------------------------------------------------------------------------------------------------


def test_a_long_rule_is_remembered_whole_or_not_at_all(repo, project):
    rule = " ".join(f"Step {number} isn’t optional." for number in range(250))
    assert "This is saved" in context(prompt(repo, f"remember: {rule}"))
    for too_long in (rule * 4, rule * 200, f"alpha {'x' * 60_000} end"):
        assert "NOT saved" in context(prompt(repo, f"remember: {too_long}"))
        end_turn(repo, claude_turn(f"remember: {rule}") + claude_turn(f"remember: {too_long}"))
    assert [memory.content for memory in project.memories()] == [rule]


def test_a_long_title_is_kept(project):
    title = "A title that goes on " * 10 + "to its end"
    assert project.add(title, "Text").title == title


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("copy with cp -r", "copy with cp -R"),
        ("the variable is foo_BAR", "the variable is FOO_bar"),
        ("name it `userId`", "name it `UserId`"),
        ("quote strings with '", 'quote strings with "'),
        ("write `x = 'a'`", 'write `x = "a"`'),
    ],
)
def test_rules_that_differ_in_code_are_no_duplicates(repo, project, first, second):
    for rule in (first, second):
        assert "This is saved" in context(prompt(repo, f"remember: {rule}"))
    repo.run("dream")
    assert [memory.status for memory in project.memories()] == ["active", "active"]


def test_a_file_that_was_copied_as_a_template_works_beside_its_original(repo, project):
    original = project.add("No npm", "Never install with npm.", "prohibition")
    text = repo.read(f".rsi/{original.path}")
    repo.write(".rsi/memory/prohibitions/a-copy.md", text.replace("npm", "yarn"))
    assert sorted(titles(project.recall("install with npm or yarn"))) == ["No npm", "No yarn"]
    repo.run("sync")
    assert repo.read("AGENTS.md").count("Never install") == 2
    assert f"a-copy.md has the id of .rsi/{original.path}" in repo.run("doctor").stdout
    (copy,) = [memory for memory in project.memories() if memory.id != original.id]
    repo.run("knowledge", "delete", copy.id)
    assert titles(project.recall("install with npm or yarn")) == ["No npm"]
    assert repo.read(f".rsi/{original.path}") == text


def test_a_broken_line_of_an_import_is_listed_and_fails_it(repo, project):
    rows = [{"type": "entity", "name": name, "observations": [f"{name} runs at night"]} for name in ("Cron", "Backup")]
    repo.write("memory.jsonl", lines_of(rows[0]) + '{"type": "entity", "na\n' + lines_of(rows[1]))
    result = repo.json("import", "memory.jsonl", code=1)
    assert [row["path"] for row in result["skipped"]] == ["memory.jsonl:2"]
    assert len(pending(project)) == 2
    repo.write("memory.jsonl", lines_of(*rows))
    assert len(repo.json("import", "memory.jsonl")["skipped"]) == 2


def test_the_block_says_how_many_rules_it_leaves_out(repo, project):
    for number in range(20):
        project.add("", f"Never touch module {number}, " + "whatever the reason, " * 40, "prohibition")
    repo.run("sync")
    block = repo.read("AGENTS.md")
    assert f"{20 - block.count('Never touch')} more are in" in block


def test_a_passage_that_is_too_long_shows_that_it_is_cut(repo, project):
    repo.write("AGENTS.md", f"- {RULE}\n- Always check " + "every module " * 2000)
    assert [memory.content[-1] for memory in project.memories()] == [".", "…"]


def test_a_guard_in_a_candidate_is_approved_as_written(repo, project):
    guard = "---\nid: abc123\ndeny_text: ['password=\"admin123\"']\n---\nNever use the default login.\n"
    repo.write(".rsi/memory/pending/prohibitions/login.md", guard)
    repo.run("review", "approve", "abc123")
    repo.run("knowledge", "update", "abc123", "--tags", "auth")
    write = {"file_path": "a.py", "content": 'connect(password="admin123")'}
    assert "deny" in str(repo.hook("claude", "PreToolUse", tool_name="Write", tool_input=write))
    repo.run("knowledge", "update", "abc123", "--deny-text", 'password="hunter22x"', code=1)


@pytest.mark.parametrize("value", ['["db/**", "gen/**"', '["db/**", "gen/**', "[db/**, gen/**"])
def test_dream_repairs_a_guard_into_one_that_binds(repo, project, value):
    repo.write(PLACE, f"---\ndeny_path: {value}\n---\nNever edit these.\n")
    repo.run("dream")
    assert project.memories()[0].guards == {"deny_path": ["db/**", "gen/**"]}


def test_a_guard_in_a_yml_file_binds(repo, project):
    repo.write(".rsi/memory/prohibitions/npm.yml", "content: Never use npm.\ndeny_command: [npm install]\n")
    assert denies(repo, "npm install")


@pytest.mark.parametrize("folder", [".rsi/memory", ".rsi/memory/local"])
def test_a_cleaning_of_one_folder_can_be_undone(repo, project, folder):
    project.add("Mine", "I like short answers", personal=True)
    repo.run("memory", "reindex")
    repo.git("clean", "-xdf", folder)
    assert project.memories() == []
    repo.run("restore")
    assert [memory.title for memory in project.memories()] == ["Mine"]
