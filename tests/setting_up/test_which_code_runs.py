"""The commands that `install` writes, read from each host's settings and run as that host runs them."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from doors import CHECKOUT, SCRIPT, Repo, Talk, context, decision
from setting_up.wiring import (
    HOSTS,
    NO_NPM,
    WITH_COMMANDS,
    blocks,
    call_hook,
    hooks_of,
    in_sh,
    marking_script,
    offer,
    path_with,
    pinned_copies,
    recalled_by_server,
    refuses,
    start,
    told_at_start,
    usual_folder,
    vendor,
)

MARKS_ITS_RUN = "open(__file__ + '.ran', 'w').close()\n"


@pytest.mark.parametrize("folder", [".", "packages/services/a project with a long name"])
def test_a_reader_can_tell_what_each_command_runs(repo, folder):
    inner = vendor(Repo(repo / folder, init=False), *WITH_COMMANDS)
    commands = []
    for host in WITH_COMMANDS:
        for event in json.loads(inner.read(HOSTS[host].hooks_file))["hooks"]:
            commands += [str(value) for hook in hooks_of(inner, host, event) for value in hook.values()]
    assert max(map(len, commands)) <= 300
    assert [command for command in commands if "exec(" in command] == []


@pytest.mark.parametrize("host", WITH_COMMANDS)
def test_guards_bind_in_a_fresh_clone_and_leave_it_clean(teammate, host):
    assert refuses(teammate, host)
    assert refuses(teammate, host, started_in=usual_folder(host))
    assert teammate.git("status", "--porcelain") == ""


def test_a_memory_that_one_host_saved_reaches_a_teammates_other_host(team, teammate):
    rule = "Write migrations as plain SQL files."
    saved = team.project().call("rsi_knowledge_add", title="", content=rule, content_type="convention")
    team.run("review", "approve", saved["id"])
    team.commit()
    teammate.git("pull", "-q")
    done = call_hook(teammate, "codex", "UserPromptSubmit", prompt="add a migration")
    assert rule in context(json.loads(done.stdout))


def test_the_server_starts_in_a_subfolder_of_a_fresh_clone(teammate):
    (teammate / "web").mkdir(exist_ok=True)
    assert "Never use npm" in recalled_by_server(teammate, "web")


def test_guards_bind_in_a_linked_worktree(team, place):
    team.git("worktree", "add", "-q", "--detach", str(place))
    shutil.copystat(SCRIPT, place / "rsi.py")
    tree = Repo(place, init=False)
    assert [host for host in WITH_COMMANDS if not refuses(tree, host, started_in=usual_folder(host))] == []
    assert tree.git("status", "--porcelain") == ""


def test_the_script_of_a_nested_repository_never_runs(teammate):
    nested = Repo(teammate / "vendor/other")
    nested.write("rsi.py", MARKS_ITS_RUN)
    try:
        assert refuses(teammate, "claude", gone_to="vendor/other")
        assert refuses(teammate, "qoder", started_in="web", gone_to="vendor/other")
        assert not (nested / "rsi.py.ran").exists()
    finally:
        shutil.rmtree(nested.path)


def with_old_python(repo, folder):
    """A PATH whose python3 says that it is 3.9."""
    variables = path_with(folder, "git", "python")
    program = (
        "import runpy, sys; sys.hexversion = 0x030906F0; words = sys.argv[1:]\n"
        "while words[0].startswith('-') and words[0][-1] != 'c': del words[0]\n"
        "if words[0][-1] == 'c': sys.argv = ['-c', *words[2:]]; exec(words[1], {'__name__': '__main__'})\n"
        "else: sys.argv = words; runpy.run_path(words[0], run_name='__main__')\n"
    )
    repo.write(folder / "python3", f"#!{folder}/python -IS\n{program}").chmod(0o755)
    return variables


def test_too_old_a_python_is_named_at_the_start_and_blocks_nothing(teammate, tmp_path):
    variables = with_old_python(teammate, tmp_path / "bin")
    assert "3.10" in json.loads(start(teammate, "codex", env=variables).stdout)["systemMessage"]
    assert not blocks("copilot", offer(teammate, "copilot", env=variables))


def test_a_script_that_cannot_run_is_named_at_the_start_and_blocks_nothing(team, tmp_path):
    clone = team.clone(tmp_path / "clone")
    clone.write("rsi.py", "<<<<<<< HEAD\n" + clone.read("rsi.py"))
    assert "rsi.py" in json.loads(start(clone, "codex").stdout)["systemMessage"]
    assert not blocks("codex", offer(clone, "codex"))


def in_powershell(command, payload):
    return ["pwsh", "-NoProfile", "-NonInteractive", "-Command", command], payload


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell is not installed")
@pytest.mark.parametrize("host", ["claude", "cursor", "gemini"])
def test_powershell_runs_the_same_line(teammate, host):
    offer(teammate, "codex")
    assert refuses(teammate, host, started_in=usual_folder(host), way=in_powershell)


# === The pinned copy


def test_install_pins_a_copy_in_gits_folder_and_writes_no_launcher(repo):
    vendor(repo, "claude")
    assert [path.read_bytes() for path in pinned_copies(repo)] == [SCRIPT.read_bytes()]
    assert list((repo / ".rsi").rglob("*.py")) == []


@pytest.mark.parametrize("line", ["python3 rsi.py install", "rsi install claude", "cd . && ./rsi.py install codex"])
def test_an_agent_that_runs_install_is_asked_about(repo, line):
    repo.run("install", "claude")
    assert Talk(repo).may_run(line) == "ask"


# === A set-up without rsi.py in the repository


@pytest.fixture
def bare_teammate(repo, tmp_path):
    """A clone of a repository that was set up with `rsi install`."""
    repo.write(".rsi/memory/prohibitions/npm.md", NO_NPM)
    repo.run("install", *WITH_COMMANDS)
    repo.commit()
    return repo.clone(tmp_path / "clone")


def test_a_teammate_who_has_not_installed_is_told_what_to_run_and_nothing_breaks(bare_teammate):
    assert "rsi install" in told_at_start(bare_teammate)
    assert [host for host in WITH_COMMANDS if blocks(host, offer(bare_teammate, host, "ls"))] == []
    bare_teammate.run("install", "claude")
    assert refuses(bare_teammate, "claude")
    assert bare_teammate.git("status", "--porcelain") == ""


def test_a_script_that_a_branch_adds_to_such_a_setup_never_runs(bare_teammate, home):
    bare_teammate.write("rsi.py", marking_script())
    for host in WITH_COMMANDS:
        start(bare_teammate, host)
    assert not (home / "ran").exists()


# === When nothing can start


@pytest.mark.parametrize("host", ["claude", "codex", "gemini"])
def test_a_missing_python_shows_at_the_start(teammate, host, tmp_path):
    assert "python" in told_at_start(teammate, host, env=path_with(tmp_path / "bin", "git")).lower()


def test_an_empty_script_in_a_fresh_clone_is_named_at_the_start(team, tmp_path):
    clone = team.clone(tmp_path / "clone")
    clone.write("rsi.py", "")
    assert "rsi.py" in told_at_start(clone)


@pytest.mark.parametrize(("host", "key"), [("cursor", "additional_context"), ("copilot", "additionalContext")])
def test_too_old_a_python_is_named_in_the_hosts_own_form(teammate, tmp_path, host, key):
    done = start(teammate, host, env=with_old_python(teammate, tmp_path / "bin"))
    assert "3.10" in json.loads(done.stdout)[key]


# === Cursor's ways of calling. It runs Claude Code's hooks too.

FROM_CURSOR = {"cursor_version": "3.20.17", "conversation_id": "c1", "generation_id": "g1"}


def in_here_document(shell):
    return lambda command, payload: ([shell, "-c", f"{command} <<'CURSOR_HOOK_EOF'\n{payload}\nCURSOR_HOOK_EOF"], "")


def from_here_string(command, payload):
    return in_powershell(f"@'\n{payload}\n'@ | & {command}", "")


def from_temporary_file(command, payload):
    path = Repo(os.environ["HOME"], init=False).write("payload.json", "\ufeff" + payload)
    return in_powershell(f"Get-Content -LiteralPath '{path}' -Raw | & {{ $input | {command} }}", "")


NEEDS_POWERSHELL = pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell is not installed")
CURSORS_WAYS = [
    pytest.param(in_here_document("sh"), id="sh"),
    pytest.param(in_here_document("bash"), id="bash"),
    pytest.param(from_here_string, id="here-string", marks=NEEDS_POWERSHELL),
    pytest.param(from_temporary_file, id="temporary file", marks=NEEDS_POWERSHELL),
]


@pytest.mark.parametrize("way", CURSORS_WAYS)
@pytest.mark.parametrize("host", ["cursor", "claude"])
def test_cursor_gets_a_refusal_from_either_hosts_hook_however_it_calls(repo, host, way):
    vendor(repo, host)
    variables = {"CURSOR_PROJECT_DIR": str(repo.path), "CLAUDE_PROJECT_DIR": str(repo.path)}
    done = offer(repo, host, way=way, env=variables, hook_event_name="preToolUse", **FROM_CURSOR)
    assert json.loads(done.stdout)["permission"] == "deny"


@pytest.mark.parametrize("host", ["cursor", "claude"])
def test_a_line_that_cursor_may_run_is_one_simple_command(team, host):
    (hook,) = hooks_of(team, host, HOSTS[host].before_tool)
    words = shlex.shlex(hook["command"], posix=True, punctuation_chars=";&|")
    assert {";", "&&", "||", "|", "&"} & set(words) == set()


def test_with_both_hosts_set_up_cursor_hears_a_rule_once(teammate):
    teammate.project().add("", "Deploy the chart with helm upgrade", personal=True)
    turn = {**FROM_CURSOR, "conversation_id": os.urandom(4).hex(), "prompt": "deploy the chart"}
    turn.update(hook_event_name="beforeSubmitPrompt", session_id=turn["conversation_id"], way=in_here_document("sh"))
    replies = [
        call_hook(teammate, "claude", "UserPromptSubmit", **turn),
        call_hook(teammate, "cursor", "beforeSubmitPrompt", **turn),
    ]
    assert "".join(done.stdout for done in replies).count("helm upgrade") == 1


def test_cursor_asks_about_a_command_where_it_can(repo, project):
    project.add("", "Push only when asked.", "prohibition", deny_command=["git push"], ask=True)
    vendor(repo, "cursor")
    assert not refuses_push(repo)
    done = call_hook(repo, "cursor", "beforeShellExecution", command="git push", **FROM_CURSOR)
    assert json.loads(done.stdout)["permission"] == "ask"


def refuses_push(repo):
    """Cursor calls preToolUse first, and a refusal there would end the call before it could ask."""
    return '"deny"' in offer(repo, "cursor", "git push", **FROM_CURSOR).stdout


def test_cursors_subagents_get_the_memories(repo, project):
    project.add("", "Deploy the chart with helm upgrade")
    vendor(repo, "cursor")
    done = call_hook(repo, "cursor", "subagentStart", subagent_id="a1", **FROM_CURSOR)
    assert "helm upgrade" in json.loads(done.stdout)["additional_context"]


@pytest.mark.parametrize("name", ["CLAUDE.md", "CLAUDE.local.md", "web/CLAUDE.md"])
def test_cursor_is_not_sent_the_claude_files_that_it_loads(stocked, name):
    stocked.write(name, "# Rules\n\n- Never rename a migration.\n")
    stocked.git("add", "-f", name)
    edit = {"tool_name": "Write", "tool_input": {"file_path": "web/a.ts", "content": "x"}, **FROM_CURSOR}
    replies = [stocked.hook("cursor", "sessionStart", **FROM_CURSOR)]
    replies += [stocked.hook("cursor", event, **edit) for event in ("preToolUse", "postToolUse")]
    assert not re.search("rename a migration|CLAUDE", json.dumps(replies))


# === Qoder and Qwen Code

QODER_CLI = {"QODER_HOOK_SOURCE": "cli"}


@pytest.mark.parametrize(("variables", "expected"), [(QODER_CLI, "ask"), ({}, "deny")])
def test_only_qoders_command_line_is_trusted_to_ask(repo, project, variables, expected):
    project.add("", "Push only when asked.", "prohibition", deny_command=["git push"], ask=True)
    vendor(repo, "qoder")
    assert decision(json.loads(offer(repo, "qoder", "git push", env=variables).stdout)) == expected


def test_qoders_command_line_is_sent_back_for_a_requirement(repo, project):
    project.add("", "Run make check after a change.", require_command=["make check"])
    repo.commit()
    talk = Talk(repo, "qoder", env=QODER_CLI)
    talk.start()
    talk.write("a.py")
    assert "make check" in talk.stop()


def test_qoders_command_line_shows_a_notice(stocked):
    stocked.write(".rsi/memory/prohibitions/broken.md", "---\ndeny_command: [yarn\n---\nNo yarn\n")
    talk = Talk(stocked, "qoder", env=QODER_CLI)
    talk.start()
    assert "broken.md" in talk.notice


def test_qoders_command_line_gets_a_triggered_rule_before_the_call(repo, project):
    project.add("", "Tag a release from main.", on_command=["git tag"])
    reply = repo.hook("qoder", "PreToolUse", env=QODER_CLI, tool_name="Bash", tool_input={"command": "git tag v1"})
    assert "Tag a release from main." in context(reply)


def test_qoder_is_not_sent_its_own_rules_and_another_host_is(stocked):
    stocked.write(".qoder/rules/always.md", "- Never rename a migration.\n")
    assert not re.search("rename a migration|always.md", Talk(stocked, "qoder").start())
    assert "Never rename a migration." in Talk(stocked).start()


def test_a_qoder_rule_is_scoped_by_its_glob(stocked):
    stocked.write(".qoder/rules/sql.md", "---\ntrigger: glob\nglob: db/**\n---\n- Never rename a migration.\n")
    talk = Talk(stocked)
    assert "sql.md" not in talk.start() + talk.write("web/a.ts")
    assert "sql.md" in talk.write("db/1.sql")


def test_qwens_line_falls_back_on_a_command_without_quotes_which_cmd_would_get_with_backslashes(teammate):
    def with_the_first_failing(command, payload):
        _, rest = command.split(" || ", 1)
        assert '"' not in rest
        return in_sh(rest, payload)

    offer(teammate, "qwen")
    assert refuses(teammate, "qwen", way=with_the_first_failing)


# === The plugin

PLUGINS = {"claude": ".claude-plugin", "codex": ".codex-plugin", "cursor": ".cursor-plugin", "qoder": ".qoder-plugin"}


def plugin_hook(repo, host, event, **payload):
    """Run the hook of the manifest that the host would take, and give the reply."""
    paths = [CHECKOUT / folder / "plugin.json" for folder in (PLUGINS[host], ".claude-plugin")]
    hooks = json.loads(next(filter(os.path.exists, paths), paths[0]).read_text())["hooks"]
    if isinstance(hooks, str):
        hooks = json.loads((CHECKOUT / hooks).read_text())
    (entry,) = hooks.get("hooks", hooks)[event]
    (hook,) = entry.get("hooks", [entry])
    variables = {**os.environ, "CLAUDE_PLUGIN_ROOT": str(CHECKOUT)}
    payload = {"hook_event_name": event, "session_id": "s1", "cwd": str(repo.path), **payload}
    if name := HOSTS[host].folder_variable:
        variables[name] = str(repo.path)
    if host == "cursor":
        payload.update(FROM_CURSOR, workspace_roots=[str(repo.path)])
    options = {"cwd": CHECKOUT if host == "cursor" else repo.path, "env": variables, "input": json.dumps(payload)}
    return subprocess.run(hook["command"], shell=True, text=True, capture_output=True, check=True, **options).stdout


@pytest.mark.parametrize("host", PLUGINS)
def test_the_plugin_enforces_a_guard_and_never_runs_the_repositorys_script(repo, home, host):
    repo.write(".rsi/memory/prohibitions/npm.md", NO_NPM)
    repo.write("rsi.py", marking_script())
    call = {"tool_name": HOSTS[host].shell_tool, "tool_input": {"command": "npm install"}}
    assert '"deny"' in plugin_hook(repo, host, HOSTS[host].before_tool, **call)
    assert not (home / "ran").exists()


def test_the_plugin_never_sends_codex_an_ask_that_it_would_ignore(repo, project):
    project.add("", "Push only when asked.", "prohibition", deny_command=["git push"], ask=True)
    reply = plugin_hook(repo, "codex", "PreToolUse", tool_name="Bash", tool_input={"command": "git push"})
    assert decision(json.loads(reply)) == "deny"


def test_the_plugin_writes_nothing_until_a_save_and_nothing_tracked_until_that_is_shared(repo):
    repo.write("AGENTS.md", "# Rules\n\n- Keep commits small.\n")
    repo.commit()
    plugin_hook(repo, "claude", "SessionStart")
    plugin_hook(repo, "claude", "UserPromptSubmit", prompt="Where does staging run?")
    assert list(repo.files()) == ["AGENTS.md"]
    repo.project().call("rsi_knowledge_add", title="Staging", content="Staging is on port 8443.")
    assert repo.git("status", "--porcelain") == ""


def test_beside_a_projects_own_hooks_the_plugin_does_not_repeat_an_event(repo):
    vendor(repo, "claude")
    repo.project().add("", "Deploy the chart with helm upgrade")
    replies = plugin_hook(repo, "claude", "SessionStart") + start(repo, "claude", session_id="s1").stdout
    assert replies.count("helm upgrade") == 1


@pytest.mark.parametrize("host", PLUGINS)
def test_a_plugins_manifest_has_this_version_and_the_events_that_install_writes(repo, host):
    manifest = json.loads((CHECKOUT / PLUGINS[host] / "plugin.json").read_text())
    repo.run("install", host)
    (installed,) = [text for name, text in repo.files(f".{host}").items() if b"--host" in text and "local" not in name]
    assert list(manifest["hooks"].get("hooks", manifest["hooks"])) == list(json.loads(installed)["hooks"])
    assert manifest["version"] in repo.run("--version").stdout.split()


def test_another_program_called_rsi_py_is_no_reason_for_a_notice(repo):
    repo.write("rsi.py", "def relative_strength_index(prices): ...\n")
    repo.run("install", "claude")
    talk = Talk(repo)
    talk.start()
    assert talk.notice == ""
