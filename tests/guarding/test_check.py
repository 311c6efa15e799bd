"""`rsi check`: guards applied to a diff, a command or the history."""

import re

import pytest
from doors import Repo


def found(repo, *flags, code=1):
    """The lines that are printed, without the rules' ids and the advice on waivers."""
    printed = re.sub(r" \[\w{8}\]", "", repo.run("check", *flags, code=code).stdout)
    return [line for line in printed.splitlines() if "Rsi-Waive" not in line]


def places(repo, *flags, code=1):
    """The `file:line` of each breach that is printed."""
    return re.findall(r"(?m)^(.+?:\d+): ", repo.run("check", *flags, code=code).stdout)


def firings(repo, commits):
    """How often each guard, by its id, would have fired."""
    return {row["id"]: row["fired"] for row in repo.json("check", "--history", commits)["guards"]}


def rule_titled(repo, title):
    return next(memory for memory in repo.project().memories() if memory.title == title)


@pytest.fixture
def branch(guarded):
    guarded.commit()
    guarded.git("checkout", "-qb", "work")
    return guarded


# === A diff


def test_check_names_file_line_and_rule(guarded):
    guarded.write("old.js", "console.log(0)\n" + "keep\n" * 9)
    guarded.write("moved.js", "console.log('long enough to be known as the same file')\n")
    guarded.commit()
    guarded.git("checkout", "-qb", "work")
    guarded.git("mv", "moved.js", "there.js")
    guarded.write("old.js", "  console.log(0)\n" + "keep\n" * 9 + "ok\nconsole.log(1)\n")
    guarded.write("新 file.lock", "x")
    expected = ["old.js:12: No console", "新 file.lock:1: Generated"]
    assert found(guarded) == expected
    assert found(guarded, "--staged", code=0) == []
    guarded.git("add", "-A")
    assert found(guarded, "--staged") == expected
    guarded.commit()
    assert found(guarded, "--base", "main") == expected


def test_odd_names_and_lines_that_look_like_headers_keep_their_file_and_line(repo, project):
    project.add("No headers", "Leave them out.", "prohibition", deny_text=["not a header"])
    names = ["a b.txt", 'q"uote.txt', "新.txt"]
    for name in names:
        repo.write(name, f"{name}\ntwo\n")
    repo.commit()
    for name in names:
        repo.write(name, f"{name}\n++ not a header\ntwo\n")
    assert sorted(places(repo)) == [f"{name}:2" for name in names]


def test_removing_a_guarded_file_or_moving_one_in_or_out_is_a_write(repo, project):
    project.add("Frozen", "Leave them.", "prohibition", deny_path=["*.txt"])
    for name in ("old.txt", "gone.txt"):
        repo.write(name, f"{name}\ntwo\n")
    repo.commit()
    repo.git("mv", "old.txt", "new.txt")
    repo.git("rm", "-q", "gone.txt")
    assert sorted(places(repo)) == ["gone.txt:1", "new.txt:1", "old.txt:1"]


def test_a_guard_on_a_passage_is_named_by_its_words_and_not_by_its_heading_alone(repo, project):
    repo.write("AGENTS.md", "## Dependencies\n- Never use yarn.\n- Pin each version.\n")
    repo.commit()
    (passage,) = [memory for memory in project.memories() if "yarn" in memory.content]
    repo.run("knowledge", "update", passage.id, "--deny-path", "yarn.lock", "--deny-command", "yarn")
    repo.write("yarn.lock", "x")
    assert "Never use yarn" in found(repo)[0]
    assert "Never use yarn" in repo.run("check", "--command", "yarn add x", code=1).stdout
    assert "Never use yarn" in repo.run("check", "--history", "5").stdout


def test_a_branch_answers_only_for_its_own_changes_when_the_base_has_moved_on(guarded):
    guarded.write("old.js", "console.log(0)\n")
    guarded.commit()
    guarded.git("branch", "work")
    guarded.write("old.js", "logger.info(0)\n")
    guarded.write("yarn.lock", "regenerated")
    guarded.commit()
    guarded.git("checkout", "-q", "work")
    assert found(guarded, "--base", "main", code=0) == []
    guarded.write("new.js", "console.log(1)\n")
    guarded.commit()
    assert places(guarded, "--base", "main") == ["new.js:1"]


def test_expressions_and_required_changes_apply_and_required_commands_do_not(repo, project):
    project.add("No any", "Name it.", deny_regex=[r"\bany\b"], paths=["src/"])
    project.add("Notes", "One each.", require_change=["notes/*.md"], require_command=["make"], paths=["src/"])
    repo.commit()
    repo.write("src/a.ts", "\nlet a: any\n")
    missing, added = sorted(found(repo))
    assert "notes/*.md" in missing
    assert added == "src/a.ts:2: No any"
    repo.write("src/a.ts", "let a: string\n")
    repo.write("notes/a.md", "A note")
    assert found(repo, code=0) == []


def test_a_guard_that_asks_is_reported_without_failing_and_one_for_agents_is_skipped(repo, project):
    project.add("Workflows", "Ask.", "prohibition", deny_path=["*.yml"], ask=True)
    project.add("Locks", "Regenerate.", "prohibition", deny_path=["*.lock"], agents_only=True)
    repo.write("ci.yml", "a")
    repo.write("uv.lock", "a")
    assert places(repo, code=0) == ["ci.yml:1"]


def test_a_change_that_deletes_the_guard_is_still_held_to_it(branch):
    (branch / ".rsi" / rule_titled(branch, "No console").path).unlink()
    branch.commit()
    assert "No console" in branch.run("check", "--base", "main").stdout
    branch.write("a.js", "console.log(1)\n")
    branch.commit()
    assert "a.js:1: No console" in found(branch, "--base", "main")


def test_a_required_change_may_be_in_an_earlier_commit_but_is_no_deletion(branch, project):
    project.add("Notes", "One each.", require_change=["notes/"], paths=["src/"])
    branch.write("notes/old.md", "Released")
    branch.commit()
    branch.git("branch", "-f", "main")
    branch.write("src/a.py", "a")
    branch.git("rm", "-q", "notes/old.md")
    assert places(branch) == ["src/a.py:1"]
    branch.write("notes/new.md", "A note")
    branch.commit()
    branch.write("src/a.py", "b")
    assert found(branch, code=0) == []


@pytest.mark.parametrize(("base", "code", "named"), [("", 2, "--base"), ("nowhere", 1, "nowhere")])
def test_a_base_that_is_empty_or_unknown_is_no_pass(branch, base, code, named):
    assert named in branch.run("check", "--base", base, code=code).stderr


def test_workflow_annotations_keep_a_rules_text_as_text(repo, project):
    project.add("100%, no: debugger", "One\n::stop-commands::x", "prohibition", deny_text=["debugger"])
    repo.write("a,b.js", "\ndebugger\n")
    (annotation,) = found(repo, "--format", "github")
    assert annotation == "::error file=a%2Cb.js,line=2::100%25, no: debugger"


# === Waivers


def trailer(repo):
    """A waiver of the rule against the console, still without its reason."""
    return f"Rsi-Waive: {rule_titled(repo, 'No console').id[:8]}"


def test_a_failing_check_gives_the_trailer_that_would_waive_it(branch):
    branch.write("a.js", "console.log(1)\n")
    assert trailer(branch) in branch.run("check", code=1).stdout


def test_a_trailer_waives_one_rule_up_to_its_commit_and_its_reason_is_shown(branch):
    branch.write("a.js", "console.log(1)\n")
    branch.commit(f"Add a banner\n\n{trailer(branch)} it greets the user")
    assert "it greets the user" in found(branch, "--base", "main", code=0)[0]
    branch.write("b.js", "console.log(1)\n")
    branch.write("c.lock", "x")
    branch.commit()
    unwaived = [line for line in found(branch, "--base", "main") if "it greets the user" not in line]
    assert unwaived == ["b.js:1: No console", "c.lock:1: Generated"]


def test_a_waiver_needs_a_reason(branch):
    branch.write("a.js", "console.log(1)\n")
    branch.commit(f"Add a banner\n\n{trailer(branch)}")
    assert places(branch, "--base", "main", code=1) == ["a.js:1"]


def test_the_coming_commits_message_can_hold_the_waiver(branch, tmp_path):
    branch.write("a.js", "console.log(1)\n")
    branch.git("add", "-A")
    (tmp_path / "message").write_text(f"Add a banner\n\n{trailer(branch)} it greets the user\n")
    assert "it greets the user" in found(branch, "--staged", "--message", tmp_path / "message", code=0)[0]


# === Clones


@pytest.fixture
def clone_with(branch, tmp_path):
    """Clone, with these flags, a branch that has one breach and whose base has moved on with another."""

    def clone(*flags):
        branch.git("clone", "-q", *flags, branch.path.as_uri(), str(tmp_path / "clone"))
        return Repo(tmp_path / "clone", init=False)

    branch.write("ours.js", "console.log(1)\n")
    branch.commit()
    branch.git("checkout", "-q", "main")
    branch.write("theirs.lock", "x")
    branch.commit()
    branch.git("checkout", "-q", "work")
    return clone


def test_a_base_that_only_the_remote_has_is_found(clone_with):
    assert places(clone_with(), "--base", "main") == ["ours.js:1"]


@pytest.mark.parametrize("flags", ["--depth 1 --no-single-branch", "--single-branch", "--sparse"])
def test_a_partial_clone_fails_with_the_git_command_that_mends_it(clone_with, flags):
    clone = clone_with(*flags.split())
    error = clone.run("check", "--base", "main", code=1).stderr
    clone.git(*re.search(r"git ((?:fetch|sparse-checkout) [^`(\n]+)", error)[1].split())
    assert places(clone, "--base", "main") == ["ours.js:1"]


# === A command, and the history


def test_a_command_is_judged_and_not_run(guarded):
    assert "No npm" in found(guarded, "--command", "touch mark; npm i")[0]
    assert not (guarded / "mark").exists()


def test_a_question_or_a_requirement_is_named_without_failing(repo, project):
    def named(line):
        printed = repo.run("check", "--command", line).stdout
        return [words for words in ("Pushing", "make check") if words in printed]

    project.add("Pushing", "If asked.", "prohibition", deny_command=["git push"], ask=True)
    project.add("Checks", "First.", require_command=["make check"], before=["git commit"])
    assert named("git push") == ["Pushing"]
    assert named("git commit") == ["make check"]
    assert named("ls") == []


def test_the_history_says_how_often_each_guard_would_have_fired(guarded):
    for name, text in [("old.js", "console.log(0)"), ("a.js", "ok"), ("b.js", "console.log(1)"), ("c.js", "ok")]:
        guarded.write(name, text)
        guarded.commit()
    expected = {rule_titled(guarded, "No console").id: 1, rule_titled(guarded, "Generated").id: 0}
    assert firings(guarded, 3) == expected
    assert "b.js:1: console.log(1)" in guarded.run("check", "--history", "3").stdout


def test_the_history_of_a_guard_for_agents_counts_everybodys_commits(repo, project):
    rule = project.add("Locks", "Regenerate.", "prohibition", deny_path=["*.lock"], agents_only=True)
    repo.commit()
    repo.write("uv.lock", "a")
    repo.commit()
    assert firings(repo, 5) == {rule.id: 1}


# Git's own switch for tests: it takes every folder for somebody else's, as in a container.
OTHER_OWNER = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"}


@pytest.mark.parametrize("command", ["check", "check --staged", "check --base main", "check --history 5", "doctor"])
def test_when_git_refuses_the_repository_its_own_message_is_shown(branch, command):
    done = branch.run(*command.split(), env=OTHER_OWNER, code=1)
    assert "dubious ownership" in done.stdout + done.stderr


def test_check_with_no_store_fails_and_says_so(repo):
    repo.write("svc/api/.rsi/memory/prohibitions/a.md", "---\ndeny_text: [debugger]\n---\nNo debugger.")
    repo.commit()
    done = repo.run("check", code=1)
    assert ".rsi" in done.stdout + done.stderr
    assert not (repo / ".rsi").exists()


def test_a_breach_in_a_renamed_file_is_found(repo, project):
    text = "".join(f"value_{number} = {number}\n" for number in range(20))
    project.add("No print", "Use the logger.", "prohibition", deny_text=["print("], paths=["src/a.py"])
    repo.write("src/a.py", text)
    repo.commit()
    repo.git("checkout", "-qb", "work")
    repo.git("mv", "src/a.py", "src/b.py")
    repo.write("src/b.py", f"{text}print(1)\n")
    repo.commit()
    assert places(repo, "--base", "main") == ["src/b.py:21"]


def test_a_guard_whose_date_has_passed_fails_no_check(repo):
    repo.write(".rsi/memory/prohibitions/a.md", "---\ndeny_path: [api/]\nuntil: 2001-03-01\n---\nThe API is frozen.")
    repo.commit()
    repo.write("api/a.py", "x")
    assert places(repo, code=0) == []


def test_a_change_that_backdates_a_guard_is_still_held_to_it(repo):
    rule = ".rsi/memory/prohibitions/a.md"
    repo.write(rule, "---\ndeny_path: [api/]\n---\nThe API is frozen.")
    repo.commit()
    repo.git("checkout", "-qb", "work")
    repo.write(rule, "---\ndeny_path: [api/]\nuntil: 2001-03-01\n---\nThe API is frozen.")
    repo.write("api/a.py", "x")
    repo.commit()
    assert "api/a.py:1" in places(repo, "--base", "main")
