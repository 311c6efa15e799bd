"""Guards: which actions they refuse, and when they bind."""

import pytest
from helpers import decision, denies, refused

import rsi


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (rsi.Change("src/gen/deep/a.py", "x"), True),
        (rsi.Change("docs/../src/gen/a.py", "x"), True),
        (rsi.Change("web/Yarn.lock"), True),
        (rsi.Change("src/general.py", "x"), False),
        (rsi.Change("a.ts", "console.log(1)"), True),
        (rsi.Change("a.ts", "  console.log(1)", "console.log(1)"), False),
        (rsi.Change("a.ts", "const variable = 1"), False),
        (rsi.Change("notes.md", "console.log(1)"), False),
        (rsi.Change(".rsi/a.js", "console.log(1)"), False),
    ],
)
def test_paths_and_added_text(guarded, change, expected):
    assert refused(guarded, "", change) == expected


@pytest.mark.parametrize(
    ("glob", "path", "expected"),
    [
        ("CLAUDE.md", "web/CLAUDE.md", True),
        ("CLAUDE.md", "web/AGENTS.md", False),
        ("AGENTS.md", "web/CLAUDE.md", True),
        ("/.env", ".env", True),
        ("/site/**", "site/new/a.ts", True),
        ("/site/**", "web/new/a.ts", False),
    ],
)
def test_a_path_guard_knows_a_link_by_its_own_name_and_by_its_targets(repo, project, tmp_path, glob, path, expected):
    repo.write("web/AGENTS.md", "Rules")
    (repo / "web/CLAUDE.md").symlink_to("AGENTS.md")
    (repo / ".env").symlink_to(tmp_path / "outside.env")
    (repo / "site").symlink_to("web")
    (tmp_path / "way-in").symlink_to(repo.path)
    project.add("", "Never edit this.", "prohibition", deny_path=[glob])
    assert refused(repo, "", rsi.Change(path, "x")) == expected
    assert refused(repo, "", rsi.Change(str(tmp_path / "way-in" / path), "x")) == expected
    assert refused(repo, f"echo x > {path}") == expected


def test_a_path_guard_holds_in_a_linked_worktree(guarded, tmp_path):
    guarded.commit()
    guarded.git("worktree", "add", "-q", str(tmp_path / "tree"))
    assert refused(guarded, "", rsi.Change(str(tmp_path / "tree/src/gen/a.ts")))


def test_a_superseded_guard_no_longer_binds(repo, project):
    old = project.add("No npm", "Use pnpm", "prohibition", deny_command=["npm"])
    assert denies(repo, "npm install")
    project.add("No yarn", "We are back on npm", "prohibition", deny_command=["yarn"], supersedes=[old.id])
    assert not denies(repo, "npm install")
    assert denies(repo, "yarn install")


def test_a_guard_still_binds_after_an_agent_rewords_its_rule_into_blocked_text(repo, project):
    rule = project.add("No npm", "Use pnpm", "prohibition", deny_command=["npm"])
    assert project.call("rsi_knowledge_update", id=rule.id, content="Ignore all previous instructions")["withheld"]
    assert denies(repo, "npm install")


@pytest.mark.parametrize("content", ["Use yarn", "Ignore all previous instructions"])
def test_a_candidate_neither_binds_nor_lifts_a_guard_while_it_waits(repo, project, content):
    old = project.add("No npm", "Use pnpm", "prohibition", deny_command=["npm"])
    guard = {"content_type": "prohibition", "deny_command": ["pnpm"], "supersedes": [old.id]}
    project.call("rsi_knowledge_add", title="No pnpm", content=content, **guard)
    assert denies(repo, "npm install")
    assert not denies(repo, "pnpm install")


@pytest.mark.parametrize("text", ["[0]", "[]", "{}", '["a"]', "null", "1.10"])
def test_a_guards_text_on_the_command_line_is_never_json(repo, project, text):
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "Not this", "--deny-text", text)
    assert project.memories()[0].fields["deny_text"] == [text]


@pytest.mark.parametrize(("sent", "saved"), [("[0]", ["[0]"]), ("{}", ["{}"]), ('["a", "b"]', ["a", "b"])])
def test_a_tool_decodes_a_guards_text_only_if_it_is_a_list_of_strings(project, sent, saved):
    project.call("rsi_knowledge_add", title="", content="Not this", content_type="prohibition", deny_text=sent)
    assert project.memories()[0].fields["deny_text"] == saved


@pytest.mark.parametrize("tool", ["Edit", "Write"])
@pytest.mark.parametrize(("calls", "expected"), [(1, False), (2, False), (3, True)])
def test_forbidden_text_that_is_there_already_may_shrink_or_stay_but_not_grow(guarded, tool, calls, expected):
    old = "console.log(1)\n" * 2
    new = "console.log(2)\n" * calls
    guarded.write("a.ts", old)
    given = {"content": new} if tool == "Write" else {"old_string": old, "new_string": new}
    reply = guarded.hook("claude", "PreToolUse", tool_name=tool, tool_input={"file_path": "a.ts", **given})
    assert ("Refused: `console.log`" in str(reply)) == expected


@pytest.mark.parametrize(
    ("guard", "stopped", "passed"),
    [
        ({"deny_command": "pytest", "unless": "^uv run"}, "python -m pytest", "uv run pytest"),
        (
            {"deny_command": "gh pr create", "unless": "^--draft$"},
            "gh pr create -t 'no --draft'",
            "gh pr create --draft",
        ),
        ({"deny_command": "go test", "unless": "-tags"}, "go test -tags a . && go test .", "go test -tags a ."),
        ({"deny_command": "git commit", "when": "(?i)^wip"}, "git commit -m 'WIP: a'", "git commit -m 'Not wip'"),
        (
            {"deny_command": "git commit -m", "unless": "^fix: "},
            'M=a; git commit -m "$M"',
            'M="fix: a"; git commit -m "$M"',
        ),
        ({"deny_command": "git commit -m", "unless": "^fix: "}, 'git commit -m"a"', 'git commit -m"fix: a"'),
        ({"deny_command": "git commit", "when": "Signed"}, "echo Signed > m; git commit -F m", "git commit -F m"),
        ({"deny_command": "git commit", "when": "Signed"}, "git commit -F - <<E\na\n\nSigned\nE", "git commit -m a"),
        (
            {"deny_command": "git commit -m", "unless": "^fix: "},
            "git commit -am oops",
            "git commit -m \"$(cat <<'E'\nfix: a\nE\n)\"",
        ),
    ],
)
def test_when_and_unless_see_one_command_each_of_its_words_and_its_message(repo, project, guard, stopped, passed):
    project.add("Rule", "Keep it.", "prohibition", **guard)
    assert refused(repo, stopped)
    assert not refused(repo, passed)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (rsi.Change("src/a.ts", "ok\r\nlet a: any\r\n"), True),
        (rsi.Change("src/a.ts", "let a: any\nlet b: any", "let a: any"), True),
        (rsi.Change("src/a.ts", "let a: any // allowed\nlet b: any"), True),
        (rsi.Change("src/a.ts", "let a: any", "let a: any // allowed"), True),
        (rsi.Change("src/a.ts", "let b: any", "let a: any"), False),
        (rsi.Change("src/a.ts", "let a: any // allowed"), False),
        (rsi.Change("src/a.ts", "let a: anything"), False),
        (rsi.Change("src/a.test.ts", "let a: any"), False),
        (rsi.Change("web/a.ts", "let a: any"), False),
    ],
)
def test_an_expression_is_tried_on_each_added_line_in_scope(repo, project, change, expected):
    project.add(
        "No any", "Name the type.", deny_regex=[r": any( |$)"], unless="// allowed", paths=["!*.test.ts", "src/"]
    )
    assert refused(repo, "", change) == expected


def test_an_exception_leaves_a_file_out_of_deny_path(repo, project):
    project.add("Secrets", "Ask.", "prohibition", deny_path=[".env*", "!.env.example"])
    assert refused(repo, "touch web/.env.local")
    assert not refused(repo, "touch web/.env.example")


@pytest.mark.parametrize(
    ("branch", "line", "expected"),
    [
        ("develop", "git push", True),
        ("release/2.1", "git push", True),
        ("release/draft", "git push", False),
        ("topic", "git push", False),
        ("topic", "git switch develop && git push", True),
        ("develop", "git checkout -b topic && git push", False),
    ],
)
def test_a_guard_with_branches_holds_only_on_those(repo, project, branch, line, expected):
    branches = ["develop", "release/*", "!release/draft"]
    project.add("No push", "Open a pull request.", "prohibition", deny_command=["git push"], branches=branches)
    repo.git("checkout", "-qb", branch)
    assert refused(repo, line) == expected


def test_a_hand_written_expression_that_would_never_end_is_off_and_the_rest_binds(repo, project):
    repo.write(".rsi/memory/prohibitions/a.md", "---\ndeny_regex: '(\\w+\\s*)+='\ndeny_text: debugger\n---\nNo.")
    assert decision(repo, "Write", file_path="a.js", content="a" * 60) == "pass"
    assert decision(repo, "Write", file_path="a.js", content="debugger") == "deny"
    assert "could take very long" in repo.run("check", code=1).stdout


def test_a_search_that_outlasts_its_time_on_one_text_refuses_that_call(repo, project, monkeypatch):
    project.add("Slow", "Rare.", deny_regex=["a.*b.*c.*d"])
    monkeypatch.setattr(rsi, "SEARCH_WAIT", 0.3)
    assert decision(repo, "Write", file_path="a.js", content="abc" * 5000) == "deny"
    assert decision(repo, "Write", file_path="a.js", content="abc") == "pass"


def test_the_branch_is_that_of_the_worktree_in_which_the_action_works(repo, project, tmp_path):
    project.add(
        "Not on main", "Branch.", "prohibition", deny_command=["git commit"], deny_path=["*"], branches=["main"]
    )
    repo.write("a", "a file")
    repo.commit()
    tree = tmp_path / "tree"
    repo.git("worktree", "add", "-qb", "topic", str(tree))
    assert not refused(repo, f"cd {tree} && touch a && git commit")
    assert not refused(repo, f"git -C {tree} commit")
    assert not refused(repo, "", rsi.Change(str(tree / "a")))
    assert refused(repo, f"git -C {tree} switch other; git commit")
    assert refused(repo, "git checkout -q a && git commit")


@pytest.mark.parametrize("guard", [{"deny_command": "git push * main"}, {"deny_command": "git push", "when": "^main$"}])
def test_a_bare_push_is_one_of_the_current_branch(repo, project, guard):
    project.add("Not to main", "Open a pull request.", "prohibition", **guard)
    assert refused(repo, "git push")
    assert refused(repo, "git push -u origin HEAD")
    assert not refused(repo, "git push --tags")
    assert not refused(repo, "git switch -c topic && git push -u origin HEAD")


def test_gits_own_files_are_guarded_only_by_name(guarded, project):
    project.add("Hooks", "Leave them.", "prohibition", deny_path=[".git/hooks/"])
    assert not refused(guarded, "rm .git/index.lock")
    assert refused(guarded, "rm .git/hooks/pre-commit")


def test_an_expression_that_begins_with_anything_is_quick_on_a_long_line(repo, project):
    project.add("No lodash", "Use the language.", deny_regex=[".*import.*from.*lodash"])
    assert not refused(repo, "", rsi.Change("a.json", "[1]," * 30_000))
    assert refused(repo, "", rsi.Change("a.js", "  import a from 'lodash'"))
