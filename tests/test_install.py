"""Installing into each host, and uninstalling."""

import json
import os
import re
import subprocess
import sys

import pytest
from helpers import RULE, SECRET, Client, Repo, claude_turn, context, pending, without_ours

import rsi

LOCAL = [name for name, host in rsi.HOSTS.items() if not host.per_user]
NPM = json.dumps({"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "npm install"}})
SETTINGS = '{\r\n\t"model": "x",\r\n\t"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "mine"}]}]},\r\n\t"statusLine": {"command": "theirs"}\r\n}'


@pytest.fixture(autouse=True)
def python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


def installed_hook(repo, file, payload, cwd=".", **env):
    command = json.loads(repo.read(file))["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    done = subprocess.run(
        command, shell=True, cwd=repo / cwd, input=payload, text=True, capture_output=True, env={**os.environ, **env}
    )
    assert done.returncode == 0
    return done.stdout


@pytest.mark.parametrize("host", rsi.HOSTS)
def test_install_repeats_harmlessly_passes_doctor_and_uninstall_leaves_nothing(repo, home, host):
    assert "+++ b/" in repo.run("install", host, "--dry-run").stdout
    assert not repo.files()
    listed = repo.run("install", host).stdout
    assert all(name in listed for name in without_ours(repo))
    assert f"{host}: now " in listed
    assert repo.json("install", host)["files"] == []
    assert bool(list(home.iterdir())) == (host not in LOCAL)
    assert str(repo.path).encode() not in b"".join(without_ours(repo).values())
    assert f"{host}: the hook answers" in repo.run("doctor").stdout
    repo.run("uninstall", host)
    assert without_ours(repo) == {}
    assert [path.name for path in home.iterdir()] == [".rsi"]


def test_a_teammates_clone_works_from_a_subfolder_and_never_runs_another_repositorys_script(repo, project, tmp_path):
    project.add("No npm", "Use pnpm", "prohibition", deny_command=["npm install"])
    repo.run("install", "claude", "codex")
    repo.commit()
    clone = repo.clone(tmp_path / "a clone's (place)")
    clone.write("web/.codex/hooks.json", "{}")
    Repo(clone / "vendor/other").write("rsi.py", "print('foreign')")
    assert "deny" in installed_hook(clone, ".codex/hooks.json", NPM, "web")
    assert installed_hook(clone, ".codex/hooks.json", NPM, "vendor/other") == ""
    reply = installed_hook(clone, ".claude/settings.json", NPM, "vendor/other", CLAUDE_PROJECT_DIR=str(clone / "web"))
    assert "deny" in reply
    entry = json.loads(clone.read(".mcp.json"))["mcpServers"]["rsi"]
    with Client(clone / "web", command=[entry["command"], *entry["args"]]) as client:
        assert client.call("rsi_recall", task="pnpm")["data"]["prohibitions"]
    assert "this clone needs: rsi install claude" in clone.run("doctor").stdout
    (clone / "rsi.py").unlink()
    assert installed_hook(clone, ".codex/hooks.json", NPM) == "{}"
    assert "rsi.py is missing" in clone.run("doctor", code=1).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("flags", [[], ["--statusline"]])
def test_the_users_settings_are_merged_and_come_back_byte_for_byte(repo, encoding, flags):
    path = repo.write(".claude/settings.json", SETTINGS.encode(encoding))
    repo.write(".codex/config.toml", 'model = "x"')
    repo.write("AGENTS.md", "# 规则\r\nMine".encode("gbk"))
    repo.write("CLAUDE.md", "Mine\n")
    before = repo.files()
    repo.run("install", "claude", "codex", *flags)
    merged = json.loads(path.read_text(encoding))
    assert merged["model"] == "x"
    assert len(merged["hooks"]["Stop"]) == 2
    assert merged["statusLine"]["command"] == "theirs"
    assert ("statusLine" in json.loads(repo.read(".claude/settings.local.json"))) == bool(flags)
    assert "@AGENTS.md" in repo.read("CLAUDE.md")
    repo.run("uninstall")
    assert without_ours(repo) == before


def test_uninstall_keeps_what_was_added_since_and_only_the_owner_reads_a_backup(repo):
    repo.write(".mcp.json", json.dumps({"mcpServers": {"other": {"env": {"TOKEN": SECRET}}}}))
    repo.run("install", "claude", "qoder")
    repo.write(
        ".claude/settings.json", json.dumps({**json.loads(repo.read(".claude/settings.json")), "model": "later"})
    )
    repo.run("uninstall", "claude")
    assert json.loads(repo.read(".claude/settings.json")) == {"model": "later"}
    assert list(json.loads(repo.read(".mcp.json"))["mcpServers"]) == ["other", "rsi"]
    repo.run("uninstall", "qoder")
    assert json.loads(repo.read(".mcp.json")) == {"mcpServers": {"other": {"env": {"TOKEN": SECRET}}}}
    assert {path.stat().st_mode & 0o777 for path in (repo / ".git/rsi/backup/settings").iterdir()} == {0o600}


@pytest.mark.parametrize("text", ['{"a": 1', "[]", '{"hooks": "x"}', '{"hooks": {"Stop": {"a": 1}}}'])
def test_settings_that_cannot_be_read_are_left_untouched(repo, text):
    repo.write(".claude/settings.json", text)
    assert "settings.json" in repo.run("install", "claude", code=1).stdout
    assert without_ours(repo) == {".claude/settings.json": text.encode()}


def test_hermes_keeps_the_users_other_lines(repo, home):
    text = "# mine\nmodel: {default: x}\nmcp_servers:\n  other:\n    enabled: no  # off\nplugins:\n  enabled:\n  - theirs\n"
    path = repo.write(home / ".hermes/config.yaml", text)
    repo.run("install", "hermes")
    assert "    enabled: no  # off\n  rsi:\n" in path.read_text()
    assert rsi.parse_yaml(path.read_text(), "")["plugins"]["enabled"] == ["theirs", "rsi"]
    repo.run("uninstall", "hermes")
    assert path.read_text() == text


def test_detection_never_touches_user_level_hosts(repo, home, monkeypatch):
    (home / ".hermes").mkdir()
    (repo / ".gemini").mkdir()
    monkeypatch.setenv("PATH", "")
    assert sorted(repo.json("install")["files"]) == [
        ".gemini/settings.json",
        ".rsi/launch_rsi.py",
        "AGENTS.md",
        "rsi.py",
    ]


def test_another_program_called_rsi_py_is_never_wired_and_another_server_is_reported(repo):
    repo.write("rsi.py", "print('relative strength index')")
    assert "another program" in repo.run("install", "claude", code=1).stderr
    (repo / "rsi.py").unlink()
    repo.write(".mcp.json", '{"mcpServers": {"rsi": {"command": "rsi", "args": ["serve"]}}}')
    assert "an rsi server of your own" in repo.run("install", "claude").stdout


def test_the_story_from_a_correction_in_one_host_to_a_rule_and_a_skill_in_another(repo, project, tmp_path):
    repo.run("install", "claude", "codex")
    repo.write(".agents/skills/mine/SKILL.md", "The user's own")
    turns = [claude_turn("No. Always write migrations as plain SQL files.")]
    turns += [
        claude_turn(f"publish release {n}", "ls", "make dist", f"twine upload dist/app-{n}.whl") for n in range(3)
    ]
    for number, turn in enumerate(turns):
        stop = {
            "hook_event_name": "Stop",
            "session_id": number,
            "transcript_path": str(repo.write(tmp_path / f"{number}.jsonl", turn)),
        }
        asked = installed_hook(repo, ".claude/settings.json", json.dumps(stop))
    skill = {"title": "publish-release", "description": "To publish", "content": "`make dist`, `twine upload <path>`"}
    project.call("rsi_knowledge_add", content_type="skill", pack_id=re.search(r"skill-\w+", asked)[0], **skill)
    assert sorted(memory.type for memory in pending(project)) == ["convention", "skill"]
    repo.run("review", "approve", "--all")
    repo.commit()
    clone = repo.clone(tmp_path / "clone")
    reply = installed_hook(
        clone, ".codex/hooks.json", json.dumps({"hook_event_name": "UserPromptSubmit", "prompt": "add a migration"})
    )
    assert "plain SQL files" in context(json.loads(reply))
    assert "stale" not in reply
    for folder in (".claude/skills", ".agents/skills"):
        assert "twine upload <path>" in clone.read(f"{folder}/publish-release/SKILL.md")
    assert "the last new memory was saved" in repo.run("doctor").stdout
    repo.run("uninstall")
    assert list(without_ours(repo)) == [".agents/skills/mine/SKILL.md"]


def test_a_host_with_one_unreadable_file_gets_nothing_and_the_next_is_still_wired(repo):
    repo.write(".mcp.json", '{"mcpServers": {}')
    assert ".mcp.json: not valid JSON" in repo.run("install", "claude", "codex", code=1).stdout
    assert sorted(without_ours(repo)) == [".codex/config.toml", ".codex/hooks.json", ".mcp.json", "AGENTS.md"]


def test_a_host_with_one_unreadable_file_is_not_half_uninstalled(repo):
    repo.run("install", "claude")
    repo.write(".mcp.json", "mine\n" + repo.read(".mcp.json"))
    before = without_ours(repo)
    assert ".mcp.json: not valid JSON" in repo.run("uninstall", "claude", code=1).stdout
    assert without_ours(repo) == before


@pytest.mark.parametrize("variable", ["", "CLAUDE_CONFIG_DIR"])
def test_the_users_own_status_line_is_not_hidden(repo, home, variable):
    folder = home / ("elsewhere" if variable else ".claude")
    repo.write(folder / "settings.json", '{"statusLine": {"command": "mine"}}')
    repo.run("install", "claude", env={variable: str(folder)} if variable else {})
    assert "statusLine" not in repo.read(".claude/settings.json") + repo.read(".claude/settings.local.json")


def test_history_is_found_where_the_hosts_variable_puts_it(repo, project, home):
    repo.write(home / "elsewhere/projects/p/s.jsonl", json.dumps({"cwd": str(repo.path)}) + "\n" + claude_turn(RULE))
    repo.run("learn", "history", "--consent", env={"CLAUDE_CONFIG_DIR": str(home / "elsewhere")})
    assert len(pending(project)) == 1


def test_opencodes_file_with_comments_is_edited_and_no_second_is_made(repo):
    mine = '{\n  // ours\n  "model": "x",\n}\n'
    repo.write("opencode.jsonc", mine)
    repo.run("install", "opencode")
    assert repo.read("opencode.jsonc").startswith(mine.removesuffix("}\n") + '  "mcp": {')
    assert not (repo / "opencode.json").exists()
    repo.run("uninstall")
    assert without_ours(repo) == {"opencode.jsonc": mine.encode()}


def test_comments_that_the_host_cannot_read_are_kept_and_named(repo):
    repo.write(".mcp.json", "// mine\n{}")
    assert "claude does not read .mcp.json" in repo.run("install", "claude").stdout
    assert repo.read(".mcp.json").startswith("// mine\n")
    assert "claude does not read .mcp.json" in repo.run("doctor", code=1).stdout


def test_a_file_that_git_ignores_is_said_not_to_travel(repo):
    repo.write(".gitignore", ".mcp.json\n")
    notes = repo.json("install", "claude")["notes"]
    assert [note.split(",")[0] for note in notes if "ignores" in note] == ["git ignores .mcp.json"]


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("pyproject.toml", '[tool.ruff.lint]\nselect = ["B"]  # flake8-bugbear', ["ruff"]),
        ("ruff.toml", "line-length = 100", ["ruff"]),
        (".github/workflows/ci.yml", "- run: ruff check . && black --check .", ["ruff", "black"]),
        ("pyproject.toml", '[tool.ruff]\nextend-exclude = ["rsi.py", ".rsi"]', []),
    ],
)
def test_a_linter_that_would_check_the_copy_is_named_with_the_line_that_stops_it(repo, name, text, named):
    repo.write(name, text)
    notes = [note for note in repo.json("install", "codex")["notes"] if "extend-exclude" in note]
    assert [note.split()[0] for note in notes] == named


@pytest.mark.parametrize(
    ("package", "ignored", "named"),
    [("prettier", "dist/", ["prettier"]), ("oxfmt", "", ["oxfmt"]), ("prettier", "/.rsi/", []), ("eslint", "", [])],
)
def test_a_formatter_that_would_check_the_memories_is_named(repo, package, ignored, named):
    repo.write("package.json", json.dumps({"devDependencies": {package: "1.0.0"}}))
    repo.write(".prettierignore", ignored)
    notes = [note for note in repo.json("install", "codex")["notes"] if ".prettierignore" in note]
    assert [note.split()[0] for note in notes] == named


def test_our_variables_are_passed_on_and_an_unfilled_one_counts_as_unset(repo, home):
    repo.run("install", "codex", "gemini", "hermes", env={"RSI_REVIEW": "all"})
    assert '"RSI_REVIEW"' in repo.read(".codex/config.toml")
    assert '"$RSI_EMBEDDING_API_KEY"' in repo.read(".gemini/settings.json")
    assert '"${RSI_REVIEW}"' in repo.read(home / ".hermes/config.yaml")
    with Client(repo.path, env={"RSI_REVIEW": "${RSI_REVIEW}"}) as client:
        assert client.call("rsi_knowledge_add", title="Port", content="It is 8080")["new_status"] == "active"


def test_personal_settings_stay_ignored_whatever_another_checkout_or_project_does(repo, tmp_path):
    repo.commit()
    repo.git("worktree", "add", "-q", str(tmp_path / "tree"))
    tree = Repo(tmp_path / "tree", init=False)
    tree.run("install", "claude")
    for command in ("install", "uninstall"):
        repo.run(command, "codex")
        assert "settings.local" not in tree.git("status", "--porcelain", "-uall")
    repo.git("worktree", "remove", "--force", str(tree.path))
    repo.write("shop/.rsi/config.yaml", "")
    repo.run("install", "claude", cwd="shop")
    for command in ("install", "uninstall"):
        repo.run(command, "claude")
        assert "settings.local" not in repo.git("status", "--porcelain", "-uall")


def test_an_older_copy_in_the_repository_is_named_by_install_and_fails_doctor(repo):
    repo.write("rsi.py", "# SourceFileLoader('rsi', f)\n")
    assert "differs from the running one" in repo.run("install", "copilot").stdout
    assert "older than its settings" in repo.run("doctor", code=1).stdout


def test_settings_that_a_program_has_written_anew_come_back_as_their_author_wrote_them(repo):
    repo.write(".codex/hooks.json", '{"a":1}')
    repo.run("install", "codex")
    repo.write(".codex/hooks.json", json.dumps(json.loads(repo.read(".codex/hooks.json")), indent=2))
    repo.run("uninstall")
    assert repo.read(".codex/hooks.json") == '{"a":1}'


def test_a_clone_that_lacks_an_ignored_setup_keeps_the_block_and_is_told(repo, tmp_path):
    repo.write(".gitignore", ".claude/\n")
    repo.run("install", "claude", "codex")
    repo.commit()
    clone = repo.clone(tmp_path / "clone")
    clone.run("sync")
    assert clone.read("AGENTS.md") == repo.read("AGENTS.md")
    assert "run: rsi install claude" in clone.run("doctor").stdout
    repo.run("uninstall", "claude")
    repo.run("sync")
    assert "claude" not in repo.read("AGENTS.md")
