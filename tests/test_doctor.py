"""`rsi doctor`: each fault is named, with what to do about it."""

import shutil

import pytest


def faults(repo):
    return [check["text"] for check in repo.json("doctor", code=1)["checks"] if check["level"] == "fault"]


def test_without_a_store_it_says_how_to_start_one_and_writes_nothing(repo):
    assert "rsi init" in repo.run("doctor", code=1).stderr
    assert repo.files() == {}


def test_a_sound_store_is_counted_and_a_mistyped_setting_is_only_a_note(repo, project):
    project.add("Helm", "Deploy with helm")
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")
    repo.write(".rsi/config.yaml", "reveiw: all\n")
    checks = repo.json("doctor")["checks"]
    assert {"level": "ok", "text": "store: 2 memories, 1 item to review"} in checks
    assert [check["level"] for check in checks if "reveiw" in check["text"]] == ["note"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "review: 'open"),
        ("harness/strategy.yaml", "top_n: 'open"),
        ("state/votes.json", "{"),
        ("memory/conventions/broken.md", "---\ntitle: 'open\n---\nText"),
        ("memory/documentation/misplaced.md", "---\ndeny_command: npm\n---\nUse pnpm"),
    ],
)
def test_a_faulty_file_is_named_and_deleting_it_clears_the_fault(repo, project, name, text):
    path = repo.write(f".rsi/{name}", text)
    assert any(name in fault for fault in faults(repo))
    path.unlink()
    assert "fault" not in repo.run("doctor").stdout


def about(repo, host, code=0):
    return [check for check in repo.json("doctor", code=code)["checks"] if check["text"].startswith(host)][-1]


def test_it_says_when_a_host_last_called_or_which_step_is_left(repo):
    repo.run("install", "codex")
    assert "has not run our hooks yet; start codex; trust the project" in about(repo, "codex")["text"]
    repo.hook("codex", "SessionStart")
    assert about(repo, "codex")["level"] == "ok"
    assert "last ran our hooks just now" in about(repo, "codex")["text"]
    repo.write(".codex/hooks.json", repo.read(".codex/hooks.json"))
    assert "before they changed; start codex" in about(repo, "codex")["text"]


def test_hooks_that_cannot_run_are_a_fault_although_they_end_well(repo, tmp_path):
    repo.run("install", "cursor")
    (tmp_path / "git").symlink_to(shutil.which("git"))
    printed = repo.run("doctor", code=1, env={"PATH": str(tmp_path)}).stdout
    assert "cursor: its hooks do nothing" in printed


@pytest.mark.parametrize("name", [".codex/hooks.json", ".rsi/launch_rsi.py"])
def test_a_command_that_someone_changed_is_named_and_not_run(repo, name):
    repo.run("install", "codex")
    changed = repo.read(name).replace("python3 -IS", "touch ran; python3").replace("import os", "open('ran', 'w')")
    repo.write(name, changed)
    assert any(name in fault for fault in faults(repo))
    assert not (repo / "ran").exists()


@pytest.mark.parametrize("place", ["repository", "wrapper"])
def test_an_older_copy_is_named_and_is_a_fault_once_a_guard_needs_the_newer_fields(repo, project, home, place):
    older = repo / "rsi.py" if place == "repository" else home / ".local/share/rsi/rsi.py"
    repo.write(older, 'GUARDS = ("deny_command", "deny_path", "deny_text")\n')
    project.add("No npm", "Use pnpm.", "prohibition", deny_command=["npm"])
    assert f"{older} is an older rsi.py" in repo.run("doctor").stdout
    project.add("Pushing", "If asked.", "prohibition", deny_command=["git push"], ask=True)
    assert [str(older) in fault for fault in faults(repo)] == [True]


# ---- `rsi` alone ------------------------------------------------------------------------------------------------------


def test_rsi_alone_says_where_things_stand(stocked, project):
    stocked.write("AGENTS.md", "# Rules\n\n- Run make lint before a commit.\n- Keep migrations reversible.\n")
    stocked.run("install", "codex")
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")
    assert stocked.run().stdout.splitlines() == [
        "Rules   2 passages in 1 file: AGENTS.md",
        "        3 memories in .rsi/: 3 shared, 0 personal",
        "Guards  1 on",
        "Agents  codex (has not run yet)",
        "Review  1 item waits",
        "Next    review what waits: rsi review walk",
    ]


def test_the_next_step_follows_a_new_user(repo):
    repo.write("AGENTS.md", "# Rules\n\n- Run make lint before a commit.\n")
    assert repo.json()["next"].endswith("rsi install")
    assert not (repo / ".rsi/memory").exists()
    repo.run("install", "codex")
    assert repo.json()["next"].startswith("start codex")
    repo.hook("codex", "SessionStart")
    assert "learn this project" in repo.json()["next"]


def test_what_is_broken_comes_before_any_other_step(stocked):
    stocked.write(".rsi/memory/prohibitions/broken.md", "---\ndeny_command: [yarn\n---\nNo yarn\n")
    standing = stocked.json("status")
    assert "broken.md" in standing["problems"][0]
    assert "rsi doctor" in standing["next"]
