"""`rsi doctor`, and `rsi` alone: each fault is named, with what to do about it."""

import json
import os
import time

import pytest
from doors import Repo
from wiring import IN_PROJECT, path_with, said_by, vendor

FAULTY_FILES = {
    "config.yaml": "review: 'open",
    "harness/strategy.yaml": "top_n: 'open",
    "memory/conventions/broken.md": "---\ntitle: 'open\n---\nText",
    "memory/documentation/misplaced.md": "---\ndeny_command: npm\n---\nUse pnpm",
}


def checks(repo, level, code=0, **options):
    """What doctor says at one level: "ok", "note" or "fault"."""
    return "\n".join(c["text"] for c in repo.json("doctor", code=code, **options)["checks"] if c["level"] == level)


def faults(repo, **options):
    return checks(repo, "fault", code=1, **options)


def next_step(repo):
    return repo.json()["next"]


def test_without_a_store_it_says_how_to_start_one_and_writes_nothing(repo):
    assert "rsi init" in said_by(repo, "doctor", code=1)
    assert repo.files() == {}


def test_a_mistyped_setting_is_only_a_note(stocked):
    stocked.write(".rsi/config.yaml", "reveiw: all\n")
    assert "reveiw" in checks(stocked, "note")


def test_every_faulty_file_is_named_at_once(repo):
    for name, text in FAULTY_FILES.items():
        repo.write(f".rsi/{name}", text)
    found = faults(repo)
    assert [name for name in FAULTY_FILES if name not in found] == []


def test_a_sound_setup_of_each_host_in_the_project_passes(teammate):
    passed = checks(teammate, "ok")
    assert [host for host in IN_PROJECT if host not in passed] == []


def test_a_sound_setup_in_the_users_own_folders_passes(repo):
    repo.run("install", "openclaw")
    assert "openclaw" in checks(repo, "ok")


def test_the_trust_step_is_named_until_the_host_has_called_and_again_when_the_hooks_change(place):
    repo = vendor(Repo(place), "codex")
    assert "/hooks" in next_step(repo)
    repo.hook("codex", "SessionStart")
    assert "/hooks" not in checks(repo, "note")
    os.utime(repo / ".codex/hooks.json", (time.time() + 5,) * 2)
    assert "/hooks" in checks(repo, "note")


def test_hooks_that_cannot_run_are_a_fault_although_they_end_well(repo, tmp_path):
    repo.run("install", "gemini")
    assert "gemini" in faults(repo, env=path_with(tmp_path / "bin", "git"))


def test_a_command_that_someone_changed_is_named_and_not_run(repo):
    repo.run("install", "codex")
    repo.write(".codex/hooks.json", repo.read(".codex/hooks.json").replace('"command": "', '"command": "touch ran; '))
    assert ".codex/hooks.json" in faults(repo)
    assert not (repo / "ran").exists()


def test_comments_that_the_host_cannot_read_are_kept_and_are_a_fault(repo):
    repo.write(".mcp.json", "// mine\n{}")
    assert "comments" in said_by(repo, "install", "claude")
    assert repo.read(".mcp.json").startswith("// mine\n")
    assert ".mcp.json" in faults(repo)


def test_a_clone_with_nothing_to_run_is_told_to_install(team, tmp_path):
    clone = team.clone(tmp_path / "clone")
    (clone / "rsi.py").unlink()
    assert "install" in faults(clone)


# === `rsi` alone


def test_rsi_alone_says_where_things_stand(stocked, project):
    stocked.write("AGENTS.md", "# Rules\n\n- Run make lint before a commit.\n- Keep migrations reversible.\n")
    stocked.run("install", "codex")
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")
    said = said_by(stocked)
    assert [words for words in ("AGENTS.md", "3 memories", "codex", "rsi review") if words not in said] == []


def test_the_next_step_follows_a_new_user(repo):
    repo.write("AGENTS.md", "# Rules\n\n- Run make lint before a commit.\n")
    assert "rsi install" in next_step(repo)
    assert repo.shared_files() == {"AGENTS.md"}
    repo.run("install", "codex")
    assert "codex" in next_step(repo)
    repo.hook("codex", "SessionStart")
    assert "learn this project" in next_step(repo)


@pytest.mark.parametrize("name", FAULTY_FILES)
def test_a_faulty_file_comes_before_any_other_step_until_it_is_gone(stocked, name):
    path = stocked.write(f".rsi/{name}", FAULTY_FILES[name])
    assert name in json.dumps(stocked.json())
    assert "rsi doctor" in next_step(stocked)
    path.unlink()
    assert "rsi doctor" not in next_step(stocked)
