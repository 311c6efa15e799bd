"""The commands that `install` writes, read from each host's settings and run as that host runs them."""

import json
import shutil

import pytest
from doors import SCRIPT, Repo, context
from wiring import (
    HOSTS,
    NO_NPM,
    WITH_COMMANDS,
    call_hook,
    hooks_of,
    installed_server,
    offer,
    path_with,
    refuses,
    start,
    vendor,
)

IN_SUBFOLDERS = ["claude", "codex", "copilot", "qoder"]  # the others run hooks in the root
MARKS_ITS_RUN = "open(__file__ + '.ran', 'w').close()\n"


def usual_folder(host):
    return "web/src" if host in IN_SUBFOLDERS else "."


def blocks(host, done):
    """Whether the host stops the call after this answer. Some take a failed hook for a refusal."""
    failed = {"copilot": done.returncode != 0, "gemini": done.returncode > 1}.get(host, done.returncode == 2)
    return failed or done.stdout.strip() not in ("", "{}")


def recalled_by_server(repo, cwd="."):
    with installed_server(repo, cwd) as client:
        return json.dumps(client.call("rsi_recall", task="pnpm"))


@pytest.mark.parametrize("host", WITH_COMMANDS)
def test_a_reader_can_tell_what_each_command_runs(team, host):
    events = json.loads(team.read(HOSTS[host].hooks_file))["hooks"]
    commands = [hook["command"] for event in events for hook in hooks_of(team, host, event)]
    assert max(map(len, commands)) <= 300
    assert [command for command in commands if "exec(" in command] == []


@pytest.mark.parametrize("host", WITH_COMMANDS)
def test_guards_bind_in_a_fresh_clone_and_leave_it_clean(teammate, host):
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


def test_installing_in_a_worktree_without_a_store_keeps_the_main_checkouts_guards(repo, place):
    repo.commit()
    repo.git("worktree", "add", "-q", "--detach", str(place))
    shutil.copy2(SCRIPT, place)
    repo.write(".rsi/memory/prohibitions/npm.md", NO_NPM)
    tree = Repo(place, init=False)
    tree.run("install", "codex")
    assert refuses(tree, "codex")


def test_the_script_of_a_nested_repository_never_runs(teammate):
    nested = Repo(teammate / "vendor/other")
    nested.write("rsi.py", MARKS_ITS_RUN)
    try:
        assert refuses(teammate, "claude", started_in="web", gone_to="vendor/other")
        assert not blocks("codex", offer(teammate, "codex", "ls", started_in="vendor/other"))
        assert not (nested / "rsi.py.ran").exists()
    finally:
        shutil.rmtree(nested.path)


@pytest.mark.parametrize("in_git", [True, False])
def test_a_project_that_is_not_the_top_of_a_repository_is_reached(place, in_git):
    Repo(place.parents[2], init=in_git)
    inner = vendor(Repo(place, init=False), "claude")
    assert refuses(inner, "claude", started_in="src" if in_git else ".")
    assert "Never use npm" in recalled_by_server(inner)


@pytest.mark.parametrize("found", ["git", "python3"])
@pytest.mark.parametrize("host", WITH_COMMANDS)
def test_a_hook_blocks_nothing_where_python_or_git_is_missing(teammate, host, found, tmp_path):
    variables = path_with(tmp_path / "bin", found)
    assert not blocks(host, offer(teammate, host, "ls", started_in=usual_folder(host), env=variables))


@pytest.mark.parametrize("missing", ["rsi.py", ".rsi"])
def test_a_hook_blocks_nothing_in_a_clone_that_lacks_our_files(team, tmp_path, missing):
    clone = team.clone(tmp_path / "clone")
    clone.git("rm", "-rq", "rsi.py", missing)
    assert [host for host in WITH_COMMANDS if blocks(host, offer(clone, host, "ls"))] == []


def with_old_python(repo, folder):
    """A PATH whose python3 says that it is 3.9."""
    variables = path_with(folder, "git", "python")
    program = (
        "import runpy, sys; sys.version_info = (3, 9, 6, 'final', 0); words = sys.argv[1:]\n"
        "while words[0].startswith('-') and words[0] != '-c': del words[0]\n"
        "if words[0] == '-c': sys.argv = ['-c', *words[2:]]; exec(words[1], {'__name__': '__main__'})\n"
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


def test_bytecode_is_kept_and_is_made_again_when_it_is_damaged(teammate, shared_folder):
    def bytecode():
        return {
            path: path.stat().st_mtime_ns for path in shared_folder.rglob("*.pyc") if teammate.path.name in path.parts
        }

    offer(teammate, "codex")
    written = bytecode()
    offer(teammate, "codex")
    assert bytecode() == written != {}
    for path in written:
        path.write_bytes(path.read_bytes()[:1000])
    assert refuses(teammate, "codex")


def test_hooks_outlive_a_wipe_and_another_hosts_uninstall(place):
    repo = vendor(Repo(place), "claude", "codex")
    repo.run("wipe", "--yes")
    repo.run("uninstall", "claude")
    repo.write(".rsi/memory/prohibitions/npm.md", NO_NPM)
    assert refuses(repo, "codex")


def in_powershell(command, payload):
    return ["pwsh", "-NoProfile", "-NonInteractive", "-Command", command], payload


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell is not installed")
@pytest.mark.parametrize("host", ["claude", "cursor", "gemini"])
def test_powershell_runs_the_same_line(teammate, host):
    assert refuses(teammate, host, started_in=usual_folder(host), way=in_powershell)
