"""What a tool call does: the files that it changes, and the text that they gain."""

import pytest
from helpers import decision

import rsi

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


def is_refused(repo, line, tool="Bash"):
    return decision(repo, tool, command=line) == "deny"


@pytest.mark.parametrize(
    "line",
    [
        "rm -rf db",
        "rm -rf db/*",
        "rm db/*/*.sql",
        "rm db/{seed.sql,migrations/001.sql}",
        "mv db old",
        "git rm -r db",
        "find . -name '*.sql' -exec sed -i s/a/b/ {} +",
        "find db -type f -delete",
        "find db -name '0*' | xargs rm",
        "grep -rl create db | xargs sed -i s/create/drop/",
        'for f in db/migrations/*; do truncate -s 0 "$f"; done',
        'D=db/migrations; touch "$D/002.sql"',
        "git apply fix.patch",
        "patch -p1 < fix.patch",
        f"git apply <<'EOF'\n{PATCH}EOF",
        "apply_patch <<'EOF'\n*** Begin Patch\n*** Delete File: db/migrations/001.sql\n*** End Patch\nEOF",
        "cd web && cd - && touch db/migrations/002.sql",
        "pushd web; popd; touch db/migrations/002.sql",
        "(cd web); touch db/migrations/002.sql",
        'cd web; touch "$(git rev-parse --show-toplevel)/db/migrations/002.sql"',
        "cp db/seed.sql db/migrations",
        "curl -sLo db/migrations/002.sql https://example.com/a",
        "tar xzf a.tgz -C db/migrations",
        "unzip a.zip -d dist",
        "sort -o db/migrations/001.sql db/seed.sql",
        "cp src/*.js dist/",
        "find db/migrations -mtime +7 -delete",
        "echo 'console.log(1)' >> src/a.js",
        "{ echo 'console.log(1)'; echo b; } >> src/a.js",
        "printf 'console.log(1)\\n' | tee src/a.js",
        "sed -i 's/create/console.log(1)/' src/a.js",
    ],
)
def test_an_indirect_write_is_seen(site, line):
    assert is_refused(site, line)


@pytest.mark.parametrize(
    "line",
    [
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
    ],
)
def test_what_only_reads_or_writes_elsewhere_passes(site, line):
    assert not is_refused(site, line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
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
    ],
)
def test_powershell_is_read_as_powershell(site, line, expected):
    assert is_refused(site, line, "PowerShell") == expected


@pytest.mark.parametrize(
    ("tool", "given", "expected"),
    [
        ("write_file", {"path": "dist/a.txt", "content": "x"}, "deny"),
        ("write_file", {"path": "src/c.js", "content": "console.log(1)"}, "deny"),
        ("edit_file", {"path": "src/a.js", "edits": [{"oldText": "create", "newText": "console.log(1)"}]}, "deny"),
        ("move_file", {"source": "db/migrations/001.sql", "destination": "old.sql"}, "deny"),
        ("move_file", {"source": "db/seed.sql", "destination": "db/migrations/002.sql"}, "deny"),
        ("delete_directory", {"path": "db"}, "deny"),
        ("move_file", {"source": "db/seed.sql", "destination": "seed.sql"}, "pass"),
        ("read_file", {"path": "db/migrations/001.sql"}, "pass"),
        ("list_directory", {"path": "db/migrations"}, "pass"),
    ],
)
def test_another_servers_file_tools_are_guarded(site, tool, given, expected):
    assert decision(site, f"mcp__files__{tool}", **given) == expected


def test_an_edit_is_judged_by_the_whole_line_that_it_leaves(site):
    site.write("src/a.js", "console.warn(1)\n")
    assert decision(site, "Edit", file_path="src/a.js", old_string="warn", new_string="log") == "deny"
    assert decision(site, "Edit", file_path="src/a.js", old_string="warn", new_string="error") == "pass"


def test_a_diff_gives_each_hunk_its_file_and_line(repo):
    names = ["a b.txt", 'q"uote.txt', "新.txt"]
    for name in [*names, "old.txt", "gone.txt"]:
        repo.write(name, f"{name}\ntwo\n")
    repo.commit()
    for name in names:
        repo.write(name, f"{name}\n++ not a header\ntwo\n")
    repo.git("mv", "old.txt", "new.txt")
    repo.git("rm", "-q", "gone.txt")
    changes = rsi.git_changes(rsi.Workspace(str(repo.path)), "HEAD")
    assert {(c.path, c.line, c.new) for c in changes if c.new} == {(name, 2, "++ not a header") for name in names}
    assert {change.path for change in changes if not change.new} == {"old.txt", "new.txt", "gone.txt"}
