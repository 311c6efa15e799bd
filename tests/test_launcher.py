"""The commands that `install` writes: short, the same for everyone, and out of the way when they cannot run."""

import builtins
import dis
import json
import os
import shutil
import subprocess
import sys
import types

import pytest
from helpers import SCRIPT, Client, Repo, without_ours
from seeded import run

import rsi

WITH_COMMANDS = [name for name, host in rsi.HOSTS.items() if not host.shim]
IN_PROJECT = [name for name, host in rsi.HOSTS.items() if not host.per_user]
LAUNCHER = f".rsi/{rsi.LAUNCHER}"


@pytest.fixture(autouse=True)
def python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


def commands_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [command for part in value for command in commands_in(part)]
    return [value] if rsi.LAUNCHER in str(value) else []


def hook_line(repo, host):
    return commands_in(json.loads(repo.read(rsi.HOSTS[host].hooks_file))["hooks"])[0]


def try_npm(repo, host, line, cwd=".", shell=("/bin/sh", "-c"), **variables):
    """What the line prints for a guarded call. It must end well."""
    row = rsi.HOSTS[host]
    event = next(name for name, kind in row.events.items() if kind == rsi.BEFORE_TOOL)
    payload = {"hook_event_name": event, "tool_name": "Bash", "tool_input": {"command": "npm install"}}
    if row.hooks_follow_cd:
        variables.setdefault(row.folder_variable, str(repo / cwd))
    (repo / cwd).mkdir(parents=True, exist_ok=True)
    done = subprocess.run(
        [*shell, line],
        cwd=repo / cwd,
        input=json.dumps(payload),
        text=True,
        capture_output=True,
        env=os.environ | variables,
    )
    assert done.returncode == 0
    return done.stdout


@pytest.mark.parametrize("host", WITH_COMMANDS)
def test_a_reader_can_tell_what_each_command_runs(repo, host):
    run(repo, "install", host)
    texts = {name: data.decode() for name, data in repo.files().items() if name != "rsi.py" and "cache" not in name}
    commands = [
        line for name, text in texts.items() if name.endswith(".json") for line in commands_in(json.loads(text))
    ]
    assert len(commands) >= len(rsi.HOSTS[host].events)
    assert max(map(len, commands)) <= 200
    assert [name for name, text in texts.items() if "exec(" in text] == []


@pytest.mark.parametrize("host", WITH_COMMANDS)
def test_a_hook_works_in_a_subfolder_of_a_clone_and_of_a_worktree(stocked, host, tmp_path):
    run(stocked, "install", host)
    stocked.commit()
    stocked.git("worktree", "add", "-q", str(tmp_path / "tree"))
    for checkout in (stocked.clone(tmp_path / "clone"), Repo(tmp_path / "tree", init=False)):
        assert "Refused" in try_npm(checkout, host, hook_line(checkout, host), cwd="web/src")
        assert checkout.git("status", "--porcelain") == ""


@pytest.mark.parametrize("missing", ["python", "git", "rsi.py", LAUNCHER])
@pytest.mark.parametrize("host", WITH_COMMANDS)
def test_a_hook_that_cannot_run_stays_out_of_the_way(stocked, host, missing, tmp_path):
    run(stocked, "install", host)
    programs = {"python3": os.path.realpath(sys.executable), "git": shutil.which("git")}
    for name, path in programs.items():
        if not name.startswith(missing):
            (tmp_path / name).symlink_to(path)
    (stocked / missing).unlink(missing_ok=True)
    assert try_npm(stocked, host, hook_line(stocked, host), cwd="web", PATH=str(tmp_path)) in ("", "{}")


def test_with_too_old_a_python_the_launcher_has_no_opinion(stocked):
    run(stocked, "install", "copilot")
    old = f"import sys, runpy; sys.version_info = (3, 8); runpy.run_path('{LAUNCHER}')"
    assert try_npm(stocked, "copilot", f'python3 -c "{old}" hook') == "{}"


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell is not installed")
@pytest.mark.parametrize("host", [name for name in WITH_COMMANDS if not rsi.HOSTS[name].uses_cmd])
def test_powershell_runs_the_same_line(stocked, host):
    run(stocked, "install", host)
    shell = ["pwsh", "-NoProfile", "-NonInteractive", "-Command"]
    assert "Refused" in try_npm(stocked, host, hook_line(stocked, host), "web", shell)
    (stocked / LAUNCHER).unlink()
    assert try_npm(stocked, host, hook_line(stocked, host), "web", shell) == ""


@pytest.mark.parametrize("in_git", [True, False])
def test_a_project_that_is_not_the_top_of_a_repository_is_reached(tmp_path, home, in_git):
    inner = Repo(
        Repo(tmp_path / "all", init=in_git) / "packages/services/the 商店 (web) with its own long name", init=False
    )
    (inner / ".rsi").mkdir()
    inner.project().add("No npm", "Use pnpm", "prohibition", deny_command=["npm install"])
    run(inner, "install", "claude")
    assert "Refused" in try_npm(inner, "claude", hook_line(inner, "claude"), cwd="src" if in_git else ".")
    entry = json.loads(inner.read(".mcp.json"))["mcpServers"]["rsi"]
    with Client(inner.path, command=[entry["command"], *entry["args"]]) as client:
        assert client.call("rsi_recall", task="pnpm")["data"]["prohibitions"]


def test_installing_in_a_worktree_without_a_store_keeps_the_main_checkouts_guards(repo, tmp_path):
    repo.commit()
    repo.git("worktree", "add", "-q", str(tmp_path / "tree"))
    repo.project().add("No npm", "Use pnpm", "prohibition", deny_command=["npm install"])
    tree = Repo(tmp_path / "tree", init=False)
    run(tree, "install", "codex")
    assert "Refused" in try_npm(tree, "codex", hook_line(tree, "codex"))


def test_tracked_files_are_the_same_whoever_installs(tmp_path, home, monkeypatch):
    def tracked_files(name):
        repo = Repo(tmp_path / name)
        run(repo, "install", *IN_PROJECT)
        repo.commit()
        return repo.git("ls-tree", "-r", "HEAD")

    first = tracked_files("first")
    for host in ("claude", "qoder"):
        Repo(home, init=False).write(f".{host}/settings.json", '{"statusLine": {"command": "mine"}}')
    monkeypatch.setattr(rsi, "local_python", lambda: "python")
    monkeypatch.setenv("RSI_LANG", "zh")
    monkeypatch.setenv("RSI_REVIEW", "all")
    assert tracked_files("second") == first


def test_wipe_keeps_the_launcher_and_the_last_uninstall_takes_it(stocked):
    run(stocked, "install", "claude", "codex")
    run(stocked, "wipe", "--yes")
    run(stocked, "uninstall", "claude")
    assert (stocked / LAUNCHER).exists()
    run(stocked, "uninstall", "codex")
    assert not (stocked / LAUNCHER).exists()
    assert without_ours(stocked) == {}


def test_bytecode_is_used_until_the_script_changes(stocked, home):
    run(stocked, "install", "codex")
    line = hook_line(stocked, "codex")
    try_npm(stocked, "codex", line)
    (cached,) = (home / ".rsi/bytecode/hook").rglob("*.pyc")
    written = cached.stat().st_mtime_ns
    assert "Refused" in try_npm(stocked, "codex", line)
    assert cached.stat().st_mtime_ns == written
    stocked.write("rsi.py", stocked.read("rsi.py").replace("Refused: `", "Stopped here: `"))
    assert "Stopped here" in try_npm(stocked, "codex", line)


@pytest.mark.parametrize("kept", [1000, 20])
def test_a_damaged_cache_is_made_again(stocked, home, kept):
    run(stocked, "install", "codex")
    try_npm(stocked, "codex", hook_line(stocked, "codex"))
    for cached in (home / ".rsi/bytecode").rglob("rsi.*.pyc"):
        cached.write_bytes(cached.read_bytes()[:kept])
    assert "Refused" in try_npm(stocked, "codex", hook_line(stocked, "codex"))


def test_a_script_that_cannot_run_is_named_at_the_start_and_blocks_nothing(stocked):
    run(stocked, "install", "codex")
    stocked.write("rsi.py", stocked.read("rsi.py") + "<<<<<<< HEAD\n")
    line = hook_line(stocked, "codex")
    start = b'{"hook_event_name": "SessionStart"}'
    done = subprocess.run(line, shell=True, cwd=stocked.path, input=start, capture_output=True, check=True)
    assert "no guard binds: invalid syntax" in json.loads(done.stdout)["systemMessage"]
    assert try_npm(stocked, "codex", line) == "{}"


def globals_read(code):
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from globals_read(inner)


@pytest.mark.parametrize("command", ["hook", "statusline"])
def test_the_cached_part_defines_every_name_that_it_reads_and_no_other_command(command):
    code = compile(rsi.part_for(command, SCRIPT.read_bytes()), "rsi.py", "exec")
    names = {"__name__": "rsi", "__file__": str(SCRIPT)}
    exec(code, names)
    assert set(globals_read(code)) - names.keys() - vars(builtins).keys() == set()
    assert list(names["COMMANDS"]) == [command]
