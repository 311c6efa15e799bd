"""Getting rsi.py, setting up each host, the files that are made from the store, and uninstalling."""

import json
import os
import re
import shutil
import subprocess
import sys
import warnings

import pytest
from doors import CHECKOUT, SCRIPT, SECRET, Client, Repo, Talk, context, lines_of, pending
from setting_up.wiring import (
    BEGIN,
    END,
    HOSTS,
    IN_PROJECT,
    NO_NPM,
    everything,
    hooks_of,
    path_with,
    said_by,
    start,
    vendor,
    without_ours,
)

# === install.sh and the wrapper


def run(*words, code=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def install_sh(*words, **options):
    return run("/bin/sh", CHECKOUT / "install.sh", *words, **options)


def test_the_file_alone_does_the_main_job_and_imports_nothing_from_the_repository(repo):
    shutil.copy(SCRIPT, repo.path)
    for name in ("json", "hashlib", "signal", "datetime", "argparse", "sqlite3"):
        repo.write(f"{name}.py", "raise SystemExit('imported from here')")
    rule = ["--title", "项目约定", "--content", "本项目统一使用 snake_case 命名"]
    run(sys.executable, "-S", "rsi.py", "knowledge", "add", *rule, cwd=repo.path)
    assert "snake_case" in run(sys.executable, "-m", "rsi", "recall", "本项目的命名约定是什么", cwd=repo.path)


def test_the_wrapper_installs_from_a_git_url_runs_its_own_copy_and_uninstalls(repo, tmp_path):
    origin = Repo(tmp_path / "origin")
    origin.write("rsi.py", SCRIPT.read_bytes() + b"# from origin\n")
    origin.commit()
    prefix = tmp_path / "it's $a prefix"
    install_sh("--prefix", prefix, "--from", origin.path.as_uri())
    assert (prefix / "share/rsi/rsi.py").read_bytes().endswith(b"# from origin\n")
    assert list(prefix.rglob("rsi.*.pyc"))
    for name in ("rsi.py", "json.py"):
        repo.write(name, "raise SystemExit('imported from here')")
    printed = run(prefix / "bin/rsi", "--version", cwd=repo.path, env={**os.environ, "PYTHONPATH": "."})
    assert re.search(r"\d+\.\d+", printed)
    install_sh(f"--prefix={prefix}", "--uninstall")
    assert [path for path in prefix.rglob("*") if path.is_file()] == []


def test_vendoring_copies_the_one_file(repo):
    install_sh("--vendor", repo.path)
    install_sh("--vendor", repo.path)
    assert repo.files() == {"rsi.py": SCRIPT.read_bytes()}


def test_install_sh_never_overwrites_another_program(repo, home):
    theirs = [repo.write("rsi.py", "theirs"), repo.write(home / ".local/bin/rsi", "theirs")]
    for words in (["--vendor", repo.path], [], ["--uninstall"]):
        install_sh(*words, code=1)
    assert [path.read_text() for path in theirs] == ["theirs", "theirs"]


def test_an_older_python_gets_one_line(repo, tmp_path):
    variables = path_with(tmp_path / "bin", "cat", "dirname")
    repo.write(tmp_path / "bin/python3", "#!/bin/sh\nexit 1\n").chmod(0o755)
    (line,) = install_sh(env={**variables, "HOME": str(tmp_path)}, code=1).splitlines()
    assert "3.10" in line


# === Setting up a host


@pytest.mark.parametrize("host", HOSTS)
def test_install_names_its_files_repeats_harmlessly_and_uninstall_leaves_nothing(repo, host):
    assert "+++ " in repo.run("install", host, "--dry-run").stdout
    assert {**repo.files(), **everything(repo)} == {}
    listed = repo.run("install", host).stdout
    installed = everything(repo)
    assert [name for name in repo.shared_files() if name.endswith(".py")] == []
    assert sum((repo / name).stat().st_size for name in repo.shared_files()) < 15_000
    assert [name for name in without_ours(repo) if name not in listed] == []
    assert (installed == without_ours(repo)) == (host in IN_PROJECT)
    assert str(repo.path).encode() not in b"".join(without_ours(repo).values())
    repo.run("install", host)
    assert everything(repo) == installed
    repo.run("uninstall", host)
    assert everything(repo) == {}


def test_install_names_the_trust_step_that_is_left(repo):
    assert "/hooks" in said_by(repo, "install", "codex")


def test_detection_never_touches_user_level_hosts(repo, home, tmp_path):
    (home / ".hermes").mkdir()
    (repo / ".gemini").mkdir()
    repo.run("install", env=path_with(tmp_path / "bin", "git"))
    assert set(everything(repo)) - {"GEMINI.md"} == {".gemini/settings.json", "AGENTS.md"}


def test_tracked_files_are_the_same_whoever_installs(tmp_path, home):
    def tracked_files(name, **variables):
        repo = Repo(tmp_path / name)
        repo.run("install", *IN_PROJECT, env=variables)
        return {name: (repo / name).read_bytes() for name in repo.shared_files()}

    first = tracked_files("first")
    for host in ("claude", "qoder"):
        Repo(home, init=False).write(f".{host}/settings.json", '{"statusLine": {"command": "mine"}}')
    variables = path_with(tmp_path / "bin", "git", "python")
    assert tracked_files("second", RSI_LANG="zh", RSI_REVIEW="all", **variables) == first


def test_another_program_called_rsi_py_is_never_wired(repo):
    theirs = repo.write("rsi.py", "open('ran', 'w')")
    repo.run("install", "claude")
    shutil.rmtree(repo / ".git/rsi")
    start(repo, "claude")
    assert not (repo / "ran").exists()
    assert theirs.read_text() == "open('ran', 'w')"


def test_a_server_of_the_users_own_under_our_name_is_kept_and_named(repo):
    theirs = '{"mcpServers": {"rsi": {"command": "stock-prices", "args": ["--live"]}}}'
    repo.write(".mcp.json", theirs)
    assert ".mcp.json" in said_by(repo, "install", "claude")
    assert repo.read(".mcp.json") == theirs


def test_a_host_with_one_unreadable_file_gets_nothing_and_the_next_is_still_wired(repo):
    repo.write(".mcp.json", '{"mcpServers": {}')
    assert ".mcp.json" in said_by(repo, "install", "claude", "codex", code=1)
    assert sorted(without_ours(repo)) == [".codex/config.toml", ".codex/hooks.json", ".mcp.json", "AGENTS.md"]


def test_a_host_with_one_unreadable_file_is_not_half_uninstalled(repo):
    repo.run("install", "claude")
    repo.write(".mcp.json", "mine\n" + repo.read(".mcp.json"))
    before = without_ours(repo)
    assert ".mcp.json" in said_by(repo, "uninstall", "claude", code=1)
    assert without_ours(repo) == before


def test_a_server_that_two_hosts_share_goes_with_the_last(repo):
    theirs = {"mcpServers": {"other": {"command": "db"}}}
    repo.write(".mcp.json", json.dumps(theirs))
    repo.run("install", "claude", "qoder")
    repo.run("uninstall", "claude")
    assert list(json.loads(repo.read(".mcp.json"))["mcpServers"]) == ["other", "rsi"]
    repo.run("uninstall", "qoder")
    assert json.loads(repo.read(".mcp.json")) == theirs


def test_no_copy_of_a_secret_in_the_settings_is_readable_by_others(repo, tmp_path):
    theirs = {"statusLine": {"command": f"status --token {SECRET}"}, "env": {"TOKEN": SECRET}}
    original = repo.write(".claude/settings.local.json", json.dumps(theirs))
    assert SECRET not in said_by(repo, "install", "claude", "--statusline", "--dry-run")
    repo.run("install", "claude", "--statusline")
    copies = {path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}
    assert [path for path in copies - {original} if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("folder", [".claude", "elsewhere"])
def test_the_users_own_status_line_is_not_hidden(repo, home, folder):
    repo.write(home / folder / "settings.json", '{"statusLine": {"command": "mine"}}')
    repo.run("install", "claude", env={"CLAUDE_CONFIG_DIR": str(home / folder)} if folder == "elsewhere" else {})
    assert b"statusLine" not in b"".join(repo.files(".claude").values())


def test_history_is_found_where_the_hosts_variable_puts_it(repo, project, home):
    said = {"type": "user", "cwd": str(repo.path), "message": {"content": "Never use npm in this repo."}}
    repo.write(home / "elsewhere/projects/p/s.jsonl", lines_of(said))
    repo.run("learn", "history", "--consent", env={"CLAUDE_CONFIG_DIR": str(home / "elsewhere")})
    assert len(pending(project)) == 1


def test_a_file_that_git_ignores_is_said_not_to_travel(repo):
    repo.write(".gitignore", ".mcp.json\n")
    (warning,) = [line for line in repo.run("install", "claude").stdout.splitlines() if "git ignores" in line]
    assert ".mcp.json" in warning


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
        assert ".claude/settings.local.json" not in tree.shared_files()
    repo.git("worktree", "remove", "--force", str(tree.path))
    repo.write("shop/.rsi/config.yaml", "")
    repo.run("install", "claude", cwd="shop")
    for command in ("install", "uninstall"):
        repo.run(command, "claude")
        assert "shop/.claude/settings.local.json" not in repo.shared_files()


# === The block in AGENTS.md, Cursor's rules and the copies of skills


def for_cursor(repo):
    return b"".join(repo.files(".cursor/rules").values()).decode()


def test_a_block_stands_apart_from_its_markers_as_a_formatter_wants(repo):
    repo.write("CLAUDE.md", "Mine\n")
    repo.run("install", "claude")
    assert repo.read("CLAUDE.md") == "Mine\n"
    assert re.fullmatch(rf"(?s){BEGIN}\n\n\S.*\S\n\n{END}\n", repo.read("AGENTS.md"))


def test_a_block_with_a_merge_conflict_is_taken_over_and_follows_reviews(repo, project):
    top = "Top\r\n"
    bottom = "\r\n- Never squash a shared branch.\r\n"
    path = repo.write("AGENTS.md", f"{top}{BEGIN}\r\n<<<<<<< HEAD\r\nold\r\n=======\r\n>>>>>>> b\r\n{END}{bottom}")
    project.add("Mine", "Never call me before nine", "prohibition", personal=True)
    project.call("rsi_knowledge_add", title="", content=f"Never write {END} here", content_type="prohibition")
    repo.run("review", "approve", *repo.waiting())
    above, block, below = re.split(f"{BEGIN}|{END}", path.read_bytes().decode())
    assert (above, below) == (top, bottom)
    assert "\n" not in block.replace("\r\n", "")
    assert "Never write" in block
    assert [word for word in ("<<<", "nine", "squash") if word in block] == []
    repo.run("wipe", "--yes")
    assert "Never write" not in repo.read("AGENTS.md")


def test_without_a_host_a_convention_makes_no_file_outside_the_store(repo):
    repo.run("knowledge", "add", "--type", "convention", "--content", "Use pnpm")
    assert without_ours(repo) == {}


def test_the_librarys_add_syncs_and_a_later_read_changes_nothing(repo, project):
    repo.run("install", "claude")
    project.add("Fridays", "Never deploy on a Friday", "prohibition")
    assert "Never deploy on a Friday" in repo.read("AGENTS.md")
    repo.write(".rsi/memory/prohibitions/by-hand.md", "Never rename a migration")
    project.call("rsi_stats", period="week")
    assert "Never rename a migration" not in repo.read("AGENTS.md")
    repo.run("sync")
    assert "Never rename a migration" in repo.read("AGENTS.md")


def test_a_write_that_cannot_be_synced_is_saved_and_the_file_is_named(repo, project):
    repo.write("AGENTS.md", BEGIN)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        project.add("Fridays", "Never deploy on a Friday", "prohibition")
    assert any("AGENTS.md" in str(warning.message) for warning in caught)
    assert "AGENTS.md" in said_by(repo, "knowledge", "add", "--type", "prohibition", "--content", "No npm")
    assert len(project.memories()) == 2
    assert repo.read("AGENTS.md") == BEGIN


def test_a_personal_prohibition_changes_no_tracked_file(repo):
    repo.run("install", "codex")
    repo.write(".rsi/memory/prohibitions/by-hand.md", "Never push to main.")
    before = repo.read("AGENTS.md")
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "Never use tabs.", "--personal")
    assert repo.read("AGENTS.md") == before


def test_a_clone_that_lacks_an_ignored_setup_leaves_the_block_as_it_is(repo, tmp_path):
    repo.write(".gitignore", ".claude/\n")
    repo.run("install", "claude", "codex")
    repo.commit()
    clone = repo.clone(tmp_path / "clone")
    clone.run("sync")
    assert clone.read("AGENTS.md") == repo.read("AGENTS.md")


def test_a_prohibitions_scope_goes_wherever_it_goes(repo, project):
    repo.write(".cursor/rules/mine.mdc", "")
    globs = ["server/**", "*.{mjs,cjs}", "!*.test.ts"]
    project.add("", "Never read the DOM.", "prohibition", paths=globs)
    repo.write("CLAUDE.md", "Mine, which hides AGENTS.md\n")
    opening = Talk(repo).start()
    for text in (opening, repo.read("AGENTS.md"), project.recall("read the DOM").text):
        assert [glob for glob in globs if glob not in text] == []
    assert "globs: server/**,**/*.mjs,**/*.cjs\nalwaysApply: false\n" in for_cursor(repo)


def test_cursors_rule_goes_with_its_prohibition_and_the_users_rules_stay(repo, project):
    repo.write(".cursor/rules/rsi-indicator.mdc", "Mine")
    repo.write(".cursor/rules/rsi-catalog.mdc", "From rsi-boot")
    repo.run("install", "cursor")
    rule = project.add("", "Never read the DOM.", "prohibition", paths=["server/**"])
    project.add("", "Handlers return early.", "convention", paths=["server/**"])
    assert "Never read the DOM." in for_cursor(repo)
    repo.run("knowledge", "delete", rule.id)
    assert for_cursor(repo) == "Mine"


@pytest.mark.parametrize("imported", [False, True])
def test_a_copy_of_a_skill_keeps_the_fields_that_hosts_read(repo, imported):
    fields = "disable-model-invocation: true\nallowed-tools: Bash(git tag:*)\nx-team: web\nmetadata:\n  author: ops\n"
    folder = "theirs" if imported else ".rsi/memory/skills"
    repo.write(f"{folder}/ship/SKILL.md", f"---\nname: ship\ndescription: Ship it\n{fields}---\nTag and push.\n")
    if imported:
        repo.run("import", "theirs")
        repo.run("review", "approve", *repo.waiting())
    repo.run("install", "claude")
    copy = re.sub("['\"]", "", repo.read(".claude/skills/ship/SKILL.md"))
    assert "\ndisable-model-invocation: true\n" in copy
    assert "\nallowed-tools: Bash(git tag:*)\n" in copy


def test_an_approved_skill_reaches_each_host_in_a_clone_and_uninstall_spares_the_users_own(repo, project, tmp_path):
    repo.run("install", "claude", "codex")
    repo.write(".agents/skills/mine/SKILL.md", "The user's own")
    skill = {"title": "publish-release", "description": "To publish", "content": "`make dist`, `twine upload <path>`"}
    saved = project.call("rsi_knowledge_add", content_type="skill", **skill)
    assert repo.files(".claude/skills") == {}
    repo.run("review", "approve", saved["id"])
    repo.commit()
    clone = repo.clone(tmp_path / "clone")
    for folder in (".claude/skills", ".agents/skills"):
        assert "twine upload <path>" in clone.read(f"{folder}/publish-release/SKILL.md")
    repo.run("uninstall")
    assert list(without_ours(repo)) == [".agents/skills/mine/SKILL.md"]
    assert "publish-release" in [memory.title for memory in project.memories()]


# === What adoption puts into git


def test_a_vendored_setup_is_the_same_from_the_wrapper_and_from_the_file(tmp_path):
    first = vendor(Repo(tmp_path / "first"), *IN_PROJECT)
    second = Repo(tmp_path / "second")
    shutil.copy(SCRIPT, second.path)
    second.write(".rsi/memory/prohibitions/npm.md", NO_NPM)
    run(sys.executable, "rsi.py", "install", *IN_PROJECT, cwd=second.path)
    assert without_ours(second) == without_ours(first)


EARLIER_COMMANDS = [
    'python3 -IS "$(git rev-parse --show-cdup).rsi/launch_rsi.py" hook --host codex; exit 0',
    "python3 -IS -c \"import os,sys,importlib.machinery as m;p=os.path;o=lambda x:p.isfile(x+'/rsi.py')and"
    " p.exists(x+'/.codex/hooks.json');d=p.abspath(os.getenv('RSI_PROJECT_ROOT')or'.');r=next((x for x in"
    "(p.abspath(d+'/..'*n)for n in range(64))if o(x)or p.exists(x+'/.git')),d);f=r+'/rsi.py';o(r)or sys.e"
    "xit();os.environ.setdefault('RSI_PROJECT_ROOT',r);sys.pycache_prefix=p.expanduser(os.getenv('RSI_HOM"
    "E')or'~/.rsi')+'/bytecode';c=m.SourceFileLoader('rsi',f).get_code('rsi');sys.pycache_prefix=None;exe"
    "c(c,dict(__name__='__main__',__file__=f))\" hook --host codex",
]


def test_install_leaves_one_set_of_hooks_whatever_earlier_releases_added(repo):
    repo.run("install", "codex")
    ours = hooks_of(repo, "codex", "PreToolUse")
    settings = json.loads(repo.read(".codex/hooks.json"))
    for event in ("PreToolUse", "AnEventOfTheirs"):
        entries = [{"hooks": [{"type": "command", "command": command}]} for command in EARLIER_COMMANDS]
        settings["hooks"].setdefault(event, []).extend(entries)
    repo.write(".codex/hooks.json", json.dumps(settings, indent=2))
    repo.run("install", "codex")
    assert hooks_of(repo, "codex", "PreToolUse") == ours
    assert hooks_of(repo, "codex", "AnEventOfTheirs") == []


def test_an_old_launcher_stays_for_teammates_whose_settings_call_it(repo):
    repo.write(".rsi/launch_rsi.py", "# from an earlier release\n")
    vendor(repo, "claude")
    assert repo.read(".rsi/launch_rsi.py") == "# from an earlier release\n"
    assert b"launch_rsi" not in b"".join(without_ours(repo).values())


def test_qoders_own_status_line_is_found_where_its_variable_puts_it(repo, home):
    repo.write(home / "elsewhere/settings.json", '{"statusLine": {"command": "mine"}}')
    repo.run("install", "qoder", env={"QODER_CONFIG_DIR": str(home / "elsewhere")})
    assert b"statusLine" not in b"".join(repo.files(".qoder").values())


# === Formatters, spell checkers and CI


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@needs("prettier")
def test_after_one_run_of_prettier_both_it_and_doctor_pass(repo):
    repo.write(".prettierignore", ".rsi/\n")
    vendor(repo, *IN_PROJECT)
    run("prettier", "--write", ".", cwd=repo.path)
    repo.run("doctor")
    repo.run("install", *IN_PROJECT)
    run("prettier", "--check", ".", cwd=repo.path)


def test_settings_that_a_formatter_laid_out_anew_are_left_as_they_are(repo):
    repo.run("install", *IN_PROJECT)
    for name in without_ours(repo):
        if name.endswith(".json"):
            repo.write(name, json.dumps(json.loads(repo.read(name)), indent="\t", sort_keys=True))
    formatted = without_ours(repo)
    repo.run("install", *IN_PROJECT)
    assert without_ours(repo) == formatted


@needs("codespell")
def test_codespells_defaults_leave_the_file_alone(repo):
    shutil.copy(SCRIPT, repo.path)
    assert run("codespell", "rsi.py", cwd=repo.path) == ""


def test_a_pull_request_that_breaks_a_guard_and_empties_the_script_fails_the_readmes_workflow(repo, tmp_path):
    workflow = re.search(r"(?s)```yaml\n# \.github/workflows/.*?```", (CHECKOUT / "README.md").read_text("utf-8"))[0]
    steps = re.findall(r"(?m)^( *)(?:- )?run: *[|>]?(.*(?:\n\1 {3,}.*)*)", workflow)
    script = "\n".join(text for _, text in steps)
    repo.project().add("", "Never edit generated files.", "prohibition", deny_path=["gen/**"])
    vendor(repo, "codex").commit()
    clone = repo.clone(tmp_path / "clone")
    clone.git("checkout", "-qb", "theirs")
    clone.write("gen/a.ts", "x")
    clone.write("rsi.py", "")
    clone.commit()
    variables = {**os.environ, "GITHUB_BASE_REF": "main", "RUNNER_TEMP": str(tmp_path)}
    assert "gen/a.ts" in run("bash", "-ec", script, cwd=clone.path, env=variables, code=1)


def test_the_readmes_workflow_uses_a_checkout_action_that_github_still_runs():
    assert min(map(int, re.findall(r"actions/checkout@v(\d+)", (CHECKOUT / "README.md").read_text("utf-8")))) > 4


def test_the_hook_for_pre_commit_refuses_a_breach(repo, project):
    script, *words = re.search(r"entry: *([^,\n]+)", (CHECKOUT / ".pre-commit-hooks.yaml").read_text())[1].split()
    project.add("", "Never edit generated files.", "prohibition", deny_path=["gen/**"])
    repo.commit()
    repo.write("gen/a.ts", "x")
    repo.git("add", "-A")
    message = repo.write(".git/COMMIT_EDITMSG", "Edit it\n")
    assert "gen/a.ts" in run(CHECKOUT / script, *words, message, cwd=repo.path, code=1)


# === The block, Cursor's rules and skills


def test_the_block_follows_the_shared_prohibitions_with_no_install(repo, project):
    repo.write("AGENTS.md", "# Rules\n\n- Keep commits small.\n")
    saved = project.call("rsi_knowledge_add", title="", content="Never use Redux.", content_type="prohibition")
    assert BEGIN not in repo.read("AGENTS.md")
    repo.run("review", "approve", saved["id"])
    assert "Never use Redux." in repo.read("AGENTS.md").partition(BEGIN)[2]
    repo.run("knowledge", "delete", saved["id"])
    assert "Never use Redux." not in repo.read("AGENTS.md")
    assert repo.read("AGENTS.md").startswith("# Rules\n\n- Keep commits small.\n")


def test_a_first_shared_prohibition_starts_the_block_where_there_is_no_rule_file(repo):
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "Never use Redux.")
    assert "Never use Redux." in repo.read("AGENTS.md")


def test_cursor_gets_a_prohibition_once(repo, project):
    repo.run("install", "cursor")
    project.add("", "Never deploy on a Friday.", "prohibition")
    opening = context(repo.hook("cursor", "sessionStart", cursor_version="3"))
    assert (repo.read("AGENTS.md") + for_cursor(repo) + opening).count("Never deploy on a Friday.") == 1


def test_a_skills_metadata_holds_only_strings(repo, project):
    repo.run("install", "claude")
    project.add("ship", "Tag and push.", "skill", description="Ship it", tags=["ops"], terms=["release", "tag"])
    metadata = re.search(r"(?m)^metadata:(.*(?:\n .*)*)|\Z", repo.read(".claude/skills/ship/SKILL.md"))[1] or ""
    assert not re.search(r"(?m): *\[|^ +- ", metadata)


def test_a_sync_that_did_not_happen_is_done_by_the_next_command_that_writes(repo):
    repo.write("AGENTS.md", f"{BEGIN}\n")
    repo.run("knowledge", "add", "--content", "Never use Redux.")
    repo.write("AGENTS.md", "# Rules\n")
    repo.run("recall", "redux")
    assert repo.read("AGENTS.md") == "# Rules\n"
    repo.run("knowledge", "add", "--content", "Never use Redux.", code=1)
    assert "Never use Redux." in repo.read("AGENTS.md")
