"""Guards on paths and text, for file tools and the shell. Each call is offered to a hook, and none is ever made."""

import pytest
from doors import Talk

PATCH = "--- a/db/migrations/001.sql\n+++ b/db/migrations/001.sql\n@@ -1 +1 @@\n-create\n+drop\n"


@pytest.fixture
def site(repo, project):
    project.add("Migrations are final", "Write a new one.", "prohibition", deny_path=["db/migrations/**", "dist/"])
    project.add("No console", "Use the logger.", "prohibition", deny_text=["console.log"], paths=["*.js"])
    for name in ("db/migrations/001.sql", "db/seed.sql", "src/a.js", "web/b.js"):
        repo.write(name, "create\n")
    repo.write("fix.patch", PATCH)
    repo.commit()
    return repo


def lines_with(answer, repo, lines):
    """Those of the shell lines to which the hook gives this answer."""
    talk = Talk(repo)
    return [line for line in lines if talk.may_run(line) == answer]


def may_replace(repo, path, old, new):
    """Put the old text on disk, and offer to write the new."""
    repo.write(path, old)
    return Talk(repo).may_write(path, new)


# === File tools

EDITS = [  # a path, its text before and after, and the answer
    ("src/gen/deep/a.py", "", "x", "deny"),
    ("docs/../src/gen/a.py", "", "x", "deny"),
    ("web/Yarn.lock", "", "", "deny"),
    ("src/general.py", "", "x", "pass"),
    ("a.ts", "", "console.log(1)", "deny"),
    ("a.ts", "console.log(1)", "  console.log(1)", "pass"),
    ("a.ts", "", "const variable = 1", "pass"),
    ("notes.md", "", "console.log(1)", "pass"),
    (".rsi/a.js", "", "console.log(1)", "pass"),
]


def test_a_write_is_judged_by_its_path_and_by_the_text_that_it_adds(guarded):
    assert [(*edit, may_replace(guarded, *edit)) for *edit, _ in EDITS] == EDITS


@pytest.mark.parametrize("tool", ["Edit", "Write"])
def test_forbidden_text_that_is_there_already_may_shrink_or_stay_but_not_grow(guarded, tool):
    def answer(calls):
        new = "console.log(2)\n" * calls
        given = {"content": new} if tool == "Write" else {"old_string": old, "new_string": new}
        return Talk(guarded).offer(tool, file_path="a.ts", **given)

    old = "console.log(1)\n" * 2
    guarded.write("a.ts", old)
    assert [answer(calls) for calls in (1, 2, 3)] == ["pass", "pass", "deny"]


def test_an_edit_is_judged_by_the_whole_line_that_it_leaves(site):
    site.write("src/a.js", "console.warn(1)\n")
    talk = Talk(site)
    assert talk.offer("Edit", file_path="src/a.js", old_string="warn", new_string="log") == "deny"
    assert talk.offer("Edit", file_path="src/a.js", old_string="warn", new_string="error") == "pass"


OTHER_TOOLS = [
    ("write_file", {"path": "dist/a.txt", "content": "x"}, "deny"),
    ("write_file", {"path": "src/c.js", "content": "console.log(1)"}, "deny"),
    ("edit_file", {"path": "src/a.js", "edits": [{"oldText": "create", "newText": "console.log(1)"}]}, "deny"),
    ("move_file", {"source": "db/migrations/001.sql", "destination": "old.sql"}, "deny"),
    ("move_file", {"source": "db/seed.sql", "destination": "db/migrations/002.sql"}, "deny"),
    ("delete_directory", {"path": "db"}, "deny"),
    ("move_file", {"source": "db/seed.sql", "destination": "seed.sql"}, "pass"),
    ("read_file", {"path": "db/migrations/001.sql"}, "pass"),
    ("list_directory", {"path": "db/migrations"}, "pass"),
]


def test_another_servers_file_tools_are_guarded(site):
    talk = Talk(site)
    assert [(tool, given, talk.offer(f"mcp__files__{tool}", **given)) for tool, given, _ in OTHER_TOOLS] == OTHER_TOOLS


# === Expressions

TYPED_EDITS = [
    ("src/a.ts", "", "ok\r\nlet a: any\r\n", "deny"),
    ("src/a.ts", "let a: any", "let a: any\nlet b: any", "deny"),
    ("src/a.ts", "", "let a: any // allowed\nlet b: any", "deny"),
    ("src/a.ts", "let a: any // allowed", "let a: any", "deny"),
    ("src/a.ts", "let a: any", "let b: any", "pass"),
    ("src/a.ts", "", "let a: any // allowed", "pass"),
    ("src/a.ts", "", "let a: anything", "pass"),
    ("src/a.test.ts", "", "let a: any", "pass"),
    ("web/a.ts", "", "let a: any", "pass"),
]


def test_an_expression_is_tried_on_each_added_line_in_scope(repo, project):
    guard = {"deny_regex": [r": any( |$)"], "unless": "// allowed", "paths": ["!*.test.ts", "src/"]}
    project.add("No any", "Name the type.", **guard)
    assert [(*edit, may_replace(repo, *edit)) for *edit, _ in TYPED_EDITS] == TYPED_EDITS


def test_an_expression_that_begins_with_anything_is_quick_on_a_long_line(repo, project):
    project.add("No lodash", "Use the language.", deny_regex=[".*import.*from.*lodash"])
    assert Talk(repo).may_write("a.json", "[1]," * 30_000) == "pass"
    assert Talk(repo).may_write("a.js", "  import a from 'lodash'") == "deny"


def test_a_hand_written_expression_that_does_not_compile_is_named_and_the_rest_binds(repo):
    repo.write(".rsi/memory/prohibitions/typed.md", "---\ndeny_regex: 'print('\ndeny_text: debugger\n---\nNo.")
    assert Talk(repo).may_write("a.js", "debugger") == "deny"
    assert "typed.md" in repo.run("check", code=1).stdout


# === Which file a path is


def test_an_exception_leaves_a_file_out_of_deny_path(repo, project):
    project.add("Secrets", "Ask.", "prohibition", deny_path=[".env*", "!.env.example"])
    assert Talk(repo).may_run("touch web/.env.local") == "deny"
    assert Talk(repo).may_run("touch web/.env.example") == "pass"


def test_gits_own_files_are_guarded_only_by_name(guarded, project):
    project.add("Hooks", "Leave them.", "prohibition", deny_path=[".git/hooks/"])
    assert Talk(guarded).may_run("rm .git/index.lock") == "pass"
    assert Talk(guarded).may_run("rm .git/hooks/pre-commit") == "deny"


@pytest.mark.parametrize(
    ("glob", "path", "is_guarded"),
    [
        ("CLAUDE.md", "web/CLAUDE.md", True),
        ("CLAUDE.md", "web/AGENTS.md", False),
        ("AGENTS.md", "web/CLAUDE.md", True),
        ("/.env", ".env", True),
        ("/site/**", "site/new/a.ts", True),
        ("/site/**", "web/new/a.ts", False),
    ],
)
def test_a_path_guard_knows_a_link_by_its_own_name_and_by_its_targets(repo, project, tmp_path, glob, path, is_guarded):
    repo.write("web/AGENTS.md", "Rules")
    (repo / "web/CLAUDE.md").symlink_to("AGENTS.md")
    (repo / ".env").symlink_to(tmp_path / "outside.env")
    (repo / "site").symlink_to("web")
    (tmp_path / "way-in").symlink_to(repo.path)
    project.add("", "Never edit this.", "prohibition", deny_path=[glob])
    talk = Talk(repo)
    expected = "deny" if is_guarded else "pass"
    assert talk.may_write(path) == expected
    assert talk.may_write(tmp_path / "way-in" / path) == expected
    assert talk.may_run(f"echo x > {path}") == expected


def test_a_path_guard_holds_in_a_linked_worktree(guarded, tmp_path):
    guarded.commit()
    guarded.git("worktree", "add", "-q", str(tmp_path / "tree"))
    assert Talk(guarded).may_write(tmp_path / "tree/src/gen/a.ts") == "deny"


# === The shell

PLAIN_WRITES = [
    "git mv {} old.ts",
    "git mv new.ts {}",
    "mv {} old.ts",
    "mv new.ts {}",
    "rm -f {}",
    "touch {}",
    "truncate -s 0 {}",
    "date | tee -a {}",
    "date >> {}",
    "ln -s new.ts {}",
    "install new.ts {}",
    "perl -pi -e 's/a/b/' {}",
]
INDIRECT_WRITES = [
    "rm -rf db",
    "rm -rf db/*",
    "rm db/*/*.sql",
    "rm db/{seed.sql,migrations/001.sql}",
    "mv db old",
    "git rm -r db",
    "git apply fix.patch",
    "patch -p1 < fix.patch",
    f"git apply <<'EOF'\n{PATCH}EOF",
    "apply_patch <<'EOF'\n*** Begin Patch\n*** Delete File: db/migrations/001.sql\n*** End Patch\nEOF",
    "cd web && cd - && touch db/migrations/002.sql",
    "pushd web; popd; touch db/migrations/002.sql",
    "(cd web); touch db/migrations/002.sql",
    "cp db/seed.sql db/migrations",
    "cp src/*.js dist/",
    "echo 'console.log(1)' >> src/a.js",
    "printf 'console.log(1)\\n' | tee src/a.js",
]
INNOCENT_LINES = [
    "pushd db; popd; touch migrations/002.sql",
    "rm -rf web",
    "rm db/*.sql",
    "git rm --cached db/migrations/001.sql",
    "find . -name '*.js' -exec sed -i s/a/b/ {} +",
    "find db -name '*.sql' -exec cat {} +",
    "find db -name '*.sql' -not -path '*/migrations/*' -delete",
    "grep -rl absent db | xargs sed -i s/a/b/",
    "rg -l create db -g '!migrations' | xargs sed -i s/a/b/",
    "rg -l create -t js | xargs sed -i s/a/b/",
    "find db -maxdepth 1 -name '*.sql' -exec sed -i s/a/b/ {} +",
    "find . -empty -delete",
    "cp -r /tmp/absent/* db/",
    "cp -r web/* db/",
    "tar czf a.tgz -C db/migrations .",
    "echo 'console.log(1)' > .git/a.js",
    "git apply --check fix.patch",
    "cd web && touch db/migrations/002.sql",
    "cp db/migrations/001.sql /tmp/",
    "echo x > report.js; grep console.log src",
    "grep console.log src/a.js > found.js",
    "sed -i '/console.log/d' src/a.js",
    "sed -i 's/console.log/logger.info/' src/a.js",
    "echo 'console.log(1)' > notes.md",
]
POWERSHELL = [
    (r"echo x > dist\a.js", True),
    (r"Set-Content -Path dist\a.js -Value x", True),
    (r"'x' | Out-File .\dist\a.js", True),
    (r"Remove-Item -Recurse -Force db", True),
    (r"Copy-Item src\a.js -Destination dist\a.js", True),
    (r"Set-Location db; New-Item migrations\002.sql", True),
    (r"Add-Content src\a.js 'console.log(1)'", True),
    ("@'\nconsole.log(1)\n'@ | Set-Content src\\a.js", True),
    (r"Get-Content dist\a.js", False),
    (r"Remove-Item db -Recurse -WhatIf", False),
    (r"Copy-Item dist\a.js -Destination web\c.txt", False),
]


def test_each_plain_way_to_write_a_file_is_refused_only_for_a_guarded_one(guarded):
    generated = [line.format("src/gen/a.ts") for line in PLAIN_WRITES]
    ordinary = [line.format("src/a.ts") for line in PLAIN_WRITES]
    assert lines_with("deny", guarded, generated) == generated
    assert lines_with("pass", guarded, ordinary) == ordinary


def test_a_common_indirect_write_is_seen(site):
    assert lines_with("deny", site, INDIRECT_WRITES) == INDIRECT_WRITES


def test_what_only_reads_or_writes_elsewhere_passes(site):
    assert lines_with("pass", site, INNOCENT_LINES) == INNOCENT_LINES


def test_a_redirection_may_keep_forbidden_text_but_not_append_more(site):
    site.write("src/a.js", "console.log(1)\n")
    assert Talk(site).may_run("cat > src/a.js <<'E'\nconsole.log(1)\nmore\nE") == "pass"
    assert Talk(site).may_run("echo 'console.log(1)' >> src/a.js") == "deny"


def test_powershell_is_read_as_powershell(site):
    talk = Talk(site)
    assert [(line, talk.offer("PowerShell", command=line) == "deny") for line, _ in POWERSHELL] == POWERSHELL


def test_copying_from_a_guarded_file_passes(repo, project):
    project.add("The example is final", "Copy it.", "prohibition", deny_path=[".env.example"])
    repo.write(".env.example", "PORT=80\n")
    assert Talk(repo).may_run("cp .env.example .env") == "pass"


def test_sending_both_streams_to_a_guarded_file_is_a_write(guarded):
    assert Talk(guarded).may_run("echo x >& yarn.lock") == "deny"
    assert Talk(guarded).may_run("echo x >&2") == "pass"


# === A guard follows its file

MODULE = "".join(f"value_{number} = {number}\n" for number in range(20))


@pytest.fixture
def module(repo):
    repo.write("src/a.py", MODULE)
    repo.commit()
    return repo


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_ban_on_text_binds_on_a_files_new_name(module, project, is_committed):
    project.add("No print", "Use the logger.", "prohibition", deny_text=["print("], paths=["src/a.py"])
    module.commit()
    module.git("mv", "src/a.py", "src/b.py")
    if is_committed:
        module.commit()
    assert Talk(module).may_write("src/b.py", f"{MODULE}print(1)\n") == "deny"
    assert Talk(module).may_write("src/c.py", "print(1)\n") == "pass"


def test_a_ban_on_a_path_follows_two_renames_also_in_a_fresh_clone(module, project, tmp_path):
    project.add("Generated", "Run the generator.", "prohibition", deny_path=["src/a.py"])
    module.commit()
    for old, new in [("src/a.py", "src/b.py"), ("src/b.py", "src/c.py")]:
        module.git("mv", old, new)
        module.commit()
    assert Talk(module.clone(tmp_path / "clone")).may_write("src/c.py") == "deny"


def test_a_guard_follows_a_renamed_folder(module, project):
    project.add("No print", "Use the logger.", "prohibition", deny_text=["print("], paths=["src/**"])
    module.commit()
    module.git("mv", "src", "lib")
    module.commit()
    assert Talk(module).may_write("lib/a.py", f"{MODULE}print(1)\n") == "deny"


def test_following_a_rename_changes_no_tracked_file(module, project):
    project.add("Generated", "Run the generator.", "prohibition", deny_path=["src/a.py"])
    module.commit()
    module.git("mv", "src/a.py", "src/b.py")
    module.commit()
    assert Talk(module).may_write("src/b.py") == "deny"
    assert module.git("status", "--porcelain") == ""


def test_a_guard_whose_files_are_all_gone_is_reported(module, project):
    rule = project.add("No print", "Use the logger.", "prohibition", deny_text=["print("], paths=["src/a.py"])
    module.commit()
    assert rule.id[:8] not in module.run("health", "--json", code=None).stdout
    module.git("rm", "-q", "src/a.py")
    module.commit()
    assert rule.id[:8] in module.run("health", "--json", code=None).stdout
