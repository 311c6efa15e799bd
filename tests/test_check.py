"""`rsi check`: guards applied to a diff, a command or the history."""

import pytest
from helpers import Repo, passage_with


def test_check_names_file_line_and_rule(guarded):
    guarded.write("old.js", "console.log(0)\n" + "keep\n" * 9)
    guarded.write("moved.js", "console.log('long enough to be known as the same file')\n")
    guarded.commit()
    guarded.git("checkout", "-qb", "work")
    guarded.git("mv", "moved.js", "there.js")
    guarded.write("old.js", "  console.log(0)\n" + "keep\n" * 9 + "ok\nconsole.log(1)\n")
    guarded.write("新 file.lock", "x")
    expected = "old.js:12: No console\n新 file.lock:1: Generated\n"
    assert guarded.run("check", code=1).stdout == expected
    assert guarded.run("check", "--staged").stdout == ""
    guarded.git("add", "-A")
    assert guarded.run("check", "--staged", code=1).stdout == expected
    guarded.commit()
    assert guarded.run("check", "--base", "main", code=1).stdout == expected
    assert "cannot compare" in guarded.run("check", "--base", "nowhere", code=1).stderr


def test_a_guard_on_a_passage_is_named_by_its_words_and_not_by_its_heading_alone(repo, project):
    repo.write("AGENTS.md", "## Dependencies\n- Never use yarn.\n- Pin each version.\n")
    repo.commit()
    passage = passage_with(project, "yarn")
    repo.run("knowledge", "update", passage.id, "--deny-path", "yarn.lock", "--deny-command", "yarn")
    repo.write("yarn.lock", "x")
    rule = "Dependencies: Never use yarn."
    assert repo.run("check", code=1).stdout == f"yarn.lock:1: {rule}\n"
    assert rule in repo.run("check", "--command", "yarn add x", code=1).stdout
    assert rule in repo.run("check", "--history", "5").stdout
    assert repo.json("check", "--history", "5")["guards"][0]["rule"] == rule


def test_a_branch_answers_only_for_its_own_changes_when_the_base_has_moved_on(guarded):
    guarded.write("old.js", "console.log(0)\n")
    guarded.commit()
    guarded.git("branch", "work")
    guarded.write("old.js", "logger.info(0)\n")
    guarded.write("yarn.lock", "regenerated")
    guarded.commit()
    guarded.git("checkout", "-q", "work")
    assert guarded.run("check", "--base", "main").stdout == ""
    guarded.write("new.js", "console.log(1)\n")
    guarded.commit()
    assert guarded.run("check", "--base", "main", code=1).stdout == "new.js:1: No console\n"


@pytest.fixture
def branch(guarded):
    guarded.commit()
    guarded.git("checkout", "-qb", "work")
    return guarded


def found(repo, *flags, code=1):
    return repo.run("check", *flags, code=code).stdout.splitlines()


def test_expressions_and_required_changes_apply_and_required_commands_do_not(repo, project):
    project.add("No any", "Name it.", deny_regex=[r"\bany\b"], paths=["src/"])
    project.add("Notes", "One each.", require_change=["notes/*.md"], require_command=["make"], paths=["src/"])
    repo.commit()
    repo.write("src/a.ts", "\nlet a: any\n")
    assert found(repo) == ["src/a.ts:1: Notes (change a file that matches `notes/*.md`)", "src/a.ts:2: No any"]
    repo.write("src/a.ts", "let a: string\n")
    repo.write("notes/a.md", "A note")
    assert found(repo, code=0) == []


def test_a_guard_that_asks_is_reported_without_failing_and_one_for_agents_is_skipped(repo, project):
    project.add("Workflows", "Ask.", "prohibition", deny_path=["*.yml"], ask=True)
    project.add("Locks", "Regenerate.", "prohibition", deny_path=["*.lock"], agents_only=True)
    repo.write("ci.yml", "a")
    repo.write("uv.lock", "a")
    assert found(repo, code=0) == ["ci.yml:1: Workflows (needs a person's yes; no failure)"]


def test_a_file_that_git_will_not_show_or_that_is_large_is_read_all_the_same(branch):
    branch.write(".gitattributes", "hidden.js -diff\n")
    branch.write("hidden.js", "\nconsole.log(1)\n")
    branch.write("large.js", "// filler\n" * 300_000 + "console.log(1)\n")
    branch.write("wide.js", "console.log(1)\n".encode("utf-16"))
    expected = ["hidden.js:2: No console", "large.js:300001: No console", "wide.js:1: No console"]
    assert found(branch) == expected
    branch.commit()
    assert found(branch, "--base", "main") == expected


def test_a_change_that_deletes_the_guard_is_still_held_to_it(branch):
    next((branch / ".rsi/memory/prohibitions").glob("no-console*")).unlink()
    branch.commit()
    assert "alters or retires a guard" in found(branch, "--base", "main", code=0)[0]
    branch.write("a.js", "console.log(1)\n")
    branch.commit()
    assert found(branch, "--base", "main")[0] == "a.js:1: No console"


def test_a_required_change_may_be_in_an_earlier_commit_but_is_no_deletion(branch, project):
    project.add("Notes", "One each.", require_change=["notes/"], paths=["src/"])
    branch.write("notes/old.md", "Released")
    branch.commit()
    branch.git("branch", "-f", "main")
    branch.write("src/a.py", "a")
    branch.git("rm", "-q", "notes/old.md")
    assert len(found(branch)) == 1
    branch.write("notes/new.md", "A note")
    branch.commit()
    branch.write("src/a.py", "b")
    assert found(branch, code=0) == []


def test_a_file_that_moves_into_a_guards_scope_is_new_to_it(branch):
    branch.write("a.txt", "console.log('long enough to be known as the same file')\n")
    branch.commit()
    branch.git("mv", "a.txt", "a.js")
    assert found(branch, "--staged") == ["a.js:1: No console"]


def test_a_merge_is_not_blamed_for_what_it_brings(diverged):
    diverged.git("merge", "-q", "--no-commit", "main")
    assert found(diverged, "--staged", code=0) == []
    diverged.write("slipped.js", "console.log(2)\n")
    assert found(diverged) == ["slipped.js:1: No console"]


def test_an_empty_base_is_no_pass(branch):
    assert "--base is empty" in branch.run("check", "--base", "", code=2).stderr


def test_a_search_that_takes_too_long_fails_its_own_rule_and_the_others_are_still_reported(branch, project):
    project.add("Slow", "Rare.", deny_regex=["a.*b.*c.*d"])
    branch.write("a.js", "abc" * 5000 + "\nconsole.log(1)\n")
    slow, other = found(branch)
    assert "Slow (the expression" in slow
    assert other == "a.js:2: No console"


def test_workflow_annotations_keep_a_rules_text_as_text(repo, project):
    rule = project.add("100%, no: debugger", "One\n::stop-commands::x", "prohibition", deny_text=["debugger"])
    repo.write("a,b.js", "\ndebugger\n")
    assert found(repo, "--format", "github") == [
        "::error file=a%2Cb.js,line=2,title=100%25%2C no%3A debugger::"
        f"100%25, no: debugger: One ::stop-commands::x [{rule.id[:8]}]"
    ]


# ---- Waivers ----------------------------------------------------------------------------------------------------------


def trailer(repo):
    """As the failing check advises."""
    return "Rsi-Waive:" + repo.run("check", code=1).stderr.partition("Rsi-Waive:")[2].split("\n")[0]


def test_a_trailer_waives_one_rule_up_to_its_commit_and_its_reason_is_shown(branch):
    branch.write("a.js", "console.log(1)\n")
    branch.commit(f"Add a banner\n\n{trailer(branch)}")
    assert found(branch, "--base", "main", code=0) == ["a.js:1: No console (waived: the reason)"]
    branch.write("b.js", "console.log(1)\n")
    branch.write("c.lock", "x")
    branch.commit()
    assert found(branch, "--base", "main")[1:] == ["b.js:1: No console", "c.lock:1: Generated"]


def test_a_waiver_needs_a_reason(branch):
    branch.write("a.js", "console.log(1)\n")
    branch.commit(f"Add a banner\n\n{trailer(branch).removesuffix(' the reason')}")
    assert found(branch, "--base", "main") == ["a.js:1: No console (its waiver gives no reason)"]


def test_the_coming_commits_message_can_hold_the_waiver(branch, tmp_path):
    branch.write("a.js", "console.log(1)\n")
    branch.git("add", "-A")
    (tmp_path / "message").write_text(f"Add a banner\n\n{trailer(branch)}\n")
    assert "waived" in found(branch, "--staged", "--message", str(tmp_path / "message"), code=0)[0]


# ---- Clones -----------------------------------------------------------------------------------------------------------


def cloned(origin, target, *flags):
    origin.git("clone", "-q", *flags, origin.path.as_uri(), str(target))
    return Repo(target, init=False)


@pytest.fixture
def diverged(branch):
    branch.write("ours.js", "console.log(1)\n")
    branch.commit()
    branch.git("checkout", "-q", "main")
    branch.write("theirs.lock", "x")
    branch.commit()
    branch.git("checkout", "-q", "work")
    return branch


def test_a_base_that_only_the_remote_has_is_found(diverged, tmp_path):
    assert found(cloned(diverged, tmp_path / "clone"), "--base", "main") == ["ours.js:1: No console"]


def test_a_shallow_clone_is_told_what_to_fetch_and_is_right_after_that(diverged, tmp_path):
    clone = cloned(diverged, tmp_path / "clone", "--depth", "1", "--no-single-branch")
    assert "git fetch --unshallow" in clone.run("check", "--base", "main", code=1).stderr
    clone.git("fetch", "-q", "--unshallow")
    assert found(clone, "--base", "main") == ["ours.js:1: No console"]


def test_a_clone_without_the_base_is_told_what_to_fetch(diverged, tmp_path):
    clone = cloned(diverged, tmp_path / "clone", "--single-branch")
    clone.git(*clone.run("check", "--base", "main", code=1).stderr.partition("run: git ")[2].split())
    assert found(clone, "--base", "main") == ["ours.js:1: No console"]


def test_a_sparse_checkout_without_the_store_does_not_pass(diverged, tmp_path):
    clone = cloned(diverged, tmp_path / "clone", "--sparse")
    assert "git sparse-checkout add .rsi" in clone.run("check", "--base", "main", code=1).stderr
    clone.git("sparse-checkout", "add", ".rsi")
    assert found(clone, "--base", "main") == ["ours.js:1: No console"]


# ---- A command, and the history ---------------------------------------------------------------------------------------


def test_a_command_is_judged_and_not_run(guarded, project):
    project.add("Pushing", "If asked.", "prohibition", deny_command=["git push"], ask=True)
    project.add("Checks", "First.", require_command=["make check"], before=["git commit"])
    assert found(guarded, "--command", "touch mark; npm i")[0].startswith(
        "Refused: `npm install` breaks this rule: No npm"
    )
    assert not (guarded / "mark").exists()
    assert found(guarded, "--command", "git push", code=0)[0].startswith("You would be asked before")
    assert "must first run `make check`" in found(guarded, "--command", "git commit", code=0)[0]
    assert found(guarded, "--command", "ls", code=0) == ["No guard stops this command."]


def test_the_history_of_a_guard_for_agents_says_that_it_counts_people_too(repo, project):
    project.add("Locks", "Regenerate.", "prohibition", deny_path=["*.lock"], agents_only=True)
    repo.commit()
    assert "by people" not in repo.run("check", "--history", "5").stdout
    repo.write("uv.lock", "a")
    repo.commit()
    assert "by people" in repo.run("check", "--history", "5").stdout


def test_the_history_says_how_often_each_guard_would_have_fired(guarded):
    for name, text in [("old.js", "console.log(0)"), ("a.js", "ok"), ("b.js", "console.log(1)"), ("c.js", "ok")]:
        guarded.write(name, text)
        guarded.commit()
    report = guarded.json("check", "--history", "3")
    assert {row["rule"]: row["fired"] for row in report["guards"]} == {"No console": 1, "Generated": 0}
    assert any(line.endswith(" b.js:1: console.log(1)") for line in found(guarded, "--history", "3", code=0))
