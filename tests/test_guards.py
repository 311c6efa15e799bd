import random

import pytest

import rsi


def refused(repo, command="", *changes):
    return bool(list(rsi.breaches(rsi.Store(rsi.Workspace(str(repo.path))), command, changes)))


@pytest.fixture
def guarded(repo, project):
    project.add(
        "No npm",
        "Use pnpm.",
        "prohibition",
        deny_command=["npm install", "git push --force", "rm -rf /", "pip install"],
    )
    project.add("Generated", "Run the generator.", "prohibition", deny_path=["src/gen/**", "*.lock"])
    project.add(
        "No console", "Use the logger.", "prohibition", deny_text=["console.log", "var "], paths=["**/*.{js,ts}"]
    )
    return repo


@pytest.mark.parametrize(
    "line",
    [
        "npm install",
        "cd web && CI=1 sudo npm install",
        "/usr/bin/npm install x",
        "bash -c 'npm install'",
        "$(npm install)",
        'echo "now: $(npm install)"',
        "echo `npm install`",
        "(cd a; npm install) | tee log",
        "sudo -u ci env A=b timeout 5 time -v npm install",
        "n'p'm \"install\"",
        "npm \\\n  install",
        "true\nnpm install 2>&1 >/dev/null",
        "if true; then npm install; fi",
        "f() { npm install; }; f",
        'eval "npm install"',
        "bash -lc \"sh -c 'npm install'\"",
        "bash <<EOF\nnpm install\nEOF",
        "cat <<EOF\n$(npm install)\nEOF",
        "cat <<EOF\ntext\nEOF\nnpm install",
        "ls | xargs -n 1 npm install",
        "npm --prefix web install",
        "NPM.cmd install",
        "git -C web push origin main --force",
        "rm -fr /",
        "python3 -m pip install x",
        "echo x > src/gen/a.ts",
        "cd src && sed -i '' 's/a/b/' gen/a.ts",
        "git rm yarn.lock",
        "cp /tmp/yarn.lock .",
        "cat > a.js <<EOF\nconsole.log(1)\nEOF",
    ],
)
def test_a_forbidden_command_is_refused(guarded, line):
    assert refused(guarded, line)


@pytest.mark.parametrize(
    "line",
    [
        "pnpm install",
        'echo "npm install"',
        "echo '$(npm install)'",
        "git commit -m 'stop using npm install; really'",
        "git commit -m \"$(cat <<'EOF'\nDon't (ever) run\nnpm install\nEOF\n)\"",
        "cat <<EOF > notes.md\nnpm install\nEOF",
        "cat <<'EOF'\n$(npm install)\nEOF",
        "ls # ; npm install",
        "npm installer",
        "npm --silent run install",
        "command -v npm install",
        "git push --force-with-lease",
        "rm -rf /tmp/build",
        "uv pip install x",
        "cat src/gen/a.ts > /tmp/copy",
        "sed -i '' 's/a.lock/b/' README.md",
        'cd "$(mktemp -d)" && touch a.lock',
    ],
)
def test_a_mention_or_a_neighbour_is_allowed(guarded, line):
    assert not refused(guarded, line)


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


def test_a_path_guard_holds_in_a_linked_worktree(guarded, tmp_path):
    guarded.commit()
    guarded.git("worktree", "add", "-q", str(tmp_path / "tree"))
    assert refused(guarded, "", rsi.Change(str(tmp_path / "tree/src/gen/a.ts")))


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


def test_only_a_person_adds_weakens_or_retires_a_guard(repo, project):
    waiting = project.call(
        "rsi_knowledge_add", title="No npm", content="Use pnpm", content_type="prohibition", deny_command="npm"
    )["id"]
    with pytest.raises(rsi.Error, match="person"):
        project.call("rsi_knowledge_review", action="approve", id=waiting)
    assert not refused(repo, "npm i")
    repo.run("review", "approve", waiting)
    rival = project.call("rsi_knowledge_add", title="Fine", content="npm is fine", supersedes=[waiting])["id"]
    for tool, arguments in (
        ("rsi_knowledge_update", {"id": waiting, "deny_command": []}),
        ("rsi_knowledge_delete", {"id": waiting}),
        ("rsi_knowledge_review", {"action": "approve", "id": rival}),
    ):
        with pytest.raises(rsi.Error, match="person"):
            project.call(tool, **arguments)
    assert refused(repo, "npm i")
    repo.run("knowledge", "delete", waiting)
    assert not refused(repo, "npm i")


@pytest.mark.parametrize(
    ("rule", "guard"),
    [
        ("Never run `npm install`; use `pnpm add`.", {"deny_command": ["npm install"]}),
        ("不要用 npm，用 pnpm", {"deny_command": ["npm"]}),
        ("Do not edit src/gen/ by hand", {"deny_path": ["src/gen/"]}),
        ("Never be rude", None),
    ],
)
def test_review_suggests_the_guard_that_a_rule_names(project, rule, guard):
    project.call("rsi_knowledge_add", title="", content=rule, content_type="prohibition")
    assert project.call("rsi_knowledge_review", action="list")["items"][0].get("suggested_guard") == guard


def test_no_noise_before_a_new_line_crashes_the_splitter():
    dice, pieces = random.Random(5), [*"'\"`\\$(){}<>|&;# \n", "$(", "<<", "<<-", "EOF", "bash -c ", "eval ", "x", "2>"]
    for _ in range(4000):
        assert ["first"] in rsi.simple_commands("first\n" + "".join(dice.choices(pieces, k=12)))
