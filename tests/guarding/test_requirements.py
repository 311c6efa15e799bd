"""Rules that require a command or another change. Edits are made on disk; commands are only reported to the hooks."""

import pytest
from doors import Repo, Talk, pending, reason

COMMIT = "git commit -m done"


def begin(repo, **guard):
    """Commit a small project with one requirement, and start a conversation in it."""
    repo.project().add("House rule", "It is quick.", **guard)
    for name in ("README.md", "src/a.py"):
        repo.write(name, "first\n")
    repo.commit()
    return conversation(repo)


def conversation(repo):
    talk = Talk(repo)
    talk.start()
    talk.prompt("Tidy up")
    return talk


@pytest.fixture
def talk(repo):
    return begin(repo, require_command=["make check"], before=["git commit"], paths=["src/"])


def stage(talk, path="src/a.py", content="second\n"):
    talk.write(path, content)
    talk.repo.git("add", path)


def run_with_effect(talk, line, files):
    """Report a command, and make its changes on disk between the two hooks. A text of None removes the file."""
    talk.may_run(line)
    for name, text in files.items():
        if text is None:
            (talk.repo / name).unlink()
        else:
            talk.repo.write(name, text)
    talk.send("PostToolUse", tool_name="Bash", tool_input={"command": line}, tool_response={"stdout": ""})


# === Before a commit


def test_a_change_outside_the_scope_calls_for_nothing(talk):
    stage(talk, "README.md")
    assert talk.may_run(COMMIT) == "pass"


def test_a_commit_waits_until_the_required_command_has_run(talk):
    stage(talk)
    assert talk.may_run(COMMIT) == "deny"
    assert "src/a.py" in reason(talk.reply)
    assert "make check" in reason(talk.reply)
    talk.run("make check")
    assert talk.may_run(COMMIT) == "pass"


def test_what_falls_due_at_a_command_is_not_due_when_the_turn_ends(talk):
    stage(talk)
    assert talk.stop() == ""


def test_an_earlier_part_of_the_line_counts_and_a_later_one_does_not(talk):
    stage(talk)
    assert talk.may_run(f"{COMMIT} && make check") == "deny"
    assert talk.may_run(f"make lint check && {COMMIT}") == "pass"


def test_a_command_counts_only_after_the_last_change(talk):
    stage(talk)
    talk.run("make check")
    run_with_effect(talk, "echo third >> src/a.py", {"src/a.py": "second\nthird\n"})
    assert talk.may_run("git commit -am done") == "deny"


def test_a_command_that_failed_does_not_count(talk):
    stage(talk)
    talk.fail("make check", "red")
    assert talk.may_run(COMMIT) == "deny"


def test_a_failing_line_does_not_take_back_an_earlier_success(talk):
    stage(talk)
    talk.run("make check")
    talk.fail("make check && git push", "rejected")
    assert talk.may_run(COMMIT) == "pass"


def test_an_edit_that_failed_calls_for_nothing(talk):
    call = {"tool_name": "Edit", "tool_input": {"file_path": "src/a.py", "old_string": "absent", "new_string": "b"}}
    talk.send("PreToolUse", **call)
    talk.send("PostToolUseFailure", **call, error="not found")
    assert talk.may_run("git commit -am done") == "pass"


def test_a_rehearsal_neither_meets_a_requirement_nor_makes_it_due(talk):
    stage(talk)
    assert talk.may_run("git commit --dry-run") == "pass"
    assert talk.may_run(f"make -n check && {COMMIT}") == "deny"


def test_a_line_that_was_refused_ran_nothing(guarded, talk):
    stage(talk)
    assert talk.may_run("make check && npm install") == "deny"
    assert talk.may_run(COMMIT) == "deny"


def test_a_staged_change_counts_although_no_hook_saw_it(repo, talk):
    repo.write("src/a.py", "by a script")
    repo.git("add", "src")
    assert talk.may_run(COMMIT) == "deny"


@pytest.mark.parametrize(
    ("required", "line", "counts"),
    [
        ("pnpm lint", "pnpm run lint --fix", True),
        ("make lint", "make build lint", True),
        ("npx tsc", "tsc --noEmit", True),
        ("uv run pytest", "python -m pytest tests", True),
        ("bash script/lint", "./script/lint", True),
        ("ruff check .", "ruff check src", True),
        ("cd web && pnpm build", "pnpm -C web build", True),
        ("cargo fmt", "cargo +nightly fmt --all", True),
        ("pre-commit run --all-files", "python -m pre_commit run -a", True),
        ("pytest", "coverage run -m pytest", True),
        ("script/test", "test -f a", False),
        ("make lint", "make build", False),
        ("make lint", "echo make lint", False),
        ("pytest", "pytest --version", False),
        ("cargo test --all", "cargo test", False),
    ],
)
def test_a_required_command_counts_however_it_is_spelled(repo, required, line, counts):
    talk = begin(repo, require_command=[required], before=["git commit"])
    stage(talk)
    talk.run(line)
    assert talk.may_run(COMMIT) == ("pass" if counts else "deny")


# === When a turn ends


def test_a_required_command_is_named_and_never_run(repo):
    talk = begin(repo, require_command=["touch mark"])
    talk.write("a.py")
    assert "touch mark" in talk.stop()
    assert not (repo / "mark").exists()


def test_one_sending_back_names_all_that_is_owed(repo, project):
    project.add("Notes", "One for each change.", require_change=["notes/*.md"], paths=["*.py"])
    talk = begin(repo, require_command=["make lint", "pytest or tox", "mypy"])
    talk.write("a.py")
    talk.run("tox")
    owed = talk.stop()
    assert [name for name in ("make lint", "mypy", "notes/*.md") if name not in owed] == []
    assert "pytest" not in owed


@pytest.mark.parametrize(
    ("line", "files", "is_work"),
    [
        ("rm -f scratch.py", {}, False),
        ("cp README.md a.bak; rm a.bak", {}, False),
        ("echo done > .git/MSG", {".git/MSG": "done\n"}, False),
        ('echo done > "$OUT"', {}, False),
        ("rm src/a.py", {"src/a.py": None}, True),
        ("python generate.py > src/a.py", {"src/a.py": "generated\n"}, True),
        ("echo 'b = 1' > b.py", {"b.py": "b = 1\n"}, True),
    ],
)
def test_a_shell_line_calls_for_the_check_only_if_it_leaves_a_change(repo, line, files, is_work):
    talk = begin(repo, require_command=["make check"])
    run_with_effect(talk, line, files)
    assert ("make check" in talk.stop()) == is_work


def test_a_file_that_git_ignores_or_that_lies_outside_calls_for_nothing(repo, tmp_path):
    repo.write(".gitignore", "scratch/\n")
    talk = begin(repo, require_command=["make lint"])
    talk.write("scratch/a.py")
    talk.write(tmp_path / "plan.md")
    assert talk.stop() == ""


def test_when_narrows_a_requirement_to_the_lines_that_call_for_it(repo):
    talk = begin(repo, require_command=["go generate"], when="^//go:generate")
    talk.write("a.go", "package a\n")
    assert talk.stop() == ""
    talk.write("a.go", "package a\n//go:generate stringer\n")
    assert "go generate" in talk.stop()


def test_a_subagents_change_is_owed_by_its_conversation_and_not_by_another(repo):
    talk = begin(repo, require_command=["make lint"])
    other = conversation(repo)
    subagent = Talk(repo, agent_id="a1")
    subagent.session = talk.session
    subagent.write("src/a.py")
    assert other.stop() == ""
    assert "make lint" in talk.stop()


def test_a_debt_that_the_user_lives_with_is_dropped_until_the_next_change(repo):
    def is_sent_back(number):
        talk.prompt(f"Question {number}")
        return "make lint" in talk.stop()

    talk = begin(repo, require_command=["make lint"])
    talk.write("a.py")
    assert [is_sent_back(number) for number in range(5)] == [True, True, True, False, False]
    talk.write("b.py")
    assert is_sent_back(5)


def test_a_generator_can_meet_a_required_change(repo):
    repo.write(".changeset/earlier.md", "released")
    talk = begin(repo, require_change=[".changeset/*.md"], paths=["src/"])
    talk.write("src/a.ts")
    assert ".changeset/*.md" in talk.stop()
    talk.prompt("go on")
    repo.write(".changeset/brave-owls.md", "by the generator")
    repo.commit()
    assert talk.stop() == ""


@pytest.mark.parametrize("entry", ["tests/ or *.snap", "{tests/,*.snap}"])
def test_a_required_change_may_have_alternatives(repo, entry):
    talk = begin(repo, require_change=[entry], paths=["src/"])
    talk.write("src/a.rs")
    assert "*.snap" in talk.stop()
    talk.prompt("go on")
    talk.write("a.snap")
    assert talk.stop() == ""


# === On each host

CLAUDE_EVENTS = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")
PLUGIN_EVENTS = ("prompt", "before", "after", "turn")
EVENTS = {
    **dict.fromkeys(("claude", "codex", "copilot", "qwen", "qoder"), CLAUDE_EVENTS),
    **dict.fromkeys(("opencode", "pi", "hermes", "openclaw"), PLUGIN_EVENTS),
    "cursor": ("beforeSubmitPrompt", "preToolUse", "postToolUse", "stop"),
    "gemini": ("BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent"),
}
CANNOT_SEND_BACK = ("qoder", "openclaw")


class Debtor:
    """A conversation on any host that has edited a file and owes `make lint`. A step gives the whole reply as text."""

    def __init__(self, repo, host):
        self.repo = repo
        self.host = host
        repo.project().add("Lint", "Never skip it in this repo.", require_command=["make lint"])
        repo.commit()
        self.prompt_event, before, after, self.stop_event = EVENTS[host]
        self.prompt("Tidy up")
        call = {"tool_name": "Write", "tool_input": {"file_path": "a.py", "content": "a = 1\n"}}
        repo.hook(host, before, **call)
        repo.write("a.py", "a = 1\n")
        repo.hook(host, after, **call)

    def prompt(self, text):
        return str(self.repo.hook(self.host, self.prompt_event, prompt=text))

    def stop(self, **more):
        return str(self.repo.hook(self.host, self.stop_event, **more))


@pytest.mark.parametrize("host", [host for host in EVENTS if host not in CANNOT_SEND_BACK])
def test_the_agent_is_sent_back_once_a_turn(repo, host):
    debtor = Debtor(repo, host)
    assert "make lint" in debtor.stop()
    assert "make lint" not in debtor.stop()


@pytest.mark.parametrize("host", CANNOT_SEND_BACK)
def test_an_agent_that_cannot_be_sent_back_is_reminded_at_the_next_prompt(repo, host):
    debtor = Debtor(repo, host)
    assert "make lint" not in debtor.stop()
    assert "make lint" in debtor.prompt("go on")


def test_our_own_words_coming_back_as_a_prompt_begin_no_turn_and_teach_nothing(repo, project):
    debtor = Debtor(repo, "cursor")
    debtor.prompt(repo.hook("cursor", "stop")["followup_message"])
    assert "make lint" not in debtor.stop()
    assert pending(project) == []


def test_an_agent_that_the_user_has_stopped_is_not_sent_back(repo):
    assert "make lint" not in Debtor(repo, "cursor").stop(status="aborted")


# === A command counts once it has ended well


def test_a_required_command_that_the_user_declined_does_not_count(talk):
    stage(talk)
    talk.may_run("make check")
    assert talk.may_run(COMMIT) == "deny"


@pytest.mark.parametrize(
    ("tool", "given"),
    [
        ("Bash", {"command": "make check", "run_in_background": True}),
        ("Bash", {"command": "make check &"}),
        ("Monitor", {"command": "make check"}),
    ],
)
def test_a_required_command_that_has_only_started_does_not_count(talk, tool, given):
    stage(talk)
    talk.offer(tool, **given)
    talk.send("PostToolUse", tool_name=tool, tool_input=given, tool_response={"stdout": ""})
    assert talk.may_run(COMMIT) == "deny"


@pytest.mark.parametrize("line", ["make check | tail -5", "make check; echo $?", "make check || true"])
def test_a_command_whose_status_is_hidden_does_not_count_and_the_refusal_says_how_to_run_it(talk, line):
    stage(talk)
    talk.run(line)
    assert talk.may_run(COMMIT) == "deny"
    assert "set -o pipefail" in reason(talk.reply)


@pytest.mark.parametrize("start", ["make check;", "make check | tail &&", "make check ||"])
def test_an_earlier_part_of_the_line_does_not_count_if_the_commit_could_follow_its_failure(talk, start):
    stage(talk)
    assert talk.may_run(f"{start} {COMMIT}") == "deny"


@pytest.mark.parametrize("line", ["set -o pipefail; make check | tail", "cd src; make check", "make check && echo ok"])
def test_a_command_whose_status_shows_counts(talk, line):
    stage(talk)
    talk.run(line)
    assert talk.may_run(COMMIT) == "pass"


def test_the_rules_line_says_how_to_run_its_command_behind_a_pipe(repo, talk):
    assert "set -o pipefail" in Talk(repo).start()


@pytest.mark.parametrize("line", ["cd ../other && make check", "make -C ../other check"])
def test_a_command_in_another_repository_does_not_count(repo, talk, line):
    Repo(repo.path.parent / "other")
    stage(talk)
    talk.run(line)
    assert talk.may_run(COMMIT) == "deny"


def test_a_commit_in_another_repository_owes_nothing(repo, talk):
    Repo(repo.path.parent / "other")
    stage(talk)
    assert talk.may_run("git -C ../other commit -m done") == "pass"


# === At a commit, the change is what the commit would hold


@pytest.mark.parametrize("line", ["git commit -am done", f"git add -A && {COMMIT}", f"{COMMIT} src/a.py"])
def test_an_unstaged_edit_from_before_is_owed_by_the_commit_that_would_hold_it(repo, talk, line):
    repo.write("src/a.py", "left by an earlier conversation\n")
    assert conversation(repo).may_run(line) == "deny"


def test_an_edit_that_the_commit_would_not_hold_calls_for_nothing(talk):
    talk.write("src/a.py", "still in the works\n")
    stage(talk, "README.md")
    assert talk.may_run(COMMIT) == "pass"


def test_a_change_that_no_hook_saw_outdates_the_command_that_ran_before_it(repo, talk):
    stage(talk)
    talk.run("make check")
    repo.write("src/a.py", "changed in an editor\n")
    assert talk.may_run("git commit -am done") == "deny"


def test_staging_after_the_command_is_no_new_change(repo, talk):
    talk.write("src/a.py", "second\n")
    talk.run("make check")
    repo.git("add", "-A")
    assert talk.may_run(COMMIT) == "pass"


def test_a_required_change_must_be_in_the_commit(repo):
    talk = begin(repo, require_change=["README.md"], before=["git commit"], paths=["src/"])
    stage(talk)
    talk.write("README.md", "An entry\n")
    assert talk.may_run(COMMIT) == "deny"
    assert talk.may_run("git commit -am done") == "pass"


# === At a turn's end, the change is what this conversation edited and git still shows


@pytest.fixture
def documented(repo):
    return begin(repo, require_change=["README.md"], paths=["src/"])


def test_an_edit_that_was_undone_calls_for_nothing(documented):
    documented.write("src/a.py", "second\n")
    documented.write("src/a.py", "first\n")
    assert documented.stop() == ""


def test_an_edit_that_the_user_declined_calls_for_nothing(documented):
    documented.may_write("src/a.py", "second\n")
    assert documented.stop() == ""


def test_a_required_change_that_was_undone_no_longer_counts(repo, documented):
    documented.write("src/a.py", "second\n")
    documented.write("README.md", "An entry\n")
    repo.git("restore", "README.md")
    assert "README.md" in documented.stop()


def test_an_edit_that_was_committed_in_the_conversation_is_still_owed(repo, documented):
    documented.write("src/a.py", "second\n")
    repo.commit()
    assert "README.md" in documented.stop()


def test_the_users_own_edit_does_not_send_the_agent_back(repo, documented):
    repo.write("src/a.py", "changed in an editor\n")
    assert documented.stop() == ""


def test_outside_git_the_edits_that_hooks_saw_are_the_change(tmp_path, home):
    folder = Repo(tmp_path / "plain", init=False)
    folder.project().add("House rule", "It is quick.", require_command=["make check"])
    talk = conversation(folder)
    talk.write("a.py")
    assert "make check" in talk.stop()
    talk.prompt("go on")
    talk.run("make check")
    assert talk.stop() == ""


def test_a_requirement_follows_a_rename(repo):
    begin(repo, require_command=["make check"], paths=["src/a.py"])
    repo.git("mv", "src/a.py", "src/b.py")
    repo.commit()
    talk = conversation(repo)
    talk.write("src/b.py", "first\nsecond\n")
    assert "make check" in talk.stop()


def test_a_requirement_whose_date_has_passed_calls_for_nothing(repo):
    repo.write(".rsi/memory/conventions/a.md", "---\nrequire_command: [make check]\nuntil: 2001-03-01\n---\nCheck.")
    repo.commit()
    talk = conversation(repo)
    talk.write("a.py")
    assert talk.stop() == ""


def test_a_requirement_still_refuses_when_the_conversation_cannot_be_saved(repo, project):
    project.add("", "Check before you commit.", require_command=["make check"], before=["git commit"])
    repo.commit()
    repo.write("app.py", "x = 1\n")
    repo.write(".rsi/state/conversations", "a file in the folder's place")
    assert Talk(repo).may_run("git add app.py && git commit -m a") == "deny"


@pytest.mark.parametrize(("flag", "verdict"), [("-u", "pass"), ("-A", "deny")])
def test_an_untracked_file_counts_only_if_the_line_would_stage_it(repo, project, flag, verdict):
    project.add("", "Check first.", require_command=["make check"], before=["git commit"], paths=["*.py"])
    repo.commit()
    repo.write("scratch.py", "x = 1\n")
    assert Talk(repo).may_run(f"git add {flag} && git commit -m a") == verdict
