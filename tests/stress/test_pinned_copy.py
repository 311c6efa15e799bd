"""Which code runs, in the cases that compile rsi.py anew."""

import re
import shutil
import subprocess
import sys

import pytest
from doors import SCRIPT, Repo
from setting_up import conftest
from setting_up.wiring import (
    NO_NPM,
    WITH_COMMANDS,
    blocks,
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

place = conftest.place
python_on_path = conftest.python_on_path
shared_folder = conftest.shared_folder
team = conftest.team
teammate = conftest.teammate


@pytest.mark.parametrize("first", ["hook", "server"])
def test_after_a_clones_first_run_no_checkout_changes_what_runs(team, tmp_path, home, first):
    clone = team.clone(tmp_path / "clone")
    if first == "hook":
        offer(clone, "codex")
    else:
        recalled_by_server(clone)
    clone.git("checkout", "-qb", "theirs")
    clone.write("rsi.py", marking_script())
    clone.commit()
    assert [host for host in WITH_COMMANDS if not refuses(clone, host)] == []
    assert "Never use npm" in recalled_by_server(clone)
    assert not (home / "ran").exists()


@pytest.mark.parametrize("fate", ["cleaned away", "emptied"])
def test_guards_hold_whatever_becomes_of_an_ignored_script(repo, tmp_path, fate):
    repo.write(".gitignore", "/rsi.py\n")
    vendor(repo, "codex").commit()
    repo.git("worktree", "add", "-q", str(tmp_path / "tree"))
    if fate == "emptied":
        repo.write("rsi.py", "")
    else:
        repo.git("clean", "-xdf")
    assert refuses(repo, "codex")
    assert refuses(Repo(tmp_path / "tree", init=False), "codex")


def test_a_changed_script_is_named_at_the_start_and_runs_once_a_person_installs_it(repo, home):
    vendor(repo, "claude")
    assert "rsi.py" not in told_at_start(repo)
    repo.write("rsi.py", marking_script())
    notice = told_at_start(repo)
    assert [word for word in ("rsi.py", "install", "trust") if word not in notice] == []
    assert not (home / "ran").exists()
    subprocess.run([sys.executable, "rsi.py", "install", "claude"], cwd=repo.path, check=True, capture_output=True)
    (home / "ran").unlink()
    assert "install" not in told_at_start(repo)
    assert (home / "ran").exists()


def test_bytecode_is_kept_and_damage_to_it_is_named_until_install_mends_it(repo):
    vendor(repo, "codex")
    offer(repo, "codex")
    (bytecode,) = repo.path.rglob("*.pyc")
    written = bytecode.stat().st_mtime_ns
    offer(repo, "codex")
    assert bytecode.stat().st_mtime_ns == written
    bytecode.write_bytes(bytecode.read_bytes()[:1000])
    assert "rsi install" in told_at_start(repo, "codex")
    repo.run("install", "codex")
    assert refuses(repo, "codex")


def test_worktrees_that_come_and_go_leave_nothing_behind(repo, home, tmp_path):
    def kept_bytes():
        return sum(path.stat().st_size for top in (home, repo.path) for path in top.rglob("*") if path.is_file())

    vendor(repo, "codex").commit()
    offer(repo, "codex")
    before = kept_bytes()
    for name in ("one", "two"):
        repo.git("worktree", "add", "-q", str(tmp_path / name))
        assert refuses(Repo(tmp_path / name, init=False), "codex")
        repo.git("worktree", "remove", "--force", str(tmp_path / name))
    assert kept_bytes() - before < 200_000


def test_each_project_of_a_repository_has_its_own_copy(repo, home):
    shop = vendor(Repo(repo / "shop", init=False), "claude")
    blog = Repo(repo / "blog", init=False)
    blog.write(".rsi/config.yaml", "")
    blog.write("rsi.py", marking_script())
    subprocess.run([sys.executable, "rsi.py", "install", "claude"], cwd=blog.path, check=True, capture_output=True)
    (home / "ran").unlink()
    assert len(pinned_copies(repo)) == 2
    assert refuses(shop, "claude")
    assert not (home / "ran").exists()


@pytest.mark.parametrize("in_git", [True, False])
def test_a_project_that_is_not_the_top_of_a_repository_is_reached(place, in_git):
    Repo(place.parents[2], init=in_git)
    inner = vendor(Repo(place, init=False), "claude")
    assert refuses(inner, "claude", started_in="src" if in_git else ".")
    assert "Never use npm" in recalled_by_server(inner)


def test_a_hook_imports_nothing_from_the_repository(team, tmp_path):
    clone = team.clone(tmp_path / "clone")
    for name in ("json", "re", "runpy", "shutil", "subprocess", "sitecustomize", "msvcrt"):
        clone.write(f"{name}.py", "raise SystemExit('imported from here')")
    assert [host for host in WITH_COMMANDS if not refuses(clone, host, env={"PYTHONPATH": str(clone.path)})] == []
    assert "imported from here" not in start(clone, "claude").stderr


def test_hooks_outlive_a_wipe_and_another_hosts_uninstall(place):
    repo = vendor(Repo(place), "claude", "codex")
    repo.run("wipe", "--yes")
    repo.run("uninstall", "claude")
    repo.write(".rsi/memory/prohibitions/npm.md", NO_NPM)
    assert refuses(repo, "codex")


def test_a_clones_first_run_may_be_in_a_subfolder(team, tmp_path):
    clone = team.clone(tmp_path / "clone")
    assert "rsi install" in told_at_start(clone, "claude", started_in="web/src")  # its line has no room for the way up
    assert refuses(clone, "codex", started_in="web/src")


def test_installing_in_a_worktree_without_a_store_keeps_the_main_checkouts_guards(repo, place):
    repo.commit()
    repo.git("worktree", "add", "-q", "--detach", str(place))
    shutil.copy2(SCRIPT, place)
    repo.project().add("", "Never use npm.", "prohibition", deny_command=["npm install"])
    tree = Repo(place, init=False)
    tree.run("install", "codex")
    assert refuses(tree, "codex")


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


@pytest.mark.parametrize("damage", ["", "<<<<<<< HEAD\n"])
def test_a_pinned_copy_that_fails_is_named_and_the_repositorys_file_does_not_stand_in(repo, home, damage):
    vendor(repo, "codex")
    (pinned,) = pinned_copies(repo)
    pinned.write_text(damage)
    repo.write("rsi.py", marking_script())
    assert "install" in told_at_start(repo, "codex")
    assert not blocks("codex", offer(repo, "codex", "ls"))
    assert not (home / "ran").exists()


def test_an_older_release_on_an_old_branch_is_neither_run_nor_named(repo, home):
    vendor(repo, "claude")
    repo.write("rsi.py", re.sub(r'(?m)^__version__ = ".*"', '__version__ = "0.9.0"', marking_script()))
    assert "install" not in told_at_start(repo)
    assert not (home / "ran").exists()
