"""`rsi doctor`, and `rsi` alone: each fault is named, with what to do about it."""

import json
import os
import re
import time

import pytest
from doors import Repo
from setting_up.wiring import IN_PROJECT, WITH_COMMANDS, path_with, said_by, start, vendor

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
    assert "rsi install" in said_by(repo, "doctor")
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
    start(teammate, "codex")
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


def test_a_clone_with_no_pinned_copy_is_told_to_install_and_its_script_is_not_run(team, tmp_path):
    clone = team.clone(tmp_path / "clone")
    clone.write("rsi.py", "'every coding agent shares'; open('ran', 'w')")
    assert "install" in faults(clone)
    assert not (clone / "ran").exists()


# === `rsi` alone


def test_rsi_alone_says_where_things_stand(stocked, project):
    stocked.run("install", "codex")
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")
    said = said_by(stocked)
    assert [words for words in ("3 memories", "codex", "rsi review") if words not in said] == []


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


def findings(repo, **options):
    """Doctor's notes and faults."""
    return "\n".join(c["text"] for c in repo.json("doctor", code=None, **options)["checks"] if c["level"] != "ok")


# === Rule files


@pytest.mark.parametrize("change", [["rm", "-r", "src/e2e"], ["mv", "src/e2e", "src/e2e-tests"]])
def test_a_cited_path_that_git_shows_as_deleted_or_moved_is_named(stocked, change):
    stocked.write("AGENTS.md", "# Rules\n\n- Browser tests go into `src/e2e/login.ts`.\n- Start at `src/main.ts`.\n")
    stocked.write("src/e2e/login.ts", "login")
    stocked.write("src/main.ts", "main")
    stocked.commit()
    stocked.git(*change)
    stocked.commit()
    found = findings(stocked)
    assert "src/e2e/login.ts" in found
    assert "src/main.ts" not in found


def test_examples_bare_names_links_and_targets_are_not_checked(stocked):
    cited = ["`src/features/foo/index.ts`", "`/api/users`", "`old.cfg`", "[a guide](docs/none.md)", "`make migrate`"]
    stocked.write("AGENTS.md", "# Rules\n\n" + "".join(f"- See {each} first.\n" for each in cited))
    stocked.write("old.cfg", "")
    stocked.commit()
    stocked.git("rm", "old.cfg")
    stocked.commit()
    assert not re.search("features/foo|api/users|old.cfg|none.md|make migrate", findings(stocked))


@pytest.mark.parametrize(("size", "named"), [(40_000, True), (30_000, False)])
def test_a_root_file_that_a_host_cuts_is_named(repo, size, named):
    repo.write("AGENTS.md", "Keep commits small.   " * (size // 22))
    vendor(repo, "codex")
    assert bool(re.search("(?i)^(?=.*AGENTS.md).*codex", findings(repo), re.M)) == named


def test_a_rule_file_that_is_too_large_to_read_is_named(stocked):
    stocked.write("web/AGENTS.md", "- Keep commits small.\n" * 25_000)
    stocked.commit()
    assert "web/AGENTS.md" in findings(stocked)


@pytest.mark.parametrize(("claude_md", "named"), [("- Use tabs.\n", True), ("@AGENTS.md\n", False)])
def test_an_agents_md_that_a_claude_md_hides_is_named(repo, claude_md, named):
    repo.run("install", "claude")
    repo.write("web/AGENTS.md", "- Never rename a migration.\n")
    repo.write("web/CLAUDE.md", claude_md)
    repo.commit()
    assert ("web/AGENTS.md" in findings(repo)) == named


# === Hooks and git


def test_a_hook_that_answers_but_refuses_nothing_is_a_fault_for_every_host(repo):
    vendor(repo, *WITH_COMMANDS)
    (pinned,) = [path for path in (repo / ".git").rglob("*.py") if path.stat().st_size > 100_000]
    pinned.write_text("def main(*words):\n    print('{}')\n    return 0\nif __name__ == '__main__':\n    main()\n")
    found = faults(repo)
    assert [host for host in WITH_COMMANDS if host not in found] == []


def test_doctors_trial_calls_count_as_no_refusal_and_no_call_by_the_host(repo):
    vendor(repo, "codex")
    repo.run("doctor")
    assert "/hooks" in checks(repo, "note")
    assert repo.project().call("rsi_stats", period="week")["summary"].get("refusals", 0) == 0


def test_a_repositorys_script_that_differs_from_the_pinned_copy_is_named(repo):
    vendor(repo, "codex")
    repo.write("rsi.py", repo.read("rsi.py") + "# corrected by a spell checker\n")
    assert re.search(r"rsi\.py.*install", findings(repo))


def test_gits_own_message_is_shown_when_it_refuses_the_folder(stocked):
    variables = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"}
    assert "dubious ownership" in faults(stocked, env=variables)


def test_doctor_and_rsi_alone_count_the_same_waiting_items(stocked, project):
    (guard,) = [memory for memory in project.memories() if memory.type == "prohibition"]
    stocked.run("call", "rsi_knowledge_delete", json.dumps({"id": guard.id}), code=None)
    assert "1 item" in said_by(stocked)
    assert "1 item" in said_by(stocked, "doctor")


def test_a_path_that_some_package_still_has_is_not_reported_as_deleted(repo):
    repo.write("AGENTS.md", "- Each package keeps its code in `src/`, and not in `old/`.\n")
    repo.write("src/a.py", "")
    repo.write("old/a.py", "")
    repo.commit()
    repo.git("rm", "-rq", "src", "old")
    repo.write("packages/web/src/a.py", "")
    repo.commit()
    printed = repo.run("doctor").stdout
    assert "old/" in printed
    assert "src/" not in printed


def test_the_rule_files_that_a_host_never_loads_share_one_line(repo):
    for folder in ("api", "web"):
        repo.write(f"{folder}/AGENTS.md", "- Keep it small.\n")
    repo.run("install", "gemini")
    (line,) = [line for line in repo.run("doctor").stdout.splitlines() if "/AGENTS.md" in line]
    assert "api/AGENTS.md, web/AGENTS.md" in line
