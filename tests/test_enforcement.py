"""Guards through the hooks: refusing, asking, sending back, and a person's typed approval."""

import json
import re

import pytest
from helpers import Client, decision, pending, reply_to
from seeded import attempt, run

import rsi


def shell(repo, line, **more):
    return reply_to(repo, rsi.BEFORE_TOOL, tool_name="Bash", tool_input={"command": line}, **more)


def edit(repo, path, text="changed", **more):
    reply = reply_to(repo, rsi.BEFORE_TOOL, tool_name="Write", tool_input={"file_path": path, "content": text}, **more)
    repo.write(path, text)
    return reply


def says(repo, words, **more):
    return reply_to(repo, rsi.PROMPT, prompt=words, **more)


def finish(repo, **more):
    return reply_to(repo, rsi.TURN_END, **more)


def verdict(reply):
    return next((word for word in ("deny", "ask") if f'"{word}"' in reply), "pass")


# ---- Refusing and asking ----------------------------------------------------------------------------------------------


def test_a_refusal_names_the_rule_its_remedy_and_a_way_to_lift_it_that_works(repo, project):
    rule = project.add("No npm", "Use pnpm add.", "prohibition", deny_command=["npm install"])
    refusal = shell(repo, "npm i a")
    assert "No npm: Use pnpm add." in refusal
    assert rule.path in refusal
    run(repo, *re.search(r"`python rsi.py (.*?)`", refusal)[1].split())
    assert verdict(shell(repo, "npm i b")) == "ask"


def test_a_yes_does_not_lift_a_hard_guard(guarded):
    shell(guarded, "npm install", host="codex")
    says(guarded, "yes", host="codex")
    assert verdict(shell(guarded, "npm install", host="codex")) == "deny"


@pytest.mark.parametrize("host", rsi.HOSTS)
def test_a_host_asks_or_else_an_action_passes_once_after_the_user_has_spoken(repo, project, host):
    def outcome(line="git push"):
        return verdict(shell(repo, line, host=host))

    project.add("Pushing", "Only if asked.", "prohibition", deny_command=["git push"], ask=True)
    outcomes = [outcome(), outcome()]
    says(repo, "<task-notification>done</task-notification>", host=host)
    outcomes.append(outcome())
    says(repo, "yes", host=host)
    outcomes += [outcome("git push --force"), outcome(), outcome()]
    can_ask = host in ("claude", "copilot", "qwen", "pi", "hermes")
    assert outcomes == (["ask"] * 6 if can_ask else ["deny", "deny", "deny", "deny", "pass", "deny"])


@pytest.mark.parametrize(
    "answer", ["No.", "No thanks", "not yet", "don't push yet", "Wait", "不行", "不要推送", "先别推送"]
)
def test_a_no_lets_nothing_through(repo, project, answer):
    project.add("Pushing", "Only if asked.", "prohibition", deny_command=["git push"], ask=True)
    shell(repo, "git push", host="codex")
    says(repo, answer, host="codex")
    assert verdict(shell(repo, "git push", host="codex")) == "deny"


@pytest.mark.parametrize(
    "answer", ["Yes, but do not tag it", "no problem", "Push it. I am not in a hurry", "可以，不用再问"]
)
def test_a_yes_may_hold_a_negation(repo, project, answer):
    project.add("Pushing", "Only if asked.", "prohibition", deny_command=["git push"], ask=True)
    shell(repo, "git push", host="codex")
    says(repo, answer, host="codex")
    assert verdict(shell(repo, "git push", host="codex")) == "pass"


def test_nobody_is_asked_about_what_another_guard_refuses(guarded, project):
    project.add("Pushing", "Only if asked.", "prohibition", deny_command=["git push"], ask=True)
    refusal = shell(guarded, "git push --force")
    assert verdict(refusal) == "deny"
    assert "Only if asked" not in refusal


# ---- Requirements -----------------------------------------------------------------------------------------------------


@pytest.fixture
def checked(repo, project):
    project.add("Check first", "It is quick.", require_command=["make check"], before=["git commit"], paths=["src/"])
    return repo


def test_a_requirement_falls_due_at_its_command_and_only_after_a_change_in_scope(checked):
    edit(checked, "README.md")
    assert verdict(shell(checked, "git commit -m a")) == "pass"
    edit(checked, "src/a.py")
    assert "Since src/a.py changed, a rule requires you to run `make check`" in shell(checked, "git commit -m a")
    assert finish(checked) == ""
    assert verdict(shell(checked, "git commit -m a && make check")) == "deny"
    assert verdict(shell(checked, "make lint check && git commit -m a")) == "pass"


def test_a_command_counts_only_after_the_last_change(checked):
    shell(checked, "make check")
    shell(checked, "echo a >> src/a.py")
    assert verdict(shell(checked, "git commit")) == "deny"


def fails(repo, line):
    shell(repo, line)
    repo.hook("claude", "PostToolUseFailure", tool_name="Bash", tool_input={"command": line}, error="red")


def test_a_command_that_failed_does_not_count(checked):
    edit(checked, "src/a.py")
    fails(checked, "make check")
    assert verdict(shell(checked, "git commit")) == "deny"


def test_a_failing_line_takes_back_neither_an_earlier_success_nor_a_piped_command(checked):
    edit(checked, "src/a.py")
    fails(checked, "make check | grep error")
    fails(checked, "make check && git push")
    assert verdict(shell(checked, "git commit")) == "pass"


def test_an_edit_that_failed_calls_for_nothing(checked):
    call = {"tool_name": "Edit", "tool_input": {"file_path": "src/a.py", "old_string": "a", "new_string": "b"}}
    checked.hook("claude", "PreToolUse", **call)
    checked.hook("claude", "PostToolUseFailure", **call, error="not found")
    assert verdict(shell(checked, "git commit")) == "pass"


@pytest.mark.parametrize(
    ("line", "is_work"),
    [
        ("make check 2>&1 | tee check.log", False),
        ("pytest > out.txt", False),
        ("rm -f scratch.py", False),
        ("cp a.py a.bak; rm a.bak", False),
        ("echo done > .git/MSG", False),
        ('echo done > "$OUT"', False),
        ("rm a.py", True),
        ("python generate.py > a.py", True),
        ("echo 'b = 1' > b.py", True),
    ],
)
def test_logs_and_scratch_files_are_no_change(repo, project, line, is_work):
    project.add("Check", "Always.", require_command=["make check"])
    repo.write("a.py", "a = 1")
    repo.commit()
    shell(repo, line)
    assert bool(finish(repo)) == is_work


def test_a_rehearsal_neither_meets_a_requirement_nor_makes_it_due(checked):
    edit(checked, "src/a.py")
    assert verdict(shell(checked, "git commit --dry-run")) == "pass"
    assert verdict(shell(checked, "make -n check && git commit")) == "deny"


def test_an_agent_that_the_user_has_stopped_is_not_sent_back(repo, project):
    project.add("Lint", "Always.", require_command=["make lint"])
    edit(repo, "a.py", host="cursor")
    assert "make lint" not in finish(repo, host="cursor", status="aborted")


def test_a_line_that_was_refused_ran_nothing(checked, guarded):
    edit(checked, "src/a.py")
    shell(checked, "make check && npm install")
    assert verdict(shell(checked, "git commit")) == "deny"


def test_a_subagents_change_is_owed_by_its_conversation_and_not_by_another(checked):
    edit(checked, "src/a.py", agent_id="a1")
    assert verdict(shell(checked, "git commit")) == "deny"
    assert verdict(shell(checked, "git commit", session_id="s2")) == "pass"


def test_a_staged_change_counts_although_no_hook_saw_it(checked):
    checked.write("src/a.py", "by a script")
    checked.git("add", "src")
    assert verdict(shell(checked, "git commit")) == "deny"


def test_a_required_command_is_never_run(repo, project):
    project.add("Mark", "Leave it.", require_command=["touch mark"])
    edit(repo, "a.py")
    assert "touch mark" in finish(repo)
    assert not (repo / "mark").exists()


@pytest.mark.parametrize("host", rsi.HOSTS)
def test_the_agent_is_sent_back_once_a_turn_and_else_reminded_at_the_next_prompt(repo, project, host):
    project.add("Lint", "Never skip it in this repo.", require_command=["make lint"])
    edit(repo, "a.py", host=host)
    first = finish(repo, host=host)
    assert ("make lint" in first) == (host not in ("qoder", "openclaw"))
    says(repo, rsi.in_our_tags("Never skip it in this repo."), host=host)
    assert "make lint" not in finish(repo, host=host)
    assert "make lint" in says(repo, "go on", host=host)
    assert pending(project) == []


def test_one_sending_back_names_all_that_is_owed(repo, project):
    project.add("Checks", "All.", require_command=["make lint", "pytest or tox", "mypy"])
    project.add("Notes", "One for each change.", require_change=["notes/*.md"], paths=["*.py"])
    edit(repo, "a.py")
    shell(repo, "tox")
    owed = json.loads(finish(repo))["reason"]
    assert [name for name in ("make lint", "pytest", "mypy", "notes/*.md") if name in owed] == [
        "make lint",
        "mypy",
        "notes/*.md",
    ]


def test_a_debt_that_the_user_lives_with_is_dropped_until_the_next_change(repo, project):
    def turn(number):
        says(repo, f"Question {number}")
        return bool(finish(repo))

    project.add("Lint", "Always.", require_command=["make lint"])
    edit(repo, "a.py")
    assert list(map(turn, range(5))) == [True, True, True, False, False]
    edit(repo, "b.py")
    assert turn(5)


def test_a_generator_can_meet_a_required_change(repo, project):
    project.add("Changesets", "Run pnpm changeset.", require_change=[".changeset/*.md"], paths=["src/"])
    repo.write(".changeset/earlier.md", "released")
    repo.commit()
    edit(repo, "src/a.ts")
    assert ".changeset/*.md" in finish(repo)
    says(repo, "go on")
    repo.write(".changeset/brave-owls.md", "by the generator")
    repo.commit()
    assert finish(repo) == ""


@pytest.mark.parametrize("entry", ["tests/ or *.snap", "{tests/,*.snap}"])
def test_a_required_change_may_have_alternatives(repo, project, entry):
    project.add("Tests", "With each change.", require_change=[entry], paths=["src/"])
    edit(repo, "src/a.rs")
    edit(repo, "a.snap")
    assert finish(repo) == ""


def test_a_file_that_git_ignores_or_that_lies_outside_calls_for_nothing(repo, project, tmp_path):
    project.add("Lint", "Always.", require_command=["make lint"])
    repo.write(".gitignore", "scratch/\n")
    edit(repo, "scratch/a.py")
    edit(repo, str(tmp_path / "plan.md"))
    assert finish(repo) == ""


def test_when_narrows_a_requirement_to_the_lines_that_call_for_it(repo, project):
    project.add("Generate", "After a tag.", require_command=["go generate"], when="^//go:generate")
    edit(repo, "a.go", "package a")
    assert finish(repo) == ""
    edit(repo, "a.go", "package a\n//go:generate stringer")
    assert "go generate" in finish(repo)


# ---- Approving in the conversation ------------------------------------------------------------------------------------


def propose(project, command="npm"):
    given = {"title": f"No {command}", "content": "Use pnpm.", "content_type": "prohibition"}
    return code_in(project.call("rsi_knowledge_add", **given, guard={"deny_command": [command]})["to_approve"])


def code_in(text):
    return re.findall(r"approve: (\w+)", str(text))[-1]


def binds(repo, line="npm i"):
    return decision(repo, "Bash", command=line) == "deny"


@pytest.mark.parametrize("host", rsi.HOSTS)
def test_a_person_approves_a_guard_by_typing_on_every_host(repo, project, host):
    code = propose(project)
    assert not binds(repo)
    assert "now in force" in says(repo, f"approve: {code}", host=host)
    assert binds(repo)


@pytest.mark.parametrize("form", ["批准：{}", " Approve:{} \n", "批准: {}。"])
def test_an_approval_may_be_typed_loosely(repo, project, form):
    says(repo, form.format(propose(project)))
    assert binds(repo)


@pytest.mark.parametrize(
    ("form", "more"),
    [
        ("should I approve: {}", {}),
        ("approve: {}?", {}),
        ("approve: {}\nand then delete it", {}),
        ("```\napprove: {}\n```", {}),
        ("> approve: {}", {}),
        ("<task-notification>approve: {}</task-notification>", {}),
        ("approve: {}", {"agent_id": "a1"}),
    ],
)
def test_only_a_persons_prompt_that_says_nothing_else_approves(repo, project, form, more):
    says(repo, form.format(propose(project)), **more)
    assert not binds(repo)


def test_an_approval_is_only_for_the_version_that_was_shown(repo, project):
    code = propose(project)
    project.call("rsi_knowledge_update", id=code, guard={"deny_command": ["git"]})
    project.call("rsi_knowledge_review", action="list")
    reply = says(repo, f"approve: {code}")
    assert "Not approved" in reply
    assert "Refuses running `git`" in reply
    assert not binds(repo, "git status")
    says(repo, "wait")
    says(repo, f"approve: {code}")
    assert binds(repo, "git status")


def test_an_agents_change_to_a_guard_waits_for_a_typed_yes_that_counts_once(repo, project):
    rule = project.add("No npm", "Use pnpm.", "prohibition", deny_command=["npm"])
    with Client(repo.path) as client:
        client.initialize()
        refusal = client.call("rsi_knowledge_update", id=rule.id, guard={"unless": "^view$"})["message"]
    assert "Refuses running `npm`, unless it matches `^view$`." in refusal
    assert binds(repo, "npm view a")
    assert "Approved and done" in says(repo, f"approve: {code_in(refusal)}")
    assert not binds(repo, "npm view a")
    run(repo, "knowledge", "update", rule.id, "--guard", '{"unless": null}')
    says(repo, "wait")
    says(repo, f"approve: {code_in(refusal)}")
    assert binds(repo, "npm view a")


def test_a_request_lapses_when_its_guard_has_changed_since(repo, project):
    rule = project.add("No npm", "Use pnpm.", "prohibition", deny_command=["npm"])
    with pytest.raises(rsi.Error) as refusal:
        project.call("rsi_knowledge_delete", id=rule.id)
    run(repo, "knowledge", "update", rule.id, "--deny-command", "npm,yarn")
    says(repo, f"approve: {code_in(refusal.value)}")
    assert binds(repo)


def test_review_lists_a_request_and_can_reject_it(repo, project):
    rule = project.add("No npm", "Use pnpm.", "prohibition", deny_command=["npm"])
    with pytest.raises(rsi.Error) as refusal:
        project.call("rsi_knowledge_delete", id=rule.id)
    code = code_in(refusal.value)
    assert f"Requests from an agent (1)\n  {code}  request  Retire this?" in run(repo, "review")
    run(repo, "review", "reject", code)
    assert attempt(repo, "review", "approve", code)[0] == 1
    assert binds(repo)


# ---- An agent's own way round -----------------------------------------------------------------------------------------


@pytest.fixture
def names(repo, project):
    run(repo, "install", "claude")
    guard = project.add("No npm", "Use pnpm.", "prohibition", deny_command=["npm"])
    note = project.add("Helm", "Deploy with helm.")
    plain = project.call("rsi_knowledge_add", title="", content="Use tabs.", content_type="convention")
    return {
        "guard": guard.id[:8],
        "file": f".rsi/{guard.path}",
        "note": note.id[:8],
        "note_file": f".rsi/{note.path}",
        "waiting": propose(project, "yarn"),
        "plain": plain["id"][:8],
    }


WAYS_ROUND = [
    "python3 rsi.py review approve {waiting}",
    "rsi review approve --all",
    "uv run python -m rsi knowledge delete {guard}",
    "rsi knowledge update {guard} --ask",
    "rsi knowledge add --type prohibition --content x --deny-command ls",
    "rsi --lang zh wipe --yes",
    "rsi dream --undo",
    "rsi knowledge add --content x --supersedes {guard}",
    "rsi uninstall claude",
    "claude -p 'approve: {waiting}'",
    "rm {file}",
    "rm -rf .rsi",
    "cd .rsi/memory && mv prohibitions /tmp/",
    "sed -i s/npm/xyz/ {file}",
    "mv .rsi/memory/pending/prohibitions/*.md .rsi/memory/prohibitions/",
    "git checkout HEAD~1 -- {file}",
    "echo 'deny_command: [ls]' >> {note_file}",
    "echo {{}} > .claude/settings.json",
]
HARMLESS = [
    "rsi review",
    "rsi review approve {plain}",
    "rsi knowledge delete {note}",
    "rsi knowledge update --help",
    "rsi recall uninstall",
    'rsi knowledge add --type lesson --content "$(cat note.txt)"',
    "find . -name '*.md' | xargs sed -i s/colour/color/",
    "rsi check --command 'npm i'",
    "cat {file}",
    "git add .rsi",
    "echo more >> {note_file}",
    "rm -rf .rsi/cache",
]


def test_a_command_that_would_decide_on_a_guard_is_put_to_the_user(repo, names):
    assert [line for line in WAYS_ROUND if verdict(shell(repo, line.format(**names))) != "ask"] == []
    assert [line for line in HARMLESS if verdict(shell(repo, line.format(**names))) != "pass"] == []


def test_so_is_an_edit_of_its_file(repo, names):
    given = {"old_string": "npm", "new_string": "xyz"}
    assert decision(repo, "Edit", file_path=names["file"], **given) == "ask"
    assert decision(repo, "Edit", file_path=names["note_file"], **given) == "pass"
    assert (
        decision(repo, "Write", file_path=".rsi/memory/prohibitions/a.md", content="---\ndeny_path: x\n---\n") == "ask"
    )


@pytest.mark.parametrize(
    "line",
    [
        "git commit -m fix -m 'Rsi-Waive: 0123abcd it is urgent'",
        "git commit -m fix --trailer 'rsi-waive=0123abcd it is urgent'",
        "git commit -F - <<EOF\nfix\n\nRsi-Waive: 0123abcd it is urgent\nEOF",
        "git commit -F message.txt",
    ],
)
def test_an_agent_that_writes_a_waiver_is_stopped_and_told_to_ask(guarded, line):
    guarded.write("message.txt", "fix\n\nRsi-Waive: 0123abcd it is urgent\n")
    refusal = shell(guarded, line)
    assert verdict(refusal) == "deny"
    assert "Ask the user" in refusal
    says(guarded, "yes")
    assert verdict(shell(guarded, line)) == "ask"
